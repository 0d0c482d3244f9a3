//! Error codes, and the plain form in which an error is printed as JSON or sent to another process.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// An error that has a stable code.
pub trait Diagnostic: std::error::Error + Send + Sync + 'static {
    /// Returns a stable name for the kind of problem, in lower snake case.
    fn code(&self) -> &str;

    /// Returns the values that a program needs to act on this error.
    fn details(&self) -> Details {
        Details::default()
    }

    /// Returns the error as plain data.
    fn report(&self) -> ErrorReport
    where
        Self: Sized,
    {
        ErrorReport {
            code: self.code().into(),
            message: crate::text::causes(self),
            details: self.details(),
        }
    }
}

/// An error as plain data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ErrorReport {
    /// The error's [code](Diagnostic::code).
    pub code: String,
    /// The error's message, followed by the messages of its causes.
    pub message: String,
    /// The error's [details](Diagnostic::details).
    pub details: Details,
}

impl ErrorReport {
    /// Makes a report without details.
    pub fn new(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            message: message.into(),
            details: Details::default(),
        }
    }
}

/// Named values that belong to an error. They are escaped for a terminal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Details(BTreeMap<String, String>);

impl Details {
    /// Adds a value.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let value = belljar_logging::printable(value.to_string());
        self.0.insert(name.into(), value);
        self
    }

    /// Adds a list as one value, with `, ` between its items. An empty list adds nothing.
    #[must_use]
    pub fn with_list(self, name: &str, items: &[impl Display]) -> Self {
        if items.is_empty() {
            return self;
        }
        let items: Vec<String> = items.iter().map(ToString::to_string).collect();
        self.with(name, items.join(", "))
    }

    /// Returns the value with this name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}

/// A [`Diagnostic`] of any type. It displays as the inner error does.
#[derive(Debug)]
pub struct AnyError(Box<dyn Diagnostic>);

impl AnyError {
    pub(super) fn new(error: impl Diagnostic) -> Self {
        Self(Box::new(error))
    }

    pub(super) fn inner(&self) -> &dyn Diagnostic {
        &*self.0
    }

    /// Returns the inner error, if it has the type `T`.
    pub fn downcast_ref<T: Diagnostic>(&self) -> Option<&T> {
        let error: &dyn std::error::Error = &*self.0;
        error.downcast_ref()
    }
}

impl Display for AnyError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.0, formatter)
    }
}

impl std::error::Error for AnyError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

/// Implements [`Diagnostic`] for the errors of the crates below, which cannot see the trait.
macro_rules! diagnostic_from_code {
    ($($error:ty),*) => {$(
        impl Diagnostic for $error {
            fn code(&self) -> &str {
                <$error>::code(self)
            }
        }
    )*};
}

diagnostic_from_code!(
    belljar_images::Error,
    belljar_logging::Error,
    belljar_policy::Error,
    belljar_policy::ValueError,
    belljar_policy::paths::PatternError,
    belljar_proxy::Error,
    belljar_share::Error,
    belljar_vmm::Error
);

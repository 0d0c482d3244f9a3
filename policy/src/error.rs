//! What is wrong with a policy, and where.

use std::fmt;

use crate::printable::Printable;

/// One value (a host, a size, a path) that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ValueError(String);

impl ValueError {
    /// Says that `text` is not a `what`, and why. The text may be a guest's, so it is cut short
    /// and escaped.
    pub(crate) fn new(text: &str, what: &str, reason: impl fmt::Display) -> Self {
        const SHOWN_BYTES: usize = 120;
        let (shown, rest) = text.split_at(text.floor_char_boundary(SHOWN_BYTES));
        let cut = if rest.is_empty() { "" } else { "..." };
        Self(format!(
            "`{}{cut}` is not {what}: {reason}",
            Printable(shown)
        ))
    }
}

/// A place in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// The file's name.
    pub file: String,
    /// Counted from 1.
    pub line: usize,
    /// In characters, counted from 1.
    pub column: usize,
}

/// A policy that cannot be used. Displays as `file:line:column: message`, then the line itself.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub(crate) message: String,
    pub(crate) location: Option<Location>,
    pub(crate) excerpt: Option<String>,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            location: None,
            excerpt: None,
        }
    }

    /// The cause and the next step, without the place.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Where the mistake is, if it is in a file.
    pub fn location(&self) -> Option<&Location> {
        self.location.as_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Location { file, line, column }) = &self.location {
            write!(f, "{}:{line}:{column}: ", Printable(file))?;
        }
        write!(f, "{}", Printable(&self.message))?;
        for line in self.excerpt.iter().flat_map(|excerpt| excerpt.lines()) {
            write!(f, "\n{}", Printable(line))?;
        }
        Ok(())
    }
}

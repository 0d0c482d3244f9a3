//! What the user should be told about a policy that can still be used.

use std::fmt;

use serde::Serialize;

use crate::Origin;
use crate::printable::Printable;

/// One thing to tell the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Notice {
    /// Why it is said.
    pub kind: NoticeKind,
    /// For [`NoticeKind::Untrusted`] the setting that was ignored, and otherwise a sentence.
    pub text: String,
    /// The setting that it is about.
    pub origin: Origin,
}

/// Why a [`Notice`] is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NoticeKind {
    /// The project's file asks for this, and `belljar trust` would grant it.
    Untrusted,
    /// The machine's file does not let a setting have its full effect.
    Ceiling,
    /// A rule is wider or weaker than it may look.
    Warning,
    /// What became of a key in another tool's file.
    Import,
}

impl Notice {
    /// A notice whose text is escaped for a terminal.
    pub fn new(kind: NoticeKind, origin: &Origin, text: impl AsRef<str>) -> Self {
        Self {
            kind,
            text: Printable(text.as_ref()).to_string(),
            origin: origin.clone(),
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, text, origin } = self;
        match kind {
            NoticeKind::Untrusted => write!(f, "ignored until `belljar trust`: {text} ({origin})"),
            NoticeKind::Import => write!(f, "{text} ({origin})"),
            NoticeKind::Ceiling | NoticeKind::Warning => write!(f, "warning: {text} ({origin})"),
        }
    }
}

//! Messages for the user about a policy that is still usable.

use std::fmt;

use serde::Serialize;

use crate::Origin;
use crate::printable::Printable;

/// A message for the user about one setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Notice {
    /// The reason for the notice.
    pub kind: NoticeKind,
    /// For [`NoticeKind::Untrusted`] the setting that was ignored, and otherwise a sentence.
    pub text: String,
    /// The origin of the setting.
    pub origin: Origin,
}

/// The reason for a [`Notice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NoticeKind {
    /// A setting in the project's file was ignored. `belljar trust` would enable it.
    Untrusted,
    /// The system policy limits the effect of a setting.
    Ceiling,
    /// A rule allows more, or has less effect, than it appears to.
    Warning,
    /// Reports how a key in another tool's file was imported.
    Import,
    /// Says where the preset `packages` found an index that the host's tools did not name.
    Index,
    /// An image names package sources that the user has not trusted. The text has their hosts, and
    /// the origin's file is the image.
    #[serde(rename = "untrusted_image")]
    UntrustedImage,
}

impl Notice {
    /// Creates a notice, and escapes its text for a terminal.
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
            NoticeKind::Index => f.write_str(text),
            NoticeKind::UntrustedImage => write!(
                f,
                "not allowed until `belljar trust --image {}`: its package sources {text}",
                Printable(origin.file.as_deref().unwrap_or_default())
            ),
            NoticeKind::Ceiling | NoticeKind::Warning => write!(f, "warning: {text} ({origin})"),
        }
    }
}

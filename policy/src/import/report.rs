//! The report on how each key of an imported file was handled.

use std::fmt;

use serde::Serialize;

use crate::printable::Printable;

/// The result of importing one key, or one entry of a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The key's line in the file.
    pub line: usize,
    /// The key's dotted path. For an entry of a list, the entry's value follows.
    pub key: String,
    /// How the key was handled.
    pub outcome: Outcome,
    /// The rule that the key became, or the reason why it became none.
    pub reason: String,
    /// Whether something that worked with the other tool may not work in belljar.
    pub warning: bool,
}

/// How a key was handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// The key was converted to part of the policy.
    CarriedOver,
    /// The VM already behaves as the key asks, so no rule is needed.
    AlreadyTrue,
    /// The key was left out.
    Dropped,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::CarriedOver => "carried over",
            Self::AlreadyTrue => "already true",
            Self::Dropped => "dropped",
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let warning = if self.warning { "warning: " } else { "" };
        write!(
            f,
            "{warning}line {}: {}: {}: {}",
            self.line,
            Printable(&self.key),
            self.outcome,
            Printable(&self.reason)
        )
    }
}

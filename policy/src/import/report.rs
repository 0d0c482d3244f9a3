//! What became of one key of an imported file.

use std::fmt;

use serde::Serialize;

use crate::printable::Printable;

/// One key, or one entry of a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its line in the file.
    pub line: usize,
    /// Its name, with dots between levels, and for an entry of a list the value after it.
    pub key: String,
    /// What became of it.
    pub outcome: Outcome,
    /// The rule that it became, or why it became none.
    pub reason: String,
    /// Something that worked under the other tool may not work here.
    pub warning: bool,
}

/// What became of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// It is in the policy.
    CarriedOver,
    /// It holds in a VM without any rule.
    AlreadyTrue,
    /// It is left out.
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

//! Which disposition a workspace path has.

mod defaults;
mod pattern;
mod rules;
#[cfg(test)]
mod rules_test;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::defaults::{GUARDED_NAMES, Reason, SCRATCH_PREFIX};
pub use self::pattern::{PatternError, check_pattern};
pub use self::rules::{Followed, PathDecision, PathRules, Scope};
use crate::Origin;

/// What happens to the guest's reads and writes of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Disposition {
    /// The live file: every write reaches the host at once.
    Share,
    /// Writes are kept for the next run in this directory, and never reach the host.
    Local,
    /// Writes wait for `belljar apply`.
    Hold,
    /// The live file; writes fail.
    Readonly,
    /// Not visible, and cannot be created.
    Hide,
}

impl Disposition {
    /// Where rules overlap, the one that lets least through wins.
    fn strictness(self) -> u8 {
        match self {
            Self::Share => 0,
            Self::Hold => 1,
            Self::Local => 2,
            Self::Readonly => 3,
            Self::Hide => 4,
        }
    }
}

impl fmt::Display for Disposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Share => "share",
            Self::Local => "local",
            Self::Hold => "hold",
            Self::Readonly => "readonly",
            Self::Hide => "hide",
        })
    }
}

/// A gitignore pattern, and the disposition of the paths that it matches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRule {
    /// The pattern, relative to the workspace.
    pub pattern: String,
    /// What it gives.
    pub disposition: Disposition,
    /// Where it was written.
    pub origin: Origin,
}

/// What a name stands for, as far as the rules care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A regular file, or anything else that is neither of the others.
    File,
    /// A directory.
    Directory,
    /// A symbolic link. It can stand in for a directory, so rules for directories match it too.
    Symlink,
}

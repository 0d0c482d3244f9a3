//! Which disposition a workspace path has.

use serde::{Deserialize, Serialize};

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

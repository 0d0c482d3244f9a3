//! What to share with a guest, and where the guest is to mount it.

use std::path::PathBuf;

use belljar_policy::paths::FileRule;

/// All that one sandbox shares.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// The working directory. The guest gets it at the same path.
    pub workspace: Option<PathBuf>,
    /// The user's rules for it.
    pub rules: Vec<FileRule>,
    /// Whether every write to it is held.
    pub review: bool,
    /// Further directories and files.
    pub volumes: Vec<Volume>,
    /// Where this sandbox keeps its held changes. It is made if it is missing.
    pub held_dir: PathBuf,
    /// Where this workspace keeps its `local` files between runs. It is made if it is missing.
    pub local_dir: PathBuf,
}

/// A directory or a single file that is shared besides the workspace.
///
/// One that lies in the workspace keeps the workspace's rules. Any other is shared as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// The host's path, with its symlinks still in it.
    pub source: PathBuf,
    /// The guest's path.
    pub target: PathBuf,
    /// Whether writes fail.
    pub readonly: bool,
}

/// An entry of the server's root, which the guest binds onto `target`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The entry's name.
    pub name: String,
    /// The guest's path.
    pub target: PathBuf,
    /// Whether writes fail. The server refuses them however the guest mounts it.
    pub readonly: bool,
}

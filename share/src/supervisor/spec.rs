//! What to share with a guest, and where the guest is to mount it.

use std::path::PathBuf;

use belljar_policy::paths::FileRule;

/// Everything that one sandbox shares with its guest.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// The working directory. The guest sees it at the same path.
    pub workspace: Option<PathBuf>,
    /// The user's rules for the workspace.
    pub rules: Vec<FileRule>,
    /// Whether every write to the workspace is held: kept from the host's files until the user
    /// applies it.
    pub review: bool,
    /// Other directories and files to share.
    pub volumes: Vec<Volume>,
    /// Directories of belljar's own, such as the kernel's modules. No rules apply to them.
    pub plain_volumes: Vec<Volume>,
    /// Where this sandbox keeps its held changes. The directory is created if it is missing.
    pub held_dir: PathBuf,
    /// Where every workspace and volume keeps its [`LocalFiles`](crate::LocalFiles) between runs.
    /// The directory is created if it is missing.
    pub local_dir: PathBuf,
    /// Where to record what the guest's writes replace. Without a journal, nothing can be undone.
    pub journal: Option<crate::JournalSpec>,
}

/// A directory or a single file that is shared in addition to the workspace.
///
/// The workspace's rules apply to a volume inside the workspace. Any other has the default rules,
/// and those of the user's that match at any depth.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// The path on the host, as the user gave it. It may contain symlinks.
    pub source: PathBuf,
    /// The path in the guest.
    pub target: PathBuf,
    /// Whether writes fail.
    pub readonly: bool,
}

/// An entry in the server's root directory, which the guest bind-mounts at `target`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The entry's name.
    pub name: String,
    /// The path in the guest.
    pub target: PathBuf,
    /// Whether writes fail. The server enforces this, whatever the guest's mount options.
    pub readonly: bool,
}

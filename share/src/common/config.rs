//! The file server's configuration. The supervisor sends it to the jailed server, and also saves
//! the views in the manifest of the sandbox's held changes.
//!
//! A *view* is one host directory with its rules, and a *share* is the part of a view, or the
//! single file, that the guest mounts. A *store* is a directory for the guest's writes that must
//! not reach the host's files: the held store keeps them until `belljar apply`, and the local store
//! keeps them for later runs.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{FileRule, Followed, PathRules};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::common::disk::raw_path;
use crate::common::git::GitEnvironment;
use crate::common::journal::JournalConfig;
use crate::common::mask::MaskedName;

/// Everything that the server needs, in a form that can be sent to another process.
#[derive(Debug)]
pub struct Handoff {
    /// The server's configuration. Only the server reads it.
    pub config: Vec<u8>,
    /// The descriptors that `config` refers to by position.
    pub fds: Vec<OwnedFd>,
}

/// The decoded form of [`Handoff::config`].
///
/// The handoff's descriptors are in this order: the socket for broker calls and the pipe for write
/// notices (see `messages`), the lock file of the held changes, and the journal's directory if there
/// is one. Then come the directory and the stores of each view, and last the file of each share
/// that has no view.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Config {
    pub(crate) views: Vec<ViewConfig>,
    pub(crate) shares: Vec<ShareConfig>,
    pub(crate) journal: Option<JournalConfig>,
}

/// What a view is for. The role decides which rules and which stores the view has. No two views
/// with stores have the same role, so it also identifies such a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    /// The workspace. It has the user's rules, the default rules, and the held and local stores.
    Workspace,
    /// The workspace's git directory, if that is outside the workspace. It has the default rules
    /// and a held store.
    Git,
    /// A writable volume outside the workspace, with a hash of its path. It has the user's rules
    /// that match at any depth, the default rules, and the held and local stores.
    Volume(u64),
    /// A read-only volume outside the workspace. It has a volume's rules, and no stores.
    ReadonlyVolume,
    /// One of belljar's own directories, such as the kernel's modules. It has no rules and no
    /// stores.
    Plain,
}

impl Role {
    /// Returns the role of a writable volume at the real path `source`. It is the same in every
    /// run, so held changes find their volume again.
    pub(crate) fn volume(source: &Path) -> Self {
        let hash = Sha256::digest(source.as_os_str().as_bytes());
        let first_bytes = hash.iter().take(size_of::<u64>());
        Self::Volume(first_bytes.fold(0, |id, &byte| (id << 8) | u64::from(byte)))
    }

    /// Returns the name of the role's held store within the sandbox's held directory.
    pub(crate) fn store_name(self) -> Option<PathBuf> {
        match self {
            Self::Workspace => Some("workspace".into()),
            Self::Git => Some("git".into()),
            Self::Volume(id) => Some(format!("volume-{id:016x}").into()),
            Self::ReadonlyVolume | Self::Plain => None,
        }
    }

    pub(crate) fn has_held_store(self) -> bool {
        matches!(self, Self::Workspace | Self::Git | Self::Volume(_))
    }

    /// Returns whether the view is one of the user's directories that the guest works in: the
    /// workspace or a writable volume. Only these have a local store.
    pub(crate) fn is_work_tree(self) -> bool {
        matches!(self, Self::Workspace | Self::Volume(_))
    }
}

/// One host directory and its rules.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ViewConfig {
    pub(crate) role: Role,
    /// The directory's absolute, canonical path.
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    /// Whether the server may write to the host directory at all.
    pub(crate) writable: bool,
    pub(crate) rules: Vec<FileRule>,
    /// Whether every write is held.
    pub(crate) review: bool,
    /// The paths in this view that guarded files (those that the guest may not write directly, such
    /// as git hooks) referred to when the sandbox started. These paths are guarded too.
    pub(crate) followed: Vec<(OsString, Followed)>,
    pub(crate) git: GitEnvironment,
    /// Whether the directory's file system ignores case.
    #[serde(default)]
    pub(crate) ignores_case: bool,
}

impl ViewConfig {
    /// Compiles the user's rules on top of the default rules, and guards the `followed` paths. A
    /// plain view gets no rules. Fails if a pattern is invalid.
    pub(crate) fn rules(&self) -> crate::Result<PathRules> {
        if self.role == Role::Plain {
            return Ok(PathRules::default());
        }
        let mut rules = PathRules::new(&self.rules, self.review)?;
        rules.set_top(&self.path);
        if self.ignores_case {
            rules.ignore_case()?;
        }
        for (path, what) in &self.followed {
            rules.follow(Path::new(path), *what);
        }
        Ok(rules)
    }
}

/// One share: an entry in the server's root directory, which the guest mounts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ShareConfig {
    pub(crate) name: String,
    /// The index of the view that the share shows. `None` for a single file outside every view.
    pub(crate) view: Option<usize>,
    /// The directory or file in that view that the guest mounts. Empty for the whole view.
    #[serde(with = "raw_path")]
    pub(crate) prefix: PathBuf,
    pub(crate) readonly: bool,
    /// Set for a single file outside every view, if its name is masked.
    pub(crate) mask: Option<MaskedName>,
}

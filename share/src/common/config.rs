//! What the supervisor tells the server, and stores beside the held changes.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{FileRule, Followed, PathRules};
use serde::{Deserialize, Serialize};

use crate::common::disk::raw_path;
use crate::common::git::Surroundings;

/// Everything that the server needs, in a form that can be sent to another process.
#[derive(Debug)]
pub struct Handoff {
    /// The server's configuration. Only the server reads it.
    pub config: Vec<u8>,
    /// The descriptors that `config` refers to by position.
    pub fds: Vec<OwnedFd>,
}

/// The descriptors come in this order
/// changed files and the lock of the held changes; for each view its directory and its stores;
/// and the file of each share that has no view.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Config {
    pub(crate) views: Vec<ViewConfig>,
    pub(crate) shares: Vec<ShareConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    /// Has the user's rules, the defaults, and both stores.
    Workspace,
    /// The workspace's outer git directory: has the defaults, and a store for held changes.
    Git,
    /// Shared as it is.
    Volume,
}

impl Role {
    /// The name of its store among a sandbox's held changes.
    pub(crate) fn store_name(self) -> Option<&'static Path> {
        match self {
            Self::Workspace => Some(Path::new("workspace")),
            Self::Git => Some(Path::new("git")),
            Self::Volume => None,
        }
    }
}

/// One directory of the host's, and its rules.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ViewConfig {
    pub(crate) role: Role,
    /// Absolute and canonical.
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    /// Whether anything at all may be written to the directory itself.
    pub(crate) writable: bool,
    pub(crate) rules: Vec<FileRule>,
    pub(crate) review: bool,
    pub(crate) followed: Vec<(OsString, Followed)>,
    pub(crate) git: Surroundings,
}

impl ViewConfig {
    pub(crate) fn rules(&self) -> crate::Result<PathRules> {
        if self.role == Role::Volume {
            return Ok(PathRules::default());
        }
        let mut rules = PathRules::new(&self.rules, self.review)?;
        for (path, what) in &self.followed {
            rules.follow(Path::new(path), *what);
        }
        Ok(rules)
    }
}

/// One entry of the server's root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ShareConfig {
    pub(crate) name: String,
    /// The view that it shows; none for a single file outside every view.
    pub(crate) view: Option<usize>,
    /// Where in that view it starts.
    #[serde(with = "raw_path")]
    pub(crate) prefix: PathBuf,
    pub(crate) readonly: bool,
}

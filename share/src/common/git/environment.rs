//! Facts from outside the workspace that affect git inside it. The supervisor collects them,
//! because the jailed file server cannot read outside the shared directories.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::common::disk::raw_path;

/// What the server needs to know in order to interpret git's files as the host's git would.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct GitEnvironment {
    #[serde(with = "raw_path")]
    pub(crate) workspace: PathBuf,
    pub(crate) outer: Option<OuterGitDir>,
    /// The user's home directory, which git substitutes for `~`.
    pub(crate) home: Option<OsString>,
    /// Relative values of `core.hooksPath` in configs outside the workspace.
    pub(crate) relative_hooks: Vec<OsString>,
    /// The full name of the branch that the workspace was on at the start.
    #[serde(default)]
    pub(crate) branch: Option<OsString>,
    /// The writable directories that the guest has at the same path as the host.
    #[serde(default)]
    pub(crate) mounted_in_place: Vec<OsString>,
}

/// The git directory of a workspace that is a linked worktree or a submodule. This directory is
/// outside the workspace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OuterGitDir {
    /// The directory that contains the objects.
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    /// The directory that contains the workspace's `HEAD` and index, relative to `path`.
    #[serde(rename = "own", with = "raw_path")]
    pub(crate) head_dir: PathBuf,
}

//! What the file server knows about git. It reads git's files itself, and runs nothing they name.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod config;
#[cfg(test)]
mod config_test;
mod follow;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
#[cfg(test)]
mod guard_test;
mod harmless;
mod index;
mod outer;
mod refs;
mod scratch;
mod syntax;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) use self::config::{Config, Edit};
pub(crate) use self::follow::Follower;
pub(crate) use self::harmless::is_harmless;
pub(crate) use self::index::{own_git_dir, tracked_paths, uses_reftable};
pub(crate) use self::outer::{Surroundings, survey};
pub(crate) use self::refs::{Refs, is_ref_name, loose_refs, object_id, packed_refs};
pub(crate) use self::scratch::Scratch;

/// A path as git stores it.
pub(crate) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The file whose existence keeps git from changing `path`.
pub(crate) fn lock_name(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".lock");
    name.into()
}

/// Where the content of a `.git` file leads.
pub(crate) fn pointer_target(text: &[u8]) -> Option<&Path> {
    Some(path_of(text.strip_prefix(b"gitdir: ")?.trim_ascii_end()))
}

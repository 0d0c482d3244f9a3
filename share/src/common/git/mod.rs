//! What the file server knows about git. It reads git's files itself, and runs nothing they name.

mod config;
#[cfg(test)]
mod config_test;
mod environment;
mod follow;
mod syntax;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) use self::config::{Config, Edit};
pub(crate) use self::environment::{Outer, Surroundings};
pub(crate) use self::follow::Follower;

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

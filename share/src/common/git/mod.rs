//! Reads git's files directly, without running git or any program that the files name.

mod config;
#[cfg(test)]
mod config_test;
mod environment;
mod follow;
mod index;
mod scripts;
pub(crate) mod sequence;
mod settings;
mod syntax;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) use self::config::{Config, Edit, Key};
pub(crate) use self::environment::{GitEnvironment, OuterGitDir};
pub(crate) use self::follow::ReferenceFollower;
pub(crate) use self::index::{IndexEntry, parse_index, staged_digest, take_u32};
pub use self::settings::GitSetting;

/// Converts the bytes of a path, as git stores them, to a `Path`.
pub(crate) fn path_from_bytes(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Returns the path of git's lock file for `path`. Git does not change `path` while that file
/// exists.
pub(crate) fn lock_path(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".lock");
    name.into()
}

/// Parses the content of a `.git` file (`gitdir: PATH`), and returns the path.
pub(crate) fn pointer_target(text: &[u8]) -> Option<&Path> {
    Some(path_from_bytes(
        text.strip_prefix(b"gitdir: ")?.trim_ascii_end(),
    ))
}

/// Parses the content of a `HEAD` file, and returns the full name of its branch. Returns `None` if
/// it is detached.
pub(crate) fn head_branch(text: &[u8]) -> Option<&Path> {
    Some(path_from_bytes(text.strip_prefix(b"ref:")?.trim_ascii()))
}

//! Reads a coding agent's files in the user's home, and follows no symlink that a guest could have
//! made.
//!
//! Dotfiles are often symlinks into a repository, and that repository may have been a workspace. A
//! guest there could have pointed a skill at `~/.ssh`, so that the next start copies the keys in.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::definition::{Definition, HomePath};
use crate::Dirs;
use crate::host_info::HostInfo;

/// The number of symlinks that Linux follows in one path.
const MAX_LINKS: usize = 40;

/// The user's home directory, as one recipe sees it.
pub(super) struct Home<'a> {
    dirs: &'a Dirs,
    /// Pairs of a path relative to the home, and the place to which the user's variables have moved
    /// it.
    moved: Vec<(PathBuf, PathBuf)>,
    /// The real directories that the starting sandbox can write. They are not recorded as shared yet.
    pub new_shares: Vec<PathBuf>,
}

impl<'a> Home<'a> {
    /// Looks up the recipe's `moved` paths in the host's variables.
    pub fn new(host: &'a HostInfo, definition: &Definition) -> Self {
        let moved = definition.moved.iter().filter_map(|(path, place)| {
            let (variable, rest) = place.split_once('/').unwrap_or((place, ""));
            let start = host.var_os(variable.strip_prefix('$')?)?;
            let start = std::path::absolute(start).ok()?;
            Some((path.relative().into(), start.join(rest)))
        });
        Self {
            dirs: &host.dirs,
            moved: moved.collect(),
            new_shares: Vec::new(),
        }
    }

    /// Returns where `path` is on the host.
    pub fn host_path(&self, path: &HomePath) -> PathBuf {
        let path = Path::new(path.relative());
        let mut moved = self.moved.iter();
        let moved = moved.find_map(|(from, to)| Some(to.join(path.strip_prefix(from).ok()?)));
        let path = moved.unwrap_or_else(|| self.dirs.home.join(path));
        path.components().collect()
    }

    /// Resolves every symlink in `path`. Fails at a symlink in a directory that is or was shared
    /// with a guest.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut remaining: VecDeque<OsString> = path.iter().map(Into::into).collect();
        let mut resolved = PathBuf::new();
        let mut links = 0;
        while let Some(name) = remaining.pop_front() {
            if name == ".." {
                resolved.pop();
                continue;
            }
            let next: PathBuf = resolved.join(name).components().collect();
            if !fs::symlink_metadata(&next)?.is_symlink() {
                resolved = next;
                continue;
            }

            // The link is read before the check, because a share is recorded before its guest can write.
            let target = fs::read_link(&next)?;
            let is_in_new_share = self.new_shares.iter().any(|dir| resolved.starts_with(dir));
            if is_in_new_share || self.dirs.was_ever_shared(&resolved) {
                return Err(io::Error::other(format!(
                    "{next:?} is a link that a guest could have made"
                )));
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(rustix::io::Errno::LOOP.into());
            }
            for name in target.iter().rev() {
                remaining.push_front(name.into());
            }
        }
        Ok(resolved)
    }

    /// Reads a regular file of up to `limit` bytes as UTF-8.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<String> {
        let path = self.resolve(path)?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        // A running guest could replace a directory with a symlink after the path was resolved.
        let resolve = ResolveFlags::NO_SYMLINKS;
        let file = File::from(openat2(CWD, path, flags, Mode::empty(), resolve)?);
        let bytes = crate::files::read_with_limit(crate::files::require_regular(file)?, limit)?;
        String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))
    }
}

//! Reads a coding agent's files in the user's home, and follows no symlink that a guest could have
//! made.
//!
//! Dotfiles are often symlinks into a repository, and that repository may have been shared with a
//! guest. That guest could have replaced one of the coding agent's files with a symlink to
//! `~/.ssh`, so that the next start copies the user's keys into a sandbox.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use belljar_supervisor::real_path;
use belljar_supervisor::spec::Volume;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::definition::{Definition, HomePath};
use crate::Dirs;
use crate::host_info::HostInfo;

/// The number of symlinks that Linux follows in one path.
const MAX_LINKS: usize = 40;

/// Finds and reads the files in the user's home that a recipe names. A recipe says how to install
/// and set up one coding agent.
pub(crate) struct Home<'a> {
    dirs: &'a Dirs,
    /// The paths that the user has relocated with a variable, as `CODEX_HOME` relocates `~/.codex`.
    /// Each pair is the usual path, relative to the home, and the absolute path that replaces it.
    moved: Vec<(PathBuf, PathBuf)>,
    /// The real directories that the starting sandbox will be able to write. `dirs` has no record
    /// of them yet, but their symlinks are refused too.
    pub new_shares: Vec<PathBuf>,
}

impl<'a> Home<'a> {
    /// Returns the home of `host`'s user, and works out which of the recipe's paths are relocated.
    ///
    /// Each entry of `definition.moved` gives a path's other place as `$VARIABLE/rest`. The entry
    /// is skipped if the host's variable is unset or empty.
    pub(super) fn new(host: &'a HostInfo, definition: &Definition) -> Self {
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

    /// Returns the home of `host`'s user with nothing relocated, for a sandbox with these shares.
    pub fn with_shares(host: &'a HostInfo, workspace: &Path, volumes: &[Volume]) -> Self {
        Self {
            dirs: &host.dirs,
            moved: Vec::new(),
            new_shares: writable_shares(workspace, volumes),
        }
    }

    /// Returns where `path` is on the host: in its relocated place if it has one, or else in the
    /// home.
    pub(super) fn host_path(&self, path: &HomePath) -> PathBuf {
        let path = Path::new(path.relative());
        let mut moved = self.moved.iter();
        let moved = moved.find_map(|(from, to)| Some(to.join(path.strip_prefix(from).ok()?)));
        let path = moved.unwrap_or_else(|| self.dirs.home.join(path));
        path.components().collect()
    }

    /// Resolves every symlink in `path`. Fails if the path does not exist, or at a symlink in a
    /// directory that is, was or is about to be writable by a guest.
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

            // The link must be read before the check. Another sandbox may be starting, and it
            // records a directory as shared before its guest can write there. So if this reads a
            // guest's link, the check below sees the record. In the other order, the guest could
            // replace the link after the check had passed.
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

    /// Like [`read_bytes`](Self::read_bytes), but also fails if the file is not UTF-8.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<String> {
        let bytes = self.read_bytes(path, limit)?;
        String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))
    }

    /// Reads a regular file. Fails if the file is over `limit` bytes, or if
    /// [`resolve`](Self::resolve) refuses its path.
    pub fn read_bytes(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let path = self.resolve(path)?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        // A running guest could replace a directory with a symlink after the path was resolved.
        let resolve = ResolveFlags::NO_SYMLINKS;
        let file = File::from(openat2(CWD, path, flags, Mode::empty(), resolve)?);
        crate::files::read_with_limit(crate::files::require_regular(file)?, limit)
    }
}

/// Returns the real paths of the shares that the guest can write.
pub(super) fn writable_shares(workspace: &Path, volumes: &[Volume]) -> Vec<PathBuf> {
    let mut paths = vec![workspace.to_owned()];
    for volume in volumes.iter().filter(|volume| !volume.readonly) {
        paths.push(real_path(&volume.source));
    }
    paths
}

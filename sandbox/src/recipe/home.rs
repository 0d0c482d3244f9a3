//! Reads the agent's files in the user's home, through the user's links but never a guest's.
//!
//! Dotfiles are often links into a repository, and that repository may have been a workspace. A guest
//! there could have pointed a skill at `~/.ssh`, for the next start to copy in.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::definition::{Definition, HomePath};
use crate::Dirs;
use crate::host_info::HostInfo;

/// As many as Linux follows in one path.
const MAX_LINKS: usize = 40;

pub(super) struct Home<'a> {
    dirs: &'a Dirs,
    /// Paths below the home, and where the user's variables have put them.
    moved: Vec<(PathBuf, PathBuf)>,
}

impl<'a> Home<'a> {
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
        }
    }

    pub fn on_host(&self, path: &HomePath) -> PathBuf {
        let path = Path::new(path.relative());
        let mut moved = self.moved.iter();
        let moved = moved.find_map(|(from, to)| Some(to.join(path.strip_prefix(from).ok()?)));
        let path = moved.unwrap_or_else(|| self.dirs.home.join(path));
        path.components().collect()
    }

    /// `path` with no link left in it.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut ahead: VecDeque<OsString> = path.iter().map(Into::into).collect();
        let (mut reached, mut links) = (PathBuf::new(), 0);
        while let Some(name) = ahead.pop_front() {
            if name == ".." {
                reached.pop();
                continue;
            }
            let next: PathBuf = reached.join(name).components().collect();
            if !fs::symlink_metadata(&next)?.is_symlink() {
                reached = next;
                continue;
            }
            // Read first: a share is recorded before its guest can write to it.
            let target = fs::read_link(&next)?;
            if self.dirs.was_ever_shared(&reached) {
                return Err(io::Error::other(format!(
                    "{next:?} is a link that a guest could have made"
                )));
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(rustix::io::Errno::LOOP.into());
            }
            for name in target.iter().rev() {
                ahead.push_front(name.into());
            }
        }
        Ok(reached)
    }

    /// The text of a regular file of up to `limit` bytes.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<String> {
        // A guest that runs now may swap a step for a link after it has been looked at.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let (path, resolve) = (self.resolve(path)?, ResolveFlags::NO_SYMLINKS);
        let file = File::from(openat2(CWD, path, flags, Mode::empty(), resolve)?);
        let bytes = crate::files::read_within(crate::files::regular(file)?, limit)?;
        String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))
    }
}

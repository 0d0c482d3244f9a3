//! Refuses the writes that would harm a checkout which the guest cannot see: to that checkout's own
//! files in the repository, and to the branch that it is on.
//!
//! `git gc` must still work. It locks every ref, rewrites every reflog through a lock file, and
//! moves loose refs into `packed-refs`. So those writes pass, as long as no branch changes its
//! value.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind};
use rustix::io::Errno;
use tracing::debug;

use super::ServedView;
use crate::common::disk::{MAX_PATH_BYTES, fail, parent};
use crate::common::git::{lock_path, path_from_bytes};
use crate::common::other_checkouts::OtherCheckouts;

/// How much of `packed-refs` is searched for a branch.
const MAX_PACKED_BYTES: u64 = 256 << 20;
/// The longest line of `packed-refs`: an object id, a space, a name and a newline.
const MAX_PACKED_LINE_BYTES: u64 = MAX_PATH_BYTES as u64 + 66;

/// What the guest is about to do to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change<'a> {
    /// Create it, or change its content or metadata.
    Write,
    /// Remove it, or rename it to something else.
    Remove,
    /// Rename this other path to it.
    ReplaceWith(&'a Path),
}

fn is_lock(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b".lock")
}

/// Returns whether `change` renames the lock file of `path` into place.
fn commits_lock(path: &Path, change: Change) -> bool {
    change == Change::ReplaceWith(&lock_path(path))
}

impl ServedView {
    /// Fails with `EROFS` if `change` to `path` would harm another checkout.
    pub(super) fn check_other_checkouts(&self, path: &Path, change: Change) -> io::Result<()> {
        if self.held.is_none() {
            return Ok(());
        }
        let is_allowed = match OtherCheckouts(self).owner(path) {
            Some(checkout) => self.is_maintenance(checkout, path, change),
            None => self.keeps_other_branches(path, change)?,
        };
        if is_allowed {
            return Ok(());
        }
        debug!(?path, ?change, "refusing to change another checkout");
        self.broker
            .report_other_checkout(&self.config.path.join(path));
        fail(Errno::ROFS)
    }

    /// Returns whether `git gc` makes `change` to `path`, which belongs to the other checkout whose
    /// `HEAD` is in the directory `checkout`.
    fn is_maintenance(&self, checkout: &Path, path: &Path, change: Change) -> bool {
        let relative = path.strip_prefix(checkout).unwrap_or(path);
        if relative.starts_with("reftable") {
            let list = checkout.join("reftable/tables.list");
            let tables = self.host.read_small_file(&list).unwrap_or_default();
            let mut tables = tables.split(|&byte| byte == b'\n').map(path_from_bytes);
            let is_in_use =
                path == list || tables.any(|name| relative.file_name() == name.file_name());
            return !is_in_use || (path == list && commits_lock(path, change));
        }
        if is_lock(path) {
            // Without this lock, a command stops before it has changed anything.
            return !path.ends_with("index.lock");
        }
        relative.starts_with("logs") && commits_lock(path, change)
    }

    /// Returns whether every branch of another checkout keeps its value and its reflog after
    /// `change` to `path`.
    fn keeps_other_branches(&self, path: &Path, change: Change) -> io::Result<bool> {
        if path.ends_with("packed-refs") {
            let git_dir = parent(path);
            for branch in self.other_branches(git_dir, path)? {
                // A loose ref takes precedence over a packed one.
                if self.host.stat(&git_dir.join(&branch))?.is_some() {
                    continue;
                }
                let new = match change {
                    Change::ReplaceWith(source) => self.packed_value(source, &branch)?,
                    Change::Write | Change::Remove => None,
                };
                if new != self.packed_value(path, &branch)? {
                    return Ok(false);
                }
            }
            return Ok(true);
        }

        let heads = parent(path).ancestors();
        let Some(heads) = heads.filter(|dir| dir.ends_with("refs/heads")).last() else {
            return Ok(true);
        };
        let top = parent(parent(heads));
        let branch = path.strip_prefix(top).unwrap_or(path);
        let is_log = top.ends_with("logs");
        let git_dir = if is_log { parent(top) } else { top };
        if is_lock(path)
            || !self
                .other_branches(git_dir, path)?
                .iter()
                .any(|b| b == branch)
        {
            return Ok(true);
        }
        if is_log {
            return Ok(commits_lock(path, change));
        }
        if change != Change::Remove {
            return Ok(false);
        }
        let packed = self.packed_value(&git_dir.join("packed-refs"), branch)?;
        let loose = self.host.read_small_file(path).unwrap_or_default();
        Ok(packed.is_some_and(|packed| packed == loose.trim_ascii_end()))
    }

    /// Returns the branches of the other checkouts of `git_dir`. Returns none unless `path` is in
    /// a git directory and writes to it reach the host, because a held ref never replaces the host's.
    fn other_branches(&self, git_dir: &Path, path: &Path) -> io::Result<Vec<PathBuf>> {
        let scope = self.rules.scope(path, Kind::File);
        let disposition = self.rules.decision(scope).disposition;
        if !scope.in_git_dir() || !matches!(disposition, Disposition::Share | Disposition::Mask) {
            return Ok(Vec::new());
        }
        OtherCheckouts(self).branches(git_dir)
    }

    /// Returns the object id of `branch` in the host's file `packed`, which has the format of
    /// `packed-refs`.
    fn packed_value(&self, packed: &Path, branch: &Path) -> io::Result<Option<Vec<u8>>> {
        if !self.host.stat(packed)?.is_some_and(|meta| meta.is_file()) {
            return Ok(None);
        }
        let ending = [b" ", branch.as_os_str().as_bytes(), b"\n"].concat();
        let mut lines = BufReader::new(self.host.open_regular(packed)?.take(MAX_PACKED_BYTES));
        let mut line = Vec::new();
        loop {
            line.clear();
            let mut limited = lines.by_ref().take(MAX_PACKED_LINE_BYTES);
            if limited.read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            if let Some(id) = line.strip_suffix(&*ending) {
                return Ok(Some(id.into()));
            }
        }
    }
}

//! Holds the files that git tracks under a name that is `local` by default, such as a vendored
//! `node_modules`. New entries beside them are held too. What is installed there stays local.
//!
//! Such a write never lands by itself. An earlier guest could write the index, the refs and the
//! objects, so nothing in a repository proves that the user tracks a file. A guest cannot give the
//! host a file under a local name, though, so an index entry counts only if the host has its file.
//!
//! Each index is read once: before the guest's first write, which could change it, or earlier if
//! the guest is about to read a store's copy of a file that may be tracked.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Kind, Scope};
use tracing::warn;

use super::ServedView;
use crate::common::disk::{Store, parent};
use crate::common::git::path_from_bytes;
use crate::common::survey::is_environment;

/// The memory limit for the paths that one checkout adds to the rules.
const MAX_PATH_BYTES: usize = 256 << 20;

/// The directories with a `.git` that the server has come across. The view's top is always one.
#[derive(Debug)]
pub(super) struct Checkouts {
    seen: HashSet<PathBuf>,
    unread: Vec<PathBuf>,
}

impl Default for Checkouts {
    fn default() -> Self {
        Self {
            seen: [PathBuf::new()].into(),
            unread: vec![PathBuf::new()],
        }
    }
}

impl ServedView {
    /// Notes `dir` if it is a checkout, unless the guest may have made it in this run.
    pub(super) fn note_checkout(&mut self, dir: &Path) {
        if !self.has_followed_all
            && matches!(self.host.stat(&dir.join(".git")), Ok(Some(_)))
            && self.checkouts.seen.insert(dir.into())
        {
            self.checkouts.unread.push(dir.into());
        }
    }

    /// Call this before the guest reads in `dir`. Finds the tracked files if that may change what
    /// the guest sees there.
    pub(crate) fn prepare_to_read(&mut self, dir: &Path) -> io::Result<()> {
        let (Some(held), Some(local)) = (&self.held, &self.local) else {
            return Ok(());
        };
        let has_copies = if self.has_followed_all {
            false
        } else if self.has_local_name(dir, Kind::Directory) {
            held.has_any_in(dir)? || (local.has_any_in(dir)? && self.host.has_dir(dir)?)
        } else {
            let mut names = held.tree.list(dir)?;
            names.extend(held.dir.list(&Store::whiteout_files_of(dir))?);
            let mut paths = names.iter().map(|name| dir.join(name));
            paths.any(|path| self.has_local_name(&path, Kind::Directory))
        };
        self.note_checkout(dir);
        if has_copies {
            self.find_tracked();
        }
        Ok(())
    }

    /// Reads the indexes that have not been read yet, and holds what they track.
    pub(crate) fn find_tracked(&mut self) {
        while let Some(checkout) = self.checkouts.unread.pop() {
            if !self.config.role.is_work_tree() {
                continue;
            }
            if checkout.as_os_str().is_empty()
                && let Err(error) = self.keep_holding()
            {
                warn!(%error, "cannot search the held changes for local names");
            }
            if let Err(error) = self.hold_tracked(&checkout) {
                warn!(%error, ?checkout, "cannot read git's index, so tracked files may be local");
            }
        }
    }

    fn has_local_name(&self, path: &Path, kind: Kind) -> bool {
        self.rules.scope(path, kind).has_local_name()
    }

    /// Goes on holding what an earlier run left held. The index no longer has a file whose deletion
    /// the guest has committed, and the host does not have a new one yet.
    fn keep_holding(&mut self) -> io::Result<()> {
        let mut paths = Vec::new();
        let mut bytes = 0;
        if let Some(held) = &self.held {
            paths.extend(held.all_whiteouts()?.into_iter().map(|it| it.path));
            held.tree.walk(Path::new(""), |path, meta| {
                if !meta.is_dir() && bytes < MAX_PATH_BYTES {
                    bytes += size_of::<PathBuf>() + path.as_os_str().len();
                    paths.push(path.to_owned());
                }
                Ok(true)
            })?;
        }
        self.hold(paths.into_iter().map(Ok))
    }

    fn hold_tracked(&mut self, checkout: &Path) -> io::Result<()> {
        let list = BufReader::new(self.broker.list_tracked(self.index, checkout)?);
        self.hold(list.split(0).map(|name| Ok(path_from_bytes(&name?).into())))
    }

    /// Holds those of `paths` that have a local name and that the host or the held store has.
    fn hold(&mut self, paths: impl Iterator<Item = io::Result<PathBuf>>) -> io::Result<()> {
        let mut dirs = Vec::new();
        let mut listed = HashSet::new();
        let mut bytes = 0;
        for path in paths {
            let path = path?;
            let dir = self.scope_of_dir(parent(&path), &mut dirs);
            let exists = || {
                let held = self.held.as_ref().map(|store| &store.tree);
                let mut roots = [&self.host].into_iter().chain(held);
                roots.any(|root| matches!(root.stat(&path), Ok(Some(_))))
            };
            // The entry may be a symlink or a submodule, which the names of directories match too.
            if !self.rules.step(dir, &path, Kind::Symlink).has_local_name() || !exists() {
                continue;
            }
            bytes += size_of::<PathBuf>() + path.as_os_str().len();
            if bytes > MAX_PATH_BYTES {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            self.rules.set_tracked(&path, Some(true));
            for (dir, scope) in dirs.iter().rev() {
                if !scope.has_local_name() || !listed.insert(dir.clone()) {
                    break;
                }
                self.rules.set_tracked(dir, Some(true));
                let mut names = self.host.list(dir).unwrap_or_default();
                if let Some(local) = &self.local {
                    names.extend(local.tree.list(dir).unwrap_or_default());
                }
                for name in names {
                    self.rules.keep_local(&dir.join(name));
                }
            }
        }
        Ok(())
    }

    /// Returns the scope of `dir`, after finding the environments on the way to it. `dirs` has the
    /// directories on the way to the last one, so that a sorted list visits each of them once.
    fn scope_of_dir(&mut self, dir: &Path, dirs: &mut Vec<(PathBuf, Scope)>) -> Scope {
        while dirs.pop_if(|(last, _)| !dir.starts_with(last)).is_some() {}
        let mut path: PathBuf = dir.iter().take(dirs.len()).collect();
        let mut scope = dirs.last().map_or_else(Scope::default, |(_, it)| *it);
        for name in dir.iter().skip(dirs.len()) {
            path.push(name);
            if !scope.has_local_name() && is_environment(&self.host, None, &path) {
                self.rules.set_environment(&path, true);
            }
            scope = self.rules.step(scope, &path, Kind::Directory);
            dirs.push((path.clone(), scope));
        }
        scope
    }

    /// Runs `rename`, which moves the shared directory `from` to `to`, so that the tracked files in
    /// it stay held.
    pub(super) fn carrying_tracked(
        &mut self,
        from: &Path,
        to: &Path,
        rename: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut moved = Vec::new();
        if !self.has_local_name(from, Kind::Directory) {
            for (relative, is_tracked) in self.rules.tracked_in(from) {
                let replaced = self
                    .rules
                    .set_tracked(&to.join(&relative), Some(is_tracked));
                moved.push((relative, replaced));
            }
        }
        let result = rename(self);
        for (relative, replaced) in moved {
            match result {
                Ok(()) => self.rules.set_tracked(&from.join(relative), None),
                Err(_) => self.rules.set_tracked(&to.join(relative), replaced),
            };
        }
        result
    }
}

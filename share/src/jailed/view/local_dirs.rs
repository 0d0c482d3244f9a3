//! Keeps environments and caches from getting in the way of ordinary work.
//!
//! Both are `local`: the guest's writes go to the local store, and never to the host. An
//! *environment* is a directory that a *marker* such as `pyvenv.cfg` makes local, so it becomes one,
//! moves and ends as the guest works. A *cache*, such as `__pycache__`, is local by its name.

use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind, Reason};
use tracing::debug;

use super::ServedView;
use crate::common::disk::{MAX_TEXT_BYTES, kind_of, parent};
use crate::common::survey::{is_environment, is_marker};
use crate::common::view::Layer;

/// The most entries that a tool makes in a new environment before it writes the marker.
const MAX_SCAFFOLD_ENTRIES: usize = 64;
/// The starts of the names of the files that venv, virtualenv and uv make before the marker.
const SCAFFOLD_FILES: [&str; 9] = [
    ".gitignore",
    "Activate",
    "CACHEDIR.TAG",
    "activate",
    "deactivate",
    "lib64",
    "pydoc",
    "pypy",
    "python",
];

impl ServedView {
    /// Call this after the guest has created `path`. If that is a marker in a new directory, moves
    /// the directory from the host to the local store. A directory that has other files stays
    /// shared, because they may be the guest's work.
    pub(crate) fn adopt_environment(&mut self, path: &Path) -> io::Result<()> {
        let dir = parent(path);
        if !path.file_name().is_some_and(is_marker)
            || dir.as_os_str().is_empty()
            || !self.has_room_to_follow()
            || self.disposition(path, Kind::Directory) != Disposition::Local
        {
            return Ok(());
        }
        let scaffold = match self.disposition(dir, Kind::Directory) {
            Disposition::Share => self.scaffold(dir)?,
            // Under `--review`, the directory is in the held store, and is shown with the rest.
            _ => None,
        };
        let Some(scaffold) = scaffold else {
            return Ok(());
        };

        debug!(?dir, "keeping a new environment in the sandbox");
        let store = self.store(Layer::Local)?;
        for (path, meta) in &scaffold {
            if meta.is_dir() {
                self.create_dirs_in_layer(Layer::Local, path)?;
            } else {
                self.take_space_for_copy(Layer::Local, path, meta, true)?;
                let copy = store.temp_file();
                copy.copy(&self.host, path, meta, true)?;
                copy.persist(&store.tree, path)?;
                self.copy_owner(Layer::Local, path, meta)?;
            }
        }
        for (path, meta) in scaffold.iter().rev() {
            self.host.remove(path, meta.is_dir())?;
        }
        self.host.remove(dir, true)?;
        self.rules.set_environment(dir, true);
        Ok(())
    }

    /// Returns the host's entries beneath `dir`, parents first, if a tool made them all in this run
    /// as the start of an environment.
    fn scaffold(&self, dir: &Path) -> io::Result<Option<Vec<(PathBuf, Metadata)>>> {
        let is_new = |meta: &Metadata| meta.ctime() >= self.started_at;
        let mut entries = Vec::new();
        let mut is_scaffold = self.host.stat(dir)?.is_some();
        self.host.walk(dir, |path, meta| {
            let name = path.file_name().unwrap_or_default().as_bytes();
            let is_usual = |start: &&str| name.starts_with(start.as_bytes());
            is_scaffold &= entries.len() < MAX_SCAFFOLD_ENTRIES
                && self.disposition(path, kind_of(meta)) == Disposition::Share
                && is_new(meta)
                && (meta.is_dir()
                    || (SCAFFOLD_FILES.iter().any(is_usual) && meta.len() <= MAX_TEXT_BYTES));
            if is_scaffold {
                entries.push((path.to_owned(), meta.clone()));
            }
            Ok(is_scaffold)
        })?;
        Ok(is_scaffold.then_some(entries))
    }

    /// Runs `rename`, which moves the directory `from` to `to`, so that the environments at and
    /// beneath `from` stay local.
    pub(super) fn carrying_environments<T>(
        &mut self,
        from: &Path,
        to: &Path,
        rename: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        for relative in self.rules.environments_in(from) {
            let moved: PathBuf = to.iter().chain(&relative).collect();
            // A directory of the host's must not become local.
            if self.has_room_to_follow() && self.host.stat(&moved)?.is_none() {
                self.rules.set_environment(&moved, true);
            }
        }
        let result = rename(self);
        self.forget_environments(from);
        self.forget_environments(to);
        result
    }

    /// Shares again the paths at and beneath `dir` that are no longer environments.
    pub(super) fn forget_environments(&mut self, dir: &Path) {
        for relative in self.rules.environments_in(dir) {
            let path: PathBuf = dir.iter().chain(&relative).collect();
            if !is_environment(&self.host, self.local.as_ref(), &path) {
                self.rules.set_environment(&path, false);
            }
        }
    }

    /// Call this before removing the shared directory `dir`, which looks empty to the
    /// guest. If only caches keep the directory on the host, deletes them. They would otherwise
    /// leave a directory for each Python package that the guest removes, and block its name.
    pub(super) fn remove_host_caches(&self, dir: &Path) -> io::Result<()> {
        let mut caches = Vec::new();
        let mut has_others = false;
        self.host.walk(dir, |path, meta| {
            let decision = self.rules.decision(self.rules.scope(path, kind_of(meta)));
            has_others |= decision.reason != Some(Reason::Cache);
            if !has_others {
                caches.push((path.to_owned(), meta.is_dir()));
            }
            Ok(!has_others)
        })?;
        if !has_others {
            for (path, is_dir) in caches.iter().rev() {
                self.host.remove(path, *is_dir)?;
            }
        }
        Ok(())
    }
}

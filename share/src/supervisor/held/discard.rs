//! `discard`: drops held changes, so that the guest sees the host's files again.

use std::io;
use std::path::{Path, PathBuf};

use super::commits::DELIVERED;
use super::scan::Tree;
use super::{Held, LOCK_PATIENCE, SHOWN, Selection, lock};
use crate::common::disk::parent;
use crate::error::Context;
use crate::{Error, Result};

impl Held {
    /// Drops what is held at and beneath `paths`, or all, and returns how many changes that were.
    /// `None` means that too much was held to count.
    pub fn discard(&mut self, paths: &[PathBuf]) -> Result<Option<usize>> {
        let _lock = lock(&self.folder, LOCK_PATIENCE)?;
        if self.is_interrupted()? {
            return Err(Error::Interrupted);
        }
        let all = match self.pending() {
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::FileTooLarge => None,
            all => Some(all?),
        };
        let selection = self.select(paths, all.as_ref())?;
        let chosen = all.map(|_| self.listed(&selection)).transpose()?;
        for tree in &self.trees {
            let dropped = tree.discard(&selection);
            dropped.context("update the held changes in", self.folder.path())?;
        }
        self.remove_staging()?;
        if selection.is_all() {
            self.folder.delete(SHOWN)?;
            self.folder.delete(DELIVERED)?;
        }
        Ok(chosen.map(|chosen| chosen.changes.len() + chosen.refs.len()))
    }
}

impl Tree {
    /// Marks go before files: a mark that is left alone would mean a deletion.
    pub(super) fn discard(&self, selection: &Selection) -> io::Result<()> {
        let store = self.store()?;
        if selection.has(&self.view.config.path) {
            return store.clear();
        }
        let is_chosen = |path: &Path| selection.has(&self.absolute(path));
        for mark in store
            .all_marks()?
            .iter()
            .filter(|mark| is_chosen(&mark.path))
        {
            store.unmark(&mark.path)?;
        }
        let chosen = selection.0.iter();
        for path in chosen.filter_map(|path| path.strip_prefix(&self.view.config.path).ok()) {
            store.tree.remove_all(path)?;
            // Directories that were removed along with it come back, and those made for it go.
            for dir in parent(path)
                .ancestors()
                .filter(|dir| dir.file_name().is_some())
            {
                match store.tree.stat(dir)? {
                    None => store.unmark(dir)?,
                    Some(meta) if meta.is_dir() && store.tree.list(dir)?.is_empty() => {
                        store.unmark(dir)?;
                        store.tree.remove(dir, true)?;
                    }
                    Some(_) => break,
                }
            }
        }
        Ok(())
    }
}

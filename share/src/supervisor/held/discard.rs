//! `discard`: drops held changes, so that the guest sees the host's files again.

use std::io;
use std::path::PathBuf;

use tracing::info;

use super::commits::DELIVERED;
use super::scan::Tree;
use super::{Held, LOCK_PATIENCE, SHOWN, Selection, lock};
use crate::common::disk::parent;
use crate::error::Context;
use crate::{Error, Result};

impl Held {
    /// Drops the held changes at and beneath `paths`, or all of them if `paths` is empty. Returns
    /// how many were dropped, or `None` if too many were held to count.
    pub fn discard(&mut self, paths: &[PathBuf]) -> Result<Option<usize>> {
        let _lock = lock(&self.folder, LOCK_PATIENCE)?;
        if self.is_interrupted()? {
            return Err(Error::Interrupted);
        }

        // Discarding must work even when too much is held to list.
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

        let count = chosen.map(|chosen| chosen.changes.len() + chosen.refs.len());
        info!(?count, "discarded held changes");
        Ok(count)
    }
}

impl Tree {
    /// Drops the selected changes from the store. Whiteouts go before files, because a whiteout
    /// without its file would mean a deletion.
    pub(super) fn discard(&self, selection: &Selection) -> io::Result<()> {
        let store = self.store()?;
        if selection.contains(&self.view.config.path) {
            return store.clear();
        }

        for mark in store.all_marks()? {
            if selection.contains(&self.absolute(&mark.path)) {
                store.unmark(&mark.path)?;
            }
        }
        let chosen = selection.0.iter();
        for path in chosen.filter_map(|path| path.strip_prefix(&self.view.config.path).ok()) {
            store.tree.remove_all(path)?;
            // Restore the parents that the guest deleted, and drop the parents that are now empty
            // in the store.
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

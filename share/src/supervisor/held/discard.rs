//! `discard`: drops held changes, so that the guest sees the host's files again.
//!
//! Held changes are the guest's writes that were kept in a *store* instead of the host's files.
//! There, a *whiteout* hides each host entry that the guest replaced or deleted.

use std::io;
use std::path::PathBuf;

use tracing::info;

use super::commits::IMPORTED_REFS_FILE;
use super::scan::HeldTree;
use super::{Held, LOCK_TIMEOUT, SHOWN_FILE, Selection, lock};
use crate::common::disk::parent;
use crate::common::journal::CheckpointKind;
use crate::error::Context;
use crate::{Error, Result};

impl Held {
    /// Drops the held changes at and beneath `paths`, or all of them if `paths` is empty. Returns
    /// how many were dropped, or `None` if too many were held to count. Waits up to a minute for
    /// the lock, and then blocks the guest's writes until it returns. Fails if nothing is held at
    /// one of `paths`, or if an interrupted `apply` must be finished first.
    pub fn discard(&mut self, paths: &[PathBuf]) -> Result<Option<usize>> {
        let _lock = lock(&self.held_dir, LOCK_TIMEOUT)?;
        if self.is_interrupted()? {
            return Err(Error::Interrupted);
        }

        // Discarding must work even when too much is held to list.
        let all = match self.pending() {
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::FileTooLarge => None,
            all => Some(all?),
        };
        let selection = self.select(paths, all.as_ref())?;
        let selected = all.map(|_| self.pending_in(&selection)).transpose()?;

        let _recording = self.record(CheckpointKind::BeforeDiscard)?;
        for tree in &self.trees {
            let dropped = tree.discard(&selection);
            dropped.context("update the held changes in", self.held_dir.path())?;
        }
        self.remove_staging()?;
        if selection.is_all() {
            self.held_dir.clear_local_stores()?;
            self.held_dir.delete(SHOWN_FILE)?;
            self.held_dir.delete(IMPORTED_REFS_FILE)?;
        }

        let count = selected.map(|selected| selected.changes.len() + selected.refs.len());
        info!(?count, "discarded held changes");
        Ok(count)
    }
}

impl HeldTree {
    /// Drops the selected changes from the store. Also undoes the guest's deletion of their parent
    /// directories. Whiteouts go before files: after a crash in between, a whiteout without its
    /// file would look like a deletion by the guest.
    pub(super) fn discard(&self, selection: &Selection) -> io::Result<()> {
        let store = self.store()?;
        if selection.contains(&self.view.config.path) {
            return store.clear();
        }

        for whiteout in store.all_whiteouts()? {
            if selection.contains(&self.absolute(&whiteout.path)) {
                store.remove_whiteout(&whiteout.path)?;
            }
        }
        let selected = selection.0.iter();
        for path in selected.filter_map(|path| path.strip_prefix(&self.view.config.path).ok()) {
            store.tree.remove_all(path)?;
            // Restore the parents that the guest deleted, and drop the parents that are now empty
            // in the store.
            for dir in parent(path)
                .ancestors()
                .filter(|dir| dir.file_name().is_some())
            {
                match store.tree.stat(dir)? {
                    None => store.remove_whiteout(dir)?,
                    Some(meta) if meta.is_dir() && store.tree.list(dir)?.is_empty() => {
                        store.remove_whiteout(dir)?;
                        store.tree.remove(dir, true)?;
                    }
                    Some(_) => break,
                }
            }
        }
        Ok(())
    }
}

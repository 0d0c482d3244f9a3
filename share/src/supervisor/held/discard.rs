//! `discard`: drops held changes, so that the guest sees the host's files again.
//!
//! Held changes are the guest's writes that were kept in a *store* instead of the host's files.
//! There, a *whiteout* hides each host entry that the guest replaced or deleted.

use std::io;
use std::path::PathBuf;

use tracing::info;

use super::commits::IMPORTED_REFS_FILE;
use super::restore::Restored;
use super::scan::{HeldTree, Record};
use super::{Held, LOCK_TIMEOUT, SHOWN_FILE, Selection, lock};
use crate::common::disk::{MovedFiles, parent};
use crate::common::journal::CheckpointKind;
use crate::error::Context;
use crate::{Error, Result};

/// What a `discard` did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Discarded {
    /// How many changes were dropped. `None` if too many were held to count.
    pub count: Option<usize>,
    /// The host's files that the guest had moved into those changes.
    pub restored: Vec<Restored>,
}

impl Held {
    /// Drops the held changes at and beneath `paths`, or all of them if `paths` is empty, and gives
    /// back the host's files that the guest had moved there. Waits up to a minute for
    /// the lock, and then blocks the guest's writes until it returns. Fails if nothing is held at
    /// one of `paths`, or if an interrupted `apply` must be finished first.
    pub fn discard(&mut self, paths: &[PathBuf]) -> Result<Discarded> {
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
        let restored = self.restore_moved(&selection)?;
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
        Ok(Discarded { count, restored })
    }

    /// Leaves the shared directories in order before the sandbox is removed. Takes back an
    /// interrupted `apply`, deletes its temporary files, and gives back the host's files that the
    /// guest had moved into changes that are still held.
    pub fn abandon(&mut self) -> Result<()> {
        let _lock = lock(&self.held_dir, LOCK_TIMEOUT)?;
        let mut has_moved = false;
        for tree in &self.trees {
            let moved = tree.store().and_then(|store| MovedFiles(store).list());
            has_moved |= !moved.context("read", self.held_dir.path())?.is_empty();
        }
        // Most removals change nothing, and must not need room for a journal.
        let _recording = if has_moved || self.is_interrupted()? {
            self.record(CheckpointKind::BeforeDiscard)?
        } else {
            None
        };
        self.abandon_apply()?;

        // If nothing is held, the guest has itself deleted what it moved, or has moved it out again.
        if has_moved && !self.pending().is_ok_and(|pending| pending.is_empty()) {
            let restored = self.restore_moved(&Selection(Vec::new()))?;
            info!(count = restored.len(), "gave back moved files");
        }
        Ok(())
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
                let record = self.records.binary_search_by(|it| (*it.path).cmp(dir));
                let record = record.ok().and_then(|index| self.records.get(index));
                match store.tree.stat(dir)? {
                    Some(_) if record.is_some_and(Record::is_directory_mode) => break,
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

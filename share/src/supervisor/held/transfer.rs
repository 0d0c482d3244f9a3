//! Transfers the changes that one run left held to the next run in the same workspace.
//!
//! Held changes are the guest's writes that wait in a *store* for `belljar apply`. There, a
//! *whiteout* hides each host entry that the guest replaced or deleted.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::{debug, info};

use super::scan::{HeldTree, Record};
use super::{Held, HeldDir, SHOWN_FILE, lock};
use crate::common::disk::{MovedFiles, SAFE_MODE, Store, Version, parent};
use crate::error::Context;
use crate::supervisor::journal::pass_on_held_changes;
use crate::{Error, Result};

/// Held changes that have been copied to a sandbox that is starting. The old sandbox keeps them
/// until [`confirm`](Self::confirm) is called, so a failed start loses nothing. The old sandbox's
/// changes stay locked until this value is dropped.
#[derive(Debug)]
#[must_use]
pub struct Transfer {
    from: Held,
    /// The new sandbox's held directory.
    to: PathBuf,
    /// The number of changes.
    pub count: usize,
    _lock: std::sync::Arc<File>,
}

impl Transfer {
    /// Drops the changes from the old sandbox.
    pub fn confirm(self) -> Result<()> {
        let Held {
            held_dir,
            trees,
            journal,
            ..
        } = &self.from;
        if let Some(journal) = journal {
            pass_on_held_changes(&journal.journals_dir, held_dir.path(), &self.to)?;
        }
        for tree in trees {
            let cleared = tree.store().and_then(|store| {
                store.clear()?;
                MovedFiles(store).clear()
            });
            cleared.context("move held changes from", held_dir.path())?;
        }
        held_dir.delete(SHOWN_FILE)
    }
}

impl Held {
    /// Copies these changes into `held_dir`, which is created if it is missing. That directory
    /// belongs to a sandbox that is about to start in the same workspace. This sandbox must have
    /// ended.
    ///
    /// Returns `None` and copies nothing if this sandbox has no changes, ran with `--review` or
    /// holds changes to git refs, if an `apply` is running or was interrupted, or if the other
    /// sandbox has changed one of the same files.
    #[doc(hidden)]
    pub fn transfer_to(mut self, held_dir: &Path) -> Result<Option<Transfer>> {
        let lock = match lock(&self.held_dir, Duration::ZERO) {
            Err(Error::Busy { .. }) => {
                debug!("not transferring held changes, because they are locked");
                return Ok(None);
            }
            other => other?,
        };
        let pending = self.pending()?;
        if self.is_review() || pending.is_empty() || pending.interrupted || !pending.refs.is_empty()
        {
            return Ok(None);
        }

        let mut transfers = Vec::new();
        let trees = self
            .trees
            .iter()
            .filter(|t| t.records.iter().any(|r| r.differs));
        let views: Vec<_> = trees.clone().map(|tree| tree.view.config.clone()).collect();
        let destination = HeldDir::open_or_create(held_dir, &views)?;
        for tree in trees {
            // Every view that can hold a change has a store.
            let Some(store) = destination.open_store(tree.view.config.role)? else {
                continue;
            };
            if tree.overlaps(&store).context("read", held_dir)? {
                debug!("not transferring held changes, because both sandboxes changed a file");
                return Ok(None);
            }
            transfers.push((tree, store));
        }

        for (tree, store) in &transfers {
            tree.link_into(store)
                .context("move held changes to", held_dir)?;
        }
        info!(
            count = pending.changes.len(),
            "copied held changes from an earlier run"
        );
        Ok(Some(Transfer {
            count: pending.changes.len(),
            from: self,
            to: held_dir.into(),
            _lock: lock,
        }))
    }
}

impl HeldTree {
    /// Returns the records to transfer: the changes, and all directories. An unchanged copy of a
    /// file is left out, because it would hide the host's later edits.
    fn records_to_transfer(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|r| r.differs || r.is_dir())
    }

    /// Returns whether `other` has an entry or a whiteout at a path that would be transferred. A
    /// directory that is in both stores does not count.
    fn overlaps(&self, other: &Store) -> io::Result<bool> {
        for record in self.records_to_transfer() {
            let ours_is_dir = record.held.as_ref().is_some_and(Version::is_dir);
            let overlaps = match other.tree.stat(&record.path)? {
                Some(theirs) => !(ours_is_dir && theirs.is_dir()),
                None => other.has_whiteout(&record.path)?,
            };
            if overlaps {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Hard-links the files into `other`, and copies their whiteouts. This store keeps everything
    /// until it is cleared, so a crash loses nothing.
    fn link_into(&self, other: &Store) -> io::Result<()> {
        let store = self.store()?;
        MovedFiles(store).link_into(other)?;
        let mut modes = Vec::new();
        for Record { path, .. } in self.records_to_transfer() {
            if let Some(meta) = store.tree.stat(path)? {
                let parents: Vec<_> = parent(path).ancestors().collect();
                for dir in parents.into_iter().rev() {
                    if dir.file_name().is_some() {
                        other.tree.ensure_dir(dir)?;
                    }
                }
                if meta.is_dir() {
                    other.tree.ensure_dir(path)?;
                    modes.push((path, meta.mode() & SAFE_MODE));
                } else {
                    store.tree.link_to(path, &other.tree, path)?;
                }
            }
            if let Some(whiteout) = store.whiteout(path) {
                other
                    .prepare_whiteout(path, whiteout.base, &whiteout.text)?
                    .commit()?;
            }
        }
        // The modes come last, because they may forbid adding entries.
        for (path, mode) in modes.into_iter().rev() {
            other.tree.set_mode(path, mode)?;
        }
        Ok(())
    }
}

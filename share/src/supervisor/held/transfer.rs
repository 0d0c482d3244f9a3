//! Passes what one run left held on to the next run in the same directory.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::scan::{Record, Tree};
use super::{Folder, Held, SHOWN, lock};
use crate::common::disk::{SAFE_MODE, Store, Version, parent};
use crate::error::Context;
use crate::{Error, Result};

/// Changes that two sandboxes have, while the second starts. If it fails to, the first keeps them.
#[derive(Debug)]
#[must_use]
pub struct Passed {
    from: Held,
    /// How many changes they are.
    pub count: usize,
    _lock: File,
}

impl Passed {
    /// Drops them from the first sandbox.
    pub fn confirm(self) -> Result<()> {
        let Held { folder, trees } = &self.from;
        for tree in trees {
            let cleared = tree.store().and_then(Store::clear);
            cleared.context("move held changes from", folder.path())?;
        }
        folder.delete(SHOWN)
    }
}

impl Held {
    /// Copies these changes into `held_dir`, of a sandbox that is about to start in the same
    /// workspace. This sandbox must have ended.
    ///
    /// Nothing is passed if it was under review, if an `apply` runs or was cut short, or if the
    /// other sandbox has a change of its own to one of the same files.
    #[doc(hidden)]
    pub fn pass_to(mut self, held_dir: &Path) -> Result<Option<Passed>> {
        let lock = match lock(&self.folder, Duration::ZERO) {
            Err(Error::Busy { .. }) => return Ok(None),
            other => other?,
        };
        let pending = self.pending()?;
        if self.is_review() || pending.is_empty() || pending.interrupted || !pending.refs.is_empty()
        {
            return Ok(None);
        }
        let mut moves = Vec::new();
        let trees = self
            .trees
            .iter()
            .filter(|t| t.records.iter().any(|r| r.differs));
        let views: Vec<_> = trees.clone().map(|tree| tree.view.config.clone()).collect();
        let heir = Folder::create(held_dir, &views)?;
        for tree in trees {
            let Some(store) = heir.store(tree.view.config.role)? else {
                continue;
            };
            if tree.overlaps(&store).context("read", held_dir)? {
                return Ok(None);
            }
            moves.push((tree, store));
        }
        for (tree, store) in &moves {
            tree.link_into(store)
                .context("move held changes to", held_dir)?;
        }
        Ok(Some(Passed {
            count: pending.changes.len(),
            from: self,
            _lock: lock,
        }))
    }
}

impl Tree {
    /// A copy that changes nothing stays behind, or it would hide the host's later edits.
    fn heritable(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|r| r.differs || r.is_dir())
    }

    fn overlaps(&self, other: &Store) -> io::Result<bool> {
        for record in self.heritable() {
            let ours_is_dir = record.held.as_ref().is_some_and(Version::is_dir);
            let overlaps = match other.tree.stat(&record.path)? {
                Some(theirs) => !(ours_is_dir && theirs.is_dir()),
                None => other.is_marked(&record.path)?,
            };
            if overlaps {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Until this store is cleared both have everything, so a crash loses nothing.
    fn link_into(&self, other: &Store) -> io::Result<()> {
        let store = self.store()?;
        for Record { path, .. } in self.heritable() {
            if let Some(meta) = store.tree.stat(path)? {
                let way: Vec<_> = parent(path).ancestors().collect();
                let mut named = way
                    .into_iter()
                    .rev()
                    .filter(|dir| dir.file_name().is_some());
                named.try_for_each(|dir| other.tree.ensure_dir(dir))?;
                if meta.is_dir() {
                    other.tree.ensure_dir(path)?;
                    other.tree.set_mode(path, meta.mode() & SAFE_MODE)?;
                } else {
                    store.tree.link_to(path, &other.tree, path)?;
                }
            }
            if let Some(mark) = store.mark(path) {
                other.mark_as(path, mark.base, &mark.text)?.set()?;
            }
        }
        Ok(())
    }
}

//! Passes what one run left held on to the next run in the same directory.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::scan::{Record, Tree};
use super::{Folder, Held, SHOWN, lock};
use crate::Result;
use crate::disk::{SAFE_MODE, Store, Version, parent};
use crate::error::Context;

impl Held {
    /// Moves these changes into `held_dir`, of a sandbox that is about to start in the same
    /// workspace, and returns how many they were. This sandbox must have ended.
    ///
    /// Nothing moves if it was under review, if an `apply` was cut short, or if the other sandbox
    /// has a change of its own to one of the same files.
    pub fn pass_to(&mut self, held_dir: &Path) -> Result<usize> {
        let _lock = lock(&self.folder)?;
        let pending = self.pending()?;
        if self.is_review() || pending.is_empty() || pending.interrupted || !pending.refs.is_empty()
        {
            return Ok(0);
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
                return Ok(0);
            }
            moves.push((tree, store));
        }
        for (tree, store) in &moves {
            tree.link_into(store)
                .context("move held changes to", held_dir)?;
        }
        for (tree, _) in &moves {
            let cleared = tree.store().and_then(Store::clear);
            cleared.context("move held changes from", self.folder.path())?;
        }
        self.folder.delete(SHOWN)?;
        Ok(pending.changes.len())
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

//! Joins the held changes to their sandbox's journal, so that `apply` and `discard` can be undone,
//! and lets `undo` lock them.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::apply::PLAN_FILE;
use super::commits::IMPORTED_REFS_FILE;
use super::{Held, HeldDir, LOCK_TIMEOUT, lock};
use crate::common::journal::CheckpointKind;
use crate::error::Context;
use crate::supervisor::journal::{JournalDir, JournalSpec, Recording};
use crate::{Error, Result};

impl Held {
    /// Says where the sandbox's journal is. Without this, nothing is recorded there, and the summary
    /// has only the held changes.
    #[doc(hidden)]
    pub fn with_journal(self, journal: JournalSpec) -> Self {
        Self {
            journal: Some(journal),
            ..self
        }
    }

    /// Records the changes to the host's files and to the stores, until the result is dropped. The
    /// first change makes a checkpoint of this `kind`. The caller must have taken the lock.
    pub(super) fn record(&mut self, kind: CheckpointKind) -> Result<Option<Recording>> {
        let views = self.trees.iter_mut().map(|tree| &mut tree.view).collect();
        let record = |spec| JournalDir::record_views(spec, self.held_dir.path(), views, kind);
        self.journal.as_ref().map(record).transpose()
    }
}

/// A held directory, locked against the guest's writes and against other commands.
pub(crate) struct LockedHeldDir {
    dir: HeldDir,
    _lock: Arc<File>,
}

impl LockedHeldDir {
    /// Waits up to a minute for the lock.
    pub(crate) fn lock(path: &Path) -> Result<Self> {
        let dir = HeldDir::open(path).context("open", path)?;
        Ok(Self {
            _lock: lock(&dir, LOCK_TIMEOUT)?,
            dir,
        })
    }

    /// Fails if an `apply` has to be finished first.
    pub(crate) fn check_not_interrupted(&self) -> Result<()> {
        let plan = self.dir.root.stat(Path::new(PLAN_FILE));
        match plan.context("read", self.dir.path())? {
            Some(_) => Err(Error::Interrupted),
            None => Ok(()),
        }
    }

    /// Makes the guest's refs count as held again, even if an `apply` has imported them.
    pub(crate) fn forget_imported_refs(&self) -> Result<()> {
        self.dir.delete(IMPORTED_REFS_FILE)
    }
}

//! `undo`, `history`, `checkpoint` and `diff --all`: the commands that act on a sandbox's journal.
//! `common/journal/` explains what a journal records.
//!
//! An `undo` goes like this:
//!
//! 1. It locks the held changes, which blocks the guest's writes, and reads the journal.
//! 2. It compares each recorded path with what the path had at the checkpoint (`plan`), and chooses
//!    where each file is to come from (`files`). It stops if the host has changed one of them.
//! 3. It makes every new entry under a temporary name, and then renames and removes (`run`).
//!
//! Step 3 is itself recorded, after a checkpoint of its own. So an `undo` needs no saved plan: after
//! a crash the next one plans again from what it finds, and a rollback is an `undo` to that
//! checkpoint.

mod attributes;
mod databases;
mod files;
mod git;
#[cfg(test)]
mod git_test;
mod history;
mod landed;
mod leftovers;
#[cfg(test)]
mod model_test;
mod plan;
mod restore;
mod run;
mod take_back;
mod target;
#[cfg(test)]
mod undo_test;

use std::cmp::Reverse;
use std::fs::File;
use std::path::Path;
use std::time::SystemTime;

use rustix::io::Errno;
use tracing::warn;

pub use self::history::{Checkpoint, Counts, HostVersion, Run};
pub use self::landed::{LandedChange, LandedChanges};
pub use self::take_back::{UndoOptions, Undone};
use crate::common::journal::CheckpointKind;
use crate::error::Context;
use crate::supervisor::held::LockedHeldDir;
use crate::supervisor::journal::{
    self, Expired, Expiry, JournalDir, Reader, last_changed_run, read_checkpoint,
};
use crate::{Error, Result};

const MAX_LABEL_CHARS: usize = 100;

/// The record of what one sandbox's guest has replaced in its shared directories. The sandbox may
/// be running, or may have been removed.
#[derive(Debug)]
pub struct Journal {
    dir: JournalDir,
}

/// Keeps the guest and other commands from changing a journal and its trees.
struct Locks {
    /// `None` once the sandbox has been removed.
    held: Option<LockedHeldDir>,
    journal: File,
}

impl Journal {
    /// Opens the journal of the sandbox whose held changes are in `held_dir`. Returns `None` if the
    /// sandbox has changed nothing, or keeps no journal.
    #[doc(hidden)]
    pub fn of_sandbox(journals_dir: &Path, held_dir: &Path) -> Result<Option<Self>> {
        Ok(JournalDir::of_sandbox(journals_dir, held_dir)?.map(|dir| Self { dir }))
    }

    /// Opens every journal in `journals_dir`, that of the latest start first. Also returns the
    /// errors of those that cannot be opened.
    #[doc(hidden)]
    pub fn list(journals_dir: &Path) -> Result<(Vec<Self>, Vec<Error>)> {
        let mut journals = Vec::new();
        let mut errors = Vec::new();
        for path in JournalDir::list(journals_dir)? {
            match JournalDir::open(&path) {
                Ok(dir) => journals.extend(dir.map(|dir| Self { dir })),
                Err(error) => errors.push(error),
            }
        }
        journals.sort_by_cached_key(|journal| Reverse(journal.last_start()));
        Ok((journals, errors))
    }

    /// Returns the one of `journals` that has the latest run which changed anything, and when that
    /// started. They must be in the order of [`list`](Self::list).
    #[doc(hidden)]
    pub fn with_latest_changes(
        journals: impl IntoIterator<Item = Self>,
    ) -> Result<Option<(Self, SystemTime)>> {
        let mut best: Option<(i64, Self)> = None;
        for journal in journals {
            if best
                .as_ref()
                .is_some_and(|(time, _)| journal.last_start() < *time)
            {
                break;
            }
            let reader = Reader::new(&journal.dir)?;
            let start =
                last_changed_run(&reader).and_then(|start| reader.timeline.checkpoints.get(&start));
            if let Some(started) = start.map(|start| start.time)
                && best.as_ref().is_none_or(|(time, _)| started > *time)
            {
                best = Some((started, journal));
            }
        }
        Ok(best.map(|(time, journal)| (journal, history::system_time(0, time))))
    }

    /// Drops what `expiry` says from the journals in `journals_dir`.
    #[doc(hidden)]
    pub fn expire(journals_dir: &Path, expiry: &Expiry) -> Result<Vec<Expired>> {
        journal::expire(journals_dir, expiry)
    }

    /// Returns when the sandbox last started, in nanoseconds since 1970. If that record has expired
    /// or is damaged, returns the time of the earliest checkpoint that is left, or 0.
    fn last_start(&self) -> i64 {
        let numbers = self.dir.checkpoints().unwrap_or_default();
        let mut time = 0;
        for checkpoint in numbers
            .into_iter()
            .rev()
            .filter_map(|it| read_checkpoint(&self.dir, it))
        {
            time = checkpoint.time;
            if checkpoint.kind == CheckpointKind::Start {
                break;
            }
        }
        time
    }

    /// Returns the sandbox's name. A later sandbox may have the same.
    pub fn sandbox(&self) -> &str {
        &self.dir.manifest.sandbox
    }

    /// Returns a name that no other journal has: the sandbox's, with a random suffix.
    pub fn id(&self) -> String {
        self.dir.id()
    }

    /// Returns the journal's directory.
    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Returns the sandbox's workspace, if it had one.
    pub fn workspace(&self) -> Option<&Path> {
        self.dir.manifest.workspace()
    }

    /// Returns whether the sandbox is running.
    pub fn is_running(&self) -> Result<bool> {
        self.dir.is_running()
    }

    /// Returns the space that the journal takes on disk.
    pub fn size(&self) -> Result<u64> {
        self.dir.size()
    }

    /// Deletes the journal, after which nothing in it can be undone. Returns `None`, and deletes
    /// nothing, if the sandbox is running or a command is using the journal.
    pub fn remove(self) -> Result<Option<Expired>> {
        if self.is_running()? {
            return Ok(None);
        }
        journal::drop_older_than(&self.dir, SystemTime::now() + Expiry::default().max_age)
    }

    /// Makes a checkpoint, and returns its number. [`UndoOptions::to`] can name it by `label`.
    pub fn checkpoint(&mut self, label: Option<&str>) -> Result<u32> {
        if let Some(label) = label
            && (label.is_empty()
                || label.chars().count() > MAX_LABEL_CHARS
                || label.chars().any(char::is_control)
                || target::is_reserved(label))
        {
            return Err(Error::BadLabel {
                label: label.into(),
            });
        }
        let locks = self.lock()?;
        let label = label.map(String::from);
        let recording = self
            .dir
            .record(locks.journal, CheckpointKind::Manual, label)?;
        let number = recording.recorder.make_checkpoint();
        number.context("write to", self.dir.path())
    }

    /// Takes the locks, in the same order as `apply` does.
    fn lock(&mut self) -> Result<Locks> {
        loop {
            let held_dir = self.dir.held_dir()?.map(Path::to_owned);
            let held = held_dir.as_deref().map(LockedHeldDir::lock).transpose()?;
            let journal = self.dir.lock()?.ok_or(Errno::NOENT);
            let journal = journal.context("open", self.dir.path())?;
            if self.dir.held_dir()? == held_dir.as_deref() {
                return Ok(Locks { held, journal });
            }
            warn!("another run has just taken over the held changes; locking them there");
        }
    }
}

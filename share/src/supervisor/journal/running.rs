//! The supervisor's side of a running sandbox's journal.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;
use tracing::{debug, warn};

use super::dir::{JournalDir, JournalSpec, SegmentId};
use super::manifest::Tree;
use super::thin::{Pressure, thin};
use crate::Result;
use crate::common::disk::fail;
use crate::common::journal::{CheckpointKind, FileTree, JournalConfig};
use crate::common::view::View;
use crate::error::Context;

/// The limit on a journal's logs together, which `undo` reads into memory. It is about ten million
/// records.
pub(super) const MAX_LOG_BYTES: u64 = 2 << 30;

/// Keeps a journal from expiring while its sandbox runs, and thins it on the file server's request.
#[derive(Debug)]
pub(crate) struct RunningJournal {
    journal: JournalDir,
    _running: File,
    /// The size of the logs when thinning last freed nothing. It is not tried again until then.
    exhausted_at: AtomicU64,
}

impl RunningJournal {
    /// Opens or creates the journal, and makes the start's checkpoint. `files` has the share and
    /// the real path of each writable single-file volume. Also returns what the file server needs:
    /// its configuration, and the directory that it may write.
    pub(crate) fn start(
        spec: &JournalSpec,
        held_dir: &Path,
        views: &[View],
        files: &[(usize, PathBuf)],
    ) -> Result<(Self, JournalConfig, OwnedFd)> {
        let (mut journal, lock) = JournalDir::open_or_create(spec, held_dir)?;
        let running = journal.mark_running()?;
        let views = journal.add_views(views, held_dir)?;
        let files = files.iter().map(|(share, path)| {
            let tree = Tree::of_file(path);
            FileTree {
                share: *share,
                name: tree.only.clone(),
                tree: journal.manifest.add(tree),
            }
        });
        let files = files.collect();
        journal.save_manifest()?;

        let recording = if spec.is_for_copy && !journal.checkpoints()?.is_empty() {
            journal.record(lock, CheckpointKind::Manual, Some("before a copy".into()))?
        } else {
            journal.record(lock, CheckpointKind::Start, None)?
        };
        let checkpoint = recording.recorder.make_checkpoint();
        let config = JournalConfig {
            checkpoint: checkpoint.context("write to", journal.path())?,
            views,
            files,
        };
        let guest_dir = journal
            .open_guest_dir()
            .and_then(|dir| dir.as_fd().try_clone_to_owned());
        let guest_dir = guest_dir.context("open", journal.path())?;
        let running = Self {
            journal,
            _running: running,
            exhausted_at: AtomicU64::new(u64::MAX),
        };
        Ok((running, config, guest_dir))
    }

    fn log_bytes(&self) -> Result<u64> {
        let segments = self
            .journal
            .checkpoints()?
            .into_iter()
            .flat_map(SegmentId::both);
        let logs = segments.filter_map(|segment| self.journal.root.stat(&segment.log()).ok()?);
        Ok(logs.map(|meta| meta.len()).sum())
    }

    /// Thins the journal after it has grown. Fails with `ENOSPC` if its logs are still too large.
    pub(crate) fn thin_after_growth(&self) -> io::Result<()> {
        self.thin(Pressure::Routine);
        match self.log_bytes() {
            Ok(bytes) if bytes > MAX_LOG_BYTES => fail(Errno::NOSPC),
            Ok(_) => Ok(()),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    /// Thins the journal because the file system of `file` is short of space. Returns whether that
    /// freed anything there.
    pub(crate) fn make_room(&self, file: &File) -> bool {
        let own = self.journal.root.stat(Path::new("")).ok().flatten();
        if own.map(|meta| meta.dev()) != file.metadata().ok().map(|meta| meta.dev()) {
            return false;
        }
        let log_bytes = self.log_bytes().unwrap_or(0);
        if self.exhausted_at.load(Relaxed) == log_bytes {
            return false;
        }
        let has_freed = self.thin(Pressure::Shortage) > 0;
        if !has_freed {
            self.exhausted_at
                .store(self.log_bytes().unwrap_or(0), Relaxed);
        }
        has_freed
    }

    fn thin(&self, pressure: Pressure) -> u64 {
        thin(&self.journal, pressure).unwrap_or_else(|error| {
            warn!(code = error.code(), "cannot thin the journal");
            0
        })
    }

    /// Removes the journal if the sandbox has only ever started, and never changed anything.
    fn remove_if_unused(&self) -> Result<()> {
        let Some(_lock) = self.journal.try_lock()? else {
            return Ok(());
        };
        let [only] = self.journal.checkpoints()?[..] else {
            return Ok(());
        };
        let [_, guests] = SegmentId::both(only);
        let log = self.journal.root.stat(&guests.log());
        if log.context("read", self.journal.path())?.is_none() {
            debug!("removing a journal that has no changes");
            self.journal.remove()?;
        }
        Ok(())
    }
}

impl Drop for RunningJournal {
    fn drop(&mut self) {
        if let Err(error) = self.remove_if_unused() {
            warn!(code = error.code(), "cannot remove an unused journal");
        }
    }
}

//! The operations that change a [`View`] (a shared directory as the guest sees it) for the guest.
//! Only the FUSE server uses them.
//!
//! The rules decide whether an operation writes the host's files or a store of the guest's own
//! copies. A *guarded* file is one that the guest's writes must not reach. `edit` creates, copies
//! and removes single entries, and `rename` moves them. `auto_apply` writes harmless changes to
//! git's files through to the host, although those files are guarded.

mod auto_apply;
mod databases;
#[cfg(test)]
mod databases_test;
mod edit;
#[cfg(test)]
mod git_test;
pub(crate) mod harmless;
mod known;
mod local_dirs;
mod masked;
mod metadata;
mod moves;
mod other_checkouts;
#[cfg(test)]
mod other_checkouts_test;
mod outdated;
mod piecewise;
#[cfg(test)]
mod piecewise_test;
#[cfg(test)]
mod planting_test;
mod rename;
mod space;
mod tracked;
#[cfg(test)]
mod tracked_test;

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use belljar_policy::paths::{Disposition, Kind};
use rustix::fs::OFlags;
use tracing::debug;

use self::known::KnownVersions;
use self::moves::Moves;
use self::other_checkouts::Change;
use self::tracked::Checkouts;
use super::broker_client::BrokerClient;
use crate::common::disk::Reserve;
use crate::common::messages::now_nanos;
use crate::common::other_checkouts::{LOCK_REASON_FILE, is_lock_file};
use crate::common::owners::Owners;
use crate::common::survey::is_relevant_name;
use crate::common::view::{Entry, Layer, View};

/// A [`View`], plus the state that the server needs in order to write to it.
#[derive(Debug)]
pub(super) struct ServedView {
    view: View,
    /// The number by which the broker, the supervisor's thread that changes modes and times, knows
    /// this view.
    index: usize,
    broker: Arc<BrokerClient>,
    reserve: Arc<Reserve>,
    /// The git configs on the host that the guest created, and that had only harmless keys.
    guest_configs: HashSet<PathBuf>,
    /// Whether [`follow_all_references`](Self::follow_all_references) has finished.
    has_followed_all: bool,
    known: KnownVersions,
    /// The second before the server started. File times lag the clock a little.
    started_at: i64,
    moves: Moves,
    checkouts: Checkouts,
    owners: RefCell<Owners>,
    has_reported_outdated: bool,
}

impl ServedView {
    pub(super) fn new(
        view: View,
        index: usize,
        broker: Arc<BrokerClient>,
        reserve: Arc<Reserve>,
        owners: Owners,
    ) -> Self {
        Self {
            view,
            index,
            broker,
            reserve,
            guest_configs: HashSet::new(),
            has_followed_all: false,
            known: KnownVersions::default(),
            started_at: now_nanos() / 1_000_000_000 - 1,
            moves: Moves::default(),
            checkouts: Checkouts::default(),
            owners: owners.into(),
            has_reported_outdated: false,
        }
    }

    /// Opens the file that has the content of `entry`, which the guest sees at `path`.
    pub(super) fn open_entry(&self, path: &Path, entry: &Entry, flags: OFlags) -> io::Result<File> {
        if is_lock_file(entry) {
            let store = self.store(Layer::Held)?;
            return store.dir.open(Path::new(LOCK_REASON_FILE), OFlags::RDONLY);
        }
        self.root(entry.layer)?.open(path, flags)
    }

    /// Call this before each change to the content or the metadata of `entry`. `keeps_content` is
    /// false if the change empties the file.
    pub(super) fn begin_writing(
        &mut self,
        path: &Path,
        entry: &Entry,
        keeps_content: bool,
    ) -> io::Result<()> {
        self.check_other_checkouts(path, Change::Write)?;
        self.moves.note_write(&entry.meta);
        if keeps_content {
            self.note_edit(path, entry);
            Ok(())
        } else {
            self.note_replacement(path, entry)
        }
    }

    /// Call this once no writer has the file at `path` open. If it is a held git file, applies its
    /// harmless part. If that fails, the file stays held.
    pub(super) fn finish_writing(&mut self, path: &Path) -> io::Result<()> {
        let entry = self.get(path)?;
        if entry.layer != Layer::Held {
            return Ok(());
        }
        self.note_written(path, &entry);
        self.land_masked(path, &entry)?;
        self.auto_apply(path, &entry)?;
        if self
            .held
            .as_ref()
            .is_some_and(|held| matches!(held.tree.stat(path), Ok(None)))
        {
            self.copy_owner(Layer::Host, path, &entry.meta)?;
        }
        Ok(())
    }

    /// Searches the workspace or a volume for guarded files, and guards what they refer to. Skips git
    /// directories and local ones, such as `node_modules`. Does nothing after its first success, in
    /// any other view, or under `--review`, which guards every path.
    ///
    /// This must run before the guest's first write, because a guarded symlink in a directory that
    /// the guest never enters may point to the file that the guest writes. The walk reads only
    /// names, and a run that writes nothing never waits for it.
    pub(super) fn follow_all_references(&mut self) -> io::Result<()> {
        if self.has_followed_all || !self.config.role.is_work_tree() || self.config.review {
            return Ok(());
        }

        let started = Instant::now();
        let mut pending = vec![PathBuf::new()];
        while let Some(dir) = pending.pop() {
            let scope = self.rules.scope(&dir, Kind::Directory);
            let is_local = self.rules.decision(scope).disposition == Disposition::Local;
            if is_local || scope.in_git_dir() {
                continue;
            }

            let mut relevant = Vec::new();
            let listed = self.host.for_each_name(&dir, |name, may_be_dir| {
                if is_relevant_name(name) {
                    relevant.push(name.to_owned());
                }
                if may_be_dir {
                    pending.push(dir.join(name));
                }
            });
            // The guest cannot hide references by making a directory unreadable: see
            // `directory_mode`.
            if let Err(error) = listed {
                debug!(%error, ?dir, "skipping a directory in the search for guarded files");
            }
            if !relevant.is_empty() {
                self.note_checkout(&dir);
                self.follow_names(&dir, &relevant)?;
            }
        }
        self.has_followed_all = true;
        debug!(elapsed = ?started.elapsed(), "searched the workspace for guarded files");
        Ok(())
    }

    /// Returns the mode to give a directory when the guest asks for `mode`.
    ///
    /// Git directories, and the directories on the way to a path that a guarded file refers to,
    /// stay readable and searchable by their owner. Otherwise the next run could not find out what
    /// the guarded files there point to. The view's top directory keeps those permissions too: the
    /// server opens it as `.` within itself, and so could never restore a permission that was
    /// removed.
    pub(super) fn directory_mode(&self, path: &Path, mode: u32) -> u32 {
        let is_top = path.as_os_str().is_empty();
        let in_git_dir = self.rules.scope(path, Kind::Directory).in_git_dir();
        if is_top || in_git_dir || self.rules.leads_to_followed(path) {
            mode | 0o500
        } else {
            mode
        }
    }
}

impl Deref for ServedView {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

impl DerefMut for ServedView {
    fn deref_mut(&mut self) -> &mut View {
        &mut self.view
    }
}

//! Records one change: the entries of the paths that it touches, the content that it destroys, and
//! afterwards what it left.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::OFlags;
use rustix::io::Errno;
use tracing::warn;

use super::checksum::checksum_of_file;
use super::record::{Fingerprint, Record, Slot, Stat};
use super::segment::{LinkedBlob, Segment, is_scratch};
use crate::common::disk::{NameChange, Reserve, RootDir, TreeId, TreePath, fail, preserving_atime};
use crate::common::git::staged_digest;
use crate::common::messages::now_nanos;
use crate::common::xattrs::XattrChange;

/// A write to part of a file that is larger than this saves only the blocks that it replaces.
const MAX_COPIED_BYTES: u64 = 16 << 20;
/// When the host and the guest write one file by turns, as they do a database, this much is copied
/// between two checkpoints. After that only the replaced blocks are saved.
const MAX_HOST_VERSION_BYTES: u64 = 16 << 20;
/// Each such copy counts as at least this much.
const MIN_HOST_VERSION_BYTES: u64 = 64 << 10;
/// Renaming a directory with more entries fails with `EXDEV`, and `mv` then moves them singly.
const MAX_RENAMED_ENTRIES: usize = 2_000_000;

/// What a change to a file in place destroys.
#[derive(Clone, Debug)]
pub(crate) enum Overwritten {
    /// Only the permissions.
    Mode,
    /// Only one extended attribute.
    Xattr(XattrChange),
    /// The modification time, and these bytes. The range may be empty, or reach past the end.
    Bytes(Range<u64>),
}

/// A change to a file or a directory that keeps its names.
#[derive(Debug)]
pub(crate) struct InPlaceChange<'a> {
    /// Every name that the writer knows it by.
    pub(crate) names: &'a [TreePath],
    pub(crate) before: Stat,
    pub(crate) overwritten: Overwritten,
    /// The file, open for reading. It is needed if a regular file's bytes are overwritten, and for
    /// a single-file volume.
    pub(crate) file: Option<Arc<File>>,
}

/// A path whose slot says that a change is under way.
#[derive(Debug)]
pub(super) struct Unfinished {
    at: TreePath,
    /// The file itself, if it is open. The host may put another at the path meanwhile.
    file: Option<Arc<File>>,
    effect: Effect,
}

/// What a change does to the content at its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Keeps,
    Changes,
    /// A rename puts a finished file there, which is how git and editors write.
    Replaces,
}

/// Everything that recording a change needs.
pub(super) struct ChangeRecorder<'a> {
    pub(super) trees: &'a HashMap<TreeId, RootDir>,
    pub(super) segment: &'a mut Segment,
    pub(super) unfinished: &'a mut Vec<Unfinished>,
    /// The file server's reserve. Commands have none, and unlike the server they can change modes.
    pub(super) reserve: Option<&'a Reserve>,
    /// The paths whose new entries already say what the change will leave.
    pub(super) predicted: Vec<TreePath>,
    pub(super) linked: Option<LinkedBlob>,
}

impl<'a> ChangeRecorder<'a> {
    fn root(&self, tree: TreeId) -> io::Result<&'a RootDir> {
        Ok(self.trees.get(&tree).ok_or(Errno::IO)?)
    }

    fn stat(&self, at: &TreePath) -> io::Result<Stat> {
        let meta = self.root(at.tree)?.stat(&at.path)?;
        Ok(meta.as_ref().map(Stat::from).unwrap_or_default())
    }

    /// Records `change`, and then calls `make_change`.
    pub(super) fn change_names(
        &mut self,
        change: NameChange,
        make_change: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut freed = None;
        let prepared = match &change {
            NameChange::Create(at) | NameChange::Link(at) => self.before_create(at),
            NameChange::Remove(at) => self.before_remove(at, true).map(|old| freed = old),
            NameChange::Rename {
                from: Some(from),
                to: Some(to),
            } if from.tree == to.tree => self.before_move(from, to, false).map(|old| freed = old),
            NameChange::Exchange(a, b) if a.tree == b.tree => {
                self.before_move(a, b, true).map(drop)
            }
            NameChange::Rename { from, to } => self.before_move_between_trees(from, to),
            NameChange::Exchange(..) => fail(Errno::XDEV),
        };
        let uses_space = !matches!(change, NameChange::Remove(_));
        let result = prepared
            .and_then(|()| self.flush(uses_space))
            .and_then(|()| make_change());
        if result.is_err() {
            self.abandon();
            return result;
        }

        if let Some((tree, ino)) = freed {
            self.segment.forget(tree, ino);
        }
        if let NameChange::Create(at) = &change {
            self.after_create(at);
        }
        Ok(())
    }

    /// Records a change that is about to be made.
    pub(super) fn before_write(&mut self, change: &InPlaceChange<'_>) -> io::Result<()> {
        let recorded = self.record_write(change);
        recorded.inspect_err(|_| self.abandon())
    }

    fn record_write(&mut self, change: &InPlaceChange<'_>) -> io::Result<()> {
        let InPlaceChange {
            names,
            before: stat,
            ..
        } = *change;
        let first = names.first().ok_or(Errno::STALE)?;
        for at in names {
            self.add_entry_if_needed(at, stat)?;
        }

        if let Overwritten::Xattr(change) = &change.overwritten {
            let record = Record::Xattr {
                tree: first.tree,
                file: stat,
                change: change.clone(),
            };
            self.segment.log.push(&record, Slot::default());
        }
        let ino = stat.fingerprint.ino;
        if let Overwritten::Bytes(range) = &change.overwritten
            && stat.fingerprint.is_file()
            && !self.segment.is_saved(first.tree, ino)
        {
            let file = change.file.as_ref().ok_or(Errno::BADF)?;
            preserving_atime(file, || self.save_before_write(first, range, file))?;
        }
        if let (log, Some(partial)) = self.segment.partial(first.tree, ino) {
            partial
                .record
                .update(log, |slot| slot.changing_since = now_seconds())?;
        }
        for at in names {
            self.mark_changing(at, None, change.file.clone())?;
            if matches!(
                change.overwritten,
                Overwritten::Mode
                    | Overwritten::Xattr(_)
                    | Overwritten::Bytes(Range { end: 0, .. })
            ) {
                self.set_effect(at, Effect::Keeps);
            }
        }
        self.flush(true)
    }

    /// Saves what a write to `range` of `file` destroys.
    fn save_before_write(
        &mut self,
        at: &TreePath,
        range: &Range<u64>,
        file: &File,
    ) -> io::Result<()> {
        let stat = Stat::from(&file.metadata()?);
        let Fingerprint { size, ino, .. } = stat.fingerprint;
        let has_blocks = self.segment.partial(at.tree, ino).1.is_some();
        let host_bytes = self
            .segment
            .known(at)
            .1
            .and_then(|known| known.host_bytes.as_mut());
        let is_worth_copying = size <= MAX_COPIED_BYTES
            && !has_blocks
            && host_bytes
                .as_ref()
                .is_none_or(|bytes| **bytes < MAX_HOST_VERSION_BYTES);
        if is_worth_copying || (range.start == 0 && range.end >= size) {
            if let Some(bytes) = host_bytes {
                *bytes = bytes.saturating_add(size.max(MIN_HOST_VERSION_BYTES));
            }
            return self.save_copy(at.tree, file);
        }
        let reserve = self.reserve;
        let check_room = |dir: &RootDir, bytes| reserve.map_or(Ok(()), |it| it.take(dir, bytes));
        self.segment
            .save_blocks(at.tree, (file, stat), range, &check_room)
    }

    fn save_copy(&mut self, tree: TreeId, file: &File) -> io::Result<()> {
        let meta = file.metadata()?;
        if let Some(reserve) = self.reserve {
            reserve.take_new_file(&self.segment.dir, meta.blocks().saturating_mul(512))?;
        }
        self.segment.save_copy(tree, file, Stat::from(&meta))
    }

    /// Saves the file at `at`, which is about to lose that name. If `may_link` is false, the inode
    /// lives on elsewhere. Returns the inode if that was its last name.
    fn save_before_unlink(
        &mut self,
        at: &TreePath,
        stat: Stat,
        may_link: bool,
    ) -> io::Result<Option<(TreeId, u64)>> {
        let ino = stat.fingerprint.ino;
        if !stat.fingerprint.is_file() {
            return Ok(None);
        }
        if !self.segment.is_saved(at.tree, ino) {
            let root = self.root(at.tree)?;
            if may_link {
                self.linked = self.segment.save_link(root, at, stat)?;
            }
            if !may_link || self.linked.is_none() {
                let file = match self.reserve {
                    Some(_) => root.open_regular(&at.path)?,
                    None => root.open_as_owner(&at.path, OFlags::RDONLY)?,
                };
                self.save_copy(at.tree, &file)?;
            }
        }
        Ok((stat.nlink == 1).then_some((at.tree, ino)))
    }

    /// Returns whether `at` is one of a command's temporary names, which that command removes even
    /// after a crash. Those of the file server are recorded, so that `undo` removes them.
    fn is_own_temporary(&self, at: &TreePath) -> bool {
        self.reserve.is_none() && is_scratch(&at.path)
    }

    fn before_create(&mut self, at: &TreePath) -> io::Result<()> {
        if self.is_own_temporary(at) {
            return Ok(());
        }
        if self.stat(at)?.fingerprint.exists() {
            return fail(Errno::EXIST);
        }
        self.add_entry_if_needed(at, Stat::default())?;
        self.mark_changing(at, None, None)
    }

    /// Notes that nothing of the new file at `at` has to be saved.
    fn after_create(&mut self, at: &TreePath) {
        if let Some(known) = self.segment.known(at).1 {
            known.created = Some(Instant::now());
        }
        // If this fails, the file is only saved needlessly.
        if let Ok(Stat { fingerprint, .. }) = self.stat(at)
            && fingerprint.is_file()
        {
            self.segment.mark_saved(at.tree, fingerprint.ino);
        }
    }

    fn before_remove(
        &mut self,
        at: &TreePath,
        may_link: bool,
    ) -> io::Result<Option<(TreeId, u64)>> {
        let stat = self.stat(at)?;
        if !stat.fingerprint.exists() {
            return fail(Errno::NOENT);
        }
        if !self.is_own_temporary(at) {
            self.add_entry_if_needed(at, stat)?;
        }
        self.predict(at, Fingerprint::default())?;
        self.save_before_unlink(at, stat, may_link)
    }

    /// Records a rename within one tree, for `from`, `to`, and everything beneath them. Returns the
    /// inode that the rename destroys.
    fn before_move(
        &mut self,
        from: &TreePath,
        to: &TreePath,
        is_exchange: bool,
    ) -> io::Result<Option<(TreeId, u64)>> {
        let source = self.stat(from)?;
        let target = self.stat(to)?;
        if !source.fingerprint.exists() {
            return fail(Errno::NOENT);
        }

        // By relative path, what is beneath `from` and what is beneath `to`.
        let mut beneath: BTreeMap<PathBuf, (Stat, Stat)> = BTreeMap::new();
        if source.fingerprint.is_dir() {
            self.walk(from, |path, stat| beneath.entry(path).or_default().0 = stat)?;
        }
        if is_exchange && target.fingerprint.is_dir() {
            self.walk(to, |path, stat| beneath.entry(path).or_default().1 = stat)?;
        }
        // A temporary name gets an entry only when a file is moved to it, so that it can be found.
        let records_source = is_exchange || !self.is_own_temporary(from);
        for (relative, (in_source, in_target)) in beneath {
            let old = from.join(&relative);
            let new = to.join(&relative);
            if records_source {
                self.add_entry_if_needed(&old, in_source)?;
            }
            self.predict(&old, in_target.fingerprint)?;
            self.add_entry_if_needed(&new, in_target)?;
            self.predict(&new, self.with_staged(&old, in_source).fingerprint)?;
            if self.segment.log.is_queue_full() {
                self.flush(true)?;
            }
        }

        if records_source {
            self.add_entry_if_needed(from, source)?;
        }
        self.add_entry_if_needed(to, target)?;
        // Renaming one link to a file over another does nothing.
        let destroys_target = !is_exchange && source.fingerprint.ino != target.fingerprint.ino;
        let freed = if destroys_target {
            self.save_before_unlink(to, target, true)?
        } else {
            None
        };
        self.mark_renamed(from, Fingerprint::default())?;
        self.mark_renamed(to, source.fingerprint)?;
        Ok(freed)
    }

    /// Records a rename of a file out of its tree, or into one, as a removal and a creation.
    fn before_move_between_trees(
        &mut self,
        from: &Option<TreePath>,
        to: &Option<TreePath>,
    ) -> io::Result<()> {
        if let Some(from) = from {
            if self.stat(from)?.fingerprint.is_dir() {
                return fail(Errno::XDEV);
            }
            self.before_remove(from, false)?;
        }
        if let Some(to) = to {
            let target = self.stat(to)?;
            self.add_entry_if_needed(to, target)?;
            self.save_before_unlink(to, target, true)?;
            self.mark_renamed(to, Fingerprint::default())?;
        }
        Ok(())
    }

    /// Calls `visit` for everything beneath `dir`, with its path from there.
    fn walk(&self, dir: &TreePath, mut visit: impl FnMut(PathBuf, Stat)) -> io::Result<()> {
        let mut count = 0;
        self.root(dir.tree)?.walk(&dir.path, |path, meta| {
            count += 1;
            if count > MAX_RENAMED_ENTRIES {
                return fail(Errno::XDEV);
            }
            visit(
                path.strip_prefix(&dir.path).unwrap_or(path).into(),
                meta.into(),
            );
            Ok(true)
        })
    }

    /// Adds the digest of what is staged, if the file at `at` is git's index.
    fn with_staged(&self, at: &TreePath, mut stat: Stat) -> Stat {
        if stat.fingerprint.is_file()
            && let Some(root) = self.trees.get(&at.tree)
        {
            stat.fingerprint.staged = staged_digest(root, &at.path);
        }
        stat
    }

    /// Queues an entry for `at`, which now has `stat`, unless the last recorded change left that.
    fn add_entry_if_needed(&mut self, at: &TreePath, stat: Stat) -> io::Result<()> {
        let slot = self.segment.known(at).1.map(|known| known.record.slot);
        let now = stat.fingerprint;
        if let Some(slot) = slot
            && (slot.changing_since != 0
                || (slot.left.is_version_of(&now) && slot.left.ino == now.ino))
        {
            return Ok(());
        }
        let stat = self.with_staged(at, stat);
        let staged = stat.fingerprint.staged;
        if staged != 0 && slot.is_some_and(|slot| slot.left.staged == staged) {
            return Ok(());
        }
        let target = if now.is_symlink() {
            self.root(at.tree)?.read_link(&at.path)?
        } else {
            PathBuf::new()
        };
        self.segment
            .push_entry(at, stat, target, Slot::new(stat.fingerprint));
        Ok(())
    }

    /// Notes that the change will leave exactly `left` at `at`. An entry that is not written yet
    /// can simply say so: if the change never happens, the path still has what the entry records.
    fn predict(&mut self, at: &TreePath, left: Fingerprint) -> io::Result<()> {
        match self.segment.known(at) {
            (log, Some(known)) if known.record.is_queued(log) => {
                known.record.update(log, |slot| slot.left = left)?;
                self.predicted.push(at.clone());
                Ok(())
            }
            _ => self.mark_changing(at, Some(left), None),
        }
    }

    fn mark_renamed(&mut self, at: &TreePath, expected: Fingerprint) -> io::Result<()> {
        self.mark_changing(at, Some(expected), None)?;
        self.set_effect(at, Effect::Replaces);
        Ok(())
    }

    /// Call this right after [`mark_changing`](Self::mark_changing).
    fn set_effect(&mut self, at: &TreePath, effect: Effect) {
        if let Some(last) = self.unfinished.last_mut().filter(|last| last.at == *at) {
            last.effect = effect;
        }
    }

    /// Records the checksum of `file`, which its last writer has closed, unless the host has changed
    /// it since the last recorded write.
    pub(super) fn after_close(&mut self, names: &[TreePath], file: &File) -> io::Result<()> {
        let now = Stat::from(&file.metadata()?).fingerprint;
        let is_due = |slot: &Slot| slot.left == now && slot.content_checksum == 0;
        let mut checksum = None;
        for at in names {
            if let (log, Some(known)) = self.segment.known(at)
                && is_due(&known.record.slot)
            {
                let read = || preserving_atime(file, || checksum_of_file(file, now.size));
                let value = checksum.map_or_else(read, Ok)?;
                checksum = Some(value);
                known
                    .record
                    .update(log, |slot| slot.content_checksum = value)?;
                if let (log, Some(partial)) = self.segment.partial(at.tree, now.ino) {
                    partial
                        .record
                        .update(log, |slot| slot.content_checksum = value)?;
                }
            }
        }
        Ok(())
    }

    /// Notes in the slot of `at`, if it has one, that a change is under way. [`finish`] ends that.
    fn mark_changing(
        &mut self,
        at: &TreePath,
        expected: Option<Fingerprint>,
        file: Option<Arc<File>>,
    ) -> io::Result<()> {
        let (log, Some(known)) = self.segment.known(at) else {
            return Ok(());
        };
        known.record.update(log, |slot| {
            slot.changing_since = now_seconds();
            // An absent path needs no slot to be recognised after an interruption.
            if !slot.left.exists() {
                slot.left = expected.unwrap_or_default();
            }
        })?;
        self.unfinished.push(Unfinished {
            at: at.clone(),
            file,
            effect: Effect::Changes,
        });
        Ok(())
    }

    /// Writes the queued records. A removal, which is how a guest frees space, may use the reserve.
    fn flush(&mut self, uses_space: bool) -> io::Result<()> {
        let bytes = self.segment.log.queued_bytes();
        if let Some(reserve) = self.reserve.filter(|_| uses_space && bytes > 0) {
            reserve.take(&self.segment.dir, bytes)?;
        }
        self.segment.flush()
    }

    /// Corrects the records of a change that has failed, or that could not be recorded.
    fn abandon(&mut self) {
        self.segment.drop_queued();
        if let Some(linked) = self.linked.take() {
            self.segment.withdraw(linked);
        }
        self.unfinished
            .extend(self.predicted.drain(..).map(|at| Unfinished {
                at,
                file: None,
                effect: Effect::Changes,
            }));
    }

    /// Writes to the slots what the changes have left. A slot that cannot be written makes `undo`
    /// see a conflict at worst, so a failure is only logged.
    pub(super) fn finish(&mut self) {
        for unfinished in std::mem::take(self.unfinished) {
            if let Err(error) = self.finish_one(&unfinished) {
                warn!(%error, path = ?unfinished.at.path, "cannot record the result of a change");
                self.segment.forget_path(&unfinished.at);
            }
        }
    }

    fn finish_one(&mut self, Unfinished { at, file, effect }: &Unfinished) -> io::Result<()> {
        let mut stat = match file {
            Some(file) => Stat::from(&file.metadata()?),
            None => self.stat(at)?,
        };
        let Fingerprint { size, .. } = stat.fingerprint;
        let mut checksum = 0;
        if *effect == Effect::Replaces && stat.fingerprint.is_file() {
            stat = self.with_staged(at, stat);
            // A file that cannot be read is only compared by its time.
            let file = self.root(at.tree)?.open_regular(&at.path);
            checksum = file
                .and_then(|file| checksum_of_file(&file, size))
                .unwrap_or(0);
        }
        let set_left = |slot: &mut Slot| {
            if *effect != Effect::Keeps || slot.left.size != size {
                slot.content_checksum = checksum;
            }
            slot.left = stat.fingerprint;
            slot.changing_since = 0;
        };
        if let (log, Some(partial)) = self.segment.partial(at.tree, stat.fingerprint.ino)
            && partial.record.slot.changing_since != 0
        {
            partial.record.update(log, set_left)?;
        }
        match self.segment.known(at) {
            (log, Some(known)) => known.record.update(log, set_left),
            (_, None) => Ok(()),
        }
    }
}

fn now_seconds() -> i64 {
    now_nanos() / 1_000_000_000
}

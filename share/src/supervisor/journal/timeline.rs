//! A journal's logs, read into memory: the checkpoints, each path's entries, and each file's saved
//! content.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use rustix::io::Errno;
use tracing::warn;

use super::dir::{JournalDir, SegmentId, Thinned};
use super::running::MAX_LOG_BYTES;
use crate::Result;
use crate::common::disk::{FileId, TreeId, TreePath, is_errno};
use crate::common::journal::{
    CheckpointKind, CheckpointRecord, Fingerprint, LogEnd, MAX_CHECKSUMMED_BYTES, Record, Slot,
    Stat, checksum_of_file, is_scratch, number_name, read_log,
};
use crate::common::xattrs::XattrChange;

/// Who made a recorded change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Author {
    Guest,
    /// `apply` or `discard`.
    Review,
    Undo,
}

/// What a path had before a change.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// The record's place among all of the journal's.
    pub(crate) position: u64,
    pub(crate) checkpoint: u32,
    pub(crate) author: Author,
    pub(crate) before: Stat,
    /// The symlink's target, if the path had one.
    pub(crate) target: PathBuf,
    /// `None` if it is damaged.
    pub(crate) slot: Option<Slot>,
    /// Whether the host made `before`, some time after the path's previous entry.
    pub(crate) is_hosts: bool,
}

impl Entry {
    /// Returns whether the recorded changes, rather than the host, left the path with `stat`.
    pub(crate) fn has_left(&self, stat: &Stat) -> bool {
        // A change can fail or be interrupted after its slot has been written.
        self.before.fingerprint.is_version_of(&stat.fingerprint)
            || self.slot.is_some_and(|slot| {
                slot.left.is_version_of(&stat.fingerprint) || slot.may_have_left(stat)
            })
    }

    /// Returns whether the recorded changes are known to have left the content of a file that has
    /// `size` bytes. `open` opens that file.
    pub(crate) fn has_left_content(&self, size: u64, open: impl FnOnce() -> Option<File>) -> bool {
        let slot = self
            .slot
            .filter(|slot| slot.changing_since == 0 && slot.content_checksum != 0);
        slot.is_some_and(|slot| {
            slot.left.size == size
                && size <= MAX_CHECKSUMMED_BYTES
                && open().and_then(|file| checksum_of_file(&file, size).ok())
                    == Some(slot.content_checksum)
        })
    }

    /// Returns the last of the checkpoints in `starts`, which are sorted, that came before this entry.
    pub(crate) fn period(&self, starts: &[u32]) -> Option<u32> {
        let earlier = starts.partition_point(|&start| start <= self.checkpoint);
        starts.get(earlier.checked_sub(1)?).copied()
    }

    /// Returns what the recorded changes left, if that is known.
    pub(crate) fn left(&self) -> Option<Fingerprint> {
        Some(self.slot.filter(|slot| slot.changing_since == 0)?.left)
    }
}

/// Returns whether an entry describes a file that came and went, and so changed nothing.
pub(super) fn is_transient(before: &Stat, slot: Option<Slot>) -> bool {
    !before.fingerprint.exists()
        && slot.is_some_and(|it| !it.left.exists() && it.changing_since == 0)
}

/// A blob, and the file that it was saved from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Saved {
    pub(crate) segment: SegmentId,
    pub(super) number: u64,
    /// Where the record is in its log.
    pub(crate) offset: u64,
    pub(crate) file: Stat,
    pub(crate) slot: Option<Slot>,
}

impl Saved {
    /// Returns the blob's path, relative to the journal's directory.
    pub(crate) fn path(&self) -> PathBuf {
        self.segment.dir().join(number_name(self.number))
    }
}

/// A recorded change to one of a file's extended attributes.
#[derive(Debug)]
pub(crate) struct XattrEvent {
    pub(crate) checkpoint: u32,
    pub(crate) is_guests: bool,
    pub(crate) change: XattrChange,
}

/// Something that happened to a file's content.
#[derive(Clone, Copy, Debug)]
enum Event {
    Whole(Saved),
    Blocks(Saved),
    /// The host replaced the file with a copy that has this inode, as another journal's `undo` does.
    Copied(u64),
}

/// Where the content that an entry names can be found.
#[derive(Debug)]
pub(super) struct Trail {
    /// The blocks that later writes replaced, oldest first.
    pub(super) patches: Vec<Saved>,
    pub(super) end: TrailEnd,
}

#[derive(Debug)]
pub(super) enum TrailEnd {
    Blob(Saved),
    /// Nothing has destroyed the file, which should still match this slot.
    InPlace(Slot),
    /// The host changed the file before the guest did.
    Broken,
}

/// Returns whether `stat` has the content that `slot` says was left.
pub(super) fn has_expected_content(slot: &Slot, stat: &Stat) -> bool {
    let found = &stat.fingerprint;
    let written = Stat {
        ctime: found.mtime,
        ..*stat
    };
    found.is_file()
        && (slot.left.has_content_of(found)
            || slot.may_have_left(stat)
            || slot.may_have_left(&written))
}

#[derive(Debug, Default)]
pub(crate) struct Timeline {
    /// The checkpoints that can be returned to.
    pub(crate) checkpoints: BTreeMap<u32, CheckpointRecord>,
    pub(crate) thinned: Thinned,
    /// Each path's entries, oldest first.
    pub(crate) paths: BTreeMap<TreePath, Vec<Entry>>,
    /// By inode, each file's events with their positions, oldest first.
    files: HashMap<(TreeId, u64), Vec<(u64, Event)>>,
    /// Each file's changes to extended attributes, oldest first.
    pub(crate) xattrs: HashMap<(TreeId, FileId), Vec<XattrEvent>>,
    /// The logs that have lost records.
    pub(crate) damaged: Vec<PathBuf>,
    /// The logs whose last record is incomplete. That is normal only while one is being written.
    pub(crate) cut_short: Vec<PathBuf>,
    /// The logs that have entries which describe no change.
    pub(super) with_transients: Vec<SegmentId>,
    positions: u64,
}

/// Returns the record of a checkpoint, without reading the rest of its log.
pub(crate) fn read_checkpoint(journal: &JournalDir, number: u32) -> Option<CheckpointRecord> {
    const MAX_CHECKPOINT_BYTES: u64 = 4096;

    SegmentId::both(number).into_iter().find_map(|segment| {
        let log = journal.root.open_regular(&segment.log()).ok()?;
        let mut found = None;
        let visit = |record, _, _| match record {
            Record::Checkpoint(checkpoint) if may_make(segment, &checkpoint) => {
                found = Some(checkpoint)
            }
            _ => {}
        };
        read_log(log.take(MAX_CHECKPOINT_BYTES), visit).ok()?;
        found
    })
}

/// Returns whether the writer of `segment` makes checkpoints like this one.
fn may_make(segment: SegmentId, checkpoint: &CheckpointRecord) -> bool {
    segment.is_guests == checkpoint.kind.is_automatic()
        && !(segment.is_guests && checkpoint.label.is_some())
}

impl Timeline {
    /// Reads every log. Damage does not make it fail, but is noted.
    pub(crate) fn read(journal: &JournalDir) -> Result<Self> {
        let mut timeline = Self {
            thinned: journal.thinned(),
            ..Self::default()
        };
        // Only a file server that a guest has taken over writes much more than the limit.
        let mut bytes_left = 2 * MAX_LOG_BYTES;
        let numbers = journal.checkpoints()?;
        for &number in &numbers {
            for segment in SegmentId::both(number) {
                let path = journal.path().join(segment.log());
                match timeline.read_segment(journal, segment, &mut bytes_left) {
                    Ok(LogEnd::Whole) => {}
                    Ok(LogEnd::CutShort) => timeline.cut_short.push(path),
                    Ok(LogEnd::Damaged) => timeline.damaged.push(path),
                    Err(error) => {
                        warn!(%error, ?path, "cannot read a log of the journal");
                        timeline.damaged.push(path);
                    }
                }
            }
        }
        for (before, after) in numbers.iter().zip(numbers.iter().skip(1)) {
            if after - before > 1 {
                let [_, missing] = SegmentId::both(before + 1);
                timeline.damaged.push(journal.path().join(missing.dir()));
            }
        }

        // The earliest state can be returned to even if the record of its checkpoint is lost.
        if let Some(&first) = numbers.first() {
            let start = CheckpointRecord {
                kind: CheckpointKind::Start,
                label: None,
                time: 0,
            };
            timeline.checkpoints.entry(first).or_insert(start);
        }
        for number in &timeline.thinned.checkpoints {
            timeline.checkpoints.remove(number);
        }
        Ok(timeline)
    }

    fn read_segment(
        &mut self,
        journal: &JournalDir,
        segment: SegmentId,
        bytes_left: &mut u64,
    ) -> io::Result<LogEnd> {
        let mut next_blob = 0;
        let mut is_valid = true;
        let mut end = LogEnd::Whole;
        match journal.root.open_regular(&segment.log()) {
            Err(error) if is_errno(&error, Errno::NOENT) => {}
            opened => {
                let mut log = opened?.take(*bytes_left);
                end = read_log(&mut log, |record, slot, offset| {
                    if let Record::Content { blob, .. } | Record::Blocks { blob, .. } = record {
                        next_blob = blob.saturating_add(1);
                    }
                    is_valid &= self.add(journal, segment, record, slot, offset) && slot.is_some();
                })?;
                *bytes_left = log.limit();
            }
        }
        // A kill can leave one blob without its record. More mean that the log has lost its end.
        let unrecorded = segment.dir().join(number_name(next_blob.saturating_add(1)));
        let is_whole = is_valid && *bytes_left > 0 && journal.root.stat(&unrecorded)?.is_none();
        Ok(if is_whole { end } else { LogEnd::Damaged })
    }

    /// Adds one record. Returns false if its writer had no business writing it.
    fn add(
        &mut self,
        journal: &JournalDir,
        segment: SegmentId,
        record: Record,
        slot: Option<Slot>,
        offset: u64,
    ) -> bool {
        self.positions += 1;
        let position = self.positions;
        let saved = |file, number| Saved {
            segment,
            number,
            offset,
            file,
            slot,
        };
        // The file server must not be able to write, through `undo`, where its jail forbids it.
        let open_tree = |tree| {
            journal
                .manifest
                .tree(tree)
                .filter(|tree| tree.is_writable || !segment.is_guests)
        };
        let (tree, ino, event) = match record {
            Record::Checkpoint(checkpoint) if may_make(segment, &checkpoint) => {
                self.checkpoints
                    .entry(segment.checkpoint)
                    .or_insert(checkpoint);
                return true;
            }
            Record::Entry { at, before, target }
                if open_tree(at.tree).is_some_and(|tree| {
                    !tree.is_single_file()
                        || is_scratch(&at.path) && !segment.is_guests
                        || tree.only == at.path
                }) =>
            {
                if !is_transient(&before, slot) {
                    self.add_entry(at, segment, before, target, slot);
                } else if self.with_transients.last() != Some(&segment) {
                    self.with_transients.push(segment);
                }
                return true;
            }
            Record::Content { .. } if slot.is_some_and(|slot| slot.is_withdrawn != 0) => {
                return true;
            }
            Record::Content { tree, file, blob } if open_tree(tree).is_some() => {
                (tree, file.fingerprint.ino, Event::Whole(saved(file, blob)))
            }
            Record::Blocks { tree, file, blob } if open_tree(tree).is_some() => {
                (tree, file.fingerprint.ino, Event::Blocks(saved(file, blob)))
            }
            Record::Xattr { tree, file, change } if open_tree(tree).is_some() => {
                let events = self.xattrs.entry((tree, file.id())).or_default();
                events.push(XattrEvent {
                    checkpoint: segment.checkpoint,
                    is_guests: segment.is_guests,
                    change,
                });
                return true;
            }
            _ => return false,
        };
        self.files
            .entry((tree, ino))
            .or_default()
            .push((position, event));
        true
    }

    fn add_entry(
        &mut self,
        at: TreePath,
        segment: SegmentId,
        before: Stat,
        target: PathBuf,
        slot: Option<Slot>,
    ) {
        let kind = self
            .checkpoints
            .get(&segment.checkpoint)
            .map(|checkpoint| checkpoint.kind);
        let author = match kind {
            _ if segment.is_guests => Author::Guest,
            Some(CheckpointKind::BeforeApply | CheckpointKind::BeforeDiscard) => Author::Review,
            _ => Author::Undo,
        };
        let tree = at.tree;
        let entries = self
            .paths
            .entry(at)
            .or_insert_with(|| Vec::with_capacity(1));
        let previous = entries.last();
        let now = before.fingerprint;
        if let Some(left) = previous.and_then(Entry::left)
            && left.is_file()
            && left.ino != now.ino
            && (left.mode, true) == (now.mode, left.has_content_of(&now))
        {
            let events = self.files.entry((tree, left.ino)).or_default();
            events.push((self.positions, Event::Copied(now.ino)));
        }
        entries.push(Entry {
            position: self.positions,
            checkpoint: segment.checkpoint,
            author,
            is_hosts: previous.is_some_and(|it| it.slot.is_some() && !it.has_left(&before)),
            before,
            target,
            slot,
        });
    }

    /// Follows the file that `entry` names through the later records.
    pub(super) fn trail(&self, tree: TreeId, entry: &Entry) -> Trail {
        let mut patches = Vec::new();
        let mut expected = Slot::new(entry.before.fingerprint);
        let mut position = entry.position;
        let end = loop {
            let events = self.files.get(&(tree, expected.left.ino));
            let events = events.map_or(&[][..], Vec::as_slice);
            let next = events.partition_point(|(at, _)| *at <= position);
            let Some(&(next_position, event)) = events.get(next) else {
                break TrailEnd::InPlace(expected);
            };
            position = next_position;
            match event {
                Event::Copied(ino) if patches.is_empty() => expected.left.ino = ino,
                Event::Whole(saved) if has_expected_content(&expected, &saved.file) => {
                    break TrailEnd::Blob(saved);
                }
                Event::Blocks(
                    saved @ Saved {
                        slot: Some(slot), ..
                    },
                ) if has_expected_content(&expected, &saved.file) => {
                    patches.push(saved);
                    expected = slot;
                }
                _ => break TrailEnd::Broken,
            }
        };
        Trail { patches, end }
    }

    /// Returns every blob, and whether it has only some blocks of its file.
    pub(super) fn blobs(&self) -> impl Iterator<Item = (&Saved, bool)> {
        self.files
            .values()
            .flatten()
            .filter_map(|(_, event)| match event {
                Event::Whole(saved) => Some((saved, false)),
                Event::Blocks(saved) => Some((saved, true)),
                Event::Copied(_) => None,
            })
    }

    /// Returns the first checkpoint of each run, in order.
    pub(crate) fn run_starts(&self) -> Vec<u32> {
        let checkpoints = self.checkpoints.iter().enumerate();
        let starts =
            checkpoints.filter(|(index, (_, it))| *index == 0 || it.kind == CheckpointKind::Start);
        starts.map(|(_, (&number, _))| number).collect()
    }

    /// Returns the checkpoint at which the run that `checkpoint` belongs to started, or the earliest
    /// one if that has expired.
    pub(crate) fn start_of_run(&self, checkpoint: u32) -> Option<u32> {
        let mut earlier = self.checkpoints.range(..=checkpoint).rev();
        let start = earlier.find(|(_, it)| it.kind == CheckpointKind::Start);
        Some(*start.or(self.checkpoints.first_key_value())?.0)
    }
}

/// Returns the entry that says what a path had at `checkpoint`, or `None` if it has not changed
/// since.
pub(crate) fn entry_at(entries: &[Entry], checkpoint: u32) -> Option<&Entry> {
    entries.get(entries.partition_point(|entry| entry.checkpoint < checkpoint))
}

/// Returns the entry that says what a path would have if the guest had left it alone from
/// `checkpoint` on: the last version of the host's that was replaced since, if there is one.
pub(crate) fn last_host_entry(entries: &[Entry], checkpoint: u32) -> Option<&Entry> {
    let mut since = entries
        .iter()
        .rev()
        .take_while(|entry| entry.checkpoint >= checkpoint);
    let hosts = since.find(|entry| entry.is_hosts && entry.author != Author::Undo);
    hosts.or_else(|| entry_at(entries, checkpoint))
}

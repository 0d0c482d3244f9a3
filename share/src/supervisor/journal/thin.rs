//! Thins a journal: drops automatic checkpoints, and the versions that only they needed. Those are
//! always the guest's own.

use std::collections::{BTreeSet, HashSet};
use std::io;

use rustix::io::Errno;
use tracing::{info, warn};

use super::dir::{JournalDir, SegmentId, Thinned};
use super::timeline::{Entry, Saved, Timeline, TrailEnd, is_transient};
use crate::Result;
use crate::common::disk::{TempFile, is_errno};
use crate::common::journal::{Log, Record, Slot, read_log};
use crate::common::view::Layer;
use crate::error::Context;

/// How much a journal keeps for its automatic checkpoints alone.
const MAX_AUTOMATIC_BYTES: u64 = 2 << 30;
/// Routine thinning spares this many of the latest automatic checkpoints.
const SPARED_CHECKPOINTS: usize = 2;

/// Why a journal is thinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pressure {
    /// It has grown.
    Routine,
    /// The disk is short of space. Each call goes only as far as it must to free something.
    Shortage,
    /// The journals together are over their limit.
    Expiry,
}

type BlobId = (SegmentId, u64);

fn id(saved: &Saved) -> BlobId {
    (saved.segment, saved.number)
}

/// Thins `journal`, unless a command has locked it. Returns the number of bytes that it freed.
pub(super) fn thin(journal: &JournalDir, pressure: Pressure) -> Result<u64> {
    let Some(_lock) = journal.try_lock()? else {
        return Ok(0);
    };
    let timeline = Timeline::read(journal)?;
    let Some(latest) = journal.checkpoints()?.pop() else {
        return Ok(0);
    };
    let thinner = Thinner {
        journal,
        timeline: &timeline,
        latest,
    };

    let mut thinned = timeline.thinned.clone();
    let mut freed = 0;
    if pressure == Pressure::Routine {
        let mut leanest = thinned.clone();
        leanest.checkpoints.extend(thinner.automatic(&thinned));
        let floor = thinner.needed_bytes(&leanest);
        while thinner.needed_bytes(&thinned) - floor > MAX_AUTOMATIC_BYTES
            && thinner.drop_every_other(&mut thinned, SPARED_CHECKPOINTS)
        {}
        freed += thinner.commit(&thinned)?;
    } else {
        // The checkpoint before the latest deletions is the last thing to go.
        while (freed == 0 || pressure == Pressure::Expiry)
            && (thinner.drop_every_other(&mut thinned, 1)
                || thinned.local_through.replace(latest) != Some(latest)
                || thinner.drop_every_other(&mut thinned, 0))
        {
            freed += thinner.commit(&thinned)?;
        }
        // The guest's later deletions are still saved for a checkpoint that is already dropped.
        if freed == 0 {
            freed += thinner.commit(&thinned)?;
        }
    }

    // The latest log may be in use.
    for &segment in timeline
        .with_transients
        .iter()
        .filter(|it| it.checkpoint < latest)
    {
        let is_damaged = timeline
            .damaged
            .contains(&journal.path().join(segment.log()));
        if !is_damaged && let Err(error) = compact(journal, segment) {
            warn!(%error, ?segment, "cannot compact a log of the journal");
        }
    }
    info!(freed, ?pressure, "thinned the journal");
    Ok(freed)
}

struct Thinner<'a> {
    journal: &'a JournalDir,
    timeline: &'a Timeline,
    latest: u32,
}

impl Thinner<'_> {
    /// Returns the automatic checkpoints that are left, oldest first.
    fn automatic(&self, thinned: &Thinned) -> Vec<u32> {
        let checkpoints = self.timeline.checkpoints.iter();
        let automatic = checkpoints
            .filter(|(_, it)| it.kind.is_automatic())
            .map(|(&number, _)| number);
        automatic
            .filter(|number| !thinned.checkpoints.contains(number))
            .collect()
    }

    /// Drops every other automatic checkpoint but the `spared` latest ones. Older checkpoints meet
    /// this more often, and so end up further apart. Returns false if none was left to drop.
    fn drop_every_other(&self, thinned: &mut Thinned, spared: usize) -> bool {
        let mut automatic = self.automatic(thinned);
        automatic.truncate(automatic.len().saturating_sub(spared));
        thinned.checkpoints.extend(automatic.iter().step_by(2));
        !automatic.is_empty()
    }

    /// Returns the blobs that the remaining checkpoints and the host's versions need.
    fn needed(&self, thinned: &Thinned) -> HashSet<BlobId> {
        let numbers = self.timeline.checkpoints.keys().copied();
        let remaining: BTreeSet<_> = numbers
            .filter(|it| !thinned.checkpoints.contains(it))
            .collect();
        let mut needed = HashSet::new();
        for (at, entries) in &self.timeline.paths {
            let tree = self.journal.manifest.tree(at.tree);
            let is_local = tree.is_some_and(|tree| tree.layer == Layer::Local);
            let mut previous: Option<&Entry> = None;
            for entry in entries {
                let dropped_through = thinned.local_through.filter(|_| is_local);
                let covered = previous.map(|it| it.checkpoint).max(dropped_through);
                let checkpoint = remaining.range(..=entry.checkpoint).next_back().copied();
                let is_users = !is_local && (previous.is_none() || entry.is_hosts);
                if entry.before.fingerprint.is_file() && (is_users || checkpoint > covered) {
                    let trail = self.timeline.trail(at.tree, entry);
                    needed.extend(trail.patches.iter().map(id));
                    if let TrailEnd::Blob(saved) = &trail.end {
                        needed.insert(id(saved));
                    }
                }
                previous = Some(entry);
            }
        }
        needed
    }

    fn needed_bytes(&self, thinned: &Thinned) -> u64 {
        let needed = self.needed(thinned);
        let blobs = self
            .timeline
            .blobs()
            .filter(|(saved, _)| needed.contains(&id(saved)));
        blobs
            .map(|(saved, _)| blob_bytes(saved))
            .fold(0, u64::saturating_add)
    }

    /// Records what is dropped, and deletes the blobs that nothing needs. Returns their size.
    fn commit(&self, thinned: &Thinned) -> Result<u64> {
        // A damaged log may have lost the entry that needs a blob.
        if !self.timeline.damaged.is_empty() {
            return Ok(0);
        }
        if *thinned != self.timeline.thinned {
            self.journal.set_thinned(thinned)?;
        }
        let needed = self.needed(thinned);
        let mut freed = 0u64;
        for (saved, is_partial) in self.timeline.blobs() {
            let may_grow = is_partial && saved.segment.checkpoint == self.latest;
            if may_grow || needed.contains(&id(saved)) {
                continue;
            }
            match self.journal.root.remove(&saved.path(), false) {
                Err(error) if is_errno(&error, Errno::NOENT) => {}
                removed => {
                    removed.context("thin", self.journal.path())?;
                    // Even an empty file had an inode.
                    freed = freed.saturating_add(blob_bytes(saved).max(1));
                }
            }
        }
        Ok(freed)
    }
}

fn blob_bytes(saved: &Saved) -> u64 {
    saved.slot.map_or(0, |slot| slot.blob_bytes)
}

/// Rewrites a log without the entries of files that came and went.
fn compact(journal: &JournalDir, segment: SegmentId) -> io::Result<()> {
    let old = journal.root.open_regular(&segment.log())?;
    let temp_file = TempFile::new(&journal.root, &segment.dir());
    let new = temp_file.write(&[], 0o600)?;
    let mut log = Log::new(new.try_clone()?)?;
    let mut written = Ok(());
    read_log(&old, |record, slot, _| {
        let is_dropped =
            matches!(&record, Record::Entry { before, .. } if is_transient(before, slot));
        if !is_dropped && written.is_ok() {
            log.push(&record, slot.unwrap_or_else(Slot::default));
            if log.is_queue_full() {
                written = log.flush();
            }
        }
    })?;
    written.and_then(|()| log.flush())?;
    // A checkpoint's age is that of its logs.
    new.set_modified(old.metadata()?.modified()?)?;
    new.sync_all()?;
    temp_file.persist(&journal.root, &segment.log())
}

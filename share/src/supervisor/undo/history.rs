//! Lists a journal's runs, its checkpoints, and the user's versions that were replaced.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::Journal;
use crate::Result;
use crate::common::disk::{Store, TreePath};
use crate::common::journal::{CheckpointKind, Fingerprint, is_scratch};
use crate::common::view::Layer;
use crate::supervisor::journal::{Author, Entry, JournalDir, Reader, Timeline, is_git_internal};

/// How many files were changed, outside git directories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// The host's files that were created.
    pub added: usize,
    /// Those that got another content, time or mode.
    pub modified: usize,
    /// Those that were removed.
    pub deleted: usize,
    /// The files whose held changes were made, applied or dropped.
    pub held: usize,
}

/// One run of a sandbox, with the commands that followed it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// When it started, or the time of its earliest checkpoint that has not expired.
    pub started: SystemTime,
    /// What the guest and `apply` changed in all.
    pub changes: Counts,
    /// Its checkpoints, oldest first.
    pub checkpoints: Vec<Checkpoint>,
    /// The user's versions that were replaced, oldest first.
    pub versions: Vec<HostVersion>,
}

/// A moment that `undo` can return to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its number.
    pub id: u32,
    /// When it was made.
    pub time: SystemTime,
    /// Why it was made.
    pub kind: CheckpointKind,
    /// The user's name for it.
    pub label: Option<String>,
    /// What changed between this checkpoint and the next.
    pub changes: Counts,
}

/// A version of a file that the host wrote over the guest's, and that was replaced in turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostVersion {
    /// Its checkpoint's number, a dot, and a number of its own.
    pub id: String,
    /// The file. A path in the workspace is relative to it.
    pub path: PathBuf,
    /// The version's modification time.
    pub modified: SystemTime,
}

/// Converts a recorded time. One that is out of range becomes 1970.
pub(super) fn system_time(seconds: i64, nanos: i64) -> SystemTime {
    /// The start of the year 9999.
    const MAX_SECONDS: u64 = 253_370_764_800;

    let seconds = u64::try_from(seconds)
        .ok()
        .filter(|&seconds| seconds < MAX_SECONDS);
    SystemTime::UNIX_EPOCH
        + Duration::from_secs(seconds.unwrap_or(0))
        + Duration::from_nanos(nanos.try_into().unwrap_or(0))
}

/// Returns the host's versions in the order in which they were replaced, each with its id.
pub(super) fn host_versions<'a>(
    journal: &JournalDir,
    timeline: &'a Timeline,
) -> Vec<(String, &'a TreePath, &'a Entry)> {
    let mut versions = Vec::new();
    for (at, entries) in &timeline.paths {
        if journal
            .manifest
            .tree(at.tree)
            .is_some_and(|tree| tree.layer == Layer::Host)
            && !is_scratch(&at.path)
        {
            // No checkpoint has a file whose directory took the place of another file since.
            let follows_file = |entry: &Entry| {
                let above = at.path.ancestors().skip(1);
                let mut earlier = above
                    .filter_map(|dir| timeline.paths.get(&TreePath::new(at.tree, dir)))
                    .flatten();
                entries
                    .first()
                    .is_some_and(|first| first.position == entry.position)
                    && earlier
                        .any(|it| it.position < entry.position && is_file(&it.before.fingerprint))
            };
            let files = entries
                .iter()
                .filter(|entry| is_file(&entry.before.fingerprint));
            versions.extend(
                files
                    .filter(|entry| entry.is_hosts || follows_file(entry))
                    .map(|entry| (at, entry)),
            );
        }
    }
    versions.sort_by_key(|(_, entry)| entry.position);
    let by_checkpoint = versions.chunk_by(|(_, a), (_, b)| a.checkpoint == b.checkpoint);
    let numbered = by_checkpoint.flat_map(|versions| (1..).zip(versions));
    numbered
        .map(|(number, &(at, entry)): (u64, _)| {
            (format!("{}.{number}", entry.checkpoint), at, entry)
        })
        .collect()
}

fn is_file(fingerprint: &Fingerprint) -> bool {
    fingerprint.exists() && !fingerprint.is_dir()
}

/// Counts the changes in each period between two of `starts`, by the first of the two. Leaves out
/// the entries that `counts` rejects.
fn count_changes(
    journal: &JournalDir,
    timeline: &Timeline,
    starts: &[u32],
    counts: fn(&Entry) -> bool,
) -> BTreeMap<u32, Counts> {
    let period = |entry: &Entry| entry.period(starts);
    let mut all: BTreeMap<u32, Counts> = BTreeMap::new();
    let mut held = HashSet::new();
    for (at, entries) in &timeline.paths {
        let Some(tree) = journal.manifest.tree(at.tree) else {
            continue;
        };
        if tree.layer == Layer::Local || is_scratch(&at.path) || is_git_internal(tree, &at.path) {
            continue;
        }
        for entries in entries.chunk_by(|a, b| period(a) == period(b)) {
            let mut counted = entries.iter().filter(|entry| counts(entry));
            let Some((first, start)) = counted
                .next()
                .and_then(|first| Some((first, period(first)?)))
            else {
                continue;
            };
            let before = first.before.fingerprint;
            // The change was interrupted, so what it left is not certain.
            let last = counted.next_back().unwrap_or(first);
            let left = last.slot.map_or(before, |slot| slot.left);
            if !(is_file(&before) || is_file(&left))
                || (last.left().is_some() && left.is_version_of(&before))
            {
                continue;
            }
            let total = all.entry(start).or_default();
            if tree.layer == Layer::Held {
                // A file and its whiteout are one change.
                let whiteout = Store::shared_path(&at.path)
                    .map_or_else(|| at.path.clone(), Store::whiteout_file);
                total.held += usize::from(held.insert((start, at.tree, whiteout)));
            } else if !is_file(&before) {
                total.added += 1;
            } else if is_file(&left) {
                total.modified += 1;
            } else {
                total.deleted += 1;
            }
        }
    }
    all
}

impl Journal {
    /// Returns the sandbox's runs, oldest first, and the logs that have lost records.
    pub fn history(&self) -> Result<(Vec<Run>, Vec<PathBuf>)> {
        let reader = Reader::new(&self.dir)?;
        let timeline = &reader.timeline;
        let numbers: Vec<_> = timeline.checkpoints.keys().copied().collect();
        let starts = timeline.run_starts();
        let by_checkpoint = count_changes(&self.dir, timeline, &numbers, |_| true);
        let by_run = count_changes(&self.dir, timeline, &starts, |entry| {
            entry.author != Author::Undo
        });

        let mut runs: BTreeMap<u32, Run> = BTreeMap::new();
        for (&id, record) in &timeline.checkpoints {
            let time = system_time(0, record.time);
            if starts.binary_search(&id).is_ok() {
                let run = Run {
                    started: time,
                    changes: by_run.get(&id).copied().unwrap_or_default(),
                    checkpoints: Vec::new(),
                    versions: Vec::new(),
                };
                runs.insert(id, run);
            }
            if let Some(run) = runs.values_mut().next_back() {
                run.checkpoints.push(Checkpoint {
                    id,
                    time,
                    kind: record.kind,
                    label: record.label.clone(),
                    changes: by_checkpoint.get(&id).copied().unwrap_or_default(),
                });
            }
        }
        for (id, at, entry) in host_versions(&self.dir, timeline) {
            let file = entry.before.fingerprint;
            // The guest may only have moved a version that the user then replaced.
            let is_gone = file.is_file() && reader.source(at, entry).is_err();
            if let Some((_, run)) = runs
                .range_mut(..=entry.checkpoint)
                .next_back()
                .filter(|_| !is_gone)
            {
                run.versions.push(HostVersion {
                    id,
                    path: self.dir.manifest.display_path(at).unwrap_or_default(),
                    modified: system_time(file.mtime, file.mtime_nsec.into()),
                });
            }
        }
        Ok((runs.into_values().collect(), timeline.damaged.clone()))
    }
}

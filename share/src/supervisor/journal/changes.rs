//! Lists the changes that have reached the host's files since a checkpoint, and finds the latest run
//! that has any.

use std::collections::HashSet;
use std::path::Path;

use super::manifest::Tree;
use super::reader::{Base, Reader, have_same_bytes};
use super::timeline::{Author, Entry, last_host_entry};
use crate::Action;
use crate::common::config::Role;
use crate::common::disk::{Store, TreePath};
use crate::common::journal::{Fingerprint, is_scratch};
use crate::common::view::Layer;

/// Larger files that were rewritten count as modified, without a comparison.
const MAX_COMPARED_BYTES: u64 = 64 << 20;

/// A path on the host that is no longer as the user left it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Landed<'a> {
    pub(crate) at: &'a TreePath,
    /// The entry that has the user's version.
    pub(crate) entry: &'a Entry,
    /// What the recorded changes left there.
    pub(crate) left: Fingerprint,
}

impl Landed<'_> {
    /// Returns what was done to the file or symlink, or `None` if the path had and has neither.
    pub(crate) fn action(&self) -> Option<Action> {
        let before = self.entry.before.fingerprint;
        match (before.exists() && !before.is_dir(), self.has_file()) {
            (false, true) => Some(Action::Added),
            (true, true) => Some(Action::Modified),
            (true, false) => Some(Action::Deleted),
            (false, false) => None,
        }
    }

    pub(crate) fn has_file(&self) -> bool {
        self.left.exists() && !self.left.is_dir()
    }
}

/// Returns whether `path` in a shared directory is part of a git directory.
pub(crate) fn is_git_internal(tree: &Tree, path: &Path) -> bool {
    tree.role == Role::Git || path.iter().any(|name| name == ".git")
}

/// Returns the changes to the host's files since `checkpoint`, sorted by path. A file that was
/// rewritten with the same bytes and mode is not listed.
pub(crate) fn landed_since<'a>(reader: &'a Reader<'_>, checkpoint: u32) -> Vec<Landed<'a>> {
    let landed = |(at, entries): (&'a TreePath, &'a Vec<Entry>)| {
        let tree = reader.journal.manifest.tree(at.tree)?;
        if tree.layer != Layer::Host || is_scratch(&at.path) {
            return None;
        }
        let entry = last_host_entry(entries, checkpoint)?;
        let left = entries
            .last()?
            .left()
            .or_else(|| Some(reader.stat(at).ok()?.fingerprint))?;
        let landed = Landed { at, entry, left };
        differs(reader, &landed).then_some(landed)
    };
    reader.timeline.paths.iter().filter_map(landed).collect()
}

fn differs(reader: &Reader<'_>, Landed { at, entry, left }: &Landed<'_>) -> bool {
    let before = entry.before.fingerprint;
    if before.mode != left.mode {
        return true;
    }
    if before.is_symlink() {
        let target = reader
            .root(at.tree)
            .and_then(|root| root.read_link(&at.path));
        return !target.is_ok_and(|target| target == entry.target);
    }
    if !before.is_file() || (before.staged != 0 && before.staged == left.staged) {
        return false;
    }
    if before.size != left.size {
        return true;
    }

    // Times prove nothing here, because a guest can set them back.
    let Ok(source) = reader.source(at, entry) else {
        return true;
    };
    if !source.patches.is_empty() {
        let is_undone = reader
            .entries(at)
            .last()
            .is_some_and(|last| last.author == Author::Undo);
        return !(is_undone && left.has_content_of(&before));
    }
    if matches!(&source.base, Base::InPlace(path, _) if path == *at) {
        return false;
    }
    let is_same = || {
        let now = reader.root(at.tree)?.open_regular(&at.path)?;
        have_same_bytes(&reader.open(&source.base)?, &now)
    };
    before.size > MAX_COMPARED_BYTES || !is_same().unwrap_or(false)
}

/// Returns the start of the latest run in which the guest, an `apply` or a `discard` changed
/// anything, whether or not that has been undone. Of local files, only deletions count, since merely
/// running a program writes caches.
pub(crate) fn last_changed_run(reader: &Reader<'_>) -> Option<u32> {
    let timeline = &reader.timeline;
    let starts = timeline.run_starts();
    let run_of = |entry: &Entry| entry.period(&starts);
    // A local file that the guest has copied up has a whiteout too.
    let copied_up: HashSet<_> = timeline
        .paths
        .keys()
        .filter_map(|at| {
            let is_local = reader.journal.manifest.tree(at.tree)?.layer == Layer::Local;
            Some(TreePath::new(
                at.tree,
                Store::whiteout_file(Store::shared_path(&at.path).filter(|_| is_local)?),
            ))
        })
        .collect();

    let xattrs = timeline.xattrs.iter().filter(|((tree, _), _)| {
        let tree = reader.journal.manifest.tree(*tree);
        tree.is_some_and(|tree| tree.layer != Layer::Local)
    });
    let xattrs = xattrs.filter_map(|(_, events)| events.iter().rfind(|it| it.is_guests));
    let mut latest = xattrs
        .map(|event| event.checkpoint)
        .max()
        .and_then(|it| timeline.start_of_run(it));
    for (at, entries) in timeline
        .paths
        .iter()
        .filter(|(at, _)| !is_scratch(&at.path))
    {
        let is_local = reader
            .journal
            .manifest
            .tree(at.tree)
            .is_none_or(|tree| tree.layer == Layer::Local);
        let is_change = |first: &Entry, last: &Entry| {
            let before = first.before.fingerprint;
            let Some(left) = last.left() else {
                return !is_local;
            };
            if is_local && Store::is_whiteout_file(&at.path) {
                return left.is_file() && !before.exists() && !copied_up.contains(at);
            } else if is_local {
                return before.is_file() && !left.exists();
            }
            let is_rewritten = || {
                before.mode == left.mode
                    && last.has_left_content(before.size, || reader.open_version(at, first))
            };
            // A guest can set a file's time back.
            let has_new_content =
                last.slot.is_some_and(|slot| slot.content_checksum != 0) && before.staged == 0;
            (!left.is_version_of(&before) || has_new_content) && !is_rewritten()
        };
        for run in entries.chunk_by(|a, b| run_of(a) == run_of(b)) {
            let mut recorded = run.iter().filter(|entry| entry.author != Author::Undo);
            if let Some(first) = recorded.next()
                && run_of(first) > latest
                && is_change(first, recorded.next_back().unwrap_or(first))
            {
                latest = run_of(first);
            }
        }
    }
    latest
}

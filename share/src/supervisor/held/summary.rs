//! Summarises what a run did to the shared directories, for the user to read when the run ends.
//!
//! The guest's writes to *shared* files went straight to the host, and the journal recorded them.
//! The guest's *held* changes wait for `belljar apply`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_policy::paths::{Kind, Mention, is_cache_by_name, mention};
use serde::Deserialize;
use tracing::warn;

use super::{Action, Held, Notable, Pending};
use crate::Result;
use crate::common::disk::MAX_TEXT_BYTES;
use crate::error::Context;
use crate::supervisor::journal::{
    JournalDir, Landed, Reader, damaged_repositories, is_git_internal, landed_since, lost_files,
};

/// What a sandbox did to its workspace and volumes since it last started. Paths in the workspace
/// are relative to it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The number of the host's files that were added, modified or deleted, outside git
    /// directories.
    pub changed: usize,
    /// How many of those were added.
    pub added: usize,
    /// How many were modified.
    pub modified: usize,
    /// How many were deleted.
    pub deleted: usize,
    /// Whether anything in a git directory was changed, as by a commit or by deleting a branch.
    pub has_git_changes: bool,
    /// The deleted files that no commit has, so that git cannot bring them back.
    pub lost: Vec<PathBuf>,
    /// The git directories that were deleted, or that git can no longer read whole.
    pub damaged_repositories: Vec<PathBuf>,
    /// Whether the numbers may be too low, because the journal is damaged.
    pub incomplete: bool,
    /// The changed or held files that a command such as `make` or `npm test` would run.
    pub would_run: Vec<PathBuf>,
    /// The changes on the host that the user might overlook.
    pub notable: Notable,
    /// The held changes.
    pub pending: Pending,
    /// The error that prevented listing the held changes, if any.
    pub unlisted: Option<Arc<crate::Error>>,
}

/// Returns whether a change to the file at `path` changes what a tool would run. `old` and `new`
/// read the two versions, and return `None` if they cannot.
fn is_run_by_tools(
    path: &Path,
    old: impl FnOnce() -> Option<Vec<u8>>,
    new: impl FnOnce() -> Option<Vec<u8>>,
) -> bool {
    #[derive(Deserialize)]
    struct Package {
        scripts: Option<serde_json::Value>,
    }

    if path.ends_with("package.json") {
        // Package managers accept files that this parser rejects, so any change to one counts.
        let parse = |text: Vec<u8>| Some(serde_json::from_slice::<Package>(&text).ok()?.scripts);
        return match new().and_then(parse) {
            Some(None) => false,
            Some(scripts) => old().and_then(parse) != Some(scripts),
            None => true,
        };
    }
    matches!(mention(path), Some((Mention::RunByTools, _)))
}

impl Held {
    /// Returns what the sandbox did since it last started. Reads the journal and scans the held
    /// changes. A failed scan is reported in [`Summary::unlisted`], and not as an error.
    pub fn summary(&mut self) -> Result<Summary> {
        let mut summary = Summary::default();
        // A guest can make the scan fail, by holding too much. The summary must still show what the
        // guest did to shared files.
        match self.pending() {
            Ok(pending) => summary.pending = pending,
            Err(error) => {
                warn!(
                    code = error.code(),
                    "cannot list the held changes for the summary"
                );
                summary.unlisted = Some(Arc::new(error));
            }
        }

        let mut would_run = BTreeSet::new();
        for change in &summary.pending.changes {
            let tree = self.tree(change.role)?;
            let held = &tree.store().context("read", self.held_dir.path())?.tree;
            let path = &change.record.path;
            let exists = change.action != Action::Deleted && change.kind != Kind::Directory;
            if exists
                && is_run_by_tools(
                    path,
                    || tree.view.host.read_small_file(path),
                    || held.read_small_file(path),
                )
            {
                would_run.insert(change.path.clone());
            }
        }
        if let Some(spec) = &self.journal
            && let Some(journal) = JournalDir::of_sandbox(&spec.journals_dir, self.held_dir.path())?
        {
            let reader = Reader::new(&journal)?;
            if let Some(start) = reader.timeline.start_of_run(u32::MAX) {
                let landed = landed_since(&reader, start);
                summary.add_landed(&reader, &landed, &mut would_run);
                summary.add_losses(&reader, start, &landed);
                summary.notable = Notable::of_run(&self.trees, &reader, start, &landed);
            }
        }
        summary.would_run = would_run.into_iter().collect();
        Ok(summary)
    }
}

impl Summary {
    /// Counts the changes that reached the host, and adds those that a tool would run to
    /// `would_run`.
    fn add_landed(
        &mut self,
        reader: &Reader<'_>,
        all: &[Landed<'_>],
        would_run: &mut BTreeSet<PathBuf>,
    ) {
        self.incomplete = !reader.timeline.damaged.is_empty();
        for landed @ Landed { at, entry, .. } in all {
            let (Some(tree), Some(action)) =
                (reader.journal.manifest.tree(at.tree), landed.action())
            else {
                continue;
            };
            if is_git_internal(tree, &at.path) {
                self.has_git_changes = true;
                continue;
            }
            self.changed += 1;
            match action {
                Action::Added => self.added += 1,
                Action::Modified => self.modified += 1,
                Action::Deleted => self.deleted += 1,
            }
            let old = || reader.read_version(at, entry, MAX_TEXT_BYTES);
            let new = || reader.root(at.tree).ok()?.read_small_file(&at.path);
            if landed.has_file() && is_run_by_tools(&at.path, old, new) {
                would_run.insert(reader.describe(at));
            }
        }
    }

    /// Adds what only the journal can bring back.
    fn add_losses(&mut self, reader: &Reader<'_>, start: u32, landed: &[Landed<'_>]) {
        let mut lost = lost_files(reader, start, landed);
        // A cache goes with its directory, and is made again from the source.
        lost.retain(|at| !at.path.ancestors().any(is_cache_by_name));
        self.lost = lost.into_iter().map(|at| reader.describe(at)).collect();
        let damaged = damaged_repositories(reader, start, landed);
        self.damaged_repositories = damaged.iter().map(|at| reader.describe(at)).collect();
    }
}

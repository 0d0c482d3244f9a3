//! The `undo` command: its options, its steps from the locks to the rollback, and its report.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use tracing::{info, warn};

use super::attributes::Attributes;
use super::databases::check_no_database_in_use;
use super::files::{RestoredFile, choose_origins};
use super::leftovers::TemporaryNames;
use super::plan::{Plan, Step, Wanted};
use super::run::{Progress, Runner};
use super::target::{Selection, Target};
use super::{Journal, Locks};
use crate::common::disk::{Store, TreePath};
use crate::common::journal::{CheckpointKind, Recorder, is_scratch};
use crate::common::view::Layer;
use crate::error::Context;
use crate::supervisor::journal::{Author, Reader, Unrestorable, is_git_internal};
use crate::supervisor::local::LocalFiles;
use crate::{Action, Error, Result};

/// The options of [`Journal::undo`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct UndoOptions {
    /// The number or the label of the checkpoint to return to, or the id of one
    /// [`HostVersion`](crate::HostVersion).
    ///
    /// The default takes back the latest run that changed anything. The user's edits during that run
    /// stay, and those that the guest replaced come back.
    pub to: Option<String>,
    /// Restore only these paths and what is beneath them. A relative one starts at the workspace.
    pub paths: Vec<PathBuf>,
    /// Overwrite the files that the host has changed since, instead of failing. The journal keeps
    /// what is overwritten.
    pub force: bool,
    /// Leave those files as they are, instead of failing.
    pub keep_mine: bool,
    /// Only report what would be done.
    pub dry_run: bool,
}

/// What an `undo` did, or would do. Paths in the workspace are relative to it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Undone {
    /// The checkpoint that it returned to. `None` if no run has changed anything.
    pub to: Option<u32>,
    /// The checkpoint that it made first. Returning to that takes the `undo` back.
    pub checkpoint: Option<u32>,
    /// Where it put the one version of the host's that was asked for. That is a new directory if
    /// other files are in the way.
    pub version: Option<PathBuf>,
    /// What it did to the host's files, outside git directories. A directory is listed only if
    /// none of its entries is.
    pub changes: Vec<(Action, PathBuf)>,
    /// How many entries of git directories it changed.
    pub git_files: usize,
    /// How many held changes it took back or brought back.
    pub held_files: usize,
    /// The same for local files.
    pub local_files: usize,
    /// The files that the host had changed since. They are overwritten only with `force`.
    pub conflicts: Vec<PathBuf>,
    /// The git directories that it left as they are, because the user has worked in them.
    pub kept_repositories: Vec<PathBuf>,
    /// The files that got the user's version from during the run, and not the start's. That may
    /// include what the guest had written before.
    pub with_host_versions: Vec<PathBuf>,
    /// The files that could not be restored.
    pub unrestorable: Vec<(PathBuf, Unrestorable)>,
    /// The logs of the journal that have lost records. The changes that those described stay.
    pub damaged_logs: Vec<PathBuf>,
}

impl Undone {
    /// Returns whether nothing had to change.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.git_files + self.held_files + self.local_files == 0
    }

    /// Returns whether everything that was asked for could be done.
    pub fn is_complete(&self) -> bool {
        self.unrestorable.is_empty() && self.damaged_logs.is_empty()
    }
}

impl Journal {
    /// Returns the shared directories, with the held and local files, to a checkpoint: all of the
    /// selected paths, or none. Blocks the guest's writes until it returns. `progress` is called
    /// with the work that is done, and with all the work.
    ///
    /// Fails if the host has since changed a file that would be overwritten. Damage to the journal
    /// is no error: the rest is restored, and the result names it.
    pub fn undo(
        &mut self,
        options: &UndoOptions,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Undone> {
        let started = Instant::now();
        let Locks {
            held,
            journal: lock,
        } = self.lock()?;
        if let Some(held) = &held {
            held.check_not_interrupted()?;
        }
        let reader = Reader::new(&self.dir)?;
        let timeline = &reader.timeline;
        let mut undone = Undone {
            damaged_logs: [&timeline.damaged[..], &timeline.cut_short].concat(),
            ..Undone::default()
        };
        let Some(target) = Target::resolve(&reader, options.to.as_deref())? else {
            return Ok(undone);
        };
        let selection = Selection::new(&reader, &options.paths)?;
        let plan = Plan::new(&reader, target, &selection, options.force)?;
        let files = choose_origins(&reader, &plan, target);
        let changed = changed_steps(&plan, &files);
        undone.to = Some(target.checkpoint());
        undone.describe(&reader, &plan, &changed);
        let attributes = Attributes {
            reader: &reader,
            target,
            selection: &selection,
            force: options.force,
        };
        let mut with_xattrs: Vec<_> = attributes.changes().into_iter().map(|(at, _)| at).collect();
        with_xattrs.dedup();
        with_xattrs.retain(|at| changed.binary_search_by_key(at, |(at, _)| at).is_err());
        undone.add_modified(&reader, &with_xattrs);
        if matches!(target, Target::Version { .. }) {
            undone.version = changed.last().map(|(at, _)| reader.describe(at));
        }
        if options.dry_run {
            return Ok(undone);
        }
        if !undone.conflicts.is_empty() && !options.force && !options.keep_mine {
            return Err(Error::UndoConflicts {
                paths: undone.conflicts,
            });
        }
        check_no_database_in_use(&reader, &changed)?;
        let has_work = !changed.is_empty() || !files.is_empty() || !with_xattrs.is_empty();
        if !has_work && !TemporaryNames::new(&self.dir).has_leftovers() {
            return Ok(undone);
        }

        // The refs that an `apply` imported may be about to go, and must then be offered again.
        let is_applied = |at: &TreePath| {
            reader
                .entries(at)
                .iter()
                .any(|it| it.author == Author::Review && it.checkpoint >= target.checkpoint())
        };
        if let Some(held) = held
            .as_ref()
            .filter(|_| changed.iter().any(|(at, _)| is_applied(at)))
        {
            held.forget_imported_refs()?;
        }
        let recording = self.dir.record(lock, CheckpointKind::BeforeUndo, None)?;
        let recorder = &recording.recorder;
        let checkpoint = recorder
            .make_checkpoint()
            .context("write to", self.path())?;
        if let Err(error) = Runner::new(&reader, &plan, &files, recorder)
            .and_then(|it| it.run(progress))
            .and_then(|()| attributes.restore(&plan, recorder))
        {
            warn!(code = error.code(), "the undo failed, rolling back");
            return match self.roll_back(recorder, checkpoint, &mut |_, _| {}) {
                Ok(()) => Err(error),
                Err(second) => {
                    warn!(code = second.code(), "cannot roll the undo back");
                    Err(Error::UndoInterrupted(error.into()))
                }
            };
        }
        keep_local_files(&reader, &changed);
        info!(steps = changed.len(), elapsed = ?started.elapsed(), "returned to a checkpoint");
        undone.checkpoint = Some(checkpoint);
        Ok(undone)
    }

    /// Takes back what a failed `undo` has done since its own `checkpoint`.
    fn roll_back(
        &self,
        recorder: &Arc<Recorder>,
        checkpoint: u32,
        progress: Progress<'_>,
    ) -> Result<()> {
        recorder.finish();
        let reader = Reader::new(&self.dir)?;
        let target = Target::Checkpoint(checkpoint);
        let plan = Plan::new(&reader, target, &Selection::default(), false)?;
        let files = choose_origins(&reader, &plan, target);
        Runner::new(&reader, &plan, &files, recorder)?.run(progress)?;
        let attributes = Attributes {
            reader: &reader,
            target,
            selection: &Selection::default(),
            force: false,
        };
        attributes.restore(&plan, recorder)
    }
}

/// Returns the steps that change something, in order.
fn changed_steps<'a>(
    plan: &'a Plan<'a>,
    files: &[RestoredFile<'a>],
) -> Vec<(&'a TreePath, &'a Step<'a>)> {
    let changed_names = files.iter().flat_map(|file| {
        if file.needs_repair {
            &file.names
        } else {
            &file.missing
        }
    });
    let changed_names: BTreeSet<_> = changed_names.copied().collect();
    let steps = plan.steps.iter();
    steps
        .filter(|(at, step)| !matches!(step.wanted, Wanted::File(..)) || changed_names.contains(at))
        .collect()
}

impl Undone {
    /// Adds the entries that only get their extended attributes back.
    fn add_modified(&mut self, reader: &Reader<'_>, paths: &[&TreePath]) {
        for at in paths {
            match reader.journal.manifest.tree(at.tree) {
                Some(tree) if tree.layer == Layer::Held => self.held_files += 1,
                Some(tree) if tree.layer == Layer::Local => self.local_files += 1,
                Some(tree) if is_git_internal(tree, &at.path) => self.git_files += 1,
                _ => self.changes.push((Action::Modified, reader.describe(at))),
            }
        }
    }

    fn describe(
        &mut self,
        reader: &Reader<'_>,
        plan: &Plan<'_>,
        changed: &[(&TreePath, &Step<'_>)],
    ) {
        let manifest = &reader.journal.manifest;
        let mut in_stores = BTreeSet::new();
        for (position, &(at, step)) in changed.iter().enumerate() {
            let Some(tree) = manifest.tree(at.tree).filter(|_| !is_scratch(&at.path)) else {
                continue;
            };
            let is_dir = match step.wanted {
                Wanted::Nothing => step.now.fingerprint.is_dir(),
                Wanted::Dir(_) => step.now.fingerprint.is_dir() || !step.now.fingerprint.exists(),
                Wanted::File(..) => false,
            };
            let is_inside = |(next, _): &(&TreePath, _)| {
                next.tree == at.tree && next.path.starts_with(&at.path)
            };
            if tree.layer != Layer::Host {
                // A file and its whiteout are one change.
                let whiteout = Store::shared_path(&at.path)
                    .map_or_else(|| at.path.clone(), Store::whiteout_file);
                if !is_dir && in_stores.insert((at.tree, whiteout)) {
                    *if tree.layer == Layer::Held {
                        &mut self.held_files
                    } else {
                        &mut self.local_files
                    } += 1;
                }
            } else if is_git_internal(tree, &at.path) {
                self.git_files += 1;
            } else if !(is_dir && changed.get(position + 1).is_some_and(is_inside)) {
                let action = match step.wanted {
                    Wanted::Nothing => Action::Deleted,
                    _ if step.now.fingerprint.exists() => Action::Modified,
                    _ => Action::Added,
                };
                self.changes.push((action, reader.describe(at)));
            }
        }
        self.conflicts = plan
            .conflicts
            .iter()
            .map(|at| reader.describe(at))
            .collect();
        self.kept_repositories = plan
            .kept_repositories
            .iter()
            .map(|at| reader.describe(at))
            .collect();
        let is_file_of_users = |at: &&TreePath| {
            let tree = manifest
                .tree(at.tree)
                .filter(|tree| tree.layer == Layer::Host);
            tree.is_some_and(|tree| !is_git_internal(tree, &at.path))
                && changed.binary_search_by_key(at, |(at, _)| at).is_ok()
        };
        self.with_host_versions = plan
            .with_host_versions
            .iter()
            .filter(is_file_of_users)
            .map(|at| reader.describe(at))
            .collect();
        let unrestorable = plan.unrestorable.iter();
        self.unrestorable = unrestorable
            .map(|(at, why)| (reader.describe(at), *why))
            .collect();
    }
}

/// Local files belong to one repository, which is known by when its `.git` was created. Tells them
/// that a restored `.git` is still that one.
fn keep_local_files(reader: &Reader<'_>, changed: &[(&TreePath, &Step<'_>)]) {
    let manifest = &reader.journal.manifest;
    let restored = changed
        .iter()
        .filter(|(at, _)| at.path == Path::new(".git"));
    for shared in restored.filter_map(|(at, _)| Some(&manifest.tree(at.tree)?.shared)) {
        for (id, store) in (0..).zip(&manifest.trees) {
            if store.layer == Layer::Local
                && store.shared == *shared
                && store.dir.is_absolute()
                && reader.root(id).is_ok()
                && let Err(error) = LocalFiles::keep_for(&store.dir, shared)
            {
                warn!(%error, "cannot keep the local files for the restored repository");
            }
        }
    }
}

//! `apply` moves held changes to the host: all of the selected changes, or none. Held changes are
//! the guest's writes that were kept in a *store* instead of the host's files. There, a *whiteout*
//! hides each host entry that the guest replaced or deleted.
//!
//! 1. It takes the lock, which blocks the guest's writes, and scans the stores (`scan`).
//! 2. It stops if a change differs from what `diff` showed, or conflicts with a change on the host.
//! 3. It copies the objects of the guest's commits (`commits`). No ref names them yet, so they have
//!    no effect.
//! 4. It stages each new file beside the host's files, and saves a [`Plan`] as `plan.json`.
//! 5. It runs the plan's steps, each of which is one rename or one change of a directory's mode
//!    (`staging`). If a step fails, it rolls back the earlier ones.
//! 6. It drops the applied files and their whiteouts from the stores, so that the guest sees the
//!    host's files again. Then it deletes the plan.
//!
//! The saved plan is a journal. If `apply` is killed after step 4, the next one finds the plan and
//! finishes it.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::commits::ImportedRefs;
use super::fast_forward::Branch;
use super::progress::Pass;
use super::scan::{Conflict, HeldTree, Record};
use super::staging::Step;
use super::{Held, LOCK_TIMEOUT, SHOWN_FILE, Selection, lock};
use crate::common::config::Role;
use crate::common::disk::{Version, raw_path};
use crate::common::journal::CheckpointKind;
use crate::error::Context;
use crate::{Error, Result};

pub(super) const PLAN_FILE: &str = "plan.json";

/// The options of [`Held::apply`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// The sandbox's name. Its refs are imported under `refs/belljar/NAME/`.
    pub name: String,
    /// Apply only the changes at and beneath these paths. If this is empty, apply all changes.
    pub paths: Vec<PathBuf>,
    /// Overwrite files that the host has also changed, and apply files that are too large to show,
    /// instead of failing.
    pub force: bool,
    /// Commit the changes to a new branch with this name, and leave the checkout unchanged. The
    /// files stay held.
    pub branch: Option<String>,
    /// Also move the checkout's branch and index to the commit that the guest has checked out. This
    /// cannot be combined with `paths` or `branch`.
    pub fast_forward: bool,
}

impl ApplyOptions {
    /// Returns the options that apply everything that the sandbox `name` holds.
    pub fn new(name: impl ToString) -> Self {
        Self {
            name: name.to_string(),
            ..Self::default()
        }
    }
}

/// What an `apply` did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// How many of the listed changes reached the checkout.
    pub files: usize,
    /// The full names of the refs that the `apply` wrote.
    pub refs: Vec<String>,
    /// Whether the `apply` first finished an earlier `apply` that was interrupted.
    pub resumed: bool,
    /// The checkout's branch, if it was fast-forwarded, or if it lacks commits that were imported.
    pub branch: Option<Branch>,
}

/// The journal of an `apply` in progress.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    /// The held entries to drop from the stores once the steps are done.
    sources: Vec<Source>,
    /// The guest's refs to record as imported.
    #[serde(rename = "delivered")]
    pub(super) imported: ImportedRefs,
    /// The refs to report in [`Applied`].
    pub(super) refs: Vec<String>,
    /// The number of changes to report in [`Applied`].
    files: usize,
    /// Whether every step is done.
    #[serde(rename = "landed")]
    steps_done: bool,
}

/// A held entry, and its version when the plan was made.
#[derive(Debug, Serialize, Deserialize)]
struct Source {
    role: Role,
    #[serde(with = "raw_path")]
    path: PathBuf,
    held: Option<Version>,
}

impl Held {
    /// Applies the selected changes to the host, either all of them or none. If an earlier `apply`
    /// was interrupted, finishes that one first. Waits up to a minute for the lock, and then blocks
    /// the guest's writes until it returns. Fails if a change differs from what
    /// [`show`](Self::show) recorded, or has a conflict that `options.force` does not override.
    pub fn apply(&mut self, options: &ApplyOptions) -> Result<Applied> {
        let is_whole_checkout = options.paths.is_empty() && options.branch.is_none();
        if options.fast_forward && !is_whole_checkout {
            let problem = "not all of the changes would reach the checkout".into();
            return Err(Error::NoFastForward { problem });
        }
        let _lock = lock(&self.held_dir, LOCK_TIMEOUT)?;
        let _recording = self.record(CheckpointKind::BeforeApply)?;
        let started = Instant::now();
        let mut applied = self.resume()?;
        let all = self.pending()?;
        let selection = match self.select(&options.paths, Some(&all)) {
            Err(Error::NothingHeld { .. }) if applied.resumed => return Ok(applied),
            other => other?,
        };
        let selected = if selection.is_all() {
            all
        } else {
            self.pending_in(&selection)?
        };
        self.check_shown(&selected)?;

        let mut plan = Plan::default();
        if options.branch.is_none() {
            plan.files = selected.changes.len();
            let mut conflicts = Vec::new();
            for tree in &self.trees {
                let records = tree.selected_records(&selection);
                for record in &records {
                    // `force` never deletes the host's other files in a directory.
                    if let Some(conflict) = &record.conflict
                        && (!options.force
                            || *conflict == Conflict::Occupied
                            || conflict.exposes_secret())
                    {
                        conflicts.push((tree.display_path(&record.path), conflict.clone()));
                    }
                }
                tree.check_databases(&records)?;
                plan.add(tree.view.config.role, &records);
            }
            if !conflicts.is_empty() {
                return Err(Error::Conflicts { conflicts });
            }
            self.record_own_values(&selection);
        }
        self.import_commits(options, &selected.refs, &selection, &mut plan)?;
        if options.fast_forward {
            self.check_fast_forward(&selected.refs)?;
        }

        let staged = self
            .stage(&plan.steps)
            .and_then(|()| self.held_dir.write(PLAN_FILE, &plan, true));
        if let Err(error) = staged {
            self.held_dir.delete(PLAN_FILE)?;
            self.remove_staging()?;
            return Err(error);
        }

        applied.files += plan.files;
        applied.refs.extend(plan.refs.iter().cloned());
        self.run_plan(plan)?;
        if selection.is_all() {
            self.held_dir.delete(SHOWN_FILE)?;
        }
        if options.fast_forward {
            let moved = self.fast_forward();
            applied.branch = moved.map_err(|cause| Error::BranchNotMoved(cause.into()))?;
        } else if is_whole_checkout && !applied.refs.is_empty() {
            applied.branch = self.compare_branch();
        }
        let elapsed = started.elapsed();
        info!(
            files = applied.files,
            refs = applied.refs.len(),
            ?elapsed,
            "applied held changes"
        );
        Ok(applied)
    }

    /// Returns whether an `apply` left its plan behind.
    pub(super) fn is_interrupted(&self) -> Result<bool> {
        let plan = self.held_dir.root.stat(Path::new(PLAN_FILE));
        Ok(plan.context("read", self.held_dir.path())?.is_some())
    }

    /// Finishes an interrupted `apply`, if there is one, and returns what it applied. If that
    /// `apply` cannot be finished because its staged files are gone, only deletes its plan and its
    /// other leftovers.
    fn resume(&self) -> Result<Applied> {
        match self.held_dir.read::<Plan>(PLAN_FILE)? {
            Some(plan) if plan.steps_done || self.is_staged(&plan.steps) => {
                info!(steps = plan.steps.len(), "finishing an interrupted apply");
                let applied = Applied {
                    files: plan.files,
                    refs: plan.refs.clone(),
                    resumed: true,
                    branch: None,
                };
                self.run_plan(plan)?;
                Ok(applied)
            }
            // There is no plan, or its staged files are gone. The stores still have every change,
            // so the caller can make a new plan.
            _ => {
                self.held_dir.delete(PLAN_FILE)?;
                self.remove_staging()?;
                Ok(Applied::default())
            }
        }
    }

    /// Takes back an interrupted `apply`, unless all of its steps are done, and deletes its
    /// leftovers.
    pub(super) fn abandon_apply(&self) -> Result<()> {
        match self.held_dir.read::<Plan>(PLAN_FILE)? {
            Some(plan) if plan.steps_done => self.run_plan(plan),
            Some(plan) if self.is_staged(&plan.steps) => self.take_back(&plan),
            _ => self.remove_staging(),
        }
    }

    /// Rolls back the steps of `plan` that are done, and deletes the plan and the staged files.
    fn take_back(&self, plan: &Plan) -> Result<()> {
        // Delete the plan first. Otherwise, after a crash, a step that was rolled back would look
        // like one that is done.
        self.held_dir.delete(PLAN_FILE)?;
        self.roll_back(&plan.steps)?;
        self.remove_staging()
    }

    /// Runs the remaining steps of a saved plan, and then drops the applied entries from the
    /// stores, records the imported refs, and deletes the plan. If a step fails, rolls back and
    /// returns its error.
    fn run_plan(&self, mut plan: Plan) -> Result<()> {
        if !plan.steps_done {
            if let Err(error) = self.run_steps(&plan.steps) {
                warn!(
                    code = error.code(),
                    "a step of the apply failed, rolling back"
                );
                self.take_back(&plan)?;
                return Err(error);
            }
            plan.steps_done = true;
            self.held_dir.write(PLAN_FILE, &plan, true)?;
        }
        self.remove_staging()?;

        for source in self
            .progress
            .track(Pass::CleaningUp, plan.sources.iter().rev())
        {
            let dropped = self.tree(source.role)?.drop_applied(source);
            dropped.context("update the held changes in", self.held_dir.path())?;
        }
        for tree in &self.trees {
            let sources = plan.sources.iter();
            let sources = sources.filter(|source| source.role == tree.view.config.role);
            let forgotten = tree.forget_moved(&sources.map(|source| &*source.path).collect());
            forgotten.context("update the held changes in", self.held_dir.path())?;
        }
        self.record_imported(plan.imported)?;
        self.held_dir.delete(PLAN_FILE)
    }
}

impl Plan {
    /// Adds the steps that apply `records`, and notes their entries for removal from the store.
    /// Removals come first, with children before their parents. The other steps follow, with
    /// parents first.
    pub(super) fn add(&mut self, role: Role, records: &[&Record]) {
        let step = |record: &Record, before, after| Step {
            role,
            path: record.path.clone(),
            before,
            after,
            text: record.merged.clone(),
        };
        let is_dir = |version: &Option<Version>| version.as_ref().is_some_and(Version::is_dir);
        // A rename can replace only a file with a file. In other cases the host's entry is removed
        // first.
        let must_remove_first =
            |record: &Record| record.held.is_none() || is_dir(&record.held) != is_dir(&record.host);
        let differing = || records.iter().filter(|record| record.differs);
        for record in differing()
            .rev()
            .filter(|r| r.host.is_some() && must_remove_first(r))
        {
            self.steps.push(step(record, record.host.clone(), None));
        }
        for record in differing().filter(|record| record.held.is_some()) {
            let before = record.host.clone().filter(|_| !must_remove_first(record));
            let after = match (&record.merged, &record.host) {
                (Some(text), Some(host)) => Some(Version::of_text(
                    text,
                    record.merged_mode.unwrap_or(host.mode),
                )),
                _ => record.held.clone(),
            };
            self.steps.push(step(record, before, after));
        }
        self.sources.extend(records.iter().map(|record| Source {
            role,
            path: record.path.clone(),
            held: record.held.clone(),
        }));
    }
}

impl HeldTree {
    /// Returns the records in `selection`, and those of the parent directories that they need.
    pub(super) fn selected_records(&self, selection: &Selection) -> Vec<&Record> {
        if selection.is_all() {
            return self.records.iter().collect();
        }
        let is_selected = |record: &Record| selection.contains(&self.absolute(&record.path));
        let mut needed = HashSet::new();
        for record in &self.records {
            if record.differs && record.held.is_some() && is_selected(record) {
                needed.extend(record.path.ancestors());
            }
        }
        let is_needed =
            |record: &Record| needed.contains(&*record.path) && !record.is_directory_mode();
        self.records
            .iter()
            .filter(|record| is_selected(record) || is_needed(record))
            .collect()
    }

    /// Drops an applied entry and its whiteout from the store, so that the guest sees the host's
    /// entry again. Keeps a directory that still has entries. If the guest has changed the entry
    /// again, keeps that change, and only updates the whiteout to the applied version.
    fn drop_applied(&self, source: &Source) -> io::Result<()> {
        let store = self.store()?;
        let host = &self.view.host;
        let path = &source.path;
        let current = self.held_version(path)?;
        let has_whiteout = store.has_whiteout(path)?;
        let is_dir = |version: &Option<Version>| version.as_ref().is_some_and(Version::is_dir);
        if current == source.held || (is_dir(&current) && is_dir(&source.held)) {
            store.remove_whiteout(path)?;
            return match store.tree.stat(path)? {
                Some(meta) if store.tree.list(path)?.is_empty() => {
                    store.tree.remove(path, meta.is_dir())
                }
                _ => Ok(()),
            };
        }

        // Either the entry was dropped before a crash, or the guest has changed it again. In the
        // second case, the new change is now relative to the applied version.
        match host.stat(path)? {
            Some(meta) if current.is_some() || has_whiteout => store
                .prepare_host_whiteout(host, path, &meta, true)?
                .commit(),
            _ => store.remove_whiteout(path),
        }
    }
}

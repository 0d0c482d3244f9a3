//! `apply`: decides what lands, has it land, and then lets go of it.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Kind, Reason};
use serde::{Deserialize, Serialize};

use super::commits::Delivered;
use super::scan::{Conflict, Record, Tree, held_version};
use super::staging::Step;
use super::{Held, LOCK_PATIENCE, SHOWN, Selection, lock};
use crate::common::config::Role;
use crate::common::disk::{Version, raw_path};
use crate::error::Context;
use crate::{Error, Result};

pub(super) const PLAN: &str = "plan.json";

/// How to apply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// The sandbox's name. Its commits arrive under `refs/belljar/NAME/`.
    pub name: String,
    /// Only what is at and beneath these. With none, all.
    pub paths: Vec<PathBuf>,
    /// Replace what the host has changed meanwhile, instead of stopping.
    pub force: bool,
    /// Make a new branch of the work instead, and leave the checkout alone. The files stay held.
    pub branch: Option<String>,
}

impl ApplyOptions {
    /// For all that the sandbox of this name holds.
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
    /// The refs that it wrote.
    pub refs: Vec<String>,
    /// Whether it first finished one that had been cut short.
    pub resumed: bool,
}

/// An `apply` that has begun, as it is written down.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    /// The guest's entries that the steps stand for.
    sources: Vec<Source>,
    pub(super) delivered: Delivered,
    pub(super) refs: Vec<String>,
    files: usize,
    /// Whether every step is done.
    landed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct Source {
    role: Role,
    #[serde(with = "raw_path")]
    path: PathBuf,
    held: Option<Version>,
}

impl Held {
    /// Lands held changes on the host: all that are asked for, or none. If an earlier `apply` was
    /// cut short, this finishes that first.
    pub fn apply(&mut self, options: &ApplyOptions) -> Result<Applied> {
        let _lock = lock(&self.folder, LOCK_PATIENCE)?;
        let mut applied = self.resume()?;
        let all = self.pending()?;
        let selection = match self.select(&options.paths, Some(&all)) {
            Err(Error::NothingHeld { .. }) if applied.resumed => return Ok(applied),
            other => other?,
        };
        let chosen = self.listed(&selection)?;
        self.check_shown(&chosen)?;

        let mut plan = Plan::default();
        if options.branch.is_none() {
            plan.files = chosen.changes.len();
            let mut conflicts = Vec::new();
            for tree in &self.trees {
                let records = tree.chosen_records(&selection);
                conflicts.extend(records.iter().filter_map(|record| {
                    let conflict = record.conflict.clone()?;
                    let stands = !options.force || conflict == Conflict::Occupied;
                    stands.then(|| (tree.shown_path(&record.path), conflict))
                }));
                plan.add(tree.view.config.role, &records);
            }
            if !conflicts.is_empty() {
                return Err(Error::Conflicts { conflicts });
            }
        }
        self.bring_commits(options, &chosen.refs, &selection, &mut plan)?;

        let begun = self
            .stage(&plan.steps)
            .and_then(|()| self.folder.write(PLAN, &plan, true));
        if let Err(error) = begun {
            self.folder.delete(PLAN)?;
            self.remove_staging()?;
            return Err(error);
        }
        applied.files += plan.files;
        applied.refs.extend(plan.refs.iter().cloned());
        self.finish(plan)?;
        if selection.is_all() {
            self.folder.delete(SHOWN)?;
        }
        Ok(applied)
    }

    pub(super) fn is_interrupted(&self) -> Result<bool> {
        let plan = self.folder.root.stat(Path::new(PLAN));
        Ok(plan.context("read", self.folder.path())?.is_some())
    }

    fn resume(&self) -> Result<Applied> {
        match self.folder.read::<Plan>(PLAN)? {
            Some(plan) if plan.landed || self.is_staged(&plan.steps) => {
                let applied = Applied {
                    files: plan.files,
                    refs: plan.refs.clone(),
                    resumed: true,
                };
                self.finish(plan).map(|()| applied)
            }
            // The store still has everything, so a plan whose files are gone is made again.
            _ => {
                self.folder.delete(PLAN)?;
                self.remove_staging().map(|()| Applied::default())
            }
        }
    }

    fn finish(&self, mut plan: Plan) -> Result<()> {
        if !plan.landed {
            if let Err(error) = self.advance(&plan.steps) {
                // First, since a step that is taken back looks like one that is done.
                self.folder.delete(PLAN)?;
                self.retreat(&plan.steps)?;
                self.remove_staging()?;
                return Err(error);
            }
            plan.landed = true;
            self.folder.write(PLAN, &plan, true)?;
        }
        self.remove_staging()?;
        for source in plan.sources.iter().rev() {
            let released = self.tree(source.role)?.release(source);
            released.context("update the held changes in", self.folder.path())?;
        }
        self.record_delivered(plan.delivered)?;
        self.folder.delete(PLAN)
    }
}

impl Plan {
    /// Removals come first, children before their parents. Then all else, parents first.
    pub(super) fn add(&mut self, role: Role, records: &[&Record]) {
        let step = |record: &Record, before, after| Step {
            role,
            path: record.path.clone(),
            before,
            after,
            text: record.merged.clone(),
        };
        let is_dir = |version: &Option<Version>| version.as_ref().is_some_and(Version::is_dir);
        let must_clear =
            |record: &Record| record.held.is_none() || is_dir(&record.held) || is_dir(&record.host);
        let differing = || records.iter().filter(|record| record.differs);
        for record in differing()
            .rev()
            .filter(|r| r.host.is_some() && must_clear(r))
        {
            self.steps.push(step(record, record.host.clone(), None));
        }
        for record in differing().filter(|record| record.held.is_some()) {
            let before = record.host.clone().filter(|_| !must_clear(record));
            let after = match (&record.merged, &record.host) {
                (Some(text), Some(host)) => Some(Version::of_text(text, host.mode)),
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

impl Tree {
    /// The records in `selection`, and those of the directories that they need.
    pub(super) fn chosen_records(&self, selection: &Selection) -> Vec<&Record> {
        let is_chosen = |record: &Record| selection.has(&self.absolute(&record.path));
        let written = self
            .records
            .iter()
            .filter(|r| r.differs && r.held.is_some() && is_chosen(r));
        let needed: HashSet<_> = written.flat_map(|record| record.path.ancestors()).collect();
        let records = self.records.iter();
        records
            .filter(|r| is_chosen(r) || needed.contains(&*r.path))
            .collect()
    }

    /// Lets the guest see the host's entry in place of one of its own that has landed.
    fn release(&self, source: &Source) -> io::Result<()> {
        let (store, host, path) = (self.store()?, &self.view.host, &source.path);
        let now = held_version(store, path)?;
        let is_marked = store.is_marked(path)?;
        if now == source.held {
            store.unmark(path)?;
            return match store.tree.stat(path)? {
                Some(meta) if store.tree.list(path)?.is_empty() => {
                    store.tree.remove(path, meta.is_dir())
                }
                _ => Ok(()),
            };
        }
        // Either this was released before a crash, or the guest has changed it again since. Then
        // that change now starts from what has landed.
        match host.stat(path)? {
            Some(meta) if now.is_some() || is_marked => {
                let guard = self.view.rules.scope(path, Kind::File).guard();
                store
                    .mark_host(host, path, &meta, guard == Some(Reason::GitConfig))?
                    .set()
            }
            _ => store.unmark(path),
        }
    }
}

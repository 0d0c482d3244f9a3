//! Plans an `undo`: compares each recorded path with what it is to have, and finds the conflicts.
//! It changes nothing.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Bound;
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::git::protect_repositories;
use super::leftovers;
use super::target::{Selection, Target};
use crate::common::config::Role;
use crate::common::disk::{Store, TreePath, is_errno, parent};
use crate::common::journal::{Fingerprint, Stat, is_scratch};
use crate::common::view::Layer;
use crate::error::Context;
use crate::supervisor::journal::{
    Author, Base, Entry, Reader, Source, Unrestorable, entry_at, have_same_bytes,
};
use crate::{Error, Result};

/// What a path is to have.
#[derive(Clone, Debug)]
pub(super) enum Wanted<'a> {
    Nothing,
    /// A directory. It has no entry if the host removed it, and a restored file needs it.
    Dir(Option<&'a Entry>),
    /// Anything else. Only a regular file has a source.
    File(&'a Entry, Option<Source>),
}

/// A path that may have to change.
#[derive(Clone, Debug)]
pub(super) struct Step<'a> {
    pub(super) now: Stat,
    pub(super) wanted: Wanted<'a>,
}

impl Step<'_> {
    /// Returns whether the path is to get a directory that it does not have.
    pub(super) fn creates_dir(&self) -> bool {
        matches!(self.wanted, Wanted::Dir(_)) && !self.now.fingerprint.is_dir()
    }
}

#[derive(Debug, Default)]
pub(super) struct Plan<'a> {
    /// Parents come before their entries.
    pub(super) steps: BTreeMap<TreePath, Step<'a>>,
    /// The paths that the host has changed since they were last recorded. They have a step only if
    /// the plan was forced.
    pub(super) conflicts: Vec<TreePath>,
    pub(super) unrestorable: Vec<(TreePath, Unrestorable)>,
    /// The paths at which the recorded changes left a file that the host has removed.
    pub(super) removed_on_host: Vec<TreePath>,
    /// The git directories that stay as they are, because the user has worked in them.
    pub(super) kept_repositories: Vec<TreePath>,
    /// The paths that get a version which the host wrote after the guest had changed them.
    pub(super) with_host_versions: Vec<TreePath>,
}

struct Planner<'a> {
    reader: &'a Reader<'a>,
    force: bool,
    plan: Plan<'a>,
}

impl<'a> Plan<'a> {
    /// Plans to return the paths in `selection` to `target`. With `force`, that includes those that
    /// the host has changed.
    pub(super) fn new(
        reader: &'a Reader<'a>,
        target: Target,
        selection: &Selection,
        force: bool,
    ) -> Result<Self> {
        let mut planner = Planner {
            reader,
            force,
            plan: Self::default(),
        };
        let keeps_local = reader.timeline.thinned.local_through >= Some(target.checkpoint());
        for (at, entries) in &reader.timeline.paths {
            let Some(tree) = reader.journal.manifest.tree(at.tree) else {
                continue;
            };
            let Some((entry, last)) = target.entry(entries, tree.layer).zip(entries.last()) else {
                continue;
            };
            let before = entry.before.fingerprint;
            let is_selected = selection.contains(at);
            let is_whiteout = tree.layer != Layer::Host && Store::is_whiteout_file(&at.path);
            let may_be_needed = if is_whiteout {
                !before.exists()
            } else {
                before.is_dir()
            };
            if !(is_selected || may_be_needed && selection.is_above(at))
                || (keeps_local && tree.layer == Layer::Local)
                || leftovers::is_temporary(&at.path)
            {
                continue;
            }
            match reader.root(at.tree) {
                Err(_) if tree.role == Role::Workspace && tree.layer == Layer::Host => {
                    return Err(Error::RecordedDirGone {
                        path: tree.dir.clone(),
                    });
                }
                Err(_) if tree.layer == Layer::Host => {
                    let gone = (TreePath::new(at.tree, ""), Unrestorable::DirectoryGone);
                    if planner.plan.unrestorable.last() != Some(&gone) {
                        planner.plan.unrestorable.push(gone);
                    }
                    continue;
                }
                // The sandbox has been removed, or the local files have been reset.
                Err(_) => continue,
                Ok(_) => {}
            }
            let now = reader.stat(at).context("examine", &reader.describe(at))?;
            if is_selected || !now.fingerprint.is_dir() {
                // A whiteout is rewritten when a later run takes it over.
                let is_hosts = !is_whiteout && reader.is_overtaken(at, last, &now);
                planner.add(at, tree.layer, entry, now, is_hosts.then_some(last));
                let at_checkpoint = entry_at(entries, target.checkpoint());
                if matches!(target, Target::WithoutGuest(_))
                    && at_checkpoint.is_some_and(|it| it.position != entry.position)
                {
                    planner.plan.with_host_versions.push(at.clone());
                }
            }
        }
        protect_repositories(reader, &mut planner.plan, target.checkpoint(), force);
        let is_version = matches!(target, Target::Version { .. });
        let version = planner.plan.steps.first_key_value().filter(|_| is_version);
        let version = version.map(|(at, step)| (at.clone(), step.wanted.clone()));
        let mut checked = planner
            .check_parents()
            .and_then(|()| planner.check_removed_dirs());
        if let Some((at, wanted)) = version.filter(|_| !planner.plan.unrestorable.is_empty()) {
            checked = checked.and_then(|()| planner.restore_aside(&at, wanted));
        }
        checked.context("examine the files of", reader.journal.path())?;
        Ok(planner.plan)
    }
}

impl<'a> Planner<'a> {
    /// Adds the step that gives `at` what `entry` records, if one is needed. `overtaken` is the
    /// path's last entry, if the host has changed the path since.
    fn add(
        &mut self,
        at: &TreePath,
        layer: Layer,
        entry: &'a Entry,
        now: Stat,
        overtaken: Option<&Entry>,
    ) {
        let found = now.fingerprint;
        let before = if is_scratch(&at.path) {
            Fingerprint::default()
        } else {
            entry.before.fingerprint
        };
        let left = overtaken.and_then(Entry::left);
        if let Some(last) = overtaken {
            let repeats_undo = self.force && last.author == Author::Undo && before.exists();
            let had_no_effect = left.is_some_and(|left| left.is_version_of(&before));
            // Another sandbox may have changed a local file.
            if layer == Layer::Local || (had_no_effect && !repeats_undo) {
                return;
            }
        }

        if !found.exists() && left.is_some_and(|left| left.is_file()) {
            self.plan.removed_on_host.push(at.clone());
        }
        let mut is_conflict = overtaken.is_some() && found.exists();
        let wanted = if !before.exists() {
            let is_hosts_dir = found.is_dir() && left.is_some_and(|left| !left.is_dir());
            if !found.exists() || is_hosts_dir {
                return;
            }
            is_conflict &= !found.is_dir();
            Wanted::Nothing
        } else if before.is_dir() {
            // A mode that the user has set stays, and is not worth stopping for.
            if found.is_dir() && (found.mode == before.mode || (is_conflict && !self.force)) {
                return;
            }
            Wanted::Dir(Some(entry))
        } else if before.is_file() {
            if before.staged != 0 && (before.staged, before.mode) == (found.staged, found.mode) {
                return;
            }
            let source = match self.reader.source(at, entry) {
                Ok(source) => source,
                // The guest had destroyed little or nothing of the file. The user has deleted it, or
                // has put back one that the guest had moved away.
                Err(Unrestorable::ChangedOnHost)
                    if overtaken.is_some()
                        && !(found.exists() && left.is_none_or(|it| it.exists())) =>
                {
                    return;
                }
                Err(_) if layer == Layer::Local => return,
                Err(why) => return self.refuse(at, why, is_conflict),
            };
            if is_conflict && source.patches.is_empty() {
                if matches!(&source.base, Base::InPlace(path, _) if path == at) {
                    // The guest changed only the mode, and the host's edit stays.
                    if !self.force && left.is_none_or(|left| left.mode != found.mode) {
                        return;
                    }
                    is_conflict = false;
                } else if before.size == found.size && has_content(self.reader, at, &source.base) {
                    return;
                }
            }
            Wanted::File(entry, Some(source))
        } else if matches!(before.file_type(), libc::S_IFCHR | libc::S_IFBLK) {
            if !before.is_version_of(&found) {
                self.refuse(at, Unrestorable::Device, false);
            }
            return;
        } else {
            if is_conflict && has_special_file(self.reader, at, &found, entry) {
                return;
            }
            Wanted::File(entry, None)
        };

        if is_conflict {
            self.plan.conflicts.push(at.clone());
        }
        if !is_conflict || self.force {
            self.plan.steps.insert(at.clone(), Step { now, wanted });
        }
    }

    fn refuse(&mut self, at: &TreePath, why: Unrestorable, is_conflict: bool) {
        self.plan.steps.remove(at);
        self.plan.unrestorable.push((at.clone(), why));
        if is_conflict {
            self.plan.conflicts.push(at.clone());
        }
    }

    /// Makes sure that everything that is restored has a directory to be in.
    fn check_parents(&mut self) -> io::Result<()> {
        let restored = self
            .plan
            .steps
            .iter()
            .filter(|(_, step)| !matches!(step.wanted, Wanted::Nothing));
        let restored: Vec<_> = restored.map(|(at, _)| at.clone()).collect();
        let mut checked = HashMap::new();
        for at in restored {
            if !self.provide_dir(TreePath::new(at.tree, parent(&at.path)), &mut checked)? {
                self.refuse(&at, Unrestorable::Occupied, true);
                checked.insert(at, false);
            }
        }
        Ok(())
    }

    /// Plans for `dir` to be a directory. Returns false if something else is to be there.
    fn provide_dir(
        &mut self,
        dir: TreePath,
        checked: &mut HashMap<TreePath, bool>,
    ) -> io::Result<bool> {
        if let Some(&is_provided) = checked.get(&dir) {
            return Ok(is_provided);
        }
        let (now, is_free) = match self.plan.steps.get(&dir) {
            Some(Step {
                wanted: Wanted::Dir(_),
                ..
            }) => return Ok(true),
            Some(Step {
                wanted: Wanted::File(..),
                ..
            }) => return Ok(false),
            Some(Step { now, .. }) => (*now, true),
            None => match self.reader.stat(&dir) {
                // A directory above it is unsearchable, and nothing has changed this one.
                Err(error) if is_errno(&error, Errno::ACCESS) => return Ok(true),
                now => now.map(|now| (now, !now.fingerprint.exists()))?,
            },
        };
        let mut is_provided = now.fingerprint.is_dir();
        if is_provided {
            self.plan.steps.remove(&dir);
        } else if is_free
            && self.provide_dir(TreePath::new(dir.tree, parent(&dir.path)), checked)?
        {
            let wanted = Wanted::Dir(None);
            self.plan.steps.insert(dir.clone(), Step { now, wanted });
            is_provided = true;
        }
        checked.insert(dir, is_provided);
        Ok(is_provided)
    }

    /// Replaces the plan with one that puts a version of the host's in a new directory, because other
    /// files are in the way of `at`. The file keeps its name, so the same rules apply to it.
    fn restore_aside(&mut self, at: &TreePath, wanted: Wanted<'a>) -> io::Result<()> {
        let (tree, root) = self.reader.tree(at.tree)?;
        if tree.is_single_file() {
            return Ok(());
        }
        let mut dir = parent(&at.path);
        while !root.has_dir(dir)? && dir.file_name().is_some() {
            dir = parent(dir);
        }
        let mut number = 1;
        let aside = |number: u64| dir.join(format!("restored-{number}"));
        while root.stat(&aside(number))?.is_some() {
            number += 1;
        }
        let file = aside(number).join(at.path.file_name().unwrap_or_default());
        let now = Stat::default();
        self.plan = Plan::default();
        for (path, wanted) in [(aside(number), Wanted::Dir(None)), (file, wanted)] {
            self.plan
                .steps
                .insert(TreePath::new(at.tree, path), Step { now, wanted });
        }
        Ok(())
    }

    /// Keeps each directory that is to go, but that has an entry which stays.
    fn check_removed_dirs(&mut self) -> io::Result<()> {
        let is_removed_dir = |step: &Step<'_>| {
            step.now.fingerprint.is_dir() && !matches!(step.wanted, Wanted::Dir(_))
        };
        let mut end = Bound::Unbounded;
        // A directory's entries are decided before the directory is.
        while let Some((dir, step)) = self
            .plan
            .steps
            .range((Bound::Unbounded, end))
            .rfind(|(_, step)| is_removed_dir(step))
        {
            let is_for_file = matches!(step.wanted, Wanted::File(..));
            let dir = dir.clone();
            let names = match self.reader.root(dir.tree)?.list(&dir.path) {
                Err(error) if is_errno(&error, Errno::ACCESS) => Vec::new(),
                names => names?,
            };
            let goes = |name: &Path| {
                leftovers::is_temporary(name) || self.plan.steps.contains_key(&dir.join(name))
            };
            if !names.iter().all(|name| goes(Path::new(name))) {
                self.plan.steps.remove(&dir);
                if is_for_file {
                    self.refuse(&dir, Unrestorable::Occupied, true);
                }
            }
            end = Bound::Excluded(dir);
        }
        Ok(())
    }
}

/// Returns whether the regular file at `at` has the same bytes as `base`.
pub(super) fn has_content(reader: &Reader<'_>, at: &TreePath, base: &Base) -> bool {
    let compare = || {
        let file = reader
            .root(at.tree)?
            .open_as_owner(&at.path, OFlags::RDONLY)?;
        have_same_bytes(&file, &reader.open(base)?)
    };
    // A file that cannot be read is replaced.
    compare().unwrap_or(false)
}

/// Returns whether `at`, where `found` is, has a symlink, a FIFO or a socket like that of `entry`.
pub(super) fn has_special_file(
    reader: &Reader<'_>,
    at: &TreePath,
    found: &Fingerprint,
    entry: &Entry,
) -> bool {
    let target = || reader.root(at.tree)?.read_link(&at.path);
    found.mode == entry.before.fingerprint.mode
        && (!found.is_symlink() || target().is_ok_and(|it| it == entry.target))
}

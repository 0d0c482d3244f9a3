//! Carries out an `undo`'s plan.
//!
//! Everything new is first made under a temporary name, which takes the space that the `undo` needs.
//! A directory that is restored is built whole under one such name. The rest is renames and removals.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;

use super::files::{Origin, RestoredFile};
use super::leftovers::TemporaryNames;
use super::plan::{Plan, Wanted};
use super::restore;
use crate::common::disk::{RootDir, Store, TreeId, TreePath, is_errno, parent};
use crate::common::journal::{Log, Recorder, Slot, Stat};
use crate::common::view::Layer;
use crate::error::Context;
use crate::supervisor::journal::{Reader, Saved};
use crate::{Error, Result};

/// How many files are staged between two reports of progress.
const BATCH_FILES: usize = 1024;
const MAX_THREADS: usize = 4;

/// Is called with the work that is done, and with all the work.
pub(super) type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// Where a new entry is made.
struct Staged {
    path: PathBuf,
    /// False if the entry is in a new directory, and moves into place with that.
    is_top: bool,
}

pub(super) struct Runner<'a> {
    reader: &'a Reader<'a>,
    plan: &'a Plan<'a>,
    files: &'a [RestoredFile<'a>],
    recorder: &'a Arc<Recorder>,
    /// Handles on the trees whose changes are recorded. Those of `reader` are not.
    recorded_roots: HashMap<TreeId, RootDir>,
    temporary: TemporaryNames<'a>,
    staged: BTreeMap<&'a TreePath, Staged>,
    /// The paths whose files this `undo` has moved away or removed.
    vacated: HashSet<&'a TreePath>,
    /// The modes that directories get at the end.
    dir_modes: BTreeMap<TreePath, u32>,
    done: u64,
    total: u64,
}

impl<'a> Runner<'a> {
    pub(super) fn new(
        reader: &'a Reader<'a>,
        plan: &'a Plan<'a>,
        files: &'a [RestoredFile<'a>],
        recorder: &'a Arc<Recorder>,
    ) -> Result<Self> {
        let mut recorded_roots = HashMap::new();
        for (id, _) in (0..).zip(&reader.journal.manifest.trees) {
            if let Ok(root) = reader.root(id) {
                let mut observe = || {
                    let mut root = root.unobserved()?;
                    recorder.observe_tree(&mut root, id)?;
                    io::Result::Ok(recorded_roots.insert(id, root))
                };
                observe().context("open the files of", reader.journal.path())?;
            }
        }
        Ok(Self {
            reader,
            plan,
            files,
            recorder,
            recorded_roots,
            temporary: TemporaryNames::new(reader.journal),
            staged: BTreeMap::new(),
            vacated: HashSet::new(),
            dir_modes: BTreeMap::new(),
            done: 0,
            total: 0,
        })
    }

    pub(super) fn run(mut self, progress: Progress<'_>) -> Result<()> {
        self.choose_temporary_names();
        self.temporary.save()?;
        let removals = self.removals();
        let renames = self.staged.values().filter(|staged| staged.is_top).count();
        self.total = (self.files.len() + removals.len() + renames) as u64;

        self.open_directories()?;
        self.stage_directories()?;
        let is_moved = |file: &&RestoredFile<'_>| matches!(file.origin, Origin::Moved(_));
        let (moved, others): (Vec<_>, Vec<_>) = self.files.iter().partition(is_moved);
        // A file may be copied for one name before it is moved for another.
        for batch in others.chunks(BATCH_FILES) {
            self.stage_in_parallel(batch)?;
            batch.iter().for_each(|_| self.advance(progress));
        }
        for file in moved {
            self.stage_file(file)?;
            if let Origin::Moved(from) = &file.origin {
                self.vacated.insert(from);
            }
            self.advance(progress);
        }
        self.remove_leftovers()?;
        for at in removals {
            self.remove(at)?;
            self.advance(progress);
        }
        for at in self.renames() {
            self.rename_into_place(at)?;
            self.advance(progress);
        }
        self.repair()?;

        let journal = self.reader.journal;
        self.recorder.finish();
        self.recorder.sync().context("write to", journal.path())?;
        for saved in self
            .files
            .iter()
            .filter_map(|file| file.returned_blob.as_ref())
        {
            self.withdraw(saved).context("write to", journal.path())?;
        }
        self.temporary.finish()
    }

    fn advance(&mut self, progress: Progress<'_>) {
        self.done += 1;
        progress(self.done, self.total);
    }

    /// Runs `change` with the tree of `at`: first unrecorded, then recorded.
    fn change<T>(
        &self,
        at: &TreePath,
        change: impl FnOnce(&RootDir, &RootDir) -> io::Result<T>,
    ) -> Result<T> {
        let run = || {
            change(
                self.reader.root(at.tree)?,
                self.recorded_roots.get(&at.tree).ok_or(Errno::NOENT)?,
            )
        };
        run().or_else(|error| Err(error).context("restore", &self.reader.describe(at)))
    }

    fn choose_temporary_names(&mut self) {
        let steps = self.plan.steps.iter();
        let dirs = steps
            .filter(|(_, step)| step.creates_dir())
            .map(|(at, _)| at);
        let files = self.files.iter().flat_map(|file| &file.missing).copied();
        for at in dirs.chain(files) {
            let dir = TreePath::new(at.tree, parent(&at.path));
            let staged = match self.staged.get(&dir).zip(at.path.file_name()) {
                Some((dir, name)) => Staged {
                    path: dir.path.join(name),
                    is_top: false,
                },
                None => Staged {
                    path: self.temporary.next(dir),
                    is_top: true,
                },
            };
            self.staged.insert(at, staged);
        }
    }

    fn staged_path(&self, at: &TreePath) -> io::Result<&PathBuf> {
        Ok(&self.staged.get(at).ok_or(Errno::NOENT)?.path)
    }

    /// Returns whether `at` is a store's whiteout. One without its file would look like a deletion
    /// by the guest, so whiteouts are the first to go and the last to come.
    fn is_whiteout(&self, at: &TreePath) -> bool {
        let is_store = self
            .reader
            .tree(at.tree)
            .is_ok_and(|(tree, _)| tree.layer != Layer::Host);
        is_store && Store::is_whiteout_file(&at.path)
    }

    /// Returns the paths whose entries are removed, rather than replaced by a rename, in order.
    fn removals(&self) -> Vec<&'a TreePath> {
        let steps = self.plan.steps.iter().rev();
        let removed = steps.filter(|(_, step)| match step.wanted {
            Wanted::Nothing => true,
            Wanted::Dir(_) => step.now.fingerprint.exists() && !step.now.fingerprint.is_dir(),
            Wanted::File(..) => step.now.fingerprint.is_dir(),
        });
        let mut removed: Vec<_> = removed.map(|(at, _)| at).collect();
        removed.sort_by_cached_key(|at| !self.is_whiteout(at));
        removed
    }

    fn renames(&self) -> Vec<&'a TreePath> {
        let tops = self.staged.iter().filter(|(_, staged)| staged.is_top);
        let mut renames: Vec<_> = tops.map(|(at, _)| *at).collect();
        renames.sort_by_cached_key(|at| self.is_whiteout(at));
        renames
    }

    /// Gives the user full access to the directories that this `undo` works in. A guest may have
    /// taken it away, and some tools make their directories read-only.
    fn open_directories(&mut self) -> Result<()> {
        let origins = self.files.iter().filter_map(|file| match &file.origin {
            Origin::Kept(at) | Origin::Moved(at) => Some(at),
            Origin::Blob | Origin::New => None,
        });
        let is_inside_new_dir =
            |at: &&TreePath| self.staged.get(at).is_some_and(|staged| !staged.is_top);
        let changed = self
            .plan
            .steps
            .keys()
            .filter(|at| !is_inside_new_dir(at))
            .chain(origins);
        let parents = changed.map(|at| (at.tree, parent(&at.path)));
        let mut dirs = BTreeSet::new();
        for (tree, dir) in
            parents.chain(self.temporary.earlier_dirs().map(|at| (at.tree, &*at.path)))
        {
            for dir in dir.ancestors() {
                if !dirs.insert(TreePath::new(tree, dir)) {
                    break;
                }
            }
        }

        let user = rustix::process::geteuid().as_raw();
        for dir in dirs
            .into_iter()
            .filter(|dir| self.recorded_roots.contains_key(&dir.tree))
        {
            let closed = self.change(&dir, |root, _| {
                let is_closed = |meta: &std::fs::Metadata| {
                    meta.is_dir() && meta.uid() == user && meta.mode() & 0o700 != 0o700
                };
                let Some(mode) = root
                    .stat(&dir.path)?
                    .filter(is_closed)
                    .map(|meta| restore::dir_mode(meta.mode()))
                else {
                    return Ok(None);
                };
                restore::change_mode(self.recorder, root, std::slice::from_ref(&dir), |_| {
                    mode | 0o700
                })?;
                Ok(Some(mode))
            })?;
            self.dir_modes.extend(closed.map(|mode| (dir, mode)));
        }
        Ok(())
    }

    fn stage_directories(&mut self) -> Result<()> {
        for (at, step) in &self.plan.steps {
            let Wanted::Dir(entry) = step.wanted else {
                continue;
            };
            if step.creates_dir() {
                self.change(at, |root, _| {
                    restore::make_dir(root, self.staged_path(at)?, entry)
                })?;
            }
            let mode = entry.map(|entry| restore::dir_mode(entry.before.fingerprint.mode));
            if let Some(mode) = mode.filter(|mode| !step.creates_dir() || mode & 0o700 != 0o700) {
                self.dir_modes.insert(at.clone(), mode);
            }
        }
        Ok(())
    }

    /// Stages files that are not moved, on several threads. Copying them is most of an `undo`'s work.
    fn stage_in_parallel(&self, files: &[&RestoredFile<'_>]) -> Result<()> {
        let threads = thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_THREADS);
        thread::scope(|scope| {
            let stage =
                |part: &[&RestoredFile<'_>]| part.iter().try_for_each(|file| self.stage_file(file));
            let parts = files.chunks(files.len().div_ceil(threads));
            let running: Vec<_> = parts.map(|part| scope.spawn(move || stage(part))).collect();
            running
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    /// Gives `file` a temporary name for each name that it lacks.
    fn stage_file(&self, file: &RestoredFile<'_>) -> Result<()> {
        let Some((&first, others)) = file.missing.split_first() else {
            return Ok(());
        };
        if let Origin::Moved(from) = &file.origin {
            self.check_unchanged(from)?;
        }
        self.change(first, |root, recorded| {
            let path = self.staged_path(first)?;
            match (&file.origin, &file.returned_blob) {
                (Origin::Kept(from), _) => root.link(&from.path, path)?,
                (Origin::Moved(from), _) => {
                    recorded.rename(&from.path, recorded, path, RenameFlags::empty())?
                }
                (Origin::Blob, Some(blob)) => {
                    self.reader.journal.root.link_to(&blob.path(), root, path)?
                }
                (Origin::Blob | Origin::New, _) => {
                    let has_old_inode =
                        |at: &&TreePath| self.now(at).fingerprint.ino == file.before().ino;
                    let overwritten = file.names.iter().copied().find(has_old_inode);
                    restore::make_file(self.reader, root, path, file, overwritten)?;
                }
            }
            others
                .iter()
                .try_for_each(|other| root.link(path, self.staged_path(other)?))
        })
    }

    /// Removes what earlier `undo`s left. The recorder saves the files that those had moved there.
    fn remove_leftovers(&self) -> Result<()> {
        for dir in self
            .temporary
            .earlier_dirs()
            .filter(|dir| self.recorded_roots.contains_key(&dir.tree))
        {
            self.change(dir, |root, recorded| {
                self.temporary
                    .for_each_leftover(root, &dir.path, |path, is_dir| {
                        let is_recorded = !self
                            .reader
                            .entries(&TreePath::new(dir.tree, path))
                            .is_empty();
                        if is_recorded { recorded } else { root }.remove(path, is_dir)
                    })
            })?;
        }
        Ok(())
    }

    /// Returns what the plan found at `at`, unless this `undo` has taken that away.
    fn now(&self, at: &TreePath) -> Stat {
        let step = self
            .plan
            .steps
            .get(at)
            .filter(|_| !self.vacated.contains(at));
        step.map(|step| step.now).unwrap_or_default()
    }

    /// Fails if the host has changed `at` since the plan was made.
    fn check_unchanged(&self, at: &TreePath) -> Result<()> {
        if !self.plan.steps.contains_key(at) {
            return Ok(());
        }
        let expected = self.now(at).fingerprint;
        let meta = self.change(at, |root, _| root.stat(&at.path))?;
        let found = meta
            .as_ref()
            .map(Stat::from)
            .unwrap_or_default()
            .fingerprint;
        if found.file_type() == expected.file_type()
            && (found.is_dir() || found.has_content_of(&expected))
        {
            return Ok(());
        }
        Err(Error::UndoConflicts {
            paths: vec![self.reader.describe(at)],
        })
    }

    fn remove(&mut self, at: &'a TreePath) -> Result<()> {
        if self.vacated.contains(at) {
            return Ok(());
        }
        self.check_unchanged(at)?;
        let is_dir = self.now(at).fingerprint.is_dir();
        let is_removed =
            self.change(at, |_, recorded| match recorded.remove(&at.path, is_dir) {
                // The host has just put a file there.
                Err(error)
                    if is_errno(&error, Errno::NOTEMPTY) && !self.staged.contains_key(at) =>
                {
                    Ok(false)
                }
                other => other.map(|()| true),
            })?;
        if is_removed {
            self.vacated.insert(at);
            if is_dir {
                self.dir_modes.remove(at);
            }
        }
        Ok(())
    }

    fn rename_into_place(&self, at: &TreePath) -> Result<()> {
        self.check_unchanged(at)?;
        self.change(at, |_, recorded| {
            recorded.rename(
                self.staged_path(at)?,
                recorded,
                &at.path,
                RenameFlags::empty(),
            )
        })
    }

    /// Makes the changes in place. A directory's mode comes after those of its entries.
    fn repair(&self) -> Result<()> {
        for file in self.files.iter().filter(|file| file.needs_repair) {
            if let Some(first) = file.names.first() {
                self.change(first, |root, _| {
                    restore::repair(self.reader, self.recorder, root, file)
                })?;
            }
        }
        for (dir, &mode) in self.dir_modes.iter().rev() {
            self.change(dir, |root, _| {
                restore::change_mode(self.recorder, root, std::slice::from_ref(dir), |_| mode)
            })?;
        }
        Ok(())
    }

    /// Removes a blob that is back in its tree. Its record goes first, or it would count as lost.
    fn withdraw(&self, saved: &Saved) -> io::Result<()> {
        let journal = &self.reader.journal.root;
        let mut log = Log::new(journal.open(&saved.segment.log(), OFlags::RDWR)?)?;
        log.set_slot(saved.offset, Slot::withdrawn())?;
        journal.remove(&saved.path(), false)
    }
}

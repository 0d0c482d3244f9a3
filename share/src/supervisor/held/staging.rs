//! Runs the steps of an `apply`, which copies the guest's held (not yet applied) files to the host.
//! The steps can be rolled back, or resumed after a crash.
//!
//! Every new file is first written to a staging directory, which is beside the host's files and
//! hidden from the guest. Each step is then one rename, into or out of that directory. So the
//! directory's contents show which steps are done, and include the old entries that a rollback
//! needs.

use std::collections::{BTreeSet, HashSet};
use std::fs::{Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Kind, SCRATCH_PREFIX};
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::Held;
use super::progress::Pass;
use super::scan::{Conflict, HeldTree};
use crate::common::config::Role;
use crate::common::disk::{
    RootDir, SAFE_MODE, TempFile, Version, copy_data, digest, is_errno, parent, raw_path,
};
use crate::common::xattrs;
use crate::error::Context;
use crate::{Error, Result};

/// With more steps than this, the whole file system is synced once. Syncing a file waits for the
/// disk, which would take most of the time. With fewer, that is quicker than waiting for what other
/// programs have written.
const MAX_STEPS_SYNCED_SINGLY: usize = 100;

/// One rename that creates, replaces or removes a host entry. A step never replaces a directory or
/// replaces anything with one: that takes a removal and a creation. A step from one directory to
/// another changes only the mode.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Step {
    pub(super) role: Role,
    #[serde(with = "raw_path")]
    pub(super) path: PathBuf,
    /// The version that the host must have before the step. `None` if nothing may be there.
    pub(super) before: Option<Version>,
    /// The version that the step writes. `None` for a removal.
    pub(super) after: Option<Version>,
    /// The content to write, if it is not that of the held file: a merged config, or a ref.
    #[serde(skip)]
    pub(super) text: Option<Vec<u8>>,
}

impl Step {
    /// If this step changes a directory's mode, returns the versions before and after.
    fn directory_modes(&self) -> Option<[&Version; 2]> {
        let before = self.before.as_ref().filter(|it| it.is_dir())?;
        Some([before, self.after.as_ref()?])
    }
}

/// One step's two paths in the staging directory.
struct StagingPaths<'a> {
    host: &'a RootDir,
    /// Where the new entry is until the step is done.
    new: PathBuf,
    /// Where the host's old entry is after the step is done.
    old: PathBuf,
}

impl Held {
    /// Returns the name of the staging directory. It is always the same for one sandbox, so that it
    /// can be found after a crash.
    fn staging_dir(&self) -> PathBuf {
        let id = digest(self.held_dir.path().as_os_str().as_bytes());
        format!("{SCRATCH_PREFIX}apply-{id:.16}").into()
    }

    fn staging_paths(&self, number: usize, step: &Step) -> Result<StagingPaths<'_>> {
        Ok(StagingPaths {
            host: &self.tree(step.role)?.view.host,
            new: self.staging_dir().join(format!("{number}.new")),
            old: self.staging_dir().join(format!("{number}.old")),
        })
    }

    /// Deletes the staging directory in each shared directory, with the old entries that a rollback
    /// would need. Succeeds if there is none.
    pub(super) fn remove_staging(&self) -> Result<()> {
        let dir = self.staging_dir();
        for tree in &self.trees {
            let removed = tree.view.host.remove_all(&dir);
            removed.context("remove", &tree.absolute(&dir))?;
        }
        Ok(())
    }

    /// Returns whether the staging directories of `steps` still exist. One that cannot be examined
    /// counts as missing.
    pub(super) fn is_staged(&self, steps: &[Step]) -> bool {
        let roles: HashSet<_> = steps.iter().map(|step| step.role).collect();
        roles.into_iter().all(|role| {
            let tree = self.tree(role);
            tree.is_ok_and(|tree| tree.view.host.has_dir(&self.staging_dir()).unwrap_or(false))
        })
    }

    /// Creates the staging directories, writes the new entry of each step there, and syncs them.
    /// This allocates the disk space that the steps need, and changes none of the host's files.
    /// Fails if the guest has changed a held file since the plan was made.
    pub(super) fn stage(&self, steps: &[Step]) -> Result<()> {
        let dir = self.staging_dir();
        let has_steps =
            |tree: &&HeldTree| steps.iter().any(|step| step.role == tree.view.config.role);
        for tree in self.trees.iter().filter(has_steps) {
            let host = &tree.view.host;
            let made = host.make_dir(&dir, 0o700).and_then(|()| {
                host.create(&dir.join(".gitignore"), 0o600)?
                    .write_all(b"*\n")
            });
            made.context("write in", &tree.view.config.path)?;
        }

        let sync_singly = steps.len() <= MAX_STEPS_SYNCED_SINGLY;
        for (number, step) in self.progress.track(Pass::Copying, steps.iter().enumerate()) {
            let tree = self.tree(step.role)?;
            let staging_paths = self.staging_paths(number, step)?;
            let staged = staging_paths.stage(step, tree, sync_singly);
            if !staged.context("write", &tree.absolute(&step.path))? {
                let path = tree.display_path(&step.path);
                return Err(Error::ChangedSinceShown { path });
            }
        }

        for tree in self.trees.iter().filter(has_steps) {
            let host = &tree.view.host;
            let synced = if sync_singly {
                host.sync_dir(&dir)
                    .and_then(|()| host.sync_dir(Path::new("")))
            } else {
                tree.sync_file_system()
            };
            synced.context("write in", &tree.view.config.path)?;
        }
        Ok(())
    }

    /// Runs the steps that are not done yet, and syncs the directories that they change. Fails with
    /// a conflict if the host has changed a file since the plan was made.
    pub(super) fn run_steps(&self, steps: &[Step]) -> Result<()> {
        for (number, step) in self
            .progress
            .track(Pass::Renaming, steps.iter().enumerate())
        {
            let tree = self.tree(step.role)?;
            let staging_paths = self.staging_paths(number, step)?;
            if !staging_paths
                .run_step(step)
                .context("change", &tree.absolute(&step.path))?
            {
                let conflicts = vec![(tree.display_path(&step.path), Conflict::File)];
                return Err(Error::Conflicts { conflicts });
            }
        }

        for tree in &self.trees {
            let tree_steps = steps
                .iter()
                .filter(|step| step.role == tree.view.config.role);
            let dirs: BTreeSet<_> = tree_steps.map(|step| parent(&step.path)).collect();
            if dirs.len() > MAX_STEPS_SYNCED_SINGLY {
                let synced = tree.sync_file_system();
                synced.context("sync", &tree.view.config.path)?;
                continue;
            }
            for dir in dirs {
                let host = &tree.view.host;
                // A step may have removed the directory.
                if host.has_dir(dir).unwrap_or(false) {
                    host.sync_dir(dir).context("sync", &tree.absolute(dir))?;
                }
            }
        }
        Ok(())
    }

    /// Undoes the steps that are done, except where the host has changed the result since.
    pub(super) fn roll_back(&self, steps: &[Step]) -> Result<()> {
        for (number, step) in steps.iter().enumerate().rev() {
            let restored = self.staging_paths(number, step)?.roll_back(step);
            restored.context("restore", &self.tree(step.role)?.absolute(&step.path))?;
        }
        Ok(())
    }
}

impl HeldTree {
    /// Writes everything that is cached for the shared directory's file system to disk.
    pub(super) fn sync_file_system(&self) -> io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY;
        let top = self.view.host.open(Path::new(""), flags)?;
        Ok(rustix::fs::syncfs(top)?)
    }
}

impl StagingPaths<'_> {
    /// Writes the step's new entry to the staging directory, and syncs it if `sync` is true.
    /// Returns false if the held file no longer has the version that the step expects.
    fn stage(&self, step: &Step, tree: &HeldTree, sync: bool) -> io::Result<bool> {
        let held = &tree.store()?.tree;
        let after = step.after.as_ref();
        let Some(after) = after.filter(|_| step.directory_modes().is_none()) else {
            return Ok(true);
        };
        match after.kind() {
            Kind::Directory => {
                self.host.make_dir(&self.new, 0o777)?;
                if let Some(meta) = held.stat(&step.path)? {
                    self.copy_xattrs(held, &step.path);
                    self.host.set_directory_mode(&self.new, meta.mode())?;
                }
                return Ok(true);
            }
            Kind::Symlink => self
                .host
                .make_symlink(&self.new, &held.read_link(&step.path)?)?,
            Kind::File => {
                let mut file = self.host.create(&self.new, 0o600)?;
                if let Some(text) = &step.text {
                    file.write_all(text)?;
                    self.copy_xattrs(self.host, &step.path);
                } else {
                    let source = tree.open_held(&step.path)?;
                    copy_data(&source, &file)?;
                    self.copy_xattrs(held, &step.path);
                    // This file is too large to hash, so its version includes its modification
                    // time, which the copy must keep. Other files get the current time, so that
                    // `make` sees them as new.
                    if !after.is_hashed() {
                        file.set_modified(source.metadata()?.modified()?)?;
                    }
                }
                let has_expected_version =
                    Version::at(self.host, &self.new)?.is_some_and(|v| v.has_content_of(after));
                file.set_permissions(Permissions::from_mode(after.mode & SAFE_MODE))?;
                if sync {
                    file.sync_all()?;
                }
                return Ok(has_expected_version);
            }
        }
        Ok(Version::at(self.host, &self.new)? == step.after)
    }

    /// Gives the new entry the extended attributes of the entry at `path` in `root`, if there is one.
    /// A failure is only logged, because the host's file system may have no such attributes.
    fn copy_xattrs(&self, root: &RootDir, path: &Path) {
        let copy = || {
            let original = root.open(path, OFlags::PATH)?;
            for name in xattrs::list(&original)? {
                let value = xattrs::get(&original, &name)?;
                let new = self.host.open(&self.new, OFlags::PATH)?;
                xattrs::set(&new, &name, value.as_deref())?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = copy()
            && !is_errno(&error, Errno::NOENT)
        {
            debug!(%error, ?path, "cannot apply a file's extended attributes");
        }
    }

    /// Gives the directory at `path` the mode of `to`. Returns false if it has neither that nor the
    /// mode of `from`.
    fn change_mode(&self, path: &Path, from: &Version, to: &Version) -> io::Result<bool> {
        let dir = self.host.stat(path)?.filter(Metadata::is_dir);
        let now = dir.as_ref().map(Version::with_mode);
        if now.as_ref() != Some(from) {
            return Ok(now.as_ref() == Some(to));
        }
        self.host.set_directory_mode(path, to.mode)?;
        Ok(true)
    }

    /// Returns whether the step's rename has happened: the new entry has left the staging directory
    /// or, for a removal, the old entry has arrived there.
    fn is_done(&self, step: &Step) -> io::Result<bool> {
        Ok(match step.after {
            Some(_) => self.host.stat(&self.new)?.is_none(),
            None => self.host.stat(&self.old)?.is_some(),
        })
    }

    /// Returns whether the host has `version` at the step's path. A directory must also be empty.
    fn host_has(&self, step: &Step, version: Option<&Version>) -> io::Result<bool> {
        let has_expected_version = Version::at(self.host, &step.path)?.as_ref() == version;
        Ok(has_expected_version && self.host.list(&step.path)?.is_empty())
    }

    /// Runs the step, unless it is done. Returns false if the host's entry is not the one that the
    /// step expects.
    fn run_step(&self, step: &Step) -> io::Result<bool> {
        let host = self.host;
        let path = &step.path;
        if let Some([before, after]) = step.directory_modes() {
            return self.change_mode(path, before, after);
        }
        if self.is_done(step)? {
            return Ok(true);
        }
        if !self.host_has(step, step.before.as_ref())? {
            return Ok(false);
        }
        match (&step.before, &step.after) {
            (_, None) => host.rename(path, host, &self.old, RenameFlags::empty())?,
            (None, Some(_)) => host.rename(&self.new, host, path, RenameFlags::empty())?,
            (Some(_), Some(_)) => {
                // Save the old file with a hard link, so that its name is never missing.
                host.remove_all(&self.old)?;
                if let Err(error) = host.link(path, &self.old) {
                    debug!(%error, ?path, "cannot hard-link the old file, copying it instead");
                    let copy = TempFile::new(host, parent(&self.old));
                    copy.copy(host, path, &host.stat(path)?.ok_or(Errno::NOENT)?, true)?;
                    copy.persist(host, &self.old)?;
                }
                host.rename(&self.new, host, path, RenameFlags::empty())?;
            }
        }
        Ok(true)
    }

    /// Undoes the step, if it is done and the host has not changed the result.
    fn roll_back(&self, step: &Step) -> io::Result<()> {
        if let Some([before, after]) = step.directory_modes() {
            return self.change_mode(&step.path, after, before).map(drop);
        }
        if !self.is_done(step)? || !self.host_has(step, step.after.as_ref())? {
            return Ok(());
        }
        let (from, to) = match step.before {
            Some(_) => (&self.old, &step.path),
            None => (&step.path, &self.new),
        };
        self.host.rename(from, self.host, to, RenameFlags::empty())
    }
}

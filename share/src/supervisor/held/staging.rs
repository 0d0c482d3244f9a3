//! Lands a set of changes all or nothing, and so that a crash can be resumed.
//!
//! Every new file is first staged whole, beside the host's files and hidden from the guest. Then
//! the plan is written down. From there each step is one rename, into or out of the staging
//! directory, so that directory alone tells which steps are done and how to take them back.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Kind, SCRATCH_PREFIX};
use rustix::fs::RenameFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Held;
use super::scan::{Conflict, readable};
use crate::common::config::Role;
use crate::common::disk::{Draft, Root, SAFE_MODE, Version, copy_data, digest, parent, raw_path};
use crate::error::Context;
use crate::{Error, Result};

/// One rename. It removes if there is no `after`. A directory is only ever on one side.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Step {
    pub(super) role: Role,
    #[serde(with = "raw_path")]
    pub(super) path: PathBuf,
    pub(super) before: Option<Version>,
    pub(super) after: Option<Version>,
    /// The new content, where that is not the guest's file.
    #[serde(skip)]
    pub(super) text: Option<Vec<u8>>,
}

/// Where one step keeps its new entry until it is done, and the old one afterwards.
struct Slots<'a> {
    host: &'a Root,
    new: PathBuf,
    old: PathBuf,
}

impl Held {
    /// The same each time, so that what a crash left is found again.
    fn staging_dir(&self) -> PathBuf {
        let id = digest(self.folder.path().as_os_str().as_bytes());
        format!("{SCRATCH_PREFIX}apply-{id:.16}").into()
    }

    fn slots(&self, number: usize, step: &Step) -> Result<Slots<'_>> {
        Ok(Slots {
            host: &self.tree(step.role)?.view.host,
            new: self.staging_dir().join(format!("{number}.new")),
            old: self.staging_dir().join(format!("{number}.old")),
        })
    }

    pub(super) fn remove_staging(&self) -> Result<()> {
        self.trees.iter().try_for_each(|tree| {
            let removed = tree.view.host.remove_all(&self.staging_dir());
            removed.context("remove", &tree.absolute(&self.staging_dir()))
        })
    }

    /// Whether what `steps` were staged in is still there.
    pub(super) fn is_staged(&self, steps: &[Step]) -> bool {
        steps.iter().all(|step| {
            let tree = self.tree(step.role);
            tree.is_ok_and(|tree| tree.view.host.has_dir(&self.staging_dir()).unwrap_or(false))
        })
    }

    /// Changes none of the host's files, and takes all the space that the steps need.
    pub(super) fn stage(&self, steps: &[Step]) -> Result<()> {
        let dir = self.staging_dir();
        let used =
            |tree: &&super::Tree| steps.iter().any(|step| step.role == tree.view.config.role);
        for tree in self.trees.iter().filter(used) {
            let host = &tree.view.host;
            let made = host.make_dir(&dir, 0o700).and_then(|()| {
                host.create(&dir.join(".gitignore"), 0o600)?
                    .write_all(b"*\n")
            });
            made.context("write in", &tree.view.config.path)?;
        }
        for (number, step) in steps.iter().enumerate() {
            let (tree, slots) = (self.tree(step.role)?, self.slots(number, step)?);
            let staged = tree
                .store()
                .and_then(|store| slots.stage(step, &store.tree));
            if !staged.context("write", &tree.absolute(&step.path))? {
                let path = tree.shown_path(&step.path);
                return Err(Error::ChangedSinceShown { path });
            }
        }
        self.trees.iter().filter(used).try_for_each(|tree| {
            let host = &tree.view.host;
            let synced = host
                .sync_dir(&dir)
                .and_then(|()| host.sync_dir(Path::new("")));
            synced.context("write in", &tree.view.config.path)
        })
    }

    /// Takes the steps that are not yet done.
    pub(super) fn advance(&self, steps: &[Step]) -> Result<()> {
        for (number, step) in steps.iter().enumerate() {
            let (tree, slots) = (self.tree(step.role)?, self.slots(number, step)?);
            if !slots
                .advance(step)
                .context("change", &tree.absolute(&step.path))?
            {
                let conflicts = vec![(tree.shown_path(&step.path), Conflict::File)];
                return Err(Error::Conflicts { conflicts });
            }
        }
        for tree in &self.trees {
            let own = steps
                .iter()
                .filter(|step| step.role == tree.view.config.role);
            for dir in own.map(|step| parent(&step.path)).collect::<BTreeSet<_>>() {
                let host = &tree.view.host;
                if host.has_dir(dir).unwrap_or(false) {
                    host.sync_dir(dir).context("sync", &tree.absolute(dir))?;
                }
            }
        }
        Ok(())
    }

    /// Takes back the steps that are done, except where the host has built on them since.
    pub(super) fn retreat(&self, steps: &[Step]) -> Result<()> {
        for (number, step) in steps.iter().enumerate().rev() {
            let restored = self.slots(number, step)?.retreat(step);
            restored.context("restore", &self.tree(step.role)?.absolute(&step.path))?;
        }
        Ok(())
    }
}

impl Slots<'_> {
    /// Says whether the guest's file was still the one that the step is about.
    fn stage(&self, step: &Step, held: &Root) -> io::Result<bool> {
        let Some(after) = &step.after else {
            return Ok(true);
        };
        match after.kind() {
            Kind::Directory => {
                let meta = held.stat(&step.path)?;
                self.host.make_dir(
                    &self.new,
                    meta.map_or(0o777, |meta| meta.mode() & SAFE_MODE) | 0o700,
                )?;
                return Ok(true);
            }
            Kind::Symlink => self
                .host
                .make_symlink(&self.new, &held.read_link(&step.path)?)?,
            Kind::File => {
                let mut file = self.host.create(&self.new, 0o600)?;
                if let Some(text) = &step.text {
                    file.write_all(text)?;
                } else {
                    let source = readable(held, &step.path, || held.open_regular(&step.path))?;
                    copy_data(&source, &file)?;
                    // Other files get the present time, so that `make` sees them as new.
                    if !after.is_hashed() {
                        file.set_modified(source.metadata()?.modified()?)?;
                    }
                }
                let same =
                    Version::at(self.host, &self.new)?.is_some_and(|v| v.has_content_of(after));
                file.set_permissions(Permissions::from_mode(after.mode & SAFE_MODE))?;
                file.sync_all()?;
                return Ok(same);
            }
        }
        Ok(Version::at(self.host, &self.new)? == step.after)
    }

    fn is_done(&self, step: &Step) -> io::Result<bool> {
        Ok(match step.after {
            Some(_) => self.host.stat(&self.new)?.is_none(),
            None => self.host.stat(&self.old)?.is_some(),
        })
    }

    /// Whether the host has `version` at the step's path. A directory must be empty too.
    fn has(&self, step: &Step, version: Option<&Version>) -> io::Result<bool> {
        let same = Version::at(self.host, &step.path)?.as_ref() == version;
        Ok(same && self.host.list(&step.path)?.is_empty())
    }

    /// Says whether the host's file was still as the step expects it.
    fn advance(&self, step: &Step) -> io::Result<bool> {
        let (host, path) = (self.host, &step.path);
        if self.is_done(step)? {
            return Ok(true);
        }
        if !self.has(step, step.before.as_ref())? {
            return Ok(false);
        }
        match (&step.before, &step.after) {
            (_, None) => host.rename(path, host, &self.old, RenameFlags::empty())?,
            (None, Some(_)) => host.rename(&self.new, host, path, RenameFlags::empty())?,
            (Some(_), Some(_)) => {
                // The old file keeps its name until the new one takes it.
                host.remove_all(&self.old)?;
                if host.link(path, &self.old).is_err() {
                    let copy = Draft::new(host, parent(&self.old));
                    copy.copy(host, path, &host.stat(path)?.ok_or(Errno::NOENT)?, true)?;
                    copy.publish(host, &self.old)?;
                }
                host.rename(&self.new, host, path, RenameFlags::empty())?;
            }
        }
        Ok(true)
    }

    fn retreat(&self, step: &Step) -> io::Result<()> {
        if !self.is_done(step)? || !self.has(step, step.after.as_ref())? {
            return Ok(());
        }
        let (from, to) = match step.before {
            Some(_) => (&self.old, &step.path),
            None => (&step.path, &self.new),
        };
        self.host.rename(from, self.host, to, RenameFlags::empty())
    }
}

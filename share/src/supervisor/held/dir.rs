//! The directory in which one sandbox keeps its held changes.
//!
//! | entry | contains | written by |
//! |---|---|---|
//! | `workspace/`, `git/` | the held store of each view | both processes |
//! | `changed.jsonl` | the change log | the machine process |
//! | `lock` | nothing: both processes lock it | |
//! | `manifest.json` | the format version and the views | the supervisor |
//! | `shown.json`, `plan.json`, `delivered.json` | the records of `diff` and `apply` | the supervisor |
//!
//! The machine process can write only the stores and the change log.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::{Span, warn};

use crate::common::config::{Role, ViewConfig};
use crate::common::disk::{RootDir, Store, TempFile, is_errno};
use crate::error::Context;
use crate::{Error, Result};

const FORMAT: u32 = 1;
const MANIFEST_FILE: &str = "manifest.json";
const LOCK_FILE: &str = "lock";
pub(super) const CHANGE_LOG_FILE: &str = "changed.jsonl";

#[derive(Serialize, Deserialize)]
struct Manifest<Views> {
    format: u32,
    views: Views,
}

/// An open held directory.
#[derive(Debug)]
pub(crate) struct HeldDir {
    path: PathBuf,
    pub(super) root: RootDir,
}

impl HeldDir {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            path: path.into(),
            root: RootDir::new(path)?,
        })
    }

    /// Creates the directory for `views`, or reuses the one from an earlier start of the sandbox.
    /// Fails if that start shared a different workspace.
    pub(crate) fn create(path: &Path, views: &[ViewConfig]) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let held_dir = made
            .and_then(|()| Self::open(path))
            .context("create", path)?;

        let mut views: Vec<_> = views
            .iter()
            .filter(|v| v.role != Role::Volume)
            .cloned()
            .collect();
        for old in held_dir.views()? {
            match views.iter().find(|view| view.role == old.role) {
                Some(view) if view.path != old.path => {
                    return Err(Error::Unshareable {
                        path: view.path.clone(),
                        problem: format!("the sandbox's changes were made in {:?}", old.path),
                    });
                }
                Some(_) => {}
                None => views.push(old),
            }
        }

        let format = FORMAT;
        held_dir.write(MANIFEST_FILE, &Manifest { format, views }, false)?;

        // Syncing here would slow every start, so a thread does it while the guest boots.
        let written = [path.join(MANIFEST_FILE), path.to_owned()];
        let span = Span::current();
        let sync = move || {
            let _entered = span.enter();
            for path in written {
                if let Err(error) = File::open(&path).and_then(|file| file.sync_all()) {
                    warn!(%error, ?path, "cannot sync the manifest of the held changes");
                    return;
                }
            }
        };
        std::thread::Builder::new()
            .spawn(sync)
            .context("write", path)?;
        Ok(held_dir)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the views in the manifest. Fails if the manifest has a newer format.
    pub(super) fn views(&self) -> Result<Vec<ViewConfig>> {
        let Some(manifest) = self.read::<Manifest<serde_json::Value>>(MANIFEST_FILE)? else {
            return Ok(Vec::new());
        };
        if manifest.format > FORMAT {
            return Err(Error::NewerFormat {
                dir: self.path.clone(),
                found: manifest.format,
            });
        }
        serde_json::from_value(manifest.views).context("read", &self.path.join(MANIFEST_FILE))
    }

    /// Opens or creates the held store for `role`. Returns `None` if that role has no store.
    pub(crate) fn store(&self, role: Role) -> Result<Option<Store>> {
        let open = |name| {
            self.root.ensure_dir(name)?;
            Store::open(self.root.open_subdir(name)?)
        };
        let store = role.store_name().map(open).transpose();
        store.context("open the held changes in", &self.path)
    }

    /// Opens the lock file. The server takes a shared lock for each request that writes. `apply`
    /// and `discard` take an exclusive lock while they run.
    pub(crate) fn lock_file(&self) -> io::Result<File> {
        match self.root.create(Path::new(LOCK_FILE), 0o600) {
            Err(error) if is_errno(&error, Errno::EXIST) => {
                self.root.open(Path::new(LOCK_FILE), OFlags::RDWR)
            }
            other => other,
        }
    }

    /// Replaces the change log with an empty file, and returns that file.
    pub(crate) fn start_log(&self) -> io::Result<File> {
        let temp_file = TempFile::new(&self.root, Path::new(""));
        let log = temp_file.write(&[], 0o600)?;
        temp_file.persist(&self.root, Path::new(CHANGE_LOG_FILE))?;
        Ok(log)
    }

    /// Reads the JSON record `name`. Returns `None` if it does not exist.
    pub(super) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parsed = match self.root.open_regular(Path::new(name)) {
            Err(error) if is_errno(&error, Errno::NOENT) => return Ok(None),
            other => other.and_then(|file| Ok(serde_json::from_reader(io::BufReader::new(file))?)),
        };
        parsed.context("read", &self.path.join(name))
    }

    /// Removes the record `name`, if it exists, and syncs the removal to disk.
    pub(super) fn delete(&self, name: &str) -> Result<()> {
        let removed = match self.root.remove(Path::new(name), false) {
            Err(error) if is_errno(&error, Errno::NOENT) => Ok(()),
            other => other.and_then(|()| self.root.sync_dir(Path::new(""))),
        };
        removed.context("remove", &self.path.join(name))
    }

    /// Replaces the JSON record `name` atomically. If `durable` is true, also syncs it to disk.
    pub(super) fn write(&self, name: &str, value: &impl Serialize, durable: bool) -> Result<()> {
        let write = || {
            let temp_file = TempFile::new(&self.root, Path::new(""));
            let file = temp_file.write(&serde_json::to_vec(value)?, 0o600)?;
            if durable {
                file.sync_all()?;
            }
            temp_file.persist(&self.root, Path::new(name))?;
            if durable {
                self.root.sync_dir(Path::new(""))?;
            }
            io::Result::Ok(())
        };
        write().context("write", &self.path.join(name))
    }
}

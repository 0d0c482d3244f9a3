//! The directory in which one sandbox keeps its held changes: the guest's writes that reach the
//! host's files only through `belljar apply`.
//!
//! A *view* is one shared directory with its rules. The workspace is a view, and so are its git
//! directory if that is elsewhere, and each writable volume. Each has a *held store* here, which
//! contains the guest's copies of files and the records of its deletions.
//!
//! | entry | contains | written by |
//! |---|---|---|
//! | `workspace/`, `git/`, `volume-*/` | the held stores | the file server, `apply` and `discard` |
//! | `local/` | under `--review`, the stores of `local` files, with the same names | the file server and `discard` |
//! | `journals.json` | the names of the journals that record these changes | the supervisor |
//! | `lock` | nothing: it keeps the guest's writes apart from `apply` and `discard` | |
//! | `manifest.json` | the format version and the views | the supervisor |
//! | `masks.json` | the path of the project's records of masked files | the supervisor |
//! | `shown.json` | a fingerprint of each change that the user was last shown | `diff` |
//! | `plan.json` | the steps of an unfinished `apply` | `apply` |
//! | `delivered.json` | the guest's git refs that are already imported | `apply` |
//!
//! The file server runs in a jail, and of these entries it can write only the stores. The
//! supervisor and commands such as `belljar apply` run outside the jail.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::{Span, warn};

use super::access::make_dir_accessible;
use crate::common::config::{Role, ViewConfig};
use crate::common::disk::{RootDir, Store, is_errno, read_json, write_json};
use crate::error::Context;
use crate::{Error, Result};

/// The version of this directory's layout. A directory with a higher version is refused.
const FORMAT: u32 = 1;
const MANIFEST_FILE: &str = "manifest.json";
const LOCAL_DIR: &str = "local";
const MASKS_FILE: &str = "masks.json";
const LOCK_FILE: &str = "lock";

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
    pub(super) lock: super::locking::TakenLock,
}

impl HeldDir {
    /// Opens an existing directory, without reading or checking its manifest.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            path: path.into(),
            root: RootDir::new(path)?,
            lock: Default::default(),
        })
    }

    /// Opens the directory, creating it if it is missing, and rewrites its manifest. The manifest
    /// lists the `views` that have a store, plus any view that only an earlier start had. Starts a thread
    /// that syncs the manifest to disk, and does not wait for that thread. Fails if an earlier
    /// start had a different path for the workspace or its git directory, or wrote a newer format.
    pub(crate) fn open_or_create(path: &Path, views: &[ViewConfig]) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let held_dir = made
            .and_then(|()| Self::open(path))
            .context("create", path)?;

        let mut views: Vec<_> = views
            .iter()
            .filter(|v| v.role.has_held_store())
            .cloned()
            .collect();
        for old in held_dir.read_views()? {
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

    /// Returns the views in the manifest, or none if there is no manifest yet. Fails if the
    /// manifest has a newer format.
    pub(super) fn read_views(&self) -> Result<Vec<ViewConfig>> {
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

    /// Records where the project keeps its records of masked files, which `apply` needs.
    pub(crate) fn set_mask_records(&self, dir: &Path) -> Result<()> {
        self.write(MASKS_FILE, &dir.as_os_str(), false)
    }

    /// Returns the directory of the records of masked files. A sandbox without a workspace has its
    /// own.
    pub(crate) fn mask_records(&self) -> Result<PathBuf> {
        let recorded = self.read::<std::ffi::OsString>(MASKS_FILE)?;
        Ok(recorded.map_or_else(|| self.path.join("masks"), Into::into))
    }

    /// Replaces the views in the manifest, and syncs it to disk.
    pub(super) fn write_views(&self, views: Vec<ViewConfig>) -> Result<()> {
        let format = FORMAT;
        self.write(MANIFEST_FILE, &Manifest { format, views }, true)
    }

    /// Opens or creates the held store for `role`. Returns `None` if that role has no store.
    pub(crate) fn open_store(&self, role: Role) -> Result<Option<Store>> {
        let open = |name: PathBuf| {
            self.root.ensure_dir(&name)?;
            Store::open(self.root.open_subdir(&name)?)
        };
        let store = role.store_name().map(open).transpose();
        store.context("open the held changes in", &self.path)
    }

    /// Opens or creates the store of `local` files that `role` has under `--review`. It is in this
    /// directory, so that it goes with the sandbox.
    pub(crate) fn open_local_store(&self, role: Role) -> Result<Store> {
        let open = || {
            let path = Path::new(LOCAL_DIR).join(role.store_name().ok_or(Errno::INVAL)?);
            self.root.ensure_dir(Path::new(LOCAL_DIR))?;
            self.root.ensure_dir(&path)?;
            Store::open(self.root.open_subdir(&path)?)
        };
        open().context("open the local files in", &self.path)
    }

    /// Deletes the `local` files that the guest wrote under `--review`.
    pub(super) fn clear_local_stores(&self) -> Result<()> {
        let clear = || {
            for name in self.root.list(Path::new(LOCAL_DIR))? {
                let store = Store::open(self.root.open_subdir(&Path::new(LOCAL_DIR).join(name))?)?;
                store.tree.walk(Path::new(""), |path, meta| {
                    make_dir_accessible(&store.tree, path, meta)?;
                    Ok(true)
                })?;
                store.clear()?;
            }
            io::Result::Ok(())
        };
        clear().context("delete the local files in", &self.path)
    }

    /// Opens the lock file, creating it if it is missing. Takes no lock: the caller does that. The
    /// file server takes a shared lock for each request that writes, and `apply` and `discard` take
    /// an exclusive lock while they run.
    pub(crate) fn open_lock_file(&self) -> io::Result<File> {
        match self.root.create(Path::new(LOCK_FILE), 0o600) {
            Err(error) if is_errno(&error, Errno::EXIST) => {
                self.root.open(Path::new(LOCK_FILE), OFlags::RDWR)
            }
            other => other,
        }
    }

    /// Reads and parses the JSON file `name` in this directory. Returns `None` if it does not
    /// exist.
    pub(super) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        read_json(&self.root, name).context("read", &self.path.join(name))
    }

    /// Removes the file `name`, if it exists, and syncs the removal to disk.
    pub(super) fn delete(&self, name: &str) -> Result<()> {
        let removed = match self.root.remove(Path::new(name), false) {
            Err(error) if is_errno(&error, Errno::NOENT) => Ok(()),
            other => other.and_then(|()| self.root.sync_dir(Path::new(""))),
        };
        removed.context("remove", &self.path.join(name))
    }

    /// Creates or replaces the JSON file `name` atomically. If `durable` is true, also syncs it to
    /// disk.
    pub(super) fn write(&self, name: &str, value: &impl Serialize, durable: bool) -> Result<()> {
        write_json(&self.root, name, value, durable).context("write", &self.path.join(name))
    }
}

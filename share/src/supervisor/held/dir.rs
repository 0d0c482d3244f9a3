//! The directory in which one sandbox keeps its held changes.
//!
//! The machine process can write the stores and the log. The rest is the supervisor's alone.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::common::config::{Role, ViewConfig};
use crate::common::disk::{Draft, Root, Store, is};
use crate::error::Context;
use crate::{Error, Result};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const LOCK: &str = "lock";
pub(super) const LOG: &str = "changed.jsonl";

#[derive(Serialize, Deserialize)]
struct Manifest<Views> {
    format: u32,
    views: Views,
}

#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    pub(super) root: Root,
}

impl Folder {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            path: path.into(),
            root: Root::new(path)?,
        })
    }

    /// Makes the folder for `views`, or takes up what an earlier start of the sandbox left.
    pub(crate) fn create(path: &Path, views: &[ViewConfig]) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let folder = made.and_then(|()| Self::open(path)).context("make", path)?;
        let mut views: Vec<_> = views
            .iter()
            .filter(|v| v.role != Role::Volume)
            .cloned()
            .collect();
        for old in folder.views()? {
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
        // This is on the path of every start, so it reaches the disk while the guest boots.
        folder.write(MANIFEST, &Manifest { format, views }, false)?;
        let written = [path.join(MANIFEST), path.to_owned()];
        let sync = move || {
            written
                .iter()
                .try_for_each(|path| File::open(path)?.sync_all())
        };
        std::thread::Builder::new()
            .spawn(sync)
            .context("write", path)?;
        Ok(folder)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The directories that changes are held for.
    pub(super) fn views(&self) -> Result<Vec<ViewConfig>> {
        let Some(manifest) = self.read::<Manifest<serde_json::Value>>(MANIFEST)? else {
            return Ok(Vec::new());
        };
        if manifest.format > FORMAT {
            return Err(Error::NewerFormat {
                dir: self.path.clone(),
                found: manifest.format,
            });
        }
        serde_json::from_value(manifest.views).context("read", &self.path.join(MANIFEST))
    }

    pub(crate) fn store(&self, role: Role) -> Result<Option<Store>> {
        let open = |name| {
            self.root.ensure_dir(name)?;
            Store::open(self.root.enter(name)?)
        };
        let store = role.store_name().map(open).transpose();
        store.context("open the held changes in", &self.path)
    }

    /// The server locks this for each request that writes, and `apply` for as long as it runs.
    pub(crate) fn lock_file(&self) -> io::Result<File> {
        match self.root.create(Path::new(LOCK), 0o600) {
            Err(error) if is(&error, Errno::EXIST) => self.root.open(Path::new(LOCK), OFlags::RDWR),
            other => other,
        }
    }

    /// Starts an empty log of the shared files that the guest changes.
    pub(crate) fn start_log(&self) -> io::Result<File> {
        let draft = Draft::new(&self.root, Path::new(""));
        let log = draft.write(&[], 0o600)?;
        draft.publish(&self.root, Path::new(LOG))?;
        Ok(log)
    }

    pub(super) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parsed = match self.root.open_regular(Path::new(name)) {
            Err(error) if is(&error, Errno::NOENT) => return Ok(None),
            other => other.and_then(|file| Ok(serde_json::from_reader(io::BufReader::new(file))?)),
        };
        parsed.context("read", &self.path.join(name))
    }

    /// Removes a record for good, if it is there.
    pub(super) fn delete(&self, name: &str) -> Result<()> {
        let removed = match self.root.remove(Path::new(name), false) {
            Err(error) if is(&error, Errno::NOENT) => Ok(()),
            other => other.and_then(|()| self.root.sync_dir(Path::new(""))),
        };
        removed.context("remove", &self.path.join(name))
    }

    /// Replaces a record in one step. If `durable`, it is on the disk when this returns.
    pub(super) fn write(&self, name: &str, value: &impl Serialize, durable: bool) -> Result<()> {
        let write = || {
            let draft = Draft::new(&self.root, Path::new(""));
            let file = draft.write(&serde_json::to_vec(value)?, 0o600)?;
            if durable {
                file.sync_all()?;
            }
            draft.publish(&self.root, Path::new(name))?;
            if durable {
                self.root.sync_dir(Path::new(""))?;
            }
            io::Result::Ok(())
        };
        write().context("write", &self.path.join(name))
    }
}

//! How things enter the cache: made in a locked directory under `tmp/`, then published by rename.
//!
//! The directory is its own lock. A second process that wants the same thing waits for it, and one
//! that nobody holds was left by a process that died, so anyone may delete it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::progress::Step;
use crate::{Progress, Result};

/// In a work directory, a link to the part of it that is elsewhere.
const ANNEX: &str = "annex";

#[derive(Clone, Debug)]
pub(crate) struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn open(root: &Path) -> Result<Self> {
        let cache = Self {
            root: std::path::absolute(root).at("find", root)?,
        };
        create_dirs(&cache.path("tmp"))?;
        cache.sweep();
        Ok(cache)
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// Waits for the sole right to make `key`. Whoever held it may have made the thing meanwhile.
    pub fn work(&self, key: &str, progress: &dyn Progress) -> Result<Work> {
        let dir = self.path("tmp").join(key);
        loop {
            create_dirs(&self.path("tmp"))?;
            match DirBuilder::new().mode(0o700).create(&dir) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => created.at("create", &dir)?,
            }
            let lock = match File::open(&dir) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened.at("open", &dir)?,
            };
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    let _step = Step::begin(progress, "Waiting for another belljar", None);
                    lock.lock().at("lock", &dir)?;
                }
                Err(TryLockError::Error(error)) => return Err(error).at("lock", &dir),
            }
            if !is_at(&lock, &dir) {
                continue;
            }
            if fs::read_dir(&dir).at("list", &dir)?.next().is_none() {
                return Ok(Work { dir, lock });
            }
            // The holder died while we waited. Its tools may take a moment longer.
            match remove_work(&dir) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                removed => removed.at("remove", &dir)?,
            }
        }
    }

    /// The cache entry at `relative`. If there is none, `make` creates it at the path it is given.
    pub fn ensure(
        &self,
        relative: &str,
        progress: &dyn Progress,
        make: impl FnOnce(&Work, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.path(relative);
        if !entry.exists() {
            let work = self.work(&relative.replace('/', "-"), progress)?;
            if !entry.exists() {
                let made = work.path("result");
                make(&work, &made)?;
                flush(&made)?;
                publish(&made, &entry)?;
            }
        }
        Ok(entry)
    }

    /// Deletes what dead processes left. A failure here only leaves it for the next sweep.
    fn sweep(&self) {
        for entry in fs::read_dir(self.path("tmp"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let dir = entry.path();
            if let Ok(lock) = File::open(&dir)
                && lock.try_lock().is_ok()
                && is_at(&lock, &dir)
            {
                drop(Work { dir, lock });
            }
        }
    }
}

/// A private, locked directory, which is deleted on drop.
pub(crate) struct Work {
    dir: PathBuf,
    lock: File,
}

impl Work {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// A directory for build scripts, which split paths at spaces and colons. Where ours will not do,
    /// it is made elsewhere, and still goes when ours does. Call it once.
    pub fn build_dir(&self) -> Result<PathBuf> {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
        if self
            .dir
            .canonicalize()
            .at("find", &self.dir)?
            .as_os_str()
            .as_bytes()
            .iter()
            .all(is_plain)
        {
            return Ok(self.dir.clone());
        }
        let parent = Path::new("/var/tmp");
        let private = Permissions::from_mode(0o700);
        let annex = tempfile::Builder::new()
            .prefix("belljar-")
            .permissions(private)
            .tempdir_in(parent);
        let annex = annex.at("create a directory in", parent)?;
        symlink(annex.path(), self.path(ANNEX)).at("write in", &self.dir)?;
        Ok(annex.keep())
    }

    /// Writes a file here, and gives its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path(name);
        fs::write(&path, contents).at("write", &path)?;
        Ok(path)
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        let _ = remove_work(&self.dir);
        // Closing is not enough while another thread's child holds a copy, between fork and exec.
        let _ = self.lock.unlock();
    }
}

fn remove_work(dir: &Path) -> io::Result<()> {
    match fs::read_link(dir.join(ANNEX)).and_then(fs::remove_dir_all) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Err(error),
        _ => fs::remove_dir_all(dir),
    }
}

/// False once the previous holder of a lock has deleted its directory.
fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(a), Ok(b)) if (a.dev(), a.ino()) == (b.dev(), b.ino()))
}

/// Private, because images pulled with a password are kept here.
pub(crate) fn create_dirs(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .at("create", path)
}

/// Gets a file or a tree onto the disk, so that a power cut cannot publish a name without content.
pub(crate) fn flush(path: &Path) -> Result<()> {
    let kind = fs::symlink_metadata(path).at("inspect", path)?.file_type();
    if kind.is_symlink() {
        return Ok(());
    }
    if kind.is_dir() {
        list(path)?.iter().try_for_each(|child| flush(child))?;
    }
    File::open(path)
        .and_then(|file| file.sync_all())
        .at("write", path)
}

pub(crate) fn publish(made: &Path, entry: &Path) -> Result<()> {
    entry.parent().map_or(Ok(()), create_dirs)?;
    fs::rename(made, entry).at("create", entry)
}

/// The sorted paths in a directory, which need not exist.
pub(crate) fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.at("list", dir)?,
    };
    let paths = entries.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths.collect::<Result<Vec<_>, _>>().at("list", dir)?;
    paths.sort();
    Ok(paths)
}

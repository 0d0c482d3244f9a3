//! Directories that are being filled or emptied, which no command must take for whole.
//!
//! Each has a hidden name and is locked. One that nobody holds was left by a process that died, and
//! is deleted when the next is made beside it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use belljar_share::Held;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::{Error, Result};

const PREFIX: &str = ".staging-";

/// A private, locked directory. It is deleted on drop, unless it has got a name.
pub struct Staging {
    path: PathBuf,
    lock: File,
}

impl Staging {
    /// Makes one in `parent`, and deletes those that dead processes left there.
    pub fn new(parent: &Path) -> io::Result<Self> {
        sweep(parent);
        loop {
            let path = parent.join(hidden_name());
            DirBuilder::new().mode(0o700).create(&path)?;
            let lock = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened?,
            };
            lock.lock()?;
            // Another process's sweep may have come before the lock.
            if path.exists() {
                return Ok(Self { path, lock });
            }
        }
    }

    /// Returns the directory's temporary path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Moves it to a name that nothing else has, and gives its lock.
    pub(super) fn rename(&self, path: &Path) -> io::Result<File> {
        let lock = self.lock.try_clone()?;
        renameat_with(CWD, &self.path, CWD, path, RenameFlags::NOREPLACE)?;
        Ok(lock)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Deletes the directory that `lock` holds. Its name goes first, so no half of it is ever seen.
pub(crate) fn remove(dir: &Path, lock: &File) -> Result<()> {
    let (parent, aside) = (dir.with_file_name(""), dir.with_file_name(hidden_name()));
    let put_aside = || {
        // Since `lock` was taken, another process may have removed it, and a third reused its name.
        let alone = File::open(&parent)?;
        alone.lock()?;
        match dir.metadata()?.ino() == lock.metadata()?.ino() {
            true => fs::rename(dir, &aside),
            false => Ok(()),
        }
    };
    match put_aside() {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        moved => moved.map_err(Error::file("remove", dir))?,
    }
    sweep(&parent);
    Ok(Held::remove_dir(&aside)?)
}

fn hidden_name() -> String {
    format!("{PREFIX}{:016x}", fastrand::u64(..))
}

/// A failure here only leaves the directory for the next sweep.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes())
            && let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let _ = Held::remove_dir(&entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_dead_process_left_goes_and_what_a_live_one_fills_stays() {
        let parent = tempfile::tempdir().unwrap();
        let (left, named) = (
            parent.path().join(hidden_name()),
            parent.path().join("kept"),
        );
        let live = Staging::new(parent.path()).unwrap();
        fs::create_dir_all(left.join("inner")).unwrap();
        let lock = Staging::new(parent.path()).unwrap().rename(&named).unwrap();
        assert!(!left.exists() && live.path().exists() && named.exists());
        remove(&named, &lock).unwrap();
        let next = live.rename(&named).unwrap();
        remove(&named, &lock).unwrap();
        assert!(named.exists());
        remove(&named, &next).unwrap();
        assert_eq!(fs::read_dir(&parent).unwrap().count(), 0);
    }
}

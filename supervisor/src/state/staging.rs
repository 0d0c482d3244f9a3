//! Temporary directories that are being filled or deleted, and must not be mistaken for sandboxes.
//!
//! Each has a hidden name and is locked. An unlocked one is stale: its process has died. Stale
//! directories are deleted when the next staging directory is made in the same parent.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use belljar_share::Held;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tracing::{debug, warn};

use crate::{Error, Result};

const PREFIX: &str = ".staging-";

/// A private, locked directory. It is deleted on drop, unless it has been renamed.
pub struct Staging {
    path: PathBuf,
    lock: File,
}

impl Staging {
    /// Creates a staging directory in `parent`, and deletes the stale ones there.
    pub fn new(parent: &Path) -> io::Result<Self> {
        remove_stale(parent);
        loop {
            let path = parent.join(hidden_name());
            DirBuilder::new().mode(0o700).create(&path)?;
            // Until the lock is taken, another process may delete the directory as stale.
            match File::open(&path) {
                Ok(lock) => {
                    lock.lock()?;
                    if path.exists() {
                        return Ok(Self { path, lock });
                    }
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
            debug!(
                ?path,
                "another process deleted a new staging directory; retrying"
            );
        }
    }

    /// Returns the directory's temporary path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Moves the directory to `path`, and returns its lock. Fails with `AlreadyExists` if `path`
    /// exists.
    pub(super) fn rename(&self, path: &Path) -> io::Result<File> {
        let lock = self.lock.try_clone()?;
        renameat_with(CWD, &self.path, CWD, path, RenameFlags::NOREPLACE)?;
        Ok(lock)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The path no longer exists if the directory has been renamed.
        if let Err(error) = fs::remove_dir_all(&self.path)
            && error.kind() != ErrorKind::NotFound
        {
            warn!(%error, path = ?self.path, "cannot remove a staging directory");
        }
    }
}

/// Deletes `dir`, on which the caller holds `lock`. The directory first gets a hidden name, so that
/// no other process sees it partly deleted. Leaves `dir` alone if it is no longer the directory
/// that was locked. Also deletes the stale staging directories beside it.
pub(crate) fn remove(dir: &Path, lock: &File) -> Result<()> {
    let parent = dir.with_file_name("");
    let hidden = dir.with_file_name(hidden_name());
    let hide = || -> io::Result<()> {
        // Since `lock` was taken, another process may have removed the directory, and a third may
        // have reused its name. The lock on the parent ensures that no other removal happens
        // between the check and the rename.
        let parent_lock = File::open(&parent)?;
        parent_lock.lock()?;
        if dir.metadata()?.ino() == lock.metadata()?.ino() {
            fs::rename(dir, &hidden)?;
        }
        Ok(())
    };
    if let Err(error) = hide()
        && error.kind() != ErrorKind::NotFound
    {
        return Err(Error::file("remove", dir)(error));
    }

    remove_stale(&parent);
    Ok(Held::remove_dir(&hidden)?)
}

fn hidden_name() -> String {
    format!("{PREFIX}{:016x}", fastrand::u64(..))
}

/// Deletes the unlocked staging directories in `parent`. A failure leaves them for the next call.
fn remove_stale(parent: &Path) {
    let entries = match fs::read_dir(parent) {
        Ok(entries) => entries,
        Err(error) => {
            debug!(%error, ?parent, "cannot look for stale staging directories");
            return;
        }
    };
    for entry in entries.flatten() {
        if !entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes())
        {
            continue;
        }
        // A directory that cannot be opened or locked has just been renamed, or is still in use.
        let path = entry.path();
        if let Ok(lock) = File::open(&path)
            && lock.try_lock().is_ok()
            && let Err(error) = Held::remove_dir(&path)
        {
            warn!(
                code = error.code(),
                ?path,
                "cannot remove a stale staging directory"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only unlocked staging directories are deleted, and `remove` spares a name that has been
    /// reused.
    #[test]
    fn stale_directories_are_deleted() {
        let parent = tempfile::tempdir().unwrap();
        let stale = parent.path().join(hidden_name());
        let named = parent.path().join("kept");
        let live = Staging::new(parent.path()).unwrap();
        fs::create_dir_all(stale.join("inner")).unwrap();
        let lock = Staging::new(parent.path()).unwrap().rename(&named).unwrap();
        assert!(!stale.exists() && live.path().exists() && named.exists());
        remove(&named, &lock).unwrap();
        let next = live.rename(&named).unwrap();
        remove(&named, &lock).unwrap();
        assert!(named.exists());
        remove(&named, &next).unwrap();
        assert_eq!(fs::read_dir(&parent).unwrap().count(), 0);
    }
}

//! Sandboxes on disk: one private directory each, under `sandboxes/` in the state directory.
//!
//! The supervisor holds an exclusive lock on the directory for as long as it runs. That lock, and
//! not the record or a process id, says whether a sandbox is alive.

mod owned;
pub(crate) mod pinned;
mod record;
mod staging;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

pub(crate) use self::owned::OwnedDir;
pub(crate) use self::record::Record;
pub use self::staging::Staging;
pub(crate) use self::staging::remove;
use crate::dirs::Dirs;
use crate::error::{Error, Result};

/// The guest's writable disk.
pub(crate) const DISK: &str = "disk.ext4";
/// The user's options, which are stored so that the sandbox can be started again.
pub(crate) const REQUEST: &str = "options.json";

/// Returns the directory that holds every sandbox's directory, and makes it if it is missing.
pub(crate) fn sandboxes_dir(dirs: &Dirs) -> Result<PathBuf> {
    dirs.private_dir("sandboxes")
}

/// Returns the state directory that has the sandbox's directory `dir`.
pub(crate) fn state_dir_of(dir: &Path) -> &Path {
    dir.ancestors().nth(2).unwrap_or(dir)
}

/// Returns whether a supervisor has locked the sandbox's directory `dir`.
pub(crate) fn is_running(dir: &Path) -> Result<bool> {
    Ok(lock_if_stopped(dir)?.is_none())
}

/// Returns a lock that keeps the sandbox in `dir` from starting, or `None` if it is running.
pub(crate) fn lock_if_stopped(dir: &Path) -> Result<Option<File>> {
    let lock = File::open(dir).map_err(Error::file("open", dir))?;
    match lock.try_lock_shared() {
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(Error::file("lock", dir)(error)),
    }
}

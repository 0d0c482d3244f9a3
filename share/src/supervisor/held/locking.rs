//! The lock that keeps the guest's writes, and other commands, away from the held changes.

use std::fs::{File, TryLockError};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use tracing::{debug, trace};

use super::HeldDir;
use crate::error::Context;
use crate::{Error, Result};

/// How long to wait for the lock. The file server takes the lock for one request at a time, so the
/// timeout is reached only if the server hangs or another command keeps the lock.
pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// The lock that was taken through one [`HeldDir`], for as long as it is held.
#[derive(Debug, Default)]
pub(super) struct TakenLock(Mutex<Weak<File>>);

impl TakenLock {
    pub(super) fn get(&self) -> Option<Arc<File>> {
        let taken = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        taken.upgrade()
    }

    fn set(&self, file: &Arc<File>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(file);
    }
}

/// Locks the held changes, which blocks the guest's writes and other commands until the returned
/// file is dropped. Returns at once if `held_dir` has the lock already. Waits while the file server
/// or another command has it, and fails with [`Error::Busy`] after `timeout`.
pub(super) fn lock(held_dir: &HeldDir, timeout: Duration) -> Result<Arc<File>> {
    if let Some(file) = held_dir.lock.get() {
        return Ok(file);
    }
    let dir = held_dir.path();
    let file = Arc::new(held_dir.open_lock_file().context("lock", dir)?);
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => {
                debug!(elapsed = ?started.elapsed(), "locked the held changes");
                held_dir.lock.set(&file);
                return Ok(file);
            }
            Err(TryLockError::WouldBlock) if started.elapsed() < timeout => {
                trace!("the held changes are locked, retrying");
                std::thread::sleep(Duration::from_millis(2));
            }
            Err(TryLockError::WouldBlock) => return Err(Error::Busy { dir: dir.into() }),
            Err(TryLockError::Error(error)) => return Err(error).context("lock", dir),
        }
    }
}

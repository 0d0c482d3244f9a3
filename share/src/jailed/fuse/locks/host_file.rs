//! The open file on which the server holds the guest's locks on the host. No call here waits.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::FlockOperation;
use tracing::warn;

use crate::common::ofd::{self, Kind, Range};
use crate::jailed::fuse::nodes::Backing;

/// The two families of locks. A lock of one never conflicts with a lock of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Flock,
    /// POSIX and OFD locks. On the host both are OFD locks, because the server's other descriptors
    /// for a file must not affect them.
    Fcntl,
}

/// An open file of the host, for the locks of one family. Dropping it releases them, even if the
/// descriptor stays open for reads and writes.
#[derive(Debug)]
pub(super) struct HostFile {
    pub(super) file: Arc<File>,
    pub(super) is_writable: bool,
    pub(super) backing: Backing,
    family: Family,
}

impl HostFile {
    pub(super) fn new(
        file: Arc<File>,
        is_writable: bool,
        backing: Backing,
        family: Family,
    ) -> Self {
        Self {
            file,
            is_writable,
            backing,
            family,
        }
    }

    /// Locks or unlocks `range`. Fails with `EAGAIN` if another open file's lock is in the way.
    pub(super) fn set(&self, kind: Kind, range: Range) -> io::Result<()> {
        if self.family == Family::Fcntl {
            return ofd::set(&self.file, kind, range);
        }
        let operation = match kind {
            Kind::Read => FlockOperation::NonBlockingLockShared,
            Kind::Write => FlockOperation::NonBlockingLockExclusive,
            Kind::Unlock => FlockOperation::NonBlockingUnlock,
        };
        Ok(rustix::fs::flock(&self.file, operation)?)
    }

    /// Unlocks `range`. A failure is only logged, since closing the file will release the lock.
    pub(super) fn unlock(&self, range: Range) {
        if let Err(error) = self.set(Kind::Unlock, range) {
            warn!(%error, "cannot release a lock on the host");
        }
    }
}

impl Drop for HostFile {
    fn drop(&mut self) {
        self.unlock(Range::WHOLE_FILE);
    }
}

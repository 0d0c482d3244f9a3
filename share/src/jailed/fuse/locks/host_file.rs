//! The open file on which the server holds the guest's locks on the host. No call here waits.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use tracing::warn;

use super::list::{Kind, Range};
use crate::common::disk::fail;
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
            return fcntl(&self.file, libc::F_OFD_SETLK, kind, range).map(drop);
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

/// Returns the kind and range of another open file's `fcntl` lock that is in the way of this one.
pub(super) fn find_conflict(
    file: &File,
    kind: Kind,
    range: Range,
) -> io::Result<Option<(Kind, Range)>> {
    let found = fcntl(file, libc::F_OFD_GETLK, kind, range)?;
    let start = found.l_start.cast_unsigned();
    let end = match found.l_len {
        0 => Range::WHOLE_FILE.end,
        length => start + (length.cast_unsigned() - 1),
    };
    Ok(match kind_from_type(found.l_type.into())? {
        Kind::Unlock => None,
        kind => Some((kind, Range::new(start, end))),
    })
}

/// Converts the `l_type` of a `struct flock`, which FUSE also uses.
pub(super) fn kind_from_type(lock_type: i32) -> io::Result<Kind> {
    match lock_type {
        libc::F_RDLCK => Ok(Kind::Read),
        libc::F_WRLCK => Ok(Kind::Write),
        libc::F_UNLCK => Ok(Kind::Unlock),
        _ => fail(Errno::INVAL),
    }
}

pub(super) fn type_from_kind(kind: Kind) -> i32 {
    match kind {
        Kind::Read => libc::F_RDLCK,
        Kind::Write => libc::F_WRLCK,
        Kind::Unlock => libc::F_UNLCK,
    }
}

/// Runs `F_OFD_SETLK` or `F_OFD_GETLK`, and returns the structure as the kernel leaves it.
#[expect(unsafe_code, reason = "rustix has no OFD locks")]
fn fcntl(file: &File, command: i32, kind: Kind, range: Range) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: type_from_kind(kind).try_into().map_err(|_| Errno::INVAL)?,
        l_whence: 0,
        l_start: range.start.cast_signed(),
        l_len: if range.end == Range::WHOLE_FILE.end {
            0
        } else {
            (range.end - range.start + 1).cast_signed()
        },
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both commands take a pointer to a `struct flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

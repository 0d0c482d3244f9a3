//! Open file description (OFD) locks on the host's files. They conflict with POSIX locks, but belong
//! to one open file, so that closing another descriptor does not release them. No call here waits.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::io::Errno;

use crate::common::disk::fail;

/// The bytes from `start` to `end`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Range {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl Range {
    pub(crate) const WHOLE_FILE: Self = Self::new(0, i64::MAX.cast_unsigned());

    pub(crate) const fn new(start: u64, end: u64) -> Self {
        Self { start, end }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Returns the smallest range that contains both.
    pub(crate) fn span(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Unlock,
}

/// Locks or unlocks `range`. Fails with `EAGAIN` if another open file's lock is in the way.
pub(crate) fn set(file: &File, kind: Kind, range: Range) -> io::Result<()> {
    fcntl(file, libc::F_OFD_SETLK, kind, range).map(drop)
}

/// Returns the kind and range of another open file's `fcntl` lock that is in the way of this one.
pub(crate) fn find_conflict(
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
pub(crate) fn kind_from_type(lock_type: i32) -> io::Result<Kind> {
    match lock_type {
        libc::F_RDLCK => Ok(Kind::Read),
        libc::F_WRLCK => Ok(Kind::Write),
        libc::F_UNLCK => Ok(Kind::Unlock),
        _ => fail(Errno::INVAL),
    }
}

pub(crate) fn type_from_kind(kind: Kind) -> i32 {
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

//! The reserve: the part of each of the host's file systems that a guest may not fill.
//!
//! The reserve is 5% of a file system, up to 2 GiB and 50,000 inodes. If little is free when a
//! sandbox starts, the reserve is half of what is free, so that a nearly full disk stays usable.
//!
//! Code that is about to use space for a guest calls [`Reserve::take`]. That costs one `fstat`: the
//! free space is measured again only after a second, or after a small allowance is used up.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::fs::{StatVfs, fstat, fstatvfs};
use rustix::io::Errno;

use super::fail;

const MAX_RESERVE: Space = Space {
    bytes: 2 << 30,
    inodes: 50_000,
};
/// The reserve of a small file system is its size divided by this.
const RESERVE_DIVISOR: u64 = 20;
/// On a nearly full file system, the reserve shrinks by at most this factor.
const MAX_SHRINK: u64 = 64;

/// The most that may be taken between two measurements. Other programs use the same space.
const MAX_ALLOWANCE: Space = Space {
    bytes: 16 << 20,
    inodes: 256,
};
const ALLOWANCE_LIFETIME: Duration = Duration::from_secs(1);
/// The usual unit of allocation. A request is charged one more, because it may straddle two.
const BLOCK_BYTES: u64 = 4096;

/// An amount of a file system's space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Space {
    bytes: u64,
    inodes: u64,
}

impl Space {
    /// Applies `combine` to the bytes of both amounts, and to their inodes.
    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            bytes: combine(self.bytes, other.bytes),
            inodes: combine(self.inodes, other.inodes),
        }
    }

    fn checked_sub(self, other: Self) -> Option<Self> {
        Some(Self {
            bytes: self.bytes.checked_sub(other.bytes)?,
            inodes: self.inodes.checked_sub(other.inodes)?,
        })
    }

    fn total(stats: &StatVfs) -> Self {
        Self {
            bytes: stats.f_blocks.saturating_mul(stats.f_frsize),
            inodes: stats.f_files,
        }
    }

    /// Returns what is free. A total of zero means no limit, as for the inodes of Btrfs.
    fn free(stats: &StatVfs) -> Self {
        let free = Self {
            bytes: stats.f_bavail.saturating_mul(stats.f_frsize),
            inodes: stats.f_ffree,
        };
        let or_unlimited = |free, total| if total == 0 { u64::MAX } else { free };
        free.zip(Self::total(stats), or_unlimited)
    }

    /// Returns the reserve for a sandbox that starts when `free` of `total` is free.
    fn reserve(total: Self, free: Self) -> Self {
        let full = total.zip(MAX_RESERVE, |total, max| max.min(total / RESERVE_DIVISOR));
        full.zip(free, |full, free| (free / 2).clamp(full / MAX_SHRINK, full))
    }
}

/// The bytes of one file system that are free and that are reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeSpace {
    /// What this user can still write. It is `u64::MAX` if the file system has no size.
    pub free_bytes: u64,
    /// How much of that a sandbox that starts now leaves free.
    pub reserve_bytes: u64,
}

impl FreeSpace {
    /// Measures the file system that has `file`.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let stats = fstatvfs(file)?;
        let free = Space::free(&stats);
        Ok(Self {
            free_bytes: free.bytes,
            reserve_bytes: Space::reserve(Space::total(&stats), free).bytes,
        })
    }
}

/// What is known about one file system.
struct Account {
    reserve: Space,
    /// What may be taken without another measurement, until `expires`.
    allowance: Space,
    expires: Instant,
}

/// Called with a file on a file system that has no room. Returns whether it has freed any.
type ShortageHandler = Box<dyn Fn(BorrowedFd<'_>) -> bool + Send + Sync>;

/// Keeps one sandbox out of the reserve of every file system that it writes to.
pub(crate) struct Reserve {
    /// The accounts, by device number.
    accounts: Mutex<HashMap<u64, Account>>,
    on_shortage: ShortageHandler,
}

impl Reserve {
    /// `on_shortage` is called before every refusal, with the descriptor that the request named. If
    /// it returns true, it has freed some space, and the request is considered again.
    pub(crate) fn new(
        on_shortage: impl Fn(BorrowedFd<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self {
            accounts: Mutex::default(),
            on_shortage: Box::new(on_shortage),
        }
    }

    /// Fixes the size of the reserve on the file system of `file`, by what is free now. Otherwise
    /// the first request does that, when the guest may already have filled it in some other way.
    pub(crate) fn register(&self, file: impl AsFd) -> io::Result<()> {
        self.with_account(file.as_fd(), |_| Ok(()))
    }

    /// Fails with `ENOSPC` unless `bytes` more fit on the file system of `file`, besides the
    /// reserve. `file` may be a directory, and may be opened with `O_PATH`.
    pub(crate) fn take(&self, file: impl AsFd, bytes: u64) -> io::Result<()> {
        self.take_space(file.as_fd(), bytes, 0)
    }

    /// Like [`take`](Self::take), for a new file of `bytes` in `dir`, which needs an inode too.
    pub(crate) fn take_new_file(&self, dir: impl AsFd, bytes: u64) -> io::Result<()> {
        self.take_space(dir.as_fd(), bytes, 1)
    }

    /// Like [`take`](Self::take), for a write of `bytes` at `offset`.
    ///
    /// A write over blocks that the file already has needs no space, so it is allowed in the
    /// reserve. But only in its first half, since such a write does use space if the blocks are
    /// shared with a snapshot or a clone.
    pub(crate) fn take_range(&self, file: &File, offset: u64, bytes: u64) -> io::Result<()> {
        if self.try_take(file.as_fd(), bytes, 0)? {
            return Ok(());
        }
        let meta = file.metadata()?;
        let has_no_holes = meta.blocks().saturating_mul(512) >= meta.len();
        if has_no_holes && offset.saturating_add(bytes) <= meta.len() {
            let reserve = self.with_account(file.as_fd(), |account| Ok(account.reserve))?;
            let free = Space::free(&fstatvfs(file)?);
            if free.bytes.saturating_sub(bytes) >= reserve.bytes / 2 {
                return Ok(());
            }
        }
        self.take(file, bytes)
    }

    /// Returns the statistics of the file system of `file` as a guest must see them: what is in use
    /// is unchanged, and the size ends where the reserve begins.
    pub(crate) fn statistics(&self, file: impl AsFd) -> io::Result<StatVfs> {
        let reserve = self.with_account(file.as_fd(), |account| Ok(account.reserve))?;
        let mut stats = fstatvfs(file)?;

        let reserved_blocks = reserve.bytes.div_ceil(stats.f_frsize.max(1));
        let used_blocks = stats.f_blocks.saturating_sub(stats.f_bfree);
        stats.f_bavail = stats.f_bavail.saturating_sub(reserved_blocks);
        stats.f_bfree = stats.f_bavail;
        stats.f_blocks = used_blocks.saturating_add(stats.f_bavail);

        let reserved_inodes = reserve.inodes.min(stats.f_ffree);
        stats.f_ffree -= reserved_inodes;
        stats.f_files = stats.f_files.saturating_sub(reserved_inodes);
        Ok(stats)
    }

    /// Every refusal is made here.
    fn take_space(&self, file: BorrowedFd<'_>, bytes: u64, inodes: u64) -> io::Result<()> {
        while !self.try_take(file, bytes, inodes)? {
            if !(self.on_shortage)(file) {
                return fail(Errno::NOSPC);
            }
        }
        Ok(())
    }

    /// Returns whether the request fits, and if so subtracts it from the allowance.
    fn try_take(&self, file: BorrowedFd<'_>, bytes: u64, inodes: u64) -> io::Result<bool> {
        let wanted = Space {
            bytes: bytes.saturating_add(BLOCK_BYTES),
            inodes,
        };
        self.with_account(file, |account| {
            let now = Instant::now();
            if now < account.expires
                && let Some(rest) = account.allowance.checked_sub(wanted)
            {
                account.allowance = rest;
                return Ok(true);
            }

            let room = Space::free(&fstatvfs(file)?).zip(account.reserve, u64::saturating_sub);
            let rest = room.checked_sub(wanted);
            let spare = rest.unwrap_or_default();
            account.allowance = spare.zip(MAX_ALLOWANCE, |spare, max| max.min(spare / 2));
            account.expires = now + ALLOWANCE_LIFETIME;
            Ok(rest.is_some())
        })
    }

    /// Calls `action` with the account of the file system of `file`, which is created if needed.
    fn with_account<T>(
        &self,
        file: BorrowedFd<'_>,
        action: impl FnOnce(&mut Account) -> io::Result<T>,
    ) -> io::Result<T> {
        let device = fstat(file)?.st_dev;
        let mut accounts = self.accounts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(account) = accounts.get_mut(&device) {
            return action(account);
        }
        let stats = fstatvfs(file)?;
        action(accounts.entry(device).or_insert(Account {
            reserve: Space::reserve(Space::total(&stats), Space::free(&stats)),
            allowance: Space::default(),
            expires: Instant::now(),
        }))
    }
}

impl std::fmt::Debug for Reserve {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reserve").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;
    use crate::common::disk::is_errno;

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;

    #[test]
    fn reserve_scales_down() {
        let space = |(bytes, inodes)| Space { bytes, inodes };
        let large = (500 * GIB, 30_000_000);
        for (label, total, free, expected) in [
            ("large", large, (90 * GIB, 900_000), (2 * GIB, 50_000)),
            ("small", (100 * MIB, 2000), (90 * MIB, 1900), (5 * MIB, 100)),
            ("nearly full", large, (GIB, 9000), (512 * MIB, 4500)),
            ("full", large, (MIB, 3), (32 * MIB, 781)),
            ("no limits", (0, 0), (u64::MAX, u64::MAX), (0, 0)),
        ] {
            let reserve = Space::reserve(space(total), space(free));
            assert_eq!(reserve, space(expected), "{label}");
        }
    }

    /// A request is considered again for as long as the handler frees something.
    #[test]
    fn shortage_is_retried() {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&calls);
        let reserve = Reserve::new(move |_| counter.fetch_add(1, Relaxed) < 2);
        let file = tempfile::tempfile().unwrap();
        reserve.take(&file, 1).unwrap();
        assert_eq!(calls.load(Relaxed), 0);
        let refused = reserve.take(&file, u64::MAX).unwrap_err();
        assert!(is_errno(&refused, Errno::NOSPC));
        assert_eq!(calls.load(Relaxed), 3);
    }
}

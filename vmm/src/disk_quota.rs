//! How far the scratch disk, a sparse file, may grow before the guest is paused.
//!
//! The host keeps a reserve of free space. A guest's file system normally runs out before the
//! reserve is touched, but that is up to the guest. This is the limit that holds without its help.
//!
//! The file may grow until half of the reserve is left, and then by another quarter. That quarter
//! is counted from the moment at which the half was passed, whoever used the space. So a guest can
//! still flush its disk when another program has nearly filled the host's.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

/// The most that is written between two measurements. Other programs use the same space.
const MAX_ALLOWANCE_BYTES: u64 = 16 << 20;
/// A write is charged this much more, because it may allocate a part of a block at each end.
const ROUNDING_BYTES: u64 = 8192;

/// The quota of one disk.
#[derive(Debug)]
pub(crate) struct DiskQuota {
    reserve_bytes: u64,
    /// The space that the file may take up.
    ceiling: u64,
    /// What may be written without another measurement.
    allowance: u64,
}

impl DiskQuota {
    /// With a reserve of 0, there is no limit.
    pub fn new(reserve_bytes: u64) -> Self {
        Self {
            reserve_bytes,
            ceiling: u64::MAX,
            allowance: 0,
        }
    }

    /// Returns a quota that lets a file take up `bytes`, however much is free.
    #[cfg(test)]
    pub fn with_ceiling(bytes: u64) -> Self {
        Self {
            ceiling: bytes,
            ..Self::new(u64::MAX)
        }
    }

    /// Returns whether `bytes` may be written to `disk`, and if so counts them.
    pub fn take(&mut self, disk: &File, bytes: u64) -> io::Result<bool> {
        let bytes = bytes.saturating_add(ROUNDING_BYTES);
        if let Some(rest) = self.allowance.checked_sub(bytes) {
            self.allowance = rest;
            return Ok(true);
        }
        let rest = self.remaining(disk)?.checked_sub(bytes);
        self.allowance = MAX_ALLOWANCE_BYTES.min(rest.unwrap_or(0) / 2);
        Ok(rest.is_some())
    }

    /// Measures by how many bytes `disk` may still grow.
    pub fn remaining(&mut self, disk: &File) -> io::Result<u64> {
        if self.reserve_bytes == 0 {
            return Ok(u64::MAX);
        }
        let stats = rustix::fs::fstatvfs(disk)?;
        let stored = disk.metadata()?.blocks().saturating_mul(512);
        Ok(self.update(stored, stats.f_bavail.saturating_mul(stats.f_frsize)))
    }

    /// Returns by how much a file that takes up `stored` bytes may grow, when `free` are left.
    fn update(&mut self, stored: u64, free: u64) -> u64 {
        let with_grace = stored.saturating_add(self.reserve_bytes / 4);
        self.ceiling = match free.checked_sub(self.reserve_bytes / 2) {
            Some(room) => with_grace.saturating_add(room),
            None => with_grace.min(self.ceiling),
        };
        self.ceiling.saturating_sub(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quota_follows_free_space() {
        let mut quota = DiskQuota::new(400);
        for (label, stored, free, remaining) in [
            ("at the start", 0, 1000, 900),
            ("in the second half of the reserve", 850, 150, 50),
            ("at its last quarter", 900, 100, 0),
            ("after the user has freed some", 900, 500, 400),
            ("after another program has filled the host", 900, 120, 100),
            ("the grace is given once", 1000, 20, 0),
        ] {
            assert_eq!(quota.update(stored, free), remaining, "{label}");
        }
    }
}

//! Makes the sandbox's disk run out of space when the host has no more room for it.
//!
//! The disk is a sparse file, and may be larger than what the host has free. A block device cannot
//! answer "no space", and ext4 loses data after an I/O error. So the blocks that the host cannot
//! store are taken out of use with ext4's `reserved_clusters`, which binds root too. Programs then
//! get `ENOSPC`, and `df` shows what is really left. The host pauses a guest that undoes this.
//!
//! That setting limits the number of blocks in use, but not which ones. The blocks of a deleted file
//! count as free at once, and are returned to the host only at the next commit. A program that
//! deletes a file and writes another would use new blocks meanwhile, and the pause would block that
//! commit too. So where that can happen, the unusable blocks are allocated to a *ballast*: a file
//! that is never written, and takes no space on the host. ext4 then has to commit first.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use belljar_protocol::{DiskRoom, Outcome};
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate, fstatvfs, openat};
use tracing::debug;

use crate::mounts;

/// The host formats every disk with this block size.
const BLOCK_BYTES: u64 = 4096;
/// The disk counts as full with less than this left.
const FULL_BLOCKS: u64 = (1 << 20) / BLOCK_BYTES;
/// ext4 returns freed blocks to the host at its next commit, within 5 s. This many of the host's
/// reports, which come every second, span that time.
const DISCARD_DELAY_REPORTS: usize = 10;

/// What a guest is assumed to write at most between two commits, and between two reports.
const MAX_BLOCKS_PER_COMMIT: u64 = (8 << 30) / BLOCK_BYTES;
const MAX_BLOCKS_PER_REPORT: u64 = (512 << 20) / BLOCK_BYTES;
/// The ballast leaves ext4 at least about this many blocks for its metadata.
const MIN_MARGIN_BLOCKS: u64 = 128;
/// This much ballast costs the host one block: a bitmap covers twice as many, and is journalled.
const BALLAST_PER_STORED_BLOCK: u64 = 4 * BLOCK_BYTES;

/// The limit on the file system of the sandbox's disk.
pub struct DiskLimit {
    /// The file system's directory in sysfs.
    settings: PathBuf,
    /// The blocks that ext4 reserves for itself.
    own_reserve: u64,
    /// By how many blocks the host's file was larger than the data in it, at the latest reports.
    /// That is the journal, the inode tables, and freed blocks that were not returned.
    overheads: VecDeque<u64>,
    max_overheads: usize,
    /// The ballast has no name, so ext4 removes it when the disk is next mounted.
    ballast: Option<File>,
}

impl DiskLimit {
    pub fn new() -> Result<Self> {
        let device = mounts::writable_disk()?;
        let name = device.file_name().context("the disk has no name")?;
        let settings = Path::new("/sys/fs/ext4").join(name);
        let queue = Path::new("/sys/block").join(name).join("queue");
        let can_discard = read_number(&queue.join("discard_max_bytes"))? > 0;
        Ok(Self {
            own_reserve: read_number(&settings.join("reserved_clusters"))?,
            settings,
            overheads: VecDeque::new(),
            max_overheads: if can_discard {
                DISCARD_DELAY_REPORTS
            } else {
                1
            },
            ballast: None,
        })
    }

    /// Applies a [`LimitDisk`](belljar_protocol::Request::LimitDisk) request to the file system
    /// whose top directory is `disk`, and returns the answer.
    pub fn update(&mut self, disk: &File, host: DiskRoom) -> Result<Outcome> {
        let stats = fstatvfs(disk).context("measure the disk")?;
        let unwritten = read_number(&self.settings.join("delayed_allocation_blocks"))?;
        let ballast = self.ballast_blocks()?;
        let used = stats.f_blocks.saturating_sub(stats.f_bfree + ballast);
        let written = used.saturating_sub(unwritten);

        let stored = host.stored_bytes / BLOCK_BYTES;
        let room = host.room_bytes / BLOCK_BYTES;
        let slack = host.slack_bytes / BLOCK_BYTES;
        let usable = (stored + room).saturating_sub(self.overhead(stored.saturating_sub(written)));
        let unusable = stats.f_blocks.saturating_sub(usable);

        let may_overshoot = room < MAX_BLOCKS_PER_COMMIT && used + MAX_BLOCKS_PER_REPORT > slack;
        if ballast > 0 || may_overshoot {
            let wanted = wanted_ballast(ballast, unusable, slack);
            if wanted != ballast {
                self.reserve(unusable, wanted)?;
                // The reserved clusters make up for what is missing.
                if let Err(error) = self.resize_ballast(disk, ballast, wanted) {
                    debug!(%error, "cannot resize the disk's ballast");
                }
            }
        }
        self.reserve(unusable, self.ballast_blocks()?)?;

        // A program may have run into the previous limit, even if the new one is a little higher.
        let left = stats.f_bavail.min(usable.saturating_sub(used));
        if left < FULL_BLOCKS && unusable > self.own_reserve {
            Ok(Outcome::DiskLimitReached)
        } else {
            Ok(Outcome::Done)
        }
    }

    /// Records the `latest` overhead, and returns the smallest recent one. That leaves out the
    /// blocks that are about to be returned, so that a deletion makes room at once.
    fn overhead(&mut self, latest: u64) -> u64 {
        if self.overheads.len() >= self.max_overheads {
            self.overheads.pop_front();
        }
        self.overheads.push_back(latest);
        self.overheads.iter().copied().fold(latest, u64::min)
    }

    /// Reserves those of the `unusable` blocks that a ballast of this size does not have.
    fn reserve(&self, unusable: u64, ballast: u64) -> Result<()> {
        let reserved = match ballast {
            0 => unusable.max(self.own_reserve),
            _ => unusable.saturating_sub(ballast),
        };
        let setting = self.settings.join("reserved_clusters");
        fs::write(setting, reserved.to_string()).context("limit the disk")
    }

    fn ballast_blocks(&self) -> Result<u64> {
        let meta = self.ballast.as_ref().map(File::metadata).transpose()?;
        Ok(meta.map_or(0, |meta| meta.len() / BLOCK_BYTES))
    }

    fn resize_ballast(&mut self, disk: &File, old_blocks: u64, new_blocks: u64) -> Result<()> {
        let ballast = match &mut self.ballast {
            Some(ballast) => ballast,
            none => {
                let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
                none.insert(openat(disk, ".", flags, Mode::empty())?.into())
            }
        };
        match new_blocks.checked_sub(old_blocks) {
            Some(growth) => {
                let offset = old_blocks * BLOCK_BYTES;
                fallocate(
                    ballast,
                    FallocateFlags::empty(),
                    offset,
                    growth * BLOCK_BYTES,
                )?;
            }
            None => ballast.set_len(new_blocks * BLOCK_BYTES)?,
        }
        Ok(())
    }
}

/// Returns the size for a ballast that now has `current` blocks. It covers the `unusable` blocks,
/// except for a margin that fits in the host's `slack`. Small changes are skipped, and so is growth
/// whose own metadata the host cannot afford.
fn wanted_ballast(current: u64, unusable: u64, slack: u64) -> u64 {
    let margin = MIN_MARGIN_BLOCKS.max(slack / 2);
    let ideal = unusable.saturating_sub(margin);
    let is_too_large = ideal == 0 || current > ideal + margin / 2;
    let growth = ideal.saturating_sub(current);
    let is_affordable = growth.div_ceil(BALLAST_PER_STORED_BLOCK) <= slack / 4;
    if is_too_large || (growth > margin && is_affordable) {
        ideal
    } else {
        current
    }
}

fn read_number(path: &Path) -> Result<u64> {
    let read = || anyhow::Ok(fs::read_to_string(path)?.trim().parse()?);
    read().with_context(|| format!("read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ballast_follows_the_limit() {
        for (label, current, unusable, slack, wanted) in [
            ("first", 0, 5_000_000, 2000, 4_999_000),
            ("a little less room", 50_000, 51_900, 2000, 50_000),
            ("much less room", 50_000, 60_000, 2000, 59_000),
            ("a little more room", 50_000, 50_600, 2000, 50_000),
            ("much more room", 50_000, 50_400, 2000, 49_400),
            ("no limit", 100, 0, 2000, 0),
            ("a full host", 50_000, 60_000, 0, 50_000),
            ("a huge disk", 0, 2_000_000_000, 2000, 0),
        ] {
            assert_eq!(wanted_ballast(current, unusable, slack), wanted, "{label}");
        }
    }
}

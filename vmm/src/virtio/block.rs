//! The block device (virtio 1.2, section 5.2), backed by a raw file.
//!
//! When the host's disk is full or the disk's quota is used up, a write stays in the queue and is
//! retried, so the guest waits and sees no error.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tracing::{debug, info, warn};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID,
    VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::buffer::{Reader, Writer};
use super::{Description, Device, Fault, MISSING_QUEUE, Ring};
use crate::disk_quota::DiskQuota;
use crate::event::{Event, EventSender};

pub const QUEUE_SIZE: u16 = 256;
const SECTOR_BYTES: u64 = 512;
const MAX_DISCARD_RANGES: u32 = 32;
/// A hole smaller than a block of the host's file system frees nothing.
const DISCARD_ALIGNMENT_SECTORS: u32 = 8;
const RETRY_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 250_000_000,
};

/// The configuration space (5.2.4).
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    capacity: U64,
    size_max: U32,
    seg_max: U32,
    not_offered: [u8; 20],
    max_discard_sectors: U32,
    max_discard_seg: U32,
    discard_sector_alignment: U32,
}

/// The start of every request (5.2.6).
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: U32,
    reserved: U32,
    sector: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct DiscardRange {
    sector: U64,
    sectors: U32,
    flags: U32,
}

const STATUS_OK: u8 = 0;
const STATUS_IO_ERROR: u8 = 1;
const STATUS_UNSUPPORTED: u8 = 2;

/// Why a request did not succeed.
enum RequestError {
    Io,
    Unsupported,
    /// The host's disk is full. The request is retried.
    HostFull,
    /// A flush failed. Linux drops the pages that it failed to write back, and reports that only
    /// once. A retry would succeed without those pages, so the guest must not continue.
    Flush(io::Error),
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        if matches!(
            error.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded
        ) {
            return Self::HostFull;
        }
        warn!(%error, "a disk request failed");
        Self::Io
    }
}

/// Whether the guest may change a disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

/// A disk.
pub struct Block {
    file: File,
    serial: &'static str,
    access: Access,
    sectors: u64,
    quota: DiskQuota,
    supervisor: EventSender,
    retry_timer: OwnedFd,
    /// Whether `retry_timer` is set.
    retrying: bool,
    /// Whether the last event sent to the supervisor was [`Event::DiskFull`].
    reported_full: bool,
}

impl Block {
    /// Creates a disk from the whole sectors of `file`. `serial` is the serial number that the
    /// guest sees, and names the disk in the log. `supervisor` is told when the host's disk is
    /// full.
    pub fn new(
        file: File,
        serial: &'static str,
        access: Access,
        supervisor: EventSender,
    ) -> io::Result<Self> {
        Ok(Self {
            sectors: file.metadata()?.len() / SECTOR_BYTES,
            file,
            serial,
            access,
            quota: DiskQuota::new(0),
            supervisor,
            retry_timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            retrying: false,
            reported_full: false,
        })
    }

    /// Limits the space that the file takes up on the host.
    pub(crate) fn with_quota(self, quota: DiskQuota) -> Self {
        Self { quota, ..self }
    }

    /// Performs one request: a read, a write, a flush, a discard or a query of the serial number.
    /// The caller writes the status byte.
    fn execute(
        &mut self,
        header: &Header,
        input: &mut Reader,
        output: &mut Writer,
    ) -> Result<(), RequestError> {
        let file = self.file.as_fd();
        let sector = header.sector.get();
        match header.kind.get() {
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD if self.access == Access::ReadOnly => {
                Err(RequestError::Io)
            }
            VIRTIO_BLK_T_IN => self.transfer(sector, output.remaining(), |offset| {
                output.read_from(file, Some(offset), usize::MAX)
            }),
            VIRTIO_BLK_T_OUT => {
                let len = input.remaining();
                // An invalid request fails at once, and does not wait for space.
                self.byte_offset(sector, len as u64)?;
                if !self.quota.take(&self.file, len as u64)? {
                    return Err(RequestError::HostFull);
                }
                self.transfer(sector, len, |offset| {
                    input.write_to(file, Some(offset), usize::MAX)
                })
            }
            VIRTIO_BLK_T_FLUSH => self.file.sync_data().map_err(RequestError::Flush),
            VIRTIO_BLK_T_DISCARD => self.discard(input),
            VIRTIO_BLK_T_GET_ID => {
                let mut id = self.serial.as_bytes().to_vec();
                id.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                Ok(output.write_all(&id)?)
            }
            _ => Err(RequestError::Unsupported),
        }
    }

    /// Returns the offset of `sector` in the file. Fails unless `len` bytes from there are whole
    /// sectors inside the disk.
    fn byte_offset(&self, sector: u64, len: u64) -> Result<u64, RequestError> {
        match sector.checked_add(len / SECTOR_BYTES) {
            Some(end) if end <= self.sectors && len.is_multiple_of(SECTOR_BYTES) => {
                Ok(sector * SECTOR_BYTES)
            }
            _ => Err(RequestError::Io),
        }
    }

    /// Calls `step` with successive file offsets, until it has transferred `len` bytes starting at
    /// `sector`. Fails if the range is not whole sectors inside the disk, or if `step` transfers
    /// nothing.
    fn transfer(
        &self,
        sector: u64,
        len: usize,
        mut step: impl FnMut(u64) -> io::Result<usize>,
    ) -> Result<(), RequestError> {
        let mut offset = self.byte_offset(sector, len as u64)?;
        let end = offset + len as u64;
        while offset < end {
            match step(offset)? {
                0 => return Err(RequestError::Io),
                moved => offset += moved as u64,
            }
        }
        Ok(())
    }

    /// Punches a hole in the file for each range in `input`. Also succeeds if the host's file
    /// system cannot punch holes.
    fn discard(&self, input: &mut Reader) -> Result<(), RequestError> {
        if input.remaining() > MAX_DISCARD_RANGES as usize * size_of::<DiscardRange>() {
            return Err(RequestError::Io);
        }
        while input.remaining() > 0 {
            let range: DiscardRange = input.read_value().ok_or(RequestError::Io)?;
            if range.flags != 0 {
                // A discard may have no flags (5.2.6.2).
                return Err(RequestError::Unsupported);
            }
            let len = u64::from(range.sectors.get()) * SECTOR_BYTES;
            let offset = self.byte_offset(range.sector.get(), len)?;
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            match fallocate(&self.file, punch, offset, len) {
                // A discard is a hint, which a host that cannot punch the hole may ignore.
                Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSPC) => {}
                Err(Errno::INVAL) if len == 0 => {}
                Err(error) => {
                    warn!(%error, disk = self.serial, "cannot discard sectors");
                    return Err(RequestError::Io);
                }
            }
        }
        Ok(())
    }

    /// Tells the supervisor (the parent process) if `full` differs from the last report. Keeps the
    /// retry timer set while the host's disk is full, or while the report that it has space again
    /// is unsent.
    fn set_host_full(&mut self, full: bool) -> Result<(), Fault> {
        let event = if full {
            Event::DiskFull
        } else {
            Event::DiskFreed
        };
        if full != self.reported_full {
            match self.supervisor.send(&event) {
                Ok(()) => {
                    info!(
                        disk = self.serial,
                        full, "reported whether the host's disk is full"
                    );
                    self.reported_full = full;
                }
                Err(error) => debug!(%error, "cannot report the disk's state, will retry"),
            }
        }

        let retry = full || self.reported_full;
        let was_retrying = std::mem::replace(&mut self.retrying, retry);
        if retry || was_retrying {
            // Setting the timer also discards an earlier expiry, so its descriptor is no longer
            // readable.
            let never = Timespec::default();
            let timer = Itimerspec {
                it_interval: never,
                it_value: if retry { RETRY_INTERVAL } else { never },
            };
            timerfd_settime(&self.retry_timer, TimerfdTimerFlags::empty(), &timer)?;
        }
        Ok(())
    }
}

/// Returns what the driver sees of a disk with `sectors` sectors.
pub fn description(access: Access, sectors: u64) -> Description {
    let access = match access {
        Access::ReadOnly => 1 << VIRTIO_BLK_F_RO,
        Access::ReadWrite => 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD,
    };
    let config = Config {
        capacity: sectors.into(),
        // The header and the status take a descriptor each.
        seg_max: u32::from(QUEUE_SIZE - 2).into(),
        max_discard_sectors: u32::MAX.into(),
        max_discard_seg: MAX_DISCARD_RANGES.into(),
        discard_sector_alignment: DISCARD_ALIGNMENT_SECTORS.into(),
        ..Config::new_zeroed()
    };
    Description {
        name: "disk",
        id: VIRTIO_ID_BLOCK,
        features: 1 << VIRTIO_BLK_F_SEG_MAX | access,
        queue_sizes: &[QUEUE_SIZE],
        config: config.as_bytes().to_vec(),
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        description(self.access, self.sectors)
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        let ring = rings.first_mut().ok_or(MISSING_QUEUE)?;
        while let Some(mut chain) = ring.pop()? {
            // The last byte is the status.
            let writable_len = chain.writer.remaining();
            let output = writable_len
                .checked_sub(1)
                .and_then(|len| chain.writer.split_front(len));
            let (Some(header), Some(mut output)) = (chain.reader.read_value(), output) else {
                return Err(Fault::Driver("a disk request lacks its header or status"));
            };

            let status = match self.execute(&header, &mut chain.reader, &mut output) {
                Ok(()) => STATUS_OK,
                Err(RequestError::Io) => STATUS_IO_ERROR,
                Err(RequestError::Unsupported) => STATUS_UNSUPPORTED,
                Err(RequestError::Flush(error)) => return Err(Fault::Flush(error)),
                Err(RequestError::HostFull) => {
                    debug!(
                        disk = self.serial,
                        "the host's disk is full, will retry the write"
                    );
                    ring.unpop();
                    return self.set_host_full(true);
                }
            };
            chain.writer.write_all(&[status])?;
            ring.complete(chain.head, writable_len - output.remaining())?;
            ring.notify_guest()?;
        }
        self.set_host_full(false)
    }

    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.retry_timer.as_fd())
    }
}

#[cfg(test)]
#[path = "block_test.rs"]
mod tests;

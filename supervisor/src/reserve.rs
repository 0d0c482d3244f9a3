//! Keeps a sandbox's disk and logs out of the host's reserve: the part of a file system that a
//! guest may not fill. The file server does the same for the shares.
//!
//! While the host has too little room for the whole disk, the guest is told how much there is, and
//! its programs get `ENOSPC` at that point. The machine pauses a guest that writes more.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use belljar_protocol::{DiskRoom, Outcome, Request};
use belljar_share::FreeSpace;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::error::{Error, Result};
use crate::event::{EventSink, RunEvent};
use crate::guest::Guest;
use crate::state::OwnedDir;

/// How often the room on the host is measured.
const PERIOD: Duration = Duration::from_secs(1);
/// How long a start or a shutdown waits for the guest's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A log may always be this large.
const MIN_LOG_BYTES: u64 = 1 << 20;

/// Returns how much a log in `dir` may grow: `usual_bytes`, or less where the reserve is small.
/// Logs go on when a guest has filled the disk, so each gets one of `parts` parts of the reserve.
pub(crate) fn log_limit(dir: &Path, usual_bytes: u64, parts: u64) -> io::Result<u64> {
    let space = FreeSpace::of(File::open(dir)?)?;
    if space.free_bytes == u64::MAX {
        return Ok(usual_bytes);
    }
    Ok(usual_bytes.min(MIN_LOG_BYTES.max(space.reserve_bytes / parts)))
}

/// The reserve of one sandbox.
#[derive(Clone)]
pub(crate) struct Reserve(Arc<Shared>);

struct Shared {
    /// The sandbox's directory.
    dir: File,
    /// The disk is not kept open, because deleting it would then free no space.
    disk: PathBuf,
    /// The size of the reserve on the disk's file system.
    bytes: u64,
    /// The guest's memory, which is the most that it can have written without the host seeing it.
    memory_bytes: u64,
    /// Whether the guest has a limit now.
    is_limited: AtomicBool,
    is_reported: AtomicBool,
    events: EventSink,
}

impl Reserve {
    /// Sets the size of the reserve, by what is free now in the sandbox's directory.
    pub fn new(dir: &OwnedDir, memory_bytes: u64, events: &EventSink) -> Result<Self> {
        let file = File::open(dir.path()).map_err(Error::file("open", dir.path()))?;
        let space =
            FreeSpace::of(&file).map_err(Error::file("measure the space in", dir.path()))?;
        Ok(Self(Arc::new(Shared {
            dir: file,
            disk: dir.disk(),
            bytes: space.reserve_bytes,
            memory_bytes,
            is_limited: AtomicBool::new(false),
            is_reported: AtomicBool::new(false),
            events: events.clone(),
        })))
    }

    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// Reports that the guest has run into the reserve of `file_system`, unless this sandbox has
    /// reported a reserve before.
    pub fn report(&self, file_system: &Path) {
        if !self.0.is_reported.swap(true, Relaxed) {
            let file_system = file_system.into();
            self.0
                .events
                .send(RunEvent::DiskReserveReached { file_system });
        }
    }

    /// Gives the guest its first limit, and returns the task that keeps the limit up to date.
    pub async fn attach(&self, guest: &Guest) -> impl Future<Output = ()> + use<> {
        self.update_with_timeout(guest).await;
        let reserve = self.clone();
        let guest = guest.clone();
        async move {
            loop {
                sleep(PERIOD).await;
                reserve.update(&guest).await;
            }
        }
    }

    /// Asks the guest for the last time whether it has run out of space, if it may have. A command
    /// usually ends as soon as it has.
    pub async fn finish(&self, guest: &Guest) {
        let is_near = |room: DiskRoom| room.room_bytes < self.0.memory_bytes;
        if !self.0.is_reported.load(Relaxed) && self.measure().is_ok_and(is_near) {
            self.update_with_timeout(guest).await;
        }
    }

    async fn update_with_timeout(&self, guest: &Guest) {
        if timeout(ANSWER_TIMEOUT, self.update(guest)).await.is_err() {
            debug!("the guest has not confirmed the limit of its disk");
        }
    }

    /// Sends the guest its limit, unless it neither has nor needs one. A failure is only logged,
    /// because the machine enforces the reserve in any case.
    async fn update(&self, guest: &Guest) {
        let room = match self.measure() {
            Ok(measured) => measured,
            Err(error) => return warn!(%error, "cannot measure the room for the guest's disk"),
        };
        let needs_limit = room.room_bytes != u64::MAX;
        let had_limit = self.0.is_limited.swap(needs_limit, Relaxed);
        if !needs_limit && !had_limit {
            return;
        }
        match guest.call(Request::LimitDisk(room)).await {
            Ok(Outcome::DiskLimitReached) => match belljar_share::mount_point(&self.0.dir) {
                Ok(file_system) => self.report(&file_system),
                Err(error) => warn!(%error, "cannot name the file system that is full"),
            },
            Ok(_) => {}
            Err(error) => debug!(code = error.code(), "cannot limit the guest's disk"),
        }
    }

    fn measure(&self) -> io::Result<DiskRoom> {
        let meta = fs::metadata(&self.0.disk)?;
        let stored_bytes = meta.blocks().saturating_mul(512);
        let free = FreeSpace::of(&self.0.dir)?.free_bytes;
        let room = free.saturating_sub(self.0.bytes);
        let fits = stored_bytes.saturating_add(room) >= meta.len();
        // The machine lets the disk grow into the first half of the reserve without counting.
        let half = self.0.bytes / 2;
        Ok(DiskRoom {
            stored_bytes,
            room_bytes: if fits { u64::MAX } else { room },
            slack_bytes: half.min(free.saturating_sub(half)),
        })
    }
}

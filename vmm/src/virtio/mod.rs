//! The virtio devices, and the little that they and a transport know of each other.
//!
//! Everything in here handles bytes that the guest chose. Section numbers are those of the
//! virtio 1.2 specification.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

pub mod balloon;
pub mod block;
mod buffer;
pub mod entropy;
pub mod fs;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod mmio;
mod poller;
mod ring;
#[cfg(any(test, feature = "fuzz"))]
pub mod testing;
pub mod vsock;
mod worker;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use ring::Ring;
pub use worker::Runner;

/// The guest's RAM.
pub type Memory = Arc<vm_memory::GuestMemoryMmap>;

/// Lets each side say when it next wants to be notified (2.7.10).
pub const EVENT_INDEX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;

const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC | EVENT_INDEX;

/// A virtio device, whatever transport it is attached to.
///
/// It reaches guest memory only through the rings that it is lent.
pub trait Device: Send {
    /// What the driver sees of the device. It never changes.
    fn describe(&self) -> Description;

    /// Does all the work that can be done without waiting for the guest.
    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault>;

    /// A descriptor that is readable when the host's side has work for [`Device::process`].
    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// How long its thread stays awake after a request, for the next one.
    fn busy_poll_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Completes what was taken from the rings, after which their positions are the whole state.
    fn drain(&mut self, _rings: &mut [Ring]) -> Result<(), Fault> {
        Ok(())
    }

    /// Forgets what the driver has done, because it has reset the device.
    fn reset(&mut self) {}
}

/// The fixed facts of a [`Device`].
#[derive(Clone, Debug)]
pub struct Description {
    /// Names its thread, and the device in errors.
    pub name: &'static str,
    /// Its device ID (5).
    pub id: u32,
    /// The features that are particular to its kind.
    pub features: u64,
    /// The greatest size of each queue.
    pub queue_sizes: &'static [u16],
    /// Its configuration space, which the driver cannot change.
    pub config: Vec<u8>,
}

impl Description {
    /// Every feature that the driver may accept.
    pub fn offered_features(&self) -> u64 {
        self.features | COMMON_FEATURES
    }

    /// Fills `data` from the configuration space, which reads as zero past its end.
    pub fn read_config(&self, offset: u64, data: &mut [u8]) {
        let offset = usize::try_from(offset).unwrap_or(usize::MAX);
        let mut config = self.config.iter().skip(offset);
        data.fill_with(|| config.next().copied().unwrap_or(0));
    }
}

/// Why a device cannot go on. It ends the machine.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("the guest corrupted a queue")]
    Queue(#[from] virtio_queue::Error),
    #[error("the guest's driver broke the protocol: {0}")]
    Driver(&'static str),
    #[error(
        "the host could not save the guest's latest writes; check the disk that holds the state \
         directory"
    )]
    Flush(#[source] io::Error),
    #[error(transparent)]
    Host(#[from] io::Error),
}

impl From<rustix::io::Errno> for Fault {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Host(errno.into())
    }
}

const MISSING_QUEUE: Fault = Fault::Driver("a queue that the device needs is not set up");

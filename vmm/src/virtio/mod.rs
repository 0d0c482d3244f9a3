//! The virtio devices, and the interface between a device and its transport.
//!
//! Virtio is the standard by which a guest uses virtual devices. It has three layers:
//!
//! - A device ([`Device`]) gives requests their meaning: read a sector, send a packet.
//! - A virtqueue ([`Ring`]) carries requests in the guest's memory, from the guest's driver to the
//!   device and back. The driver "kicks" a queue to say that it has added requests, and the device
//!   interrupts the guest to say that it has completed some.
//! - A transport lets the driver find the device, agree on features and say where the queues are.
//!   The `kvm` back end uses [`mmio`], and the `qemu` back end uses vhost-user. Both run each
//!   device on its own thread, through a [`Runner`].
//!
//! Everything in this module handles bytes that the guest chose. Numbers such as (2.7.10) are
//! sections of the virtio 1.2 specification.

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

/// The feature that lets each side say when it next wants to be notified (2.7.10).
pub const EVENT_INDEX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;

const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC | EVENT_INDEX;

/// A virtio device, independent of its transport.
///
/// A device reaches guest memory only through the rings that are passed to it.
pub trait Device: Send {
    /// Returns what the driver sees of the device. The result never changes.
    fn describe(&self) -> Description;

    /// Does all the work that can be done without waiting for the guest.
    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault>;

    /// Returns a file descriptor that is readable when the host has work for [`Device::process`].
    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Returns how long the device's thread polls for the next request before it sleeps.
    fn busy_poll_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Completes every request that the device has taken from the rings. After that, the positions
    /// of the rings are all that is needed to restart the device.
    fn drain(&mut self, _rings: &mut [Ring]) -> Result<(), Fault> {
        Ok(())
    }

    /// Discards the device's state, because the driver has reset the device.
    fn reset(&mut self) {}
}

/// The properties of a [`Device`] that never change.
#[derive(Clone, Debug)]
pub struct Description {
    /// The name of the device's thread, and of the device in errors.
    pub name: &'static str,
    /// The virtio device ID, which says what type of device this is (5).
    pub id: u32,
    /// The feature bits that are specific to this type of device.
    pub features: u64,
    /// The maximum size of each queue.
    pub queue_sizes: &'static [u16],
    /// The configuration space, which the driver cannot change.
    pub config: Vec<u8>,
}

impl Description {
    /// Returns every feature that the driver may accept.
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

/// An error from which a device cannot recover. It ends the machine process.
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

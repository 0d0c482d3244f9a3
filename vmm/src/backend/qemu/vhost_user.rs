//! Attaches a device to QEMU as a vhost-user back end.
//!
//! vhost-user lets a virtio device run in another process than the VMM. QEMU shows the device's
//! registers to the guest, and sends the results of the driver's setup over a Unix socket:
//!
//! - The features that the driver accepted.
//! - The memory table: descriptors for the guest's RAM, which this process then maps too.
//! - For each queue, or "vring": its size, its addresses, and its base, which is the position of
//!   the next request. The addresses are in QEMU's address space, and are translated through the
//!   memory table.
//! - For each queue, two eventfds: "kick", which QEMU signals when the driver adds requests, and
//!   "call", which the device signals to interrupt the guest.
//!
//! After that, requests go straight through the shared memory, and not over the socket. QEMU stops
//! a queue by asking for its base.
//!
//! QEMU is trusted no more than the guest. A message that changes anything first stops the device,
//! so a running device never sees its memory or its queues change.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use tracing::debug;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
    VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use virtio_queue::QueueState;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

use crate::error::Context;
use crate::fatal;
use crate::notifier::Notifier;
use crate::virtio::{Device, EVENT_INDEX, Memory, Ring, Runner};

/// QEMU's virtio-mmio offers this size for every queue, whatever the device asks for.
const MAX_QUEUE_SIZE: u16 = 1024;
/// The offset of the index field in the used ring.
const USED_INDEX_OFFSET: u64 = 2;

/// Starts a thread that serves the first `queues` queues of `device` on `socket`. The thread ends
/// when QEMU disconnects. Any other error, such as an invalid message, exits the process.
pub fn attach(
    device: impl Device + 'static,
    queues: usize,
    socket: UnixStream,
) -> std::result::Result<(), crate::Error> {
    let session = Session::new(Box::new(device), queues);
    let name = format!("{}-vhost", session.runner.description().name);
    let mut handler = BackendReqHandler::from_stream(socket, Arc::new(Mutex::new(session)));
    let serve = move || {
        loop {
            match handler.handle_request() {
                Ok(()) => {}
                Err(Error::SocketRetry(error)) => debug!(%error, "retrying a vhost-user read"),
                // QEMU has exited. The supervisor reports its status.
                Err(
                    error @ (Error::Disconnected | Error::PartialMessage | Error::SocketBroken(_)),
                ) => {
                    debug!(%error, "QEMU closed a vhost-user connection");
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
    };
    fatal::spawn(&name, serve).context("start a device's thread")?;
    Ok(())
}

/// What QEMU has sent so far about one queue.
#[derive(Clone, Default)]
struct Queue {
    state: QueueState,
    /// Present from when QEMU starts the queue until it stops it.
    kick: Option<Notifier>,
    call: Option<Notifier>,
    disabled: bool,
}

/// The state of one device's vhost-user connection.
struct Session {
    runner: Runner,
    features: u64,
    memory: Memory,
    regions: Vec<VhostUserMemoryRegion>,
    queues: Vec<Queue>,
}

impl Session {
    fn new(device: Box<dyn Device>, queues: usize) -> Self {
        Self {
            runner: Runner::new(device),
            features: 0,
            memory: Memory::default(),
            regions: Vec::new(),
            queues: vec![Queue::default(); queues],
        }
    }

    /// Stops the device, applies `change`, and starts the device again if its queues are ready. If
    /// `change` fails, the device stays stopped.
    fn while_stopped<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let states = self.runner.stop().map_err(Error::ReqHandlerError)?;
        for (queue, state) in self.queues.iter_mut().zip(states) {
            queue.state = state;
        }
        let result = change(self)?;
        self.start_if_ready().map_err(Error::ReqHandlerError)?;
        Ok(result)
    }

    /// Applies `change` to the queue with this `index`, while the device is stopped.
    fn change_queue<T>(&mut self, index: u32, change: impl FnOnce(&mut Queue) -> T) -> Result<T> {
        self.while_stopped(|session| {
            let queue = session.queues.get_mut(index as usize);
            queue.map(change).ok_or(Error::InvalidParam)
        })
    }

    /// Starts the device, if every queue is enabled and has both of its eventfds.
    fn start_if_ready(&mut self) -> io::Result<()> {
        let mut rings = Vec::new();
        let mut kicks = Vec::new();
        for queue in &self.queues {
            if queue.disabled {
                return Ok(());
            }
            let (Some(kick), Some(call)) = (&queue.kick, &queue.call) else {
                return Ok(());
            };

            // The protocol does not carry the used index, so it is read from the ring.
            let used_index = GuestAddress(queue.state.used_ring.saturating_add(USED_INDEX_OFFSET));
            let next_used = self.memory.load(used_index, Ordering::Acquire);
            let state = QueueState {
                max_size: MAX_QUEUE_SIZE,
                next_used: u16::from_le(next_used.map_err(io::Error::other)?),
                event_idx_enabled: self.features & EVENT_INDEX != 0,
                ready: true,
                ..queue.state
            };
            let ring = Ring::new(state, self.memory.clone(), Arc::new(call.clone()));
            rings.push(ring.map_err(io::Error::other)?);
            kicks.push(kick.clone());
        }
        self.runner.start(rings, kicks)
    }

    /// Translates an address in QEMU's address space to a guest physical address.
    fn to_guest_address(&self, address: u64) -> Result<u64> {
        let inside = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then_some(region.guest_phys_addr.checked_add(offset)?)
        };
        self.regions
            .iter()
            .find_map(inside)
            .ok_or(Error::InvalidParam)
    }
}

/// Maps the guest's RAM from the files of a memory table.
fn map_memory(regions: &[VhostUserMemoryRegion], files: Vec<File>) -> io::Result<Memory> {
    let mut ranges = Vec::new();
    for (region, file) in regions.iter().zip(files) {
        let len = usize::try_from(region.memory_size).map_err(io::Error::other)?;
        let backing = FileOffset::new(file, region.mmap_offset);
        ranges.push((GuestAddress(region.guest_phys_addr), len, Some(backing)));
    }
    ranges.sort_by_key(|(start, ..)| *start);
    let memory = GuestMemoryMmap::from_ranges_with_files(ranges);
    memory.map(Arc::new).map_err(io::Error::other)
}

fn to_notifier(file: Option<File>) -> Option<Notifier> {
    file.map(|file| OwnedFd::from(file).into())
}

/// Implements the messages of protocol features that are not offered. Each returns an error.
macro_rules! not_offered {
    ($($method:ident($($argument:ty),*) -> $result:ty;)*) => {$(
        fn $method(&mut self, $(_: $argument),*) -> Result<$result> {
            Err(Error::InvalidOperation(stringify!($method)))
        }
    )*};
}

impl VhostUserBackendReqHandlerMut for Session {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.queues.fill(Queue::default());
        self.runner.reset().map_err(Error::ReqHandlerError)
    }

    fn get_features(&mut self) -> Result<u64> {
        let protocol = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        Ok(self.runner.description().offered_features() | protocol)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.while_stopped(|session| {
            session.features = features;
            Ok(())
        })
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        // QEMU builds the file system's configuration space itself, and warns if it is offered one.
        Ok(match self.runner.description().id {
            virtio_bindings::virtio_ids::VIRTIO_ID_FS => VhostUserProtocolFeatures::empty(),
            _ => VhostUserProtocolFeatures::CONFIG,
        })
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        // The `vhost` crate has checked `size` against the message's length, which is limited.
        let mut data = vec![0; size as usize];
        self.runner
            .description()
            .read_config(offset.into(), &mut data);
        Ok(data)
    }

    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.while_stopped(|session| {
            session.memory = map_memory(regions, files).map_err(Error::ReqHandlerError)?;
            session.regions = regions.to_vec();
            Ok(None)
        })
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let size = u16::try_from(size).map_err(|_| Error::InvalidParam)?;
        self.change_queue(index, |queue| queue.state.size = size)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let descriptors = self.to_guest_address(descriptors)?;
        let used = self.to_guest_address(used)?;
        let available = self.to_guest_address(available)?;
        self.change_queue(index, |queue| {
            queue.state.desc_table = descriptors;
            queue.state.used_ring = used;
            queue.state.avail_ring = available;
        })
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        let base = u16::try_from(base).map_err(|_| Error::InvalidParam)?;
        self.change_queue(index, |queue| queue.state.next_avail = base)
    }

    /// Stops the queue, resets the device, and returns the position of the queue's next request.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let base = self.change_queue(index, |queue| {
            queue.kick = None;
            queue.state.next_avail
        })?;
        // belljar never pauses or migrates QEMU, so QEMU stops a queue only when the driver resets.
        self.runner.reset().map_err(Error::ReqHandlerError)?;
        Ok(VhostUserVringState::new(index, base.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change_queue(index.into(), |queue| queue.kick = to_notifier(file))
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let notified = self.change_queue(index.into(), |queue| {
            queue.call = to_notifier(file);
            // QEMU replaces this eventfd just after it starts a queue, and loses any signal on the
            // old one. So signal the new one if a request was already completed.
            match &queue.call {
                Some(call) if queue.state.next_used != 0 => call.notify(),
                _ => Ok(()),
            }
        })?;
        notified.map_err(Error::ReqHandlerError)
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.change_queue(index, |queue| queue.disabled = !enable)
    }

    not_offered! {
        reset_device() -> ();
        get_queue_num() -> u64;
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>)
            -> Option<VhostUserMemoryRegionBase>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File)
            -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}

#[cfg(test)]
#[path = "vhost_user_test.rs"]
mod tests;

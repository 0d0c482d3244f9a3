//! Attaches a device to QEMU as a vhost-user back end.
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
/// Where the used ring keeps its index.
const USED_INDEX_OFFSET: u64 = 2;

/// Serves the first `queues` queues of `device` on `socket`, from a new thread.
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
                Ok(()) | Err(Error::SocketRetry(_)) => {}
                // QEMU has ended, and the supervisor hears from it how.
                Err(Error::Disconnected | Error::PartialMessage | Error::SocketBroken(_)) => {
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
    };
    fatal::spawn(&name, serve).context("start a device's thread")?;
    Ok(())
}

#[derive(Clone, Default)]
struct Queue {
    state: QueueState,
    /// Present from when QEMU starts the queue until it stops it.
    kick: Option<Notifier>,
    call: Option<Notifier>,
    disabled: bool,
}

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

    /// Applies `change` while the device is stopped, and runs it again if its queues are ready.
    fn change<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let states = self.runner.stop().map_err(Error::ReqHandlerError)?;
        for (queue, state) in self.queues.iter_mut().zip(states) {
            queue.state = state;
        }
        let result = change(self)?;
        self.resume().map_err(Error::ReqHandlerError)?;
        Ok(result)
    }

    fn change_queue<T>(&mut self, index: u32, change: impl FnOnce(&mut Queue) -> T) -> Result<T> {
        self.change(|session| {
            let queue = session.queues.get_mut(index as usize);
            queue.map(change).ok_or(Error::InvalidParam)
        })
    }

    fn resume(&mut self) -> io::Result<()> {
        let (mut rings, mut kicks) = (Vec::new(), Vec::new());
        for queue in &self.queues {
            let (Some(kick), Some(call), false) = (&queue.kick, &queue.call, queue.disabled) else {
                return Ok(());
            };
            // The protocol does not carry this index: the ring itself holds it.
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

    /// Turns an address in QEMU's own process into the guest's.
    fn translate(&self, address: u64) -> Result<u64> {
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

fn map(regions: &[VhostUserMemoryRegion], files: Vec<File>) -> io::Result<Memory> {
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

fn event(file: Option<File>) -> Option<Notifier> {
    file.map(|file| OwnedFd::from(file).into())
}

/// Answers messages that belong to protocol features which are not offered.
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
        self.change(|session| {
            session.features = features;
            Ok(())
        })
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        // QEMU makes up the file system's configuration itself, and warns if it is offered one.
        Ok(match self.runner.description().id {
            virtio_bindings::virtio_ids::VIRTIO_ID_FS => VhostUserProtocolFeatures::empty(),
            _ => VhostUserProtocolFeatures::CONFIG,
        })
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        // The message's own length, which is capped, has been checked against `size`.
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
        self.change(|session| {
            session.memory = map(regions, files).map_err(Error::ReqHandlerError)?;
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
        let descriptors = self.translate(descriptors)?;
        let (used, available) = (self.translate(used)?, self.translate(available)?);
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

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let base = self.change_queue(index, |queue| {
            queue.kick = None;
            queue.state.next_avail
        })?;
        // Our QEMU never pauses or migrates, so it stops a queue only when the driver resets.
        self.runner.reset().map_err(Error::ReqHandlerError)?;
        Ok(VhostUserVringState::new(index, base.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change_queue(index.into(), |queue| queue.kick = event(file))
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change_queue(index.into(), |queue| {
            queue.call = event(file);
            // QEMU swaps this event just after it starts a queue, and drops what the old one got.
            match &queue.call {
                Some(call) if queue.state.next_used != 0 => call.notify(),
                _ => Ok(()),
            }
        })?
        .map_err(Error::ReqHandlerError)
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

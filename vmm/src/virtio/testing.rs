//! The guest's side of a virtqueue, for testing devices without a hypervisor.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]
#![cfg_attr(not(test), expect(dead_code, reason = "fuzzing uses only a part"))]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use virtio_queue::QueueState;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{Memory, Ring};
use crate::event::{Event, EventSender};
use crate::notifier::Notifier;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub const QUEUE_SIZE: u16 = 64;
pub const MEMORY_BYTES: u64 = 16 << 20;
/// The guest memory that each queue has for its rings and its buffers.
const AREA_BYTES: u64 = 4 << 20;
const RINGS_BYTES: u64 = 0x4000;

/// Returns new, zeroed guest memory.
pub fn memory() -> Memory {
    let len = usize::try_from(MEMORY_BYTES).unwrap();
    Arc::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), len)]).unwrap())
}

/// Returns whether `fd` becomes readable within `seconds`.
pub fn is_readable(fd: impl AsFd, seconds: i64) -> bool {
    let timeout = Timespec {
        tv_sec: seconds,
        tv_nsec: 0,
    };
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Waits until `fd` is readable. Panics after a minute.
pub fn wait_readable(fd: BorrowedFd<'_>) {
    assert!(is_readable(fd, 60), "nothing happened");
}

/// The supervisor's end of the event socket.
pub struct Supervisor(UnixStream);

impl Supervisor {
    pub fn new() -> (Self, EventSender) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        (Self(ours), EventSender::new(theirs).unwrap())
    }

    /// Returns the next event, without waiting.
    pub fn event(&self) -> Option<Event> {
        match Event::receive(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            event => event.unwrap(),
        }
    }
}

/// The driver's side of one queue. It can make both valid and malformed requests.
pub struct Driver {
    pub memory: Memory,
    pub state: QueueState,
    pub interrupt: Notifier,
    next_descriptor: u16,
    next_buffer: u64,
    offered: u16,
    taken: u16,
    /// The writable buffers of each chain, by its head.
    writable_buffers: Vec<Vec<(u64, usize)>>,
}

impl Driver {
    /// Creates a queue in the area of `memory` with this `index`.
    pub fn new(memory: &Memory, index: u64) -> Self {
        let base = index * AREA_BYTES;
        Self {
            memory: memory.clone(),
            state: QueueState {
                max_size: QUEUE_SIZE,
                size: QUEUE_SIZE,
                ready: true,
                desc_table: base,
                avail_ring: base + 0x1000,
                used_ring: base + 0x2000,
                ..QueueState::default()
            },
            interrupt: Notifier::new().unwrap(),
            next_descriptor: 0,
            next_buffer: RINGS_BYTES,
            offered: 0,
            taken: 0,
            writable_buffers: vec![Vec::new(); QUEUE_SIZE.into()],
        }
    }

    /// Returns drivers for `N` queues, and the device's side of each queue.
    pub fn with_rings<const N: usize>() -> ([Self; N], [Ring; N]) {
        let memory = memory();
        let drivers = std::array::from_fn(|index| Self::new(&memory, index as u64));
        let rings = drivers.each_ref().map(Self::ring);
        (drivers, rings)
    }

    /// Returns the device's side of this queue.
    pub fn ring(&self) -> Ring {
        let interrupt = Arc::new(self.interrupt.clone());
        Ring::new(self.state, self.memory.clone(), interrupt).unwrap()
    }

    /// Adds a request with a descriptor for each of `readable`, then one for each length in
    /// `writable`.
    pub fn offer(&mut self, readable: &[&[u8]], writable: &[usize]) {
        let mut descriptors = Vec::new();
        for data in readable {
            let address = self.allocate(data.len());
            self.poke(address, data);
            descriptors.push((address, data.len(), 0));
        }
        for &len in writable {
            descriptors.push((self.allocate(len), len, WRITE));
        }
        self.offer_ranges(&descriptors);
    }

    /// Adds a request with a descriptor for each address, length and flags.
    pub fn offer_ranges(&mut self, descriptors: &[(u64, usize, u16)]) {
        let head = self.next_descriptor;
        for (position, &(address, len, flags)) in (1..).zip(descriptors) {
            let index = self.next_descriptor;
            self.next_descriptor = (index + 1) % QUEUE_SIZE;
            let more = if position < descriptors.len() {
                NEXT
            } else {
                0
            };
            let len = len.try_into().unwrap();
            let descriptor = Descriptor::new(address, len, flags | more, self.next_descriptor);
            self.set_descriptor(self.state.desc_table, index, descriptor);
        }
        let writable = descriptors.iter().filter(|(.., flags)| flags & WRITE != 0);
        self.writable_buffers[usize::from(head)] =
            writable.map(|&(at, len, _)| (at, len)).collect();
        self.publish(head);
    }

    pub fn set_descriptor(&self, table: u64, index: u16, descriptor: Descriptor) {
        let address = GuestAddress(table + u64::from(index) * 16);
        self.memory.write_obj(descriptor, address).unwrap();
    }

    /// Puts `head` in the available ring.
    pub fn publish(&mut self, head: u16) {
        let slot = u64::from(self.offered % QUEUE_SIZE);
        self.poke(self.state.avail_ring + 4 + 2 * slot, &head.to_le_bytes());
        self.offered = self.offered.wrapping_add(1);
        self.poke(self.state.avail_ring + 2, &self.offered.to_le_bytes());
    }

    /// Takes the next completed request. Returns the length that the device reported, and the whole
    /// contents of the writable buffers.
    pub fn take_whole(&mut self) -> Option<(usize, Vec<u8>)> {
        let used = |offset| GuestAddress(self.state.used_ring + offset);
        if self.memory.read_obj::<u16>(used(2)).unwrap() == self.taken {
            return None;
        }
        let slot = u64::from(self.taken % QUEUE_SIZE);
        let [head, len]: [u32; 2] = self.memory.read_obj(used(4 + 8 * slot)).unwrap();
        self.taken = self.taken.wrapping_add(1);
        let pieces: Vec<_> = (self.writable_buffers[head as usize].iter())
            .map(|&(address, len)| self.peek(address, len))
            .collect();
        Some((len as usize, pieces.concat()))
    }

    /// Takes the next completed request, and returns the bytes that the device wrote.
    pub fn take(&mut self) -> Option<Vec<u8>> {
        let (len, mut data) = self.take_whole()?;
        assert!(len <= data.len());
        data.truncate(len);
        Some(data)
    }

    /// Waits until a device on another thread completes a request, and returns the bytes that it
    /// wrote.
    pub fn wait(&mut self) -> Vec<u8> {
        loop {
            wait_readable(self.interrupt.as_fd());
            self.interrupt.clear().unwrap();
            if let Some(data) = self.take() {
                return data;
            }
        }
    }

    /// Writes to guest memory.
    pub fn poke(&self, address: u64, data: &[u8]) {
        self.memory
            .write_slice(data, GuestAddress(address))
            .unwrap();
    }

    /// Reads from guest memory.
    pub fn peek(&self, address: u64, len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        self.memory
            .read_slice(&mut data, GuestAddress(address))
            .unwrap();
        data
    }

    /// Returns the address of a new buffer. A gap follows each buffer, so that tests catch a device
    /// that overruns one.
    fn allocate(&mut self, len: usize) -> u64 {
        let len = len as u64 + 7;
        if self.next_buffer + len > AREA_BYTES {
            self.next_buffer = RINGS_BYTES;
        }
        self.next_buffer += len;
        self.state.desc_table + self.next_buffer - len
    }
}

#[cfg(test)]
pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

//! One running virtqueue: takes requests from the guest, checks them, and returns them when done.
//!
//! A virtqueue (virtio 1.2, section 2.7) is three arrays in the guest's memory:
//!
//! - The descriptor table. A descriptor is the address and length of one buffer. Descriptors are
//!   linked into a chain, and a chain is one request: first the buffers that the device reads, then
//!   the buffers that it writes. A descriptor may also point to an "indirect" table of further
//!   descriptors.
//! - The available ring, where the driver puts the index of each new chain's first descriptor, its
//!   "head".
//! - The used ring, where the device puts the head of each completed chain, with the number of
//!   bytes that it wrote.
//!
//! The guest can change all three at any moment. So [`Ring::pop`] reads a chain once, checks it and
//! keeps a copy of its addresses. The device then calls [`Ring::complete`] for each chain, and
//! [`Ring::notify_guest`] once for a batch.

use std::io;
use std::sync::Arc;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::GuestMemoryMmap;

use super::buffer::{Buffer, Reader, Writer};
use super::{Fault, Memory};
use crate::notifier::Notifier;

/// The maximum length of a chain. An indirect table could otherwise hold 65,535 descriptors.
const MAX_DESCRIPTORS: usize = 1024;

/// How a transport tells the driver that buffers have been used.
pub trait Interrupt: Send + Sync {
    /// Interrupts the guest.
    fn raise(&self) -> io::Result<()>;
}

impl Interrupt for Notifier {
    fn raise(&self) -> io::Result<()> {
        self.notify()
    }
}

/// One request, every byte of which is known to be guest RAM.
pub struct Chain {
    /// The index of the first descriptor, which identifies the request to [`Ring::complete`].
    pub head: u16,
    pub reader: Reader,
    pub writer: Writer,
}

/// A queue that the driver has finished setting up. Its size and addresses cannot change.
pub struct Ring {
    queue: Queue,
    memory: Memory,
    interrupt: Arc<dyn Interrupt>,
    /// Whether a request was completed since the last call to [`Ring::notify_guest`].
    has_new_completions: bool,
}

impl Ring {
    /// Fails if the queue's size or alignment is invalid, or if the queue is not inside `memory`.
    pub fn new(
        state: QueueState,
        memory: Memory,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Self, Fault> {
        let queue = Queue::try_from(state)?;
        if !queue.is_valid(&*memory) {
            return Err(Fault::Driver("a queue lies outside the guest's memory"));
        }
        Ok(Self {
            queue,
            memory,
            interrupt,
            has_new_completions: false,
        })
    }

    /// Returns the queue's addresses and positions, from which [`Ring::new`] can resume it.
    pub fn state(&self) -> QueueState {
        self.queue.state()
    }

    /// Takes the next request. If there is none, asks the driver to notify ("kick") the device when
    /// it adds one. Fails if the request's chain is malformed or lies outside the guest's RAM.
    pub fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        let memory = &*self.memory;
        let mut next = self.queue.iter(memory)?.next();
        // The driver may have added a request just before notifications were enabled.
        if next.is_none() && self.queue.enable_notification(memory)? {
            next = self.queue.iter(memory)?.next();
        }
        next.map(|descriptors| self.read_chain(descriptors))
            .transpose()
    }

    /// Puts back the request that was taken last.
    pub fn unpop(&mut self) {
        self.queue.go_to_previous_position();
    }

    /// Returns a request to the driver, with the number of bytes that the device wrote to it. The
    /// guest is not interrupted until [`Ring::notify_guest`].
    pub fn complete(&mut self, head: u16, written: usize) -> Result<(), Fault> {
        // A chain is shorter than 4 GiB (2.7.5.2), which its iterator enforces.
        let written = u32::try_from(written).unwrap_or(u32::MAX);
        self.queue.add_used(&*self.memory, head, written)?;
        self.has_new_completions = true;
        Ok(())
    }

    /// Interrupts the guest if requests were completed and the driver has asked to be notified.
    pub fn notify_guest(&mut self) -> Result<(), Fault> {
        if std::mem::take(&mut self.has_new_completions)
            && self.queue.needs_notification(&*self.memory)?
        {
            self.interrupt.raise()?;
        }
        Ok(())
    }

    /// Checks each descriptor of a chain, and collects the readable and the writable buffers.
    fn read_chain(&self, descriptors: DescriptorChain<&GuestMemoryMmap>) -> Result<Chain, Fault> {
        let head = descriptors.head_index();
        let mut readable = Buffer::new(self.memory.clone());
        let mut writable = Buffer::new(self.memory.clone());
        let mut writing = false;
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            if writing && !descriptor.is_write_only() {
                // The driver must put all readable buffers first (2.7.4.2).
                return Err(Fault::Driver("a readable buffer follows a writable one"));
            }
            writing = descriptor.is_write_only();
            let buffer = if writing {
                &mut writable
            } else {
                &mut readable
            };
            buffer.push(descriptor.addr(), descriptor.len())?;
            if !descriptor.has_next() {
                return Ok(Chain {
                    head,
                    reader: Reader(readable),
                    writer: Writer(writable),
                });
            }
        }
        // At a loop, a bad index or a bad indirect table, the iterator ends without an error.
        Err(Fault::Driver("a descriptor chain is not terminated"))
    }
}

#[cfg(test)]
#[path = "ring_test.rs"]
mod tests;

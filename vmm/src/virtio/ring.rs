//! One running virtqueue: takes checked requests from the guest and gives them back.

use std::io;
use std::sync::Arc;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::GuestMemoryMmap;

use super::buffer::{Buffer, Reader, Writer};
use super::{Fault, Memory};
use crate::notifier::Notifier;

/// The longest chain. An indirect table could otherwise hold 65,535 descriptors.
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
    /// Names the request to [`Ring::complete`].
    pub head: u16,
    pub reader: Reader,
    pub writer: Writer,
}

/// A queue that the driver has finished setting up. Its size and addresses cannot change.
pub struct Ring {
    queue: Queue,
    memory: Memory,
    interrupt: Arc<dyn Interrupt>,
    unannounced: bool,
}

impl Ring {
    /// Checks the queue's size and alignment, and that it lies in `memory`.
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
            unannounced: false,
        })
    }

    /// The plain data from which [`Ring::new`] carries on where this ring is.
    pub fn state(&self) -> QueueState {
        self.queue.state()
    }

    /// Takes the next request. After `None`, the driver kicks when it adds one.
    pub fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        let memory = &*self.memory;
        let mut next = self.queue.iter(memory)?.next();
        if next.is_none() && self.queue.enable_notification(memory)? {
            next = self.queue.iter(memory)?.next();
        }
        next.map(|descriptors| self.check(descriptors)).transpose()
    }

    /// Puts back the request that was taken last.
    pub fn unpop(&mut self) {
        self.queue.go_to_previous_position();
    }

    /// Gives a request back, with the number of bytes that were written to it.
    pub fn complete(&mut self, head: u16, written: usize) -> Result<(), Fault> {
        // A chain is shorter than 4 GiB (2.7.5.2), which its iterator enforces.
        let written = u32::try_from(written).unwrap_or(u32::MAX);
        self.queue.add_used(&*self.memory, head, written)?;
        self.unannounced = true;
        Ok(())
    }

    /// Interrupts the guest if requests were completed and it wants to know.
    pub fn notify_guest(&mut self) -> Result<(), Fault> {
        if std::mem::take(&mut self.unannounced) && self.queue.needs_notification(&*self.memory)? {
            self.interrupt.raise()?;
        }
        Ok(())
    }

    fn check(&self, descriptors: DescriptorChain<&GuestMemoryMmap>) -> Result<Chain, Fault> {
        let head = descriptors.head_index();
        let mut readable = Buffer::new(self.memory.clone());
        let mut writable = Buffer::new(self.memory.clone());
        let mut writing = false;
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            if writing && !descriptor.is_write_only() {
                // 2.7.4.2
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
        // The iterator ends without a word at a loop, a bad index or a bad indirect table.
        Err(Fault::Driver("a descriptor chain has no proper end"))
    }
}

#[cfg(test)]
#[path = "ring_test.rs"]
mod tests;

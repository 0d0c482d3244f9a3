//! The socket device, virtio-vsock (virtio 1.2, section 5.10): stream connections from the guest to
//! the host, without a network.
//!
//! A vsock address is a context ID (CID), which names the guest or the host, and a port. All
//! connections share two queues. The driver puts its packets in the transmit queue, and keeps the
//! receive queue stocked with empty buffers for the device's packets. Each packet is a header
//! ([`packet`]) and optional data. The queues neither lose nor reorder packets, so there are no
//! sequence numbers and no retransmission.
//!
//! Here only the guest opens connections. For each one, [`mux`] creates a pair of Unix sockets, and
//! passes one end to the supervisor (the parent process) or to the relay for file requests.
//! [`connection`] translates between packets and the other end, and [`credit`] keeps one stalled
//! connection from blocking the shared queues. The host's own `AF_VSOCK` is never used.

mod connection;
mod credit;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod mux;
mod packet;
#[cfg(test)]
mod vsock_test;

use std::io::{self, Write};
use std::os::fd::BorrowedFd;

use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

pub use self::mux::HOST_PORT;
use self::mux::Mux;
use self::packet::{GUEST_CID, Header};
use super::{Description, Device, Fault, MISSING_QUEUE, Ring};
use crate::event::EventSender;
use crate::relay::Relay;

/// How many packets are handled in one direction before the other direction and the sockets get a
/// turn.
const MAX_BATCH_PACKETS: usize = 64;

/// The socket device.
pub struct Vsock(Mux);

impl Vsock {
    /// Creates the device. Connections to the relay's port go to `relay`, and connections to
    /// [`HOST_PORT`] go to `supervisor` as events.
    pub fn new(supervisor: EventSender, relay: Option<Relay>) -> io::Result<Self> {
        Mux::new(supervisor, relay).map(Self)
    }

    /// Handles one packet from the guest. Returns false if there was none.
    fn receive_packet(&mut self, ring: &mut Ring) -> Result<bool, Fault> {
        let Some(mut chain) = ring.pop()? else {
            return Ok(false);
        };
        let header: Header = chain
            .reader
            .read_value()
            .ok_or(Fault::Driver("a socket packet is shorter than its header"))?;
        self.0.receive(&header, chain.reader);
        ring.complete(chain.head, 0)?;
        Ok(true)
    }

    /// Sends one packet to the guest. Returns false if there was no packet to send, or no buffer
    /// for it.
    fn send_packet(&mut self, ring: &mut Ring) -> Result<bool, Fault> {
        if !self.0.has_output() {
            return Ok(false);
        }
        let Some(mut chain) = ring.pop()? else {
            return Ok(false);
        };
        let mut header_writer = chain
            .writer
            .split_front(size_of::<Header>())
            .filter(|_| chain.writer.remaining() > 0)
            .ok_or(Fault::Driver("a socket buffer has no room for data"))?;
        let Some(header) = self.0.next_packet(&mut chain.writer) else {
            ring.unpop();
            return Ok(false);
        };
        header_writer.write_all(header.as_bytes())?;
        ring.complete(chain.head, size_of::<Header>() + header.len.get() as usize)?;
        Ok(true)
    }

    /// Repeats `step` until it returns false or the batch is full, and then notifies the guest.
    /// Returns whether there may be more to do.
    fn run_batch(
        &mut self,
        ring: &mut Ring,
        step: fn(&mut Self, &mut Ring) -> Result<bool, Fault>,
    ) -> Result<bool, Fault> {
        let mut count = 0;
        while count < MAX_BATCH_PACKETS && step(self, ring)? {
            count += 1;
        }
        ring.notify_guest()?;
        Ok(count == MAX_BATCH_PACKETS)
    }
}

/// Returns what the driver sees of the device.
pub fn description() -> Description {
    Description {
        name: "vsock",
        id: VIRTIO_ID_VSOCK,
        features: 0,
        // The receive, transmit and event queues. The device sends no events.
        queue_sizes: &[256, 256, 8],
        config: GUEST_CID.to_le_bytes().to_vec(),
    }
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        description()
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        let [to_guest, from_guest, ..] = rings else {
            return Err(MISSING_QUEUE);
        };
        loop {
            self.0.poll_sockets()?;
            let more_to_receive = self.run_batch(from_guest, Self::receive_packet)?;
            let more_to_send = self.run_batch(to_guest, Self::send_packet)?;
            if !more_to_receive && !more_to_send {
                return Ok(());
            }
        }
    }

    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.wakeup_fd())
    }

    fn reset(&mut self) {
        self.0.clear();
    }
}

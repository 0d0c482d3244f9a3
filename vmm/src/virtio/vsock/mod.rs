//! The socket device (5.10). Only the guest opens connections, and each ends in a Unix socket
//! whose other end goes to the supervisor, or to the file relay. The host's own `AF_VSOCK` plays
//! no part.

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

/// How many packets go one way before the other way, and the sockets, get a look.
const BATCH: usize = 64;

pub struct Vsock(Mux);

impl Vsock {
    /// Each connection goes to `supervisor` as an event, or on the relay's port to `relay`.
    pub fn new(supervisor: EventSender, relay: Option<Relay>) -> io::Result<Self> {
        Mux::new(supervisor, relay).map(Self)
    }

    /// Takes one packet from the guest, and says whether there was one.
    fn take(&mut self, ring: &mut Ring) -> Result<bool, Fault> {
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

    /// Gives one packet to the guest, and says whether there was one and room for it.
    fn give(&mut self, ring: &mut Ring) -> Result<bool, Fault> {
        if !self.0.has_output() {
            return Ok(false);
        }
        let Some(mut chain) = ring.pop()? else {
            return Ok(false);
        };
        let mut header_room = chain
            .writer
            .split_front(size_of::<Header>())
            .filter(|_| chain.writer.remaining() > 0)
            .ok_or(Fault::Driver("a socket buffer has no room for data"))?;
        let Some(header) = self.0.next_packet(&mut chain.writer) else {
            ring.unpop();
            return Ok(false);
        };
        header_room.write_all(header.as_bytes())?;
        ring.complete(chain.head, size_of::<Header>() + header.len.get() as usize)?;
        Ok(true)
    }

    /// Repeats `step` for one batch, and says whether there may be more to do.
    fn batch(
        &mut self,
        ring: &mut Ring,
        step: fn(&mut Self, &mut Ring) -> Result<bool, Fault>,
    ) -> Result<bool, Fault> {
        let mut count = 0;
        while count < BATCH && step(self, ring)? {
            count += 1;
        }
        ring.notify_guest()?;
        Ok(count == BATCH)
    }
}

pub fn description() -> Description {
    Description {
        name: "vsock",
        id: VIRTIO_ID_VSOCK,
        features: 0,
        // Receive, transmit and events, of which there are none.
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
            let more_to_take = self.batch(from_guest, Self::take)?;
            let more_to_give = self.batch(to_guest, Self::give)?;
            if !more_to_take && !more_to_give {
                return Ok(());
            }
        }
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.wakeup())
    }

    fn reset(&mut self) {
        self.0.clear();
    }
}

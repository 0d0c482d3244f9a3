//! What a running machine tells the supervisor: one byte for each event, on a Unix socket.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, SocketType};

use crate::descriptors;

const CONNECTION: u8 = b'C';
const DISK_FULL: u8 = b'F';
const DISK_FREED: u8 = b'E';

/// Something that happened in a running machine.
#[derive(Debug)]
pub enum Event {
    /// The guest connected to CID 2, port 1024.
    Connection(UnixStream),
    /// The host has no room for a write to the scratch disk. The guest waits, and loses nothing.
    DiskFull,
    /// There is room again, and the guest has carried on.
    DiskFreed,
}

impl Event {
    /// Waits for the next event. The machine faces the guest, so it is not taken on trust.
    pub(crate) fn receive(socket: &UnixStream) -> io::Result<Option<Self>> {
        loop {
            return Ok(match descriptors::receive(socket)? {
                None => None,
                Some((DISK_FULL, None)) => Some(Self::DiskFull),
                Some((DISK_FREED, None)) => Some(Self::DiskFreed),
                // This process had no descriptor to spare. The guest sees the connection close.
                Some((CONNECTION, None)) => continue,
                Some((CONNECTION, Some(fd)))
                    if socket_domain(&fd) == Ok(AddressFamily::UNIX)
                        && socket_type(&fd) == Ok(SocketType::STREAM) =>
                {
                    Some(Self::Connection(fd.into()))
                }
                Some(_) => return Err(io::Error::other("the machine sent a malformed event")),
            });
        }
    }
}

/// The machine's end of the socket.
#[derive(Clone)]
pub(crate) struct EventSender(Arc<UnixStream>);

impl EventSender {
    /// One that never blocks, so that a slow supervisor holds up no device.
    pub(crate) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(Arc::new(socket)))
    }

    /// One that waits for a slow supervisor.
    pub(crate) fn blocking(socket: UnixStream) -> Self {
        Self(Arc::new(socket))
    }

    pub(crate) fn send(&self, event: &Event) -> io::Result<()> {
        match event {
            Event::Connection(far) => descriptors::send(&self.0, CONNECTION, Some(far.as_fd())),
            Event::DiskFull => descriptors::send(&self.0, DISK_FULL, None),
            Event::DiskFreed => descriptors::send(&self.0, DISK_FREED, None),
        }
    }

    /// For finding out when there is room to send again.
    pub(crate) fn socket(&self) -> &UnixStream {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn only_a_unix_stream_passes_for_a_connection() {
        let (supervisor, machine) = UnixStream::pair().unwrap();
        let file = tempfile::tempfile().unwrap();
        let datagrams = UnixDatagram::unbound().unwrap();
        for (byte, fd) in [
            (CONNECTION, Some(file.as_fd())),
            (CONNECTION, Some(datagrams.as_fd())),
            (DISK_FULL, Some(file.as_fd())),
            (0, None),
        ] {
            descriptors::send(&machine, byte, fd).unwrap();
            assert!(Event::receive(&supervisor).is_err());
        }
        drop(machine);
        assert!(Event::receive(&supervisor).unwrap().is_none());
    }
}

//! Events from the jailed machine process, which runs the VM's devices, to the supervisor, which
//! launched it. Each event is one byte on a Unix socket, and a connection also carries a
//! descriptor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, SocketType};
use tracing::warn;

use crate::descriptors;

const CONNECTION: u8 = b'C';
const DISK_FULL: u8 = b'F';
const DISK_FREED: u8 = b'E';

/// Something that happened in a running machine.
#[derive(Debug)]
pub enum Event {
    /// The guest opened a vsock connection to the host's port 1024. The socket carries its data.
    Connection(UnixStream),
    /// The host has no space for a write to the scratch disk. The guest waits, and loses no data.
    DiskFull,
    /// The host has space again, and the guest has resumed.
    DiskFreed,
}

impl Event {
    /// Waits for the next event, or returns `None` once the machine process has ended. The guest
    /// may have compromised that process, so a malformed event is an error. A connection is skipped
    /// if this process has no descriptor left for it.
    pub(crate) fn receive(socket: &UnixStream) -> io::Result<Option<Self>> {
        loop {
            let Some(message) = descriptors::receive(socket)? else {
                return Ok(None);
            };
            match message {
                (DISK_FULL, None) => return Ok(Some(Self::DiskFull)),
                (DISK_FREED, None) => return Ok(Some(Self::DiskFreed)),
                (CONNECTION, Some(fd)) if is_unix_stream(&fd) => {
                    return Ok(Some(Self::Connection(fd.into())));
                }
                // The kernel has dropped the descriptor, so the guest sees the connection close.
                (CONNECTION, None) => warn!("dropped a guest's connection: too many open files"),
                _ => return Err(io::Error::other("the machine sent a malformed event")),
            }
        }
    }
}

fn is_unix_stream(fd: &OwnedFd) -> bool {
    socket_domain(fd) == Ok(AddressFamily::UNIX) && socket_type(fd) == Ok(SocketType::STREAM)
}

/// The machine process's end of the event socket.
#[derive(Clone)]
pub(crate) struct EventSender(Arc<UnixStream>);

impl EventSender {
    /// Returns a sender that never blocks, so that a slow supervisor delays no device.
    pub(crate) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(Arc::new(socket)))
    }

    /// Returns a sender that waits for a slow supervisor.
    pub(crate) fn blocking(socket: UnixStream) -> Self {
        Self(Arc::new(socket))
    }

    /// Sends `event`. A sender from [`new`](Self::new) fails with `WouldBlock` if the socket is
    /// full.
    pub(crate) fn send(&self, event: &Event) -> io::Result<()> {
        match event {
            Event::Connection(socket) => {
                descriptors::send(&self.0, CONNECTION, Some(socket.as_fd()))
            }
            Event::DiskFull => descriptors::send(&self.0, DISK_FULL, None),
            Event::DiskFreed => descriptors::send(&self.0, DISK_FREED, None),
        }
    }

    /// Returns the socket, so that the caller can poll until it is writable again.
    pub(crate) fn socket(&self) -> &UnixStream {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// A connection must carry a Unix stream socket, and other events no descriptor.
    #[test]
    fn rejects_malformed_events() {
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

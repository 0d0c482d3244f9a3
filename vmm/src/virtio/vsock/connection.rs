//! One vsock connection: translates between the guest's packets and a Unix socket.
//!
//! A connection goes through these steps:
//!
//! 1. The guest sends `REQUEST`. The device answers `RESPONSE` to accept, or `RESET` to refuse.
//! 2. Both sides send `DATA`, but never more than the other side has buffer space for. Every header
//!    reports the sender's buffer space (see [`super::credit`]). A side with no data to send
//!    reports it in a `CREDIT_UPDATE`, which the other side can ask for with `CREDIT_REQUEST`.
//! 3. Either side sends `SHUTDOWN`, with flags that say whether it will stop sending, receiving or
//!    both. The flags add up. When the guest has set both, the device answers `RESET`, which ends
//!    the connection.
//!
//! A `RESET` from the guest, or any packet that breaks these rules, ends the connection at once.
//!
//! Data from the guest that the socket cannot take yet waits in a backlog, so the shared queue
//! keeps moving. Data for the guest is never buffered: it stays in the socket until the guest has
//! credit and a free buffer.
//!
//! The "peer" is the host code at the other end of the Unix socket. "Credit" is the number of bytes
//! that a side may still send.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use tracing::debug;

use super::credit::{Credit, WINDOW_BYTES};
use super::packet::{
    Header, MAX_PAYLOAD_BYTES, OP_CREDIT_REQUEST, OP_CREDIT_UPDATE, OP_DATA, OP_RESPONSE,
    OP_SHUTDOWN, SHUTDOWN_BOTH, SHUTDOWN_RECEIVE, SHUTDOWN_SEND,
};
use crate::virtio::buffer::{Reader, Writer};

/// Whether a connection is still open in the guest, after one of the guest's packets.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Open,
    Closed,
}

pub struct Connection {
    /// The device's end of the socket pair. It is non-blocking.
    stream: UnixStream,
    /// The guest's request, which holds both addresses.
    request: Header,
    credit: Credit,
    /// Bytes from the guest that the socket could not take yet: at most `WINDOW_BYTES`.
    backlog: VecDeque<u8>,
    /// The operation of a reply that the guest is waiting for.
    pending_reply: Option<u16>,
    /// Whether the socket may have data. It is set by epoll, and cleared when a read would block.
    readable: bool,
    /// The directions that the guest has shut down, as `SHUTDOWN_*` flags.
    guest_shutdown: u32,
    /// The directions that the host has shut down.
    host_shutdown: u32,
    /// The flags of `host_shutdown` that have been sent to the guest.
    host_shutdown_sent: u32,
}

impl Connection {
    /// Accepts the guest's `request`. The first packet for the guest will be the response.
    pub fn new(request: Header, stream: UnixStream) -> Self {
        let mut credit = Credit::default();
        credit.record_received(&request);
        Self {
            stream,
            request,
            credit,
            backlog: VecDeque::new(),
            pending_reply: Some(OP_RESPONSE),
            readable: false,
            guest_shutdown: 0,
            host_shutdown: 0,
            host_shutdown_sent: 0,
        }
    }

    /// Returns whether all data from the guest has been written to the socket or discarded.
    pub fn is_drained(&self) -> bool {
        self.backlog.is_empty()
    }

    /// Handles a packet from the guest. A packet that breaks the protocol closes the connection.
    pub fn receive(&mut self, header: &Header, payload: Reader) -> Outcome {
        self.credit.record_received(header);
        match header.op.get() {
            OP_DATA => {
                if let Err(error) = self.receive_data(header, payload) {
                    debug!(%error, port = header.src_port.get(), "resetting a vsock connection");
                    return Outcome::Closed;
                }
            }
            OP_SHUTDOWN => {
                self.guest_shutdown |= header.flags.get() & SHUTDOWN_BOTH;
                self.shut_down_socket();
                if self.guest_shutdown == SHUTDOWN_BOTH {
                    return Outcome::Closed;
                }
            }
            // Any pending reply carries the credit too.
            OP_CREDIT_REQUEST if self.pending_reply.is_none() => {
                self.pending_reply = Some(OP_CREDIT_UPDATE)
            }
            OP_CREDIT_REQUEST | OP_CREDIT_UPDATE => {}
            _ => return Outcome::Closed,
        }
        Outcome::Open
    }

    /// Checks a data packet against the protocol, and passes its data to the socket.
    fn receive_data(&mut self, header: &Header, mut payload: Reader) -> io::Result<()> {
        let Some(data) = payload.split_front(header.len.get() as usize) else {
            return Err(io::Error::other(
                "the packet is shorter than its header says",
            ));
        };
        if self.guest_shutdown & SHUTDOWN_SEND != 0 {
            return Err(io::Error::other("the guest sent data after a shutdown"));
        }
        if self.backlog.len() + data.remaining() > WINDOW_BYTES as usize {
            return Err(io::Error::other("the guest sent more than its credit"));
        }
        self.write_socket(data)
    }

    /// Records that the guest has closed the connection. The backlog is still written to the
    /// socket.
    pub fn close_guest_side(&mut self) {
        self.guest_shutdown = SHUTDOWN_BOTH;
        self.shut_down_socket();
    }

    /// Handles an epoll event for the socket, and writes as much of the backlog as the socket
    /// takes. Discards the backlog if the peer has hung up.
    pub fn socket_changed(&mut self, readable: bool, hung_up: bool) {
        self.readable |= readable;
        if hung_up {
            self.stop_receiving();
        }
        if self.backlog.is_empty() {
            return;
        }

        while !self.backlog.is_empty() {
            match self.stream.write(self.backlog.as_slices().0) {
                Ok(len) => {
                    self.backlog.drain(..len);
                    self.credit.record_forwarded(len);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => self.handle_write_error(&error),
            }
        }
        self.backlog.shrink_to_fit();
        self.shut_down_socket();
    }

    /// Returns whether [`Connection::next_packet`] may have a packet.
    pub fn has_output(&self) -> bool {
        self.pending_reply.is_some()
            || self.can_read_socket()
            || self.host_shutdown != self.host_shutdown_sent
            || self.credit.update_is_due()
    }

    /// Returns the header of the next packet for the guest, if there is one, and records the packet
    /// as sent. Writes the packet's data to `payload`, which must have space for at least one byte.
    pub fn next_packet(&mut self, payload: &mut Writer) -> Option<Header> {
        let mut header = if let Some(op) = self.pending_reply.take() {
            self.request.reply(op)
        } else if let Some(len) = self.read_socket(payload) {
            Header {
                len: len.into(),
                ..self.request.reply(OP_DATA)
            }
        } else if self.host_shutdown != self.host_shutdown_sent {
            self.host_shutdown_sent = self.host_shutdown;
            Header {
                flags: self.host_shutdown.into(),
                ..self.request.reply(OP_SHUTDOWN)
            }
        } else if self.credit.update_is_due() {
            self.request.reply(OP_CREDIT_UPDATE)
        } else {
            return None;
        };
        self.credit.record_sent(&mut header);
        Some(header)
    }

    /// Returns whether the socket may have data that the guest is able to receive.
    fn can_read_socket(&self) -> bool {
        self.readable
            && self.host_shutdown & SHUTDOWN_SEND == 0
            && self.guest_shutdown & SHUTDOWN_RECEIVE == 0
            && self.credit.available() > 0
    }

    /// Reads from the socket into `payload`, within the guest's credit. Returns the number of
    /// bytes, or `None` if there were none. At the end of the stream or after an error, records
    /// that the host will send no more.
    fn read_socket(&mut self, payload: &mut Writer) -> Option<u32> {
        if !self.can_read_socket() {
            return None;
        }
        let limit = self.credit.available().min(MAX_PAYLOAD_BYTES);
        match payload.read_from(self.stream.as_fd(), None, limit) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(error) => {
                let port = self.request.src_port.get();
                debug!(%error, port, "cannot read a vsock connection's socket");
                self.host_shutdown |= SHUTDOWN_SEND;
            }
            Ok(0) => self.host_shutdown |= SHUTDOWN_SEND,
            Ok(len) => return u32::try_from(len).ok(),
        }
        None
    }

    /// Writes `data` to the socket, and adds to the backlog what the socket does not take. Discards
    /// `data` if the peer no longer reads.
    fn write_socket(&mut self, mut data: Reader) -> io::Result<()> {
        if self.backlog.is_empty() {
            match data.write_to(self.stream.as_fd(), None, usize::MAX) {
                Ok(len) => self.credit.record_forwarded(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => self.handle_write_error(&error),
            }
        }
        if self.host_shutdown & SHUTDOWN_RECEIVE == 0 && data.remaining() > 0 {
            io::copy(&mut data, &mut self.backlog)?;
        }
        Ok(())
    }

    /// Logs `error`, and discards the guest's data from now on.
    fn handle_write_error(&mut self, error: &io::Error) {
        let port = self.request.src_port.get();
        debug!(%error, port, "cannot write to a vsock connection's socket");
        self.stop_receiving();
    }

    /// Records that the peer no longer reads, which the guest will be told, and discards the
    /// backlog. Data that the peer has written still goes to the guest.
    fn stop_receiving(&mut self) {
        self.host_shutdown |= SHUTDOWN_RECEIVE;
        self.backlog.clear();
    }

    /// Applies the guest's shutdown to the socket. The write side stays open until the backlog is
    /// empty.
    fn shut_down_socket(&self) {
        // Shutting down a connected Unix socket cannot fail, and repeating it has no effect.
        if self.guest_shutdown & SHUTDOWN_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        if self.guest_shutdown & SHUTDOWN_SEND != 0 && self.backlog.is_empty() {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }
}

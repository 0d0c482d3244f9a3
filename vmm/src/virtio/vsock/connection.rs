//! One connection: the state machine between the guest's packets and a Unix socket.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::credit::{Credit, WINDOW_BYTES};
use super::packet::{
    Header, MAX_PAYLOAD_BYTES, OP_CREDIT_REQUEST, OP_CREDIT_UPDATE, OP_DATA, OP_RESPONSE,
    OP_SHUTDOWN, SHUTDOWN_BOTH, SHUTDOWN_RECEIVE, SHUTDOWN_SEND,
};
use crate::virtio::buffer::{Reader, Writer};

/// Whether the guest still has a connection, after one of its packets.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Open,
    Closed,
}

pub struct Connection {
    /// Does not block.
    stream: UnixStream,
    /// The guest's request, which holds both addresses.
    request: Header,
    credit: Credit,
    /// Bytes from the guest for which the socket had no room: at most `WINDOW_BYTES`.
    backlog: VecDeque<u8>,
    /// A packet that the guest is waiting for.
    owed: Option<u16>,
    /// The socket has not run dry since it was last reported readable.
    readable: bool,
    /// The directions that each side has ended, as `SHUTDOWN_*` flags.
    guest_ended: u32,
    host_ended: u32,
    /// How much of `host_ended` the guest has been told.
    host_ended_told: u32,
}

impl Connection {
    pub fn new(request: Header, stream: UnixStream) -> Self {
        let mut credit = Credit::default();
        credit.observe(&request);
        Self {
            stream,
            request,
            credit,
            backlog: VecDeque::new(),
            owed: Some(OP_RESPONSE),
            readable: false,
            guest_ended: 0,
            host_ended: 0,
            host_ended_told: 0,
        }
    }

    /// Whether all that the guest sent has been passed on, or can never be.
    pub fn is_drained(&self) -> bool {
        self.backlog.is_empty()
    }

    /// Acts on a packet from the guest. Whatever breaks the protocol closes the connection.
    pub fn receive(&mut self, header: &Header, mut payload: Reader) -> Outcome {
        self.credit.observe(header);
        match header.op.get() {
            OP_DATA => {
                let Some(data) = payload.split_front(header.len.get() as usize) else {
                    return Outcome::Closed;
                };
                if self.guest_ended & SHUTDOWN_SEND != 0
                    || self.backlog.len() + data.remaining() > WINDOW_BYTES as usize
                    || self.forward(data).is_err()
                {
                    return Outcome::Closed;
                }
            }
            OP_SHUTDOWN => {
                self.guest_ended |= header.flags.get() & SHUTDOWN_BOTH;
                self.pass_on_shutdown();
                if self.guest_ended == SHUTDOWN_BOTH {
                    return Outcome::Closed;
                }
            }
            OP_CREDIT_REQUEST => self.owed = self.owed.or(Some(OP_CREDIT_UPDATE)),
            OP_CREDIT_UPDATE => {}
            _ => return Outcome::Closed,
        }
        Outcome::Open
    }

    /// The guest has let go. What it had sent is still delivered.
    pub fn abandon(&mut self) {
        self.guest_ended = SHUTDOWN_BOTH;
        self.pass_on_shutdown();
    }

    /// Acts on a change in the socket's readiness.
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
                    self.credit.forward(len);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.stop_receiving(),
            }
        }
        self.backlog.shrink_to_fit();
        self.pass_on_shutdown();
    }

    /// Whether [`Connection::next_packet`] may have something.
    pub fn has_output(&self) -> bool {
        self.owed.is_some()
            || self.may_read()
            || self.host_ended != self.host_ended_told
            || self.credit.update_is_due()
    }

    /// Makes the next packet for the guest, with its data in `payload`, which is not empty.
    pub fn next_packet(&mut self, payload: &mut Writer) -> Option<Header> {
        let mut header = if let Some(op) = self.owed.take() {
            self.request.reply(op)
        } else if let Some(len) = self.read(payload) {
            Header {
                len: len.into(),
                ..self.request.reply(OP_DATA)
            }
        } else if self.host_ended != self.host_ended_told {
            self.host_ended_told = self.host_ended;
            Header {
                flags: self.host_ended.into(),
                ..self.request.reply(OP_SHUTDOWN)
            }
        } else if self.credit.update_is_due() {
            self.request.reply(OP_CREDIT_UPDATE)
        } else {
            return None;
        };
        self.credit.stamp(&mut header);
        Some(header)
    }

    fn may_read(&self) -> bool {
        self.readable
            && self.host_ended & SHUTDOWN_SEND == 0
            && self.guest_ended & SHUTDOWN_RECEIVE == 0
            && self.credit.available() > 0
    }

    fn read(&mut self, payload: &mut Writer) -> Option<u32> {
        if !self.may_read() {
            return None;
        }
        let limit = self.credit.available().min(MAX_PAYLOAD_BYTES);
        match payload.read_from(self.stream.as_fd(), None, limit) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.host_ended |= SHUTDOWN_SEND,
            Ok(len) => return u32::try_from(len).ok(),
        }
        None
    }

    fn forward(&mut self, mut data: Reader) -> io::Result<()> {
        if self.backlog.is_empty() {
            match data.write_to(self.stream.as_fd(), None, usize::MAX) {
                Ok(len) => self.credit.forward(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.stop_receiving(),
            }
        }
        if self.host_ended & SHUTDOWN_RECEIVE == 0 && data.remaining() > 0 {
            io::copy(&mut data, &mut self.backlog)?;
        }
        Ok(())
    }

    /// The other end of the socket reads no more. What it has written still goes to the guest.
    fn stop_receiving(&mut self) {
        self.host_ended |= SHUTDOWN_RECEIVE;
        self.backlog.clear();
    }

    fn pass_on_shutdown(&self) {
        // Shutting down a connected Unix socket cannot fail, and twice is the same as once.
        if self.guest_ended & SHUTDOWN_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        if self.guest_ended & SHUTDOWN_SEND != 0 && self.backlog.is_empty() {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }
}

//! The multiplexer: opens connections, routes the guest's packets and takes turns in answering.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::retry_on_intr;

use super::connection::{Connection, Outcome};
use super::packet::{GUEST_CID, HOST_CID, Header, OP_REQUEST, OP_RESET, TYPE_STREAM};
use crate::event::{Event, EventSender};
use crate::relay::{FILES_PORT, Relay};
use crate::virtio::buffer::{Reader, Writer};

/// The port on which the supervisor takes connections.
pub const HOST_PORT: u32 = 1024;
pub const MAX_CONNECTIONS: usize = 1024;
/// A guest that provokes resets and takes none loses those past this many.
pub const MAX_RESETS: usize = 2 * MAX_CONNECTIONS;

/// Names a connection. Unlike the guest's port, it is never used again.
type Id = u64;
/// The guest's port and the host's.
type Ports = (u32, u32);
/// The supervisor's socket, among the connections' in the epoll set.
const SUPERVISOR: Id = 0;

struct Entry {
    connection: Connection,
    /// The guest still has it. Otherwise it stays only until its backlog is delivered.
    open: bool,
    /// It is in `Mux::turns`.
    queued: bool,
}

pub struct Mux {
    epoll: OwnedFd,
    supervisor: EventSender,
    relay: Option<Relay>,
    /// New connections that wait while the supervisor's socket is full.
    undelivered: VecDeque<Event>,
    entries: HashMap<Id, Entry>,
    by_port: HashMap<Ports, Id>,
    last_id: Id,
    /// The connections that have something for the guest, in the order that they get to send.
    turns: VecDeque<Id>,
    resets: VecDeque<Header>,
}

impl Mux {
    pub fn new(supervisor: EventSender, relay: Option<Relay>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let writable = EventFlags::OUT | EventFlags::ET;
        epoll::add(
            &epoll,
            supervisor.socket(),
            EventData::new_u64(SUPERVISOR),
            writable,
        )?;
        Ok(Self {
            epoll,
            supervisor,
            relay,
            undelivered: VecDeque::new(),
            entries: HashMap::new(),
            by_port: HashMap::new(),
            last_id: SUPERVISOR,
            turns: VecDeque::new(),
            resets: VecDeque::new(),
        })
    }

    /// Readable when [`Mux::poll_sockets`] has work.
    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Acts on the sockets that have become ready, without waiting for any.
    pub fn poll_sockets(&mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(64);
        let now = Timespec::default();
        retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&now)))?;
        for epoll::Event { flags, data, .. } in events {
            if let Some(entry) = self.entries.get_mut(&data.u64()) {
                entry.connection.socket_changed(
                    flags.contains(EventFlags::IN),
                    flags.contains(EventFlags::HUP),
                );
                self.review(data.u64());
            }
        }
        self.deliver();
        Ok(())
    }

    /// Acts on one packet from the guest.
    pub fn receive(&mut self, header: &Header, payload: Reader) {
        let ports = (header.src_port.get(), header.dst_port.get());
        let is_open = ports.1 == HOST_PORT || (ports.1 == FILES_PORT && self.relay.is_some());
        let is_ours = header.src_cid == GUEST_CID
            && header.dst_cid == HOST_CID
            && is_open
            && header.kind == TYPE_STREAM;
        let outcome = match self.by_port.get(&ports) {
            _ if !is_ours => Outcome::Closed,
            Some(&id) => self.route(id, header, payload),
            None if header.op == OP_REQUEST => self.connect(ports, header),
            None => Outcome::Closed,
        };
        if outcome == Outcome::Closed {
            if is_ours {
                self.close(ports);
            }
            if header.op != OP_RESET && self.resets.len() < MAX_RESETS {
                self.resets.push_back(header.reply(OP_RESET));
            }
        }
    }

    /// Whether [`Mux::next_packet`] may have something.
    pub fn has_output(&self) -> bool {
        !self.resets.is_empty() || !self.turns.is_empty()
    }

    /// Makes the next packet for the guest, with its data in `payload`.
    pub fn next_packet(&mut self, payload: &mut Writer) -> Option<Header> {
        // Resets go first: one may be for an earlier connection from a port that is in use again.
        if let Some(reset) = self.resets.pop_front() {
            return Some(reset);
        }
        while let Some(id) = self.turns.pop_front() {
            let Some(entry) = self.entries.get_mut(&id) else {
                continue;
            };
            entry.queued = false;
            if let Some(header) = entry.connection.next_packet(payload) {
                self.review(id);
                return Some(header);
            }
        }
        None
    }

    /// Drops every connection.
    pub fn clear(&mut self) {
        self.undelivered.clear();
        self.entries.clear();
        self.by_port.clear();
        self.turns.clear();
        self.resets.clear();
    }

    fn route(&mut self, id: Id, header: &Header, payload: Reader) -> Outcome {
        let Some(entry) = self.entries.get_mut(&id) else {
            return Outcome::Closed;
        };
        let outcome = entry.connection.receive(header, payload);
        self.review(id);
        outcome
    }

    fn connect(&mut self, ports: Ports, request: &Header) -> Outcome {
        if self.entries.len().max(self.undelivered.len()) >= MAX_CONNECTIONS {
            return Outcome::Closed;
        }
        self.last_id += 1;
        let id = self.last_id;
        // Running out of descriptors refuses this connection and harms no other.
        let Ok((near, far)) = self.socket_pair(id) else {
            return Outcome::Closed;
        };
        let entry = Entry {
            connection: Connection::new(*request, near),
            open: true,
            queued: false,
        };
        self.entries.insert(id, entry);
        self.by_port.insert(ports, id);
        self.review(id);
        match &mut self.relay {
            Some(relay) if ports.1 == FILES_PORT => relay.serve(far),
            _ => self.undelivered.push_back(Event::Connection(far)),
        }
        self.deliver();
        Outcome::Open
    }

    fn socket_pair(&self, id: Id) -> io::Result<(UnixStream, UnixStream)> {
        let (near, far) = UnixStream::pair()?;
        near.set_nonblocking(true)?;
        let changes = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, &near, EventData::new_u64(id), changes)?;
        Ok((near, far))
    }

    fn deliver(&mut self) {
        while let Some(event) = self.undelivered.front() {
            match self.supervisor.send(event) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // After any other failure the near end hangs up, which tells the guest.
                _ => self.undelivered.pop_front(),
            };
        }
    }

    fn close(&mut self, ports: Ports) {
        let Some(id) = self.by_port.remove(&ports) else {
            return;
        };
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.connection.abandon();
            entry.open = false;
            if entry.queued {
                self.turns.retain(|queued| *queued != id);
            }
        }
        self.review(id);
    }

    /// Gives a connection a turn if it needs one, or drops it if it is finished.
    fn review(&mut self, id: Id) {
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        if !entry.open && entry.connection.is_drained() {
            self.entries.remove(&id);
        } else if entry.open && !entry.queued && entry.connection.has_output() {
            entry.queued = true;
            self.turns.push_back(id);
        }
    }
}

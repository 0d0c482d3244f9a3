//! The vsock device's multiplexer: opens connections, routes the guest's packets to them, and lets
//! them send to the guest in round-robin order.
//!
//! Each connection is a pair of Unix sockets. The device keeps one end. The other, the "peer", goes
//! to the supervisor (the parent process) or to the relay for file requests.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::retry_on_intr;
use tracing::{debug, trace, warn};

use super::connection::{Connection, Outcome};
use super::packet::{GUEST_CID, HOST_CID, Header, OP_REQUEST, OP_RESET, TYPE_STREAM};
use crate::event::{Event, EventSender};
use crate::relay::{FILES_PORT, Relay};
use crate::virtio::buffer::{Reader, Writer};

/// The port on which the supervisor accepts connections.
pub const HOST_PORT: u32 = 1024;
pub const MAX_CONNECTIONS: usize = 1024;
/// The maximum number of reset packets that wait for the guest to receive them. Further ones are
/// dropped.
pub const MAX_RESETS: usize = 2 * MAX_CONNECTIONS;

/// Identifies a connection. Unlike the guest's port, an ID is never reused.
type Id = u64;
/// The two ports of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Ports {
    guest: u32,
    host: u32,
}

/// The ID of the supervisor's event socket in the epoll set, which also holds each connection's
/// socket.
const SUPERVISOR_ID: Id = 0;

struct Entry {
    connection: Connection,
    /// Whether the connection is still open in the guest. If not, the entry stays only until its
    /// backlog is written.
    open: bool,
    /// Whether the connection is in `Mux::send_queue`.
    queued: bool,
}

/// All connections of one guest.
pub struct Mux {
    epoll: OwnedFd,
    supervisor: EventSender,
    relay: Option<Relay>,
    /// New connections that wait while the supervisor's socket is full.
    undelivered: VecDeque<Event>,
    entries: HashMap<Id, Entry>,
    by_port: HashMap<Ports, Id>,
    last_id: Id,
    /// The connections that have a packet for the guest, in the order in which they may send.
    send_queue: VecDeque<Id>,
    /// Reset packets for the guest. They belong to no open connection.
    resets: VecDeque<Header>,
}

impl Mux {
    pub fn new(supervisor: EventSender, relay: Option<Relay>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let writable = EventFlags::OUT | EventFlags::ET;
        epoll::add(
            &epoll,
            supervisor.socket(),
            EventData::new_u64(SUPERVISOR_ID),
            writable,
        )?;
        Ok(Self {
            epoll,
            supervisor,
            relay,
            undelivered: VecDeque::new(),
            entries: HashMap::new(),
            by_port: HashMap::new(),
            last_id: SUPERVISOR_ID,
            send_queue: VecDeque::new(),
            resets: VecDeque::new(),
        })
    }

    /// Returns a descriptor that is readable when [`Mux::poll_sockets`] has work.
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Handles the sockets that have become ready, and sends waiting connections to the supervisor.
    /// Never blocks.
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
                self.schedule_or_remove(data.u64());
            }
        }
        self.deliver_to_supervisor();
        Ok(())
    }

    /// Handles one packet from the guest. Replies with a reset if the packet is invalid or closes
    /// its connection.
    pub fn receive(&mut self, header: &Header, payload: Reader) {
        let ports = Ports {
            guest: header.src_port.get(),
            host: header.dst_port.get(),
        };
        let is_listening =
            ports.host == HOST_PORT || (ports.host == FILES_PORT && self.relay.is_some());
        let is_valid = header.src_cid == GUEST_CID
            && header.dst_cid == HOST_CID
            && is_listening
            && header.kind == TYPE_STREAM;

        let outcome = if is_valid {
            self.dispatch(ports, header, payload)
        } else {
            debug!(
                ?ports,
                "refused a vsock packet with an unknown address or type"
            );
            Outcome::Closed
        };

        if outcome == Outcome::Closed {
            if is_valid {
                self.close(ports);
            }
            if header.op != OP_RESET && self.resets.len() < MAX_RESETS {
                self.resets.push_back(header.reply(OP_RESET));
            }
        }
    }

    /// Returns whether [`Mux::next_packet`] may have a packet.
    pub fn has_output(&self) -> bool {
        !self.resets.is_empty() || !self.send_queue.is_empty()
    }

    /// Returns the header of the next packet for the guest, and writes the packet's data to
    /// `payload`.
    pub fn next_packet(&mut self, payload: &mut Writer) -> Option<Header> {
        // Resets go first: one may be for an earlier connection from a port that is in use again.
        if let Some(reset) = self.resets.pop_front() {
            return Some(reset);
        }
        while let Some(id) = self.send_queue.pop_front() {
            let Some(entry) = self.entries.get_mut(&id) else {
                continue;
            };
            entry.queued = false;
            if let Some(header) = entry.connection.next_packet(payload) {
                self.schedule_or_remove(id);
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
        self.send_queue.clear();
        self.resets.clear();
    }

    /// Passes a packet to its connection, or opens a connection if the packet requests one.
    fn dispatch(&mut self, ports: Ports, header: &Header, payload: Reader) -> Outcome {
        let Some(&id) = self.by_port.get(&ports) else {
            if header.op == OP_REQUEST {
                return self.connect(ports, header);
            }
            return Outcome::Closed;
        };
        let Some(entry) = self.entries.get_mut(&id) else {
            return Outcome::Closed;
        };
        let outcome = entry.connection.receive(header, payload);
        self.schedule_or_remove(id);
        outcome
    }

    /// Opens a connection, and passes its peer socket to the relay or the supervisor. Returns
    /// `Closed` if too many connections are open, or if the sockets cannot be created.
    fn connect(&mut self, ports: Ports, request: &Header) -> Outcome {
        if self.entries.len().max(self.undelivered.len()) >= MAX_CONNECTIONS {
            warn!(
                limit = MAX_CONNECTIONS,
                "refused a vsock connection: too many are open"
            );
            return Outcome::Closed;
        }
        self.last_id += 1;
        let id = self.last_id;
        // Running out of descriptors refuses this connection and harms no other.
        let (device_end, peer_end) = match self.socket_pair(id) {
            Ok(pair) => pair,
            Err(error) => {
                warn!(%error, "refused a vsock connection: cannot create its sockets");
                return Outcome::Closed;
            }
        };
        trace!(id, ?ports, "opened a vsock connection");

        let entry = Entry {
            connection: Connection::new(*request, device_end),
            open: true,
            queued: false,
        };
        self.entries.insert(id, entry);
        self.by_port.insert(ports, id);
        self.schedule_or_remove(id);

        match &mut self.relay {
            Some(relay) if ports.host == FILES_PORT => relay.serve(peer_end),
            _ => self.undelivered.push_back(Event::Connection(peer_end)),
        }
        self.deliver_to_supervisor();
        Outcome::Open
    }

    /// Creates a connection's sockets. Returns the device's end, which is added to the epoll set,
    /// and the peer's end.
    fn socket_pair(&self, id: Id) -> io::Result<(UnixStream, UnixStream)> {
        let (device_end, peer_end) = UnixStream::pair()?;
        device_end.set_nonblocking(true)?;
        let changes = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, &device_end, EventData::new_u64(id), changes)?;
        Ok((device_end, peer_end))
    }

    /// Sends new connections to the supervisor, until its event socket is full. Drops a connection
    /// that cannot be sent for any other reason.
    fn deliver_to_supervisor(&mut self) {
        while let Some(event) = self.undelivered.front() {
            match self.supervisor.send(event) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // Dropping the peer's end closes the connection, which the guest then sees.
                Err(error) => warn!(%error, "cannot pass a vsock connection to the supervisor"),
                Ok(()) => {}
            }
            self.undelivered.pop_front();
        }
    }

    /// Closes the guest's side of a connection, which frees its ports.
    fn close(&mut self, ports: Ports) {
        let Some(id) = self.by_port.remove(&ports) else {
            return;
        };
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.connection.close_guest_side();
            entry.open = false;
            if entry.queued {
                self.send_queue.retain(|queued| *queued != id);
            }
        }
        self.schedule_or_remove(id);
    }

    /// Queues a connection if it has a packet for the guest, or removes it if it is finished.
    fn schedule_or_remove(&mut self, id: Id) {
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        if !entry.open && entry.connection.is_drained() {
            self.entries.remove(&id);
        } else if entry.open && !entry.queued && entry.connection.has_output() {
            entry.queued = true;
            self.send_queue.push_back(id);
        }
    }
}

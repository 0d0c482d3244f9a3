//! Delays a program's TCP handshake until the host has reached the real server.
//!
//! The kernel completes a handshake as soon as a listener gets the first packet (the SYN). So
//! `connect` would succeed where no server listens, and a loop that waits for a database would end
//! at once. Instead:
//!
//! 1. A socket filter on the listener drops the SYN, and a raw socket receives a copy of it.
//! 2. The guest agent asks the host to connect.
//! 3. If the host did, the guest agent sends the SYN again, with a mark that the filter lets pass.
//!    If not, it answers with a reset, and the program gets `ECONNREFUSED`.
//!
//! The kernel handles every later packet as usual.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use belljar_protocol::{CONNECTED, Open, WEB_PORTS, frame};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tracing::{debug, trace, warn};

use super::segment::{self, Endpoints, Syn};
use super::{GUEST_ADDRESS, accept_each};
use crate::{host, threads};

/// The `SO_MARK` of the packets that this module sends. The value is arbitrary.
const MARK: u32 = 0x6265_6c6c;
/// How long to wait for the connection after its SYN was sent again. It never comes if the program
/// has given up.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(5);

/// The connections that a listener gets.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Those to every IPv4 address outside the guest. Only the ones to other ports than
    /// [`WEB_PORTS`] wait for the host.
    Outbound,
    /// Those to this address of the loopback.
    Loopback(SocketAddr),
}

/// Starts the threads that relay each connection of `listener` to the host, for ever.
/// `open_message` returns the message that tells the host about a connection's destination.
pub fn relay_connections(
    listener: Socket,
    scope: Scope,
    open_message: impl Fn(SocketAddr) -> Open + Send + Sync + 'static,
) -> io::Result<()> {
    let local = match scope {
        Scope::Outbound => SocketAddr::from(([0; 4], 0)),
        Scope::Loopback(address) => SocketAddr::new(address.ip(), 0),
    };
    let domain = Domain::for_address(local);
    let copies = Socket::new(domain, Type::RAW, Some(Protocol::TCP))?;
    copies.attach_filter(&filter(scope, local.is_ipv4(), [u32::MAX, 0]))?;
    copies.bind(&local.into())?;
    listener.attach_filter(&filter(scope, false, [0, u32::MAX]))?;
    let sender = Socket::new(domain, Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
    sender.set_mark(MARK)?;

    let relay = Arc::new(Relay {
        scope,
        open_message: Box::new(open_message),
        sender,
        waiting: Mutex::default(),
    });
    let receiver = Arc::clone(&relay);
    threads::spawn(move || receiver.receive_syns(&copies.into(), local.ip()))?;
    accept_each(listener, move |connection, client| {
        let endpoints = Endpoints::new(client, connection.local_addr()?.as_socket())?;
        relay.accepted(connection, endpoints)
    })
}

struct Relay {
    scope: Scope,
    open_message: Box<dyn Fn(SocketAddr) -> Open + Send + Sync>,
    /// A raw socket that sends whole IP packets.
    sender: Socket,
    /// The delayed handshakes, each with a channel to the thread that handles it.
    waiting: Mutex<HashMap<Endpoints, mpsc::Sender<Socket>>>,
}

impl Relay {
    fn lock_waiting(&self) -> MutexGuard<'_, HashMap<Endpoints, mpsc::Sender<Socket>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a thread for each new SYN on `copies`, which is bound to `local`. Never returns.
    fn receive_syns(self: Arc<Self>, copies: &UdpSocket, local: IpAddr) {
        let mut packet = [0; 2048];
        loop {
            let syn = match copies.recv_from(&mut packet) {
                Ok((length, source)) => Syn::parse(&packet[..length], source.ip(), local),
                Err(error) => {
                    debug!(%error, "cannot receive a connection request");
                    continue;
                }
            };
            let Some(syn) = syn else { continue };
            let endpoints = syn.endpoints;
            let mut waiting = self.lock_waiting();
            // The program's kernel repeats a SYN that gets no answer.
            if waiting.contains_key(&endpoints) {
                continue;
            }
            let (sender, accepted) = mpsc::channel();
            let relay = Arc::clone(&self);
            match threads::spawn(move || relay.complete_or_refuse(&syn, &accepted)) {
                Ok(()) => drop(waiting.insert(endpoints, sender)),
                Err(error) => warn!(%error, "a connection has to wait"),
            }
        }
    }

    /// Asks the host to connect, answers `syn` accordingly, and relays the connection.
    fn complete_or_refuse(&self, syn: &Syn, accepted: &mpsc::Receiver<Socket>) {
        let stream = match self.connect(syn.endpoints.server) {
            Ok(stream) => stream,
            Err(error) => {
                trace!(%error, "refusing a connection");
                self.lock_waiting().remove(&syn.endpoints);
                return self.send(&syn.reset(), syn.endpoints.client.ip());
            }
        };
        // The lock is released only once this handshake is in the table.
        drop(self.lock_waiting());
        self.send(&syn.repeat(), syn.endpoints.server.ip());
        let connection = accepted.recv_timeout(ACCEPT_TIMEOUT).or_else(|_| {
            self.lock_waiting().remove(&syn.endpoints);
            accepted.try_recv()
        });
        match connection {
            Ok(connection) => host::relay(&connection, &stream),
            Err(_) => debug!("a program gave up a connection"),
        }
    }

    /// Gives `connection` to the thread that delayed its handshake, or else to a new one.
    fn accepted(self: &Arc<Self>, connection: Socket, endpoints: Endpoints) -> io::Result<()> {
        if let Some(thread) = self.lock_waiting().remove(&endpoints) {
            return thread.send(connection).map_err(io::Error::other);
        }
        let relay = Arc::clone(self);
        threads::spawn(move || match relay.connect(endpoints.server) {
            Ok(stream) => host::relay(&connection, &stream),
            Err(error) => warn!(%error, "cannot relay a connection to the host"),
        })
    }

    /// Opens the stream for a connection to `server`. Fails if the host refuses the connection.
    fn connect(&self, server: SocketAddr) -> io::Result<Socket> {
        let stream = host::open(&(self.open_message)(server))?;
        let is_web = matches!(self.scope, Scope::Outbound) && WEB_PORTS.contains(&server.port());
        if is_web || frame::read::<u8>(&stream, 1)? == CONNECTED {
            return Ok(stream);
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    /// Sends an IP packet. If that fails, the program's next SYN starts the handshake again.
    fn send(&self, packet: &[u8], destination: IpAddr) {
        let destination = SocketAddr::new(destination, 0).into();
        if let Err(error) = self.sender.send_to(packet, &destination) {
            warn!(%error, "cannot answer a connection request");
        }
    }
}

/// Returns a classic BPF program that recognises the SYNs to delay. It returns `verdicts[0]` for
/// those and `verdicts[1]` for any other packet, as the number of bytes to keep. A packet begins
/// with its TCP header, unless `has_ipv4_header`. The constants are those of `linux/filter.h`.
fn filter(scope: Scope, has_ipv4_header: bool, verdicts: [u32; 2]) -> Vec<SockFilter> {
    const SET_INDEX: u16 = 0x01;
    const SET_INDEX_TO_IPV4_HEADER_LENGTH: u16 = 0xb1;
    const AND: u16 = 0x54;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    // Each field is an instruction that loads it. The first two are relative to the index register.
    const FLAGS: (u16, u32) = (0x50, 13);
    const PORT: (u16, u32) = (0x48, 2);
    const PACKET_MARK: (u16, u32) = (0x20, (libc::SKF_AD_OFF + libc::SKF_AD_MARK).cast_unsigned());
    const IPV4_ADDRESS: (u16, u32) = (0x20, (libc::SKF_NET_OFF + 16).cast_unsigned());

    // A field, a mask, a value, and whether the masked field must equal the value or differ from it.
    let handshake_flags = segment::SYN | segment::RST | segment::ACK;
    let mut tests = vec![
        (FLAGS, handshake_flags.into(), segment::SYN.into(), true),
        (PACKET_MARK, u32::MAX, MARK, false),
    ];
    match scope {
        Scope::Loopback(address) => tests.push((PORT, u32::MAX, address.port().into(), true)),
        Scope::Outbound => {
            tests.extend(WEB_PORTS.map(|port| (PORT, u32::MAX, port.into(), false)));
            // These are the addresses that `redirect` leaves alone.
            tests.push((IPV4_ADDRESS, 0xff00_0000, 127 << 24, false));
            tests.push((IPV4_ADDRESS, 0xffff_0000, GUEST_ADDRESS.to_bits(), false));
        }
    }

    let [on_match, otherwise] = verdicts.map(|bytes| move || SockFilter::new(RETURN, 0, 0, bytes));
    let set_index = if has_ipv4_header {
        SET_INDEX_TO_IPV4_HEADER_LENGTH
    } else {
        SET_INDEX
    };
    let mut program = vec![SockFilter::new(set_index, 0, 0, 0)];
    for ((load, offset), mask, value, must_equal) in tests {
        program.extend([
            SockFilter::new(load, 0, 0, offset),
            SockFilter::new(AND, 0, 0, mask),
            // A test that holds skips the return.
            SockFilter::new(
                JUMP_IF_EQUAL,
                must_equal.into(),
                (!must_equal).into(),
                value & mask,
            ),
            otherwise(),
        ]);
    }
    program.push(on_match());
    program
}

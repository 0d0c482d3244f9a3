//! The guest's network. The guest has no network card, so all outbound traffic goes over vsock.
//!
//! This is what happens when a program connects to `example.com:443`:
//!
//! 1. The DNS stub ([`dns`]) answers the lookup with a made-up address, and remembers the name.
//! 2. Every IPv4 address is routed to the loopback ([`routes`]), so the connection stays local.
//! 3. A BPF program ([`redirect`]) hands the connection to the guest agent's listener.
//! 4. The guest agent maps the address back to the name, and relays the connection to the host,
//!    which applies the policy.

mod dns;
pub mod ports;
mod redirect;
mod routes;

use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use belljar_protocol::Open;
use socket2::Socket;
use tracing::warn;

use self::dns::DnsStub;
use crate::{host, threads};

/// The guest's own address. RFC 2544 reserves 198.18.0.0/15, so no real host is in that range.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// The port of the listener for outbound connections. A redirected connection keeps its original
/// port, so this only has to be one that programs do not use.
const EGRESS_PORT: u16 = 1;
const BACKLOG: i32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Brings up the loopback interface, and redirects outbound TCP connections to a listener. Starts
/// two threads that never end: the DNS stub, and one that relays those connections to the host.
pub fn start() -> Result<()> {
    routes::install(GUEST_ADDRESS).context("set up the loopback")?;

    let dns = Arc::new(DnsStub::default());
    let queries = UdpSocket::bind((GUEST_ADDRESS, 53)).context("listen for DNS queries")?;
    let server = Arc::clone(&dns);
    threads::spawn(move || server.serve(&queries))?;

    let listener =
        TcpListener::bind((GUEST_ADDRESS, EGRESS_PORT)).context("listen for connections")?;
    let listener = Socket::from(listener);
    listener.listen(BACKLOG)?;
    redirect::install(&listener, GUEST_ADDRESS).context("redirect TCP")?;
    relay_connections(listener, move |connection| egress_message(connection, &dns))
}

/// Returns the message that tells the host where a redirected connection was going: the name that
/// the program looked up, or else the IP address.
fn egress_message(connection: &Socket, dns: &DnsStub) -> io::Result<Open> {
    // The local address of the accepted socket is the address that the program connected to.
    let destination = connection.local_addr()?.as_socket();
    let destination = destination.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let name = match destination.ip() {
        IpAddr::V4(address) => dns.name_of(address),
        IpAddr::V6(_) => None,
    };
    Ok(Open::Egress {
        host: name.unwrap_or_else(|| destination.ip().to_string()),
        port: destination.port(),
    })
}

/// Starts a thread that accepts connections on `listener` for ever, and relays each to the host on
/// threads of its own.
///
/// `open_message` returns the message that tells the host what a connection is for.
fn relay_connections(
    listener: Socket,
    open_message: impl Fn(&Socket) -> io::Result<Open> + Send + 'static,
) -> Result<()> {
    threads::spawn(move || {
        loop {
            let connection = match listener.accept() {
                Ok((connection, _)) => connection,
                Err(error) => {
                    // The guest is out of descriptors or memory until some connection ends.
                    warn!(%error, "cannot accept a connection, retrying");
                    std::thread::sleep(ACCEPT_RETRY_DELAY);
                    continue;
                }
            };
            let started = open_message(&connection).and_then(|open| start_relay(connection, open));
            if let Err(error) = started {
                warn!(%error, "dropping a connection");
            }
        }
    })?;
    Ok(())
}

/// Starts a thread that relays `connection` to the host. A failure closes the connection.
fn start_relay(connection: Socket, open: Open) -> io::Result<()> {
    // This fails for a Unix socket, which does not delay small writes anyway.
    _ = connection.set_tcp_nodelay(true);
    threads::spawn(move || match host::open(&open) {
        Ok(stream) => host::relay(&connection, &stream),
        Err(error) => warn!(%error, "cannot relay a connection to the host"),
    })
}

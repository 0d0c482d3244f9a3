//! The guest's network. The guest has no network card, so all outbound traffic goes over vsock.
//!
//! This is what happens when a program connects to `example.com:5432`:
//!
//! 1. The DNS stub ([`dns`]) answers the lookup with a made-up address ([`names`]).
//! 2. Every IPv4 address is routed to the loopback ([`routes`]), so the connection stays local.
//! 3. A BPF program ([`redirect`]) hands the connection to the guest agent's listener.
//! 4. The guest agent maps the address back to the name, and asks the host, which applies the
//!    policy and dials. The program's `connect` waits for that ([`handshake`]).
//! 5. The guest agent relays the connection to the host.

mod dns;
mod handshake;
mod names;
pub mod ports;
mod redirect;
mod routes;
mod segment;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use belljar_protocol::{Network, Open};
use socket2::Socket;
use tracing::warn;

use self::handshake::Scope;
use crate::threads;

/// The guest's own address. RFC 2544 reserves 198.18.0.0/15, so no real host is in that range.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// The port of the listener for outbound connections. A redirected connection keeps its original
/// port, so this only has to be one that programs do not use.
const EGRESS_PORT: u16 = 1;
const BACKLOG: i32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Brings up the interfaces, and redirects outbound TCP connections to a listener. Starts the
/// threads of the DNS stub, and those that relay the connections to the host. They never end.
pub fn start() -> Result<()> {
    routes::install(GUEST_ADDRESS).context("set up the interfaces")?;
    dns::start(GUEST_ADDRESS).context("listen for DNS queries")?;

    let listener =
        TcpListener::bind((GUEST_ADDRESS, EGRESS_PORT)).context("listen for connections")?;
    let listener = Socket::from(listener);
    listener.listen(BACKLOG)?;
    redirect::install(&listener, GUEST_ADDRESS).context("redirect TCP")?;
    handshake::relay_connections(listener, Scope::Outbound, egress_message)
        .context("relay connections")
}

/// Keeps the addresses of names out of `networks`, whose addresses programs may dial as such.
pub fn reserve(networks: Vec<Network>) {
    names::table().avoid(networks);
}

/// Returns the message that tells the host where a redirected connection was going: the name that
/// the program looked up, or else the IP address.
fn egress_message(destination: SocketAddr) -> Open {
    let name = match destination.ip() {
        IpAddr::V4(address) => names::table().name_of(address),
        IpAddr::V6(_) => None,
    };
    Open::Egress {
        host: name.unwrap_or_else(|| destination.ip().to_string()),
        port: destination.port(),
    }
}

/// Starts a thread that accepts connections on `listener` for ever. It gives each to `handle`,
/// which must not block, with the client's address if that is an IP address.
fn accept_each(
    listener: Socket,
    handle: impl Fn(Socket, Option<SocketAddr>) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    threads::spawn(move || {
        loop {
            let (connection, client) = match listener.accept() {
                Ok(accepted) => accepted,
                Err(error) => {
                    // The guest is out of descriptors or memory until some connection ends.
                    warn!(%error, "cannot accept a connection, retrying");
                    std::thread::sleep(ACCEPT_RETRY_DELAY);
                    continue;
                }
            };
            // This fails for a Unix socket, which does not delay small writes anyway.
            _ = connection.set_tcp_nodelay(true);
            if let Err(error) = handle(connection, client.as_socket()) {
                warn!(%error, "dropping a connection");
            }
        }
    })
}

//! The guest's network, which has no card.
//!
//! Every IPv4 address is routed to the loopback. The DNS stub gives each name an address of its
//! own, the kernel steers each outbound TCP connection to one listener, and the agent passes it
//! to the host with the name.

mod dns;
pub mod ports;
mod routes;
mod steer;

use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use belljar_protocol::Open;
use socket2::Socket;

use crate::host;

/// The guest's own address. RFC 2544 sets 198.18.0.0/15 aside, so no real host is in it.
pub const AGENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// Steered connections keep their own port, so this one only has to be out of programs' way.
const EGRESS_PORT: u16 = 1;
const BACKLOG: i32 = 4096;

/// Brings up the loopback, the DNS stub and the redirect.
pub fn start() -> Result<()> {
    routes::install().context("set up the loopback")?;

    let names = Arc::new(dns::Names::default());
    let queries = UdpSocket::bind((AGENT, 53)).context("listen for DNS queries")?;
    let stub = Arc::clone(&names);
    crate::spawn(move || stub.serve(&queries))?;

    let listener =
        Socket::from(TcpListener::bind((AGENT, EGRESS_PORT)).context("listen for connections")?);
    listener.listen(BACKLOG)?;
    steer::all_tcp_to(&listener).context("redirect TCP")?;
    pass_to_host(listener, move |connection| {
        let dialled = connection.local_addr().ok()?.as_socket()?;
        let name = match dialled.ip() {
            IpAddr::V4(address) => names.name_of(address),
            IpAddr::V6(_) => None,
        };
        Some(Open::Egress {
            host: name.unwrap_or_else(|| dialled.ip().to_string()),
            port: dialled.port(),
        })
    })
}

/// Relays each of the listener's connections to the host, for the purpose that `label` gives it.
fn pass_to_host(
    listener: Socket,
    label: impl Fn(&Socket) -> Option<Open> + Send + 'static,
) -> Result<()> {
    Ok(crate::spawn(move || {
        loop {
            let Ok((connection, _)) = listener.accept() else {
                // Out of descriptors or memory, until some connection ends.
                std::thread::sleep(Duration::from_millis(50));
                continue;
            };
            let Some(purpose) = label(&connection) else {
                continue;
            };
            // Fails for a Unix socket, which does not delay small writes anyway.
            let _ = connection.set_tcp_nodelay(true);
            // Without a thread or a stream the connection is dropped, which its program sees.
            let _ = crate::spawn(move || {
                if let Ok(stream) = host::open(&purpose) {
                    host::relay(&connection, &stream);
                }
            });
        }
    })?)
}

//! Port forwarding between the host and the guest's loopback, in both directions.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result};
use belljar_protocol::{Id, ListenAddress, Open};
use tracing::warn;

use super::handshake::{self, Scope};
use super::{GUEST_ADDRESS, accept_each};
use crate::{desktop, host, threads};

/// Returns the IPv4 and IPv6 loopback addresses with `port`. A program may use either.
fn loopback(port: u16) -> [SocketAddr; 2] {
    [
        (Ipv4Addr::LOCALHOST, port).into(),
        (Ipv6Addr::LOCALHOST, port).into(),
    ]
}

/// Connects to the guest's server on `port`, and starts a thread that relays the connection to the
/// host's `stream`. Fails if nothing listens on the port.
pub fn connect(port: u16, stream: Id) -> Result<()> {
    // A server may listen only on the address of the guest's name, or on that of its interface.
    let others = [Ipv4Addr::new(127, 0, 1, 1), GUEST_ADDRESS].map(|ip| (ip, port).into());
    let server = TcpStream::connect([loopback(port), others].as_flattened())
        .with_context(|| format!("connect to port {port}"))?;
    server.set_nodelay(true)?;
    let stream = host::open(&Open::Stream(stream))?;
    threads::spawn(move || host::relay(&server.into(), &stream))?;
    Ok(())
}

/// Listens at `address` for as long as the guest runs, and relays each connection to the host in
/// the background, labelled with `id`. Every user may connect to a Unix socket.
///
/// For the socket that takes requests to open a URL or copy text, this also installs the programs
/// that send them (see [`desktop`]).
pub fn listen(id: Id, address: &ListenAddress) -> Result<()> {
    match address {
        ListenAddress::Port(port) => {
            for address in loopback(*port) {
                let listener =
                    TcpListener::bind(address).with_context(|| format!("listen on {address}"))?;
                let scope = Scope::Loopback(address);
                handshake::relay_connections(listener.into(), scope, move |_| Open::Accepted(id))?;
            }
            Ok(())
        }
        ListenAddress::Socket(path) => {
            if path == belljar_protocol::desktop::SOCKET {
                desktop::install()?;
            }
            let listener = UnixListener::bind(path).with_context(|| format!("listen on {path}"))?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
            Ok(accept_each(listener.into(), move |connection, _| {
                threads::spawn(move || match host::open(&Open::Accepted(id)) {
                    Ok(stream) => host::relay(&connection, &stream),
                    Err(error) => warn!(%error, "cannot relay a connection to the host"),
                })
            })?)
        }
    }
}

//! Connections between the host and the guest's own loopback.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result};
use belljar_protocol::{Id, ListenAddress, Open};
use socket2::Socket;

use crate::host;

/// `localhost` in both families, since a server may have bound either.
fn loopback(port: u16) -> [SocketAddr; 2] {
    [
        (Ipv4Addr::LOCALHOST, port).into(),
        (Ipv6Addr::LOCALHOST, port).into(),
    ]
}

/// Joins `stream` to a server in the guest.
pub fn connect(port: u16, stream: Id) -> Result<()> {
    let server = TcpStream::connect(loopback(port).as_slice())
        .with_context(|| format!("connect to port {port}"))?;
    server.set_nodelay(true)?;
    let stream = host::open(&Open::Stream(stream))?;
    Ok(crate::spawn(move || host::relay(&server.into(), &stream))?)
}

/// Listens at `address` on the host's behalf.
pub fn listen(id: Id, address: &ListenAddress) -> Result<()> {
    let pass = |listener: Socket| super::pass_to_host(listener, move |_| Some(Open::Accepted(id)));
    match address {
        ListenAddress::Port(port) => loopback(*port).into_iter().try_for_each(|address| {
            pass(
                TcpListener::bind(address)
                    .with_context(|| format!("listen on {address}"))?
                    .into(),
            )
        }),
        ListenAddress::Socket(path) => {
            if path == belljar_protocol::desktop::SOCKET {
                crate::desktop::install()?;
            }
            let listener = UnixListener::bind(path).with_context(|| format!("listen on {path}"))?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
            pass(listener.into())
        }
    }
}

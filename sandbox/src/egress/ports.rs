//! Publishes ports of the guest on the host's loopback.

use std::net::Ipv4Addr;
use std::str::FromStr;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::guest::Guest;
use crate::{Error, Result};

/// Further clients of one port wait in its backlog.
const MOST_CONNECTIONS: usize = 128;
const BACKLOG: u32 = 1024;

/// A port of the guest, and where it is on the host: `[HOST_PORT:]GUEST_PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    /// The port on the host's loopback. Zero asks for any that is free.
    pub host: u16,
    /// The port in the guest.
    pub guest: u16,
}

impl FromStr for Publish {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, guest) = text.split_once(':').unwrap_or((text, text));
        match (host.parse(), guest.parse()) {
            (Ok(host), Ok(guest @ 1..)) => Ok(Self { host, guest }),
            _ => Err(Error::BadPorts(text.into())),
        }
    }
}

/// A port on the host that nothing serves yet.
pub(super) struct Bound {
    listener: TcpListener,
    ports: Publish,
}

impl Bound {
    pub fn new(ports: Publish) -> Result<Self> {
        let bind = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind((Ipv4Addr::LOCALHOST, ports.host).into())?;
            let host = socket.local_addr()?.port();
            Ok(Self {
                listener: socket.listen(BACKLOG)?,
                ports: Publish { host, ..ports },
            })
        };
        bind().map_err(|cause| Error::Publish { ports, cause })
    }
}

/// The ports that are published. They close with it.
#[derive(Default)]
pub(super) struct Ports {
    guest: OnceLock<Guest>,
    listeners: Mutex<JoinSet<()>>,
}

impl Ports {
    pub fn attach(&self, guest: &Guest) {
        self.guest.get_or_init(|| guest.clone());
    }

    /// Publishes one more port of a guest that runs.
    pub fn add(&self, ports: Publish) -> Result<Publish> {
        let guest = self
            .guest
            .get()
            .ok_or_else(|| Error::Refused("the guest is still starting".into()))?;
        Ok(self.serve(Bound::new(ports)?, guest.clone()))
    }

    pub fn serve(&self, bound: Bound, guest: Guest) -> Publish {
        let ports = bound.ports;
        self.listeners
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .spawn(accept(bound, guest));
        ports
    }
}

async fn accept(Bound { listener, ports }: Bound, guest: Guest) {
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if open.len() < MOST_CONNECTIONS => match accepted {
                Ok((client, _)) => drop(open.spawn(carry(client, guest.clone(), ports.guest))),
                // Out of descriptors, for now.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            Some(_) = open.join_next() => {}
            _ = guest.ended() => return,
        }
    }
}

/// A failure, such as a server that is not listening yet, reaches the client as a close.
async fn carry(mut client: tokio::net::TcpStream, guest: Guest, port: u16) -> Option<()> {
    client.set_nodelay(true).ok()?;
    let mut server = guest.connect(port).await.ok()?;
    tokio::io::copy_bidirectional(&mut client, &mut server)
        .await
        .ok()
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_port_stands_for_both_and_an_address_is_refused() {
        let read = |text: &str| {
            text.parse()
                .ok()
                .map(|Publish { host, guest }| (host, guest))
        };
        assert_eq!(read("3000"), Some((3000, 3000)));
        assert_eq!(read("0:3000"), Some((0, 3000)));
        for text in ["", "0", "80:0", "70000", "0.0.0.0:80:80", "80/udp", ":80"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}

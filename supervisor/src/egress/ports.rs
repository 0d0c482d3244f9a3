//! Publishes ports of the guest on the host's loopback.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tracing::{Instrument, debug, info, warn};

use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::spec::Publish;

/// How many connections of one port are forwarded at once. Further clients wait in the backlog.
const MAX_CONNECTIONS: usize = 128;
const BACKLOG: u32 = 1024;
/// How many free IPv4 ports to try, for one that is free on IPv6 too.
const MAX_PORT_TRIES: usize = 16;
/// How long to wait after `accept` has failed, which it does when descriptors run out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A port on the host that listens, but is not connected to a guest yet.
pub(super) struct BoundPort {
    ipv4: TcpListener,
    /// `None` on a host without IPv6.
    ipv6: Option<TcpListener>,
    ports: Publish,
}

impl BoundPort {
    /// Listens on the port `ports.host` of 127.0.0.1 and ::1, or on any free port if that is 0.
    /// Fails if either is in use, since `localhost` would then lead to another server.
    pub fn new(ports: Publish) -> Result<Self> {
        let mut bound = Self::bind(ports);
        for _ in 1..MAX_PORT_TRIES {
            let is_taken = matches!(&bound, Err(error) if error.kind() == io::ErrorKind::AddrInUse);
            if is_taken && ports.host == 0 {
                bound = Self::bind(ports);
            }
        }
        bound.map_err(|cause| Error::Publish {
            host: ports.host,
            guest: ports.guest,
            cause,
        })
    }

    fn bind(ports: Publish) -> io::Result<Self> {
        let listen = |socket: io::Result<TcpSocket>, address: SocketAddr| {
            let socket = socket?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let ipv4 = listen(
            TcpSocket::new_v4(),
            (Ipv4Addr::LOCALHOST, ports.host).into(),
        )?;
        let host = ipv4.local_addr()?.port();
        let ipv6 = match listen(TcpSocket::new_v6(), (Ipv6Addr::LOCALHOST, host).into()) {
            Ok(listener) => Some(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            Err(error) => {
                debug!(%error, "publishing a port on IPv4 only");
                None
            }
        };
        let ports = Publish { host, ..ports };
        Ok(Self { ipv4, ipv6, ports })
    }

    /// Waits for a client on either address. Safe to cancel.
    async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let Some(ipv6) = &self.ipv6 else {
            return self.ipv4.accept().await;
        };
        tokio::select! {
            accepted = self.ipv4.accept() => accepted,
            accepted = ipv6.accept() => accepted,
        }
    }
}

/// The published ports of one sandbox. Dropping this closes them.
#[derive(Default)]
pub(super) struct PublishedPorts(Mutex<JoinSet<()>>);

impl PublishedPorts {
    /// Spawns a task that forwards the connections of `bound` to `guest`, and returns the port
    /// numbers.
    pub fn serve(&self, bound: BoundPort, guest: Guest) -> Publish {
        let ports = bound.ports;
        info!(host = ports.host, guest = ports.guest, "published a port");
        let mut listeners = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        listeners.spawn(accept_connections(bound, guest).in_current_span());
        ports
    }
}

/// Forwards each connection on the host to the guest, until the guest ends.
async fn accept_connections(bound: BoundPort, guest: Guest) {
    let ports = bound.ports;
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = bound.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((client, _)) => {
                    let task = forward(client, guest.clone(), ports.guest);
                    connections.spawn(task.in_current_span());
                }
                Err(error) => {
                    warn!(%error, port = ports.host, "cannot accept a connection; retrying");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            },
            Some(ended) = connections.join_next() => {
                // The client sees a failure, such as a server that does not listen yet, as a close.
                if let Ok(Err(error)) = ended {
                    let error = error.with_causes();
                    debug!(error, port = ports.guest, "a connection to a published port failed");
                }
            }
            _ = guest.ended() => return,
        }
    }
}

/// Copies bytes between `client` and the guest's `port`, in both directions.
async fn forward(mut client: TcpStream, guest: Guest, port: u16) -> Result<()> {
    const ACTION: &str = "forward a connection";
    client.set_nodelay(true).map_err(Error::io(ACTION))?;
    let mut server = guest.connect(port).await?;
    let copied = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    copied.map(drop).map_err(Error::io(ACTION))
}

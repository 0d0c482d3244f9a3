//! Matches what the guest sends with what the host is waiting for, and drops the rest.
//!
//! The guest agent (PID 1 in the guest) opens one control connection, which carries the host's
//! calls and its answers. It opens a further connection for each stream of bytes.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belljar_protocol::{Answer, Id, Open, Outcome, VERSION, frame};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use tracing::trace;

use super::Stream;

/// How long a new connection has to send its [`Open`] message.
const OPEN_TIMEOUT: Duration = Duration::from_secs(120);

/// How many connections can wait for a listener to take them. The guest may already have closed
/// them, so its own limit on open connections does not bound their number.
const MAX_WAITING_CONNECTIONS: usize = 1024;

/// Handles a guest's outbound connection or DNS query, whose bytes travel on the stream.
pub(crate) type EgressHandler = Arc<dyn Fn(Outbound, Stream) + Send + Sync>;

/// What a guest wants from the proxy. The names are the guest's own text.
pub(crate) enum Outbound {
    Connection { host: String, port: u16 },
    Lookup { name: String, record_type: u16 },
}

/// The answers, streams and connections that the host expects from one guest.
///
/// Only the host adds entries, so a guest cannot make the tables grow.
pub(super) struct Exchange {
    expected: Mutex<Expected>,
    egress: EgressHandler,
    /// Has a permit for each connection that may wait for a listener.
    waiting_permits: Semaphore,
}

#[derive(Default)]
struct Expected {
    last_id: u64,
    control: Option<oneshot::Sender<UnixStream>>,
    answers: HashMap<Id, oneshot::Sender<Outcome>>,
    streams: HashMap<Id, oneshot::Sender<Stream>>,
    listeners: HashMap<Id, mpsc::Sender<Stream>>,
}

/// Why a connection from the guest was closed.
#[derive(Debug, thiserror::Error)]
pub(super) enum RouteError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it did not say in time what it is for")]
    Timeout,
    #[error("the guest agent has protocol version {0}, not {VERSION}")]
    WrongVersion(u32),
    #[error("nothing is waiting for it")]
    Unexpected,
    #[error("too many connections are waiting for a listener")]
    TooManyWaiting,
}

impl Exchange {
    /// Returns a new exchange, and a receiver for the guest agent's control connection.
    pub fn new(egress: EgressHandler) -> (Self, oneshot::Receiver<UnixStream>) {
        let (sender, control) = oneshot::channel();
        let exchange = Self {
            expected: Mutex::new(Expected {
                control: Some(sender),
                ..Expected::default()
            }),
            egress,
            waiting_permits: Semaphore::new(MAX_WAITING_CONNECTIONS),
        };
        (exchange, control)
    }

    fn lock_expected(&self) -> MutexGuard<'_, Expected> {
        self.expected.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn next_id(&self) -> Id {
        let mut expected = self.lock_expected();
        expected.last_id += 1;
        Id(expected.last_id)
    }

    /// Returns a new call id, and a receiver for the answer to that call.
    pub fn expect_answer(&self) -> (Id, oneshot::Receiver<Outcome>) {
        let id = self.next_id();
        (id, register(&mut self.lock_expected().answers, id))
    }

    /// Returns a new stream id, and a receiver for the stream that the guest opens with it.
    pub fn expect_stream(&self) -> (Id, oneshot::Receiver<Stream>) {
        let id = self.next_id();
        (id, register(&mut self.lock_expected().streams, id))
    }

    /// Returns a new listener id, and a receiver for the connections that the listener accepts.
    pub fn expect_connections(&self) -> (Id, mpsc::Receiver<Stream>) {
        let id = self.next_id();
        let (sender, receiver) = mpsc::channel(1);
        self.lock_expected().listeners.insert(id, sender);
        (id, receiver)
    }

    /// Reads a new connection's [`Open`] message, and passes the connection to whoever expects it,
    /// or to the proxy if it is outbound. This waits while a listener's queue is full. On failure
    /// the connection is closed.
    pub async fn route(&self, mut socket: UnixStream) -> Result<(), RouteError> {
        let Ok(open) = timeout(OPEN_TIMEOUT, read_message(&mut socket)).await else {
            return Err(RouteError::Timeout);
        };
        match open? {
            Open::Control { version: VERSION } => {
                let sender = self.lock_expected().control.take();
                let sender = sender.ok_or(RouteError::Unexpected)?;
                sender.send(socket).map_err(|_| RouteError::Unexpected)
            }
            Open::Control { version } => Err(RouteError::WrongVersion(version)),
            Open::Stream(id) => {
                let sender = self.lock_expected().streams.remove(&id);
                let sender = sender.ok_or(RouteError::Unexpected)?;
                let sent = sender.send(Stream::new(socket));
                sent.map_err(|_| RouteError::Unexpected)
            }
            Open::Accepted(id) => {
                let listener = self.lock_expected().listeners.get(&id).cloned();
                let listener = listener.ok_or(RouteError::Unexpected)?;
                let Ok(_permit) = self.waiting_permits.try_acquire() else {
                    return Err(RouteError::TooManyWaiting);
                };
                let sent = listener.send(Stream::new(socket)).await;
                sent.map_err(|_| RouteError::Unexpected)
            }
            Open::Egress { host, port } => {
                (self.egress)(Outbound::Connection { host, port }, Stream::new(socket));
                Ok(())
            }
            Open::Lookup { name, record_type } => {
                (self.egress)(Outbound::Lookup { name, record_type }, Stream::new(socket));
                Ok(())
            }
        }
    }

    /// Delivers each answer to its caller until the control connection fails. Returns the error. An
    /// answer that no caller waits for is dropped.
    pub async fn read_answers(&self, mut control: impl AsyncRead + Unpin) -> io::Error {
        loop {
            let Answer { id, outcome } = match read_message(&mut control).await {
                Ok(answer) => answer,
                Err(error) => return error,
            };
            let caller = self.lock_expected().answers.remove(&id);
            let delivered = caller.is_some_and(|caller| caller.send(outcome).is_ok());
            if !delivered {
                trace!(id = id.0, "dropped an answer that no caller is waiting for");
            }
        }
    }
}

/// Adds a channel for `id` to `table`, and returns its receiver. May also remove the entries whose
/// receivers have been dropped.
fn register<T>(table: &mut HashMap<Id, oneshot::Sender<T>>, id: Id) -> oneshot::Receiver<T> {
    // Abandoned entries are removed only before the table would grow, so the amortized cost of an
    // insert stays constant.
    if table.len() == table.capacity() {
        table.retain(|_, sender| !sender.is_closed());
    }
    let (sender, receiver) = oneshot::channel();
    table.insert(id, sender);
    receiver
}

/// Reads one frame and decodes it. Fails if the frame is over the limit for a guest's messages.
async fn read_message<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut header = frame::Header::default();
    reader.read_exact(&mut header).await?;
    let mut body = vec![0; frame::message_length(header, frame::MAX_GUEST_MESSAGE)?];
    reader.read_exact(&mut body).await?;
    frame::decode(&body)
}

#[cfg(test)]
#[path = "exchange_test.rs"]
mod tests;

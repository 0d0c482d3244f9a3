//! Matches what the guest sends with what the host is waiting for, and drops the rest.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belljar_protocol::{Answer, Id, Open, Outcome, VERSION, frame};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::Stream;

/// A connection that has not said what it is for by then is closed.
const OPEN_TIMEOUT: Duration = Duration::from_secs(120);

/// Connections that no listener has taken yet. The guest may have closed them, so its own limit is none.
const MOST_WAITING: usize = 1024;

/// Takes a guest's outbound connection: the host name as the guest gave it, the port, the bytes.
pub(crate) type EgressHandler = Arc<dyn Fn(String, u16, Stream) + Send + Sync>;

/// Everything that the host expects from one guest. Only the host adds to it.
pub(super) struct Exchange {
    expected: Mutex<Expected>,
    egress: EgressHandler,
    waiting: Semaphore,
}

#[derive(Default)]
struct Expected {
    last_id: u64,
    control: Option<oneshot::Sender<UnixStream>>,
    answers: HashMap<Id, oneshot::Sender<Outcome>>,
    streams: HashMap<Id, oneshot::Sender<Stream>>,
    listeners: HashMap<Id, mpsc::Sender<Stream>>,
}

impl Exchange {
    /// A new exchange, and the guest's control connection once it has come.
    pub fn new(egress: EgressHandler) -> (Self, oneshot::Receiver<UnixStream>) {
        let (sender, control) = oneshot::channel();
        let expected = Mutex::new(Expected {
            control: Some(sender),
            ..Expected::default()
        });
        let waiting = Semaphore::new(MOST_WAITING);
        (
            Self {
                expected,
                egress,
                waiting,
            },
            control,
        )
    }

    fn expected(&self) -> MutexGuard<'_, Expected> {
        self.expected.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn next_id(&self) -> Id {
        let mut expected = self.expected();
        expected.last_id += 1;
        Id(expected.last_id)
    }

    pub fn expect_answer(&self) -> (Id, oneshot::Receiver<Outcome>) {
        self.expect(|expected| &mut expected.answers)
    }

    pub fn expect_stream(&self) -> (Id, oneshot::Receiver<Stream>) {
        self.expect(|expected| &mut expected.streams)
    }

    fn expect<T>(
        &self,
        table: fn(&mut Expected) -> &mut HashMap<Id, oneshot::Sender<T>>,
    ) -> (Id, oneshot::Receiver<T>) {
        let (id, (sender, receiver)) = (self.next_id(), oneshot::channel());
        let mut expected = self.expected();
        let table = table(&mut expected);
        // Sweeping only before the table would grow keeps the cost of each entry constant.
        if table.len() == table.capacity() {
            table.retain(|_, sender| !sender.is_closed());
        }
        table.insert(id, sender);
        (id, receiver)
    }

    pub fn expect_connections(&self) -> (Id, mpsc::Receiver<Stream>) {
        let (id, (sender, receiver)) = (self.next_id(), mpsc::channel(1));
        self.expected().listeners.insert(id, sender);
        (id, receiver)
    }

    /// Reads what a new connection is for, and hands it on. One that nobody expects is closed.
    pub async fn admit(&self, mut socket: UnixStream) -> Option<()> {
        match tokio::time::timeout(OPEN_TIMEOUT, read_message(&mut socket))
            .await
            .ok()?
            .ok()?
        {
            Open::Control { version: VERSION } => self.expected().control.take()?.send(socket).ok(),
            Open::Control { .. } => None,
            Open::Stream(id) => self
                .expected()
                .streams
                .remove(&id)?
                .send(Stream::new(socket))
                .ok(),
            Open::Accepted(id) => {
                let listener = self.expected().listeners.get(&id)?.clone();
                let _place = self.waiting.try_acquire().ok()?;
                listener.send(Stream::new(socket)).await.ok()
            }
            Open::Egress { host, port } => {
                (self.egress)(host, port, Stream::new(socket));
                Some(())
            }
        }
    }

    /// Delivers answers until the control connection fails.
    pub async fn take_answers(&self, mut control: impl AsyncRead + Unpin) -> io::Error {
        loop {
            match read_message(&mut control).await {
                Ok(Answer { id, outcome }) => drop(
                    self.expected()
                        .answers
                        .remove(&id)
                        .map(|caller| caller.send(outcome)),
                ),
                Err(error) => return error,
            }
        }
    }
}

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

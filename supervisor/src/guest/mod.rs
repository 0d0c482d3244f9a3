//! The supervisor's link to a running guest: calls to its agent, and streams from it.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod exchange;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod post_mortem;
mod stream;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use belljar_logging::printable;
use belljar_protocol::{Call, Id, ListenAddress, Outcome, Request, frame};
use belljar_vmm::{Event, Machine};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tracing::{Instrument, Span, warn};

pub(crate) use self::exchange::EgressHandler;
use self::exchange::Exchange;
pub use self::stream::Stream;
use crate::error::{Death, Error, Result};
use crate::event::{EventSink, RunEvent};

/// Calls that wait to be written. When a guest stops reading, further callers wait too.
const QUEUED_CALLS: usize = 64;

/// How long a machine whose agent has gone gets to end by itself, and so to say why.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// A handle on one guest. Every call fails once the guest has ended.
#[derive(Clone)]
pub(crate) struct Guest {
    machine: Arc<Machine>,
    exchange: Arc<Exchange>,
    calls: mpsc::Sender<Vec<u8>>,
    /// Why the guest has ended. The first reason stands.
    ended: watch::Sender<Option<Death>>,
}

/// The one handle that kills the machine when it is dropped.
pub(crate) struct OwnedGuest(Guest);

impl Deref for OwnedGuest {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.0
    }
}

impl Drop for OwnedGuest {
    fn drop(&mut self) {
        self.kill("the sandbox has ended");
    }
}

impl Guest {
    /// Waits until the agent in `machine` says that it is ready.
    pub async fn ready(
        machine: Machine,
        egress: EgressHandler,
        events: EventSink,
        limit: Duration,
    ) -> Result<OwnedGuest> {
        let (exchange, control) = Exchange::new(egress);
        let (calls, queued) = mpsc::channel(QUEUED_CALLS);
        let (machine, exchange) = (Arc::new(machine), Arc::new(exchange));
        let guest = OwnedGuest(Self {
            machine,
            exchange,
            calls,
            ended: watch::Sender::new(None),
        });

        let watched = guest.clone();
        let runtime = Handle::current();
        let span = Span::current();
        std::thread::Builder::new()
            .name("machine-events".into())
            .spawn(move || span.in_scope(|| watched.take_events(&runtime, &events)))
            .map_err(Error::io("start a thread"))?;
        let control = guest
            .within(limit, "become ready", guest.receive(control))
            .await;
        if control.is_err() {
            // Another machine may want the disk.
            guest.wait_for_exit().await;
        }
        tokio::spawn(guest.clone().converse(control?, queued).in_current_span());
        Ok(guest)
    }

    fn take_events(&self, runtime: &Handle, events: &EventSink) {
        while let Ok(Some(event)) = self.machine.next_event() {
            match event {
                Event::Connection(socket) => {
                    let exchange = Arc::clone(&self.exchange);
                    let admit = async move {
                        socket.set_nonblocking(true).ok()?;
                        exchange.admit(UnixStream::from_std(socket).ok()?).await
                    };
                    runtime.spawn(admit.in_current_span());
                }
                Event::DiskFull => {
                    warn!("the state directory's disk is full, so the guest is paused");
                    events.send(RunEvent::DiskFull);
                }
                Event::DiskFreed => events.send(RunEvent::DiskFreed),
            }
        }
        let exit = self.machine.wait();
        self.kill_and_diagnose(&format!("the guest ended unexpectedly ({exit})"));
    }

    async fn converse(self, mut control: UnixStream, mut queued: mpsc::Receiver<Vec<u8>>) {
        let (answers, mut calls) = control.split();
        let write_calls = async {
            while let Some(call) = queued.recv().await
                && calls.write_all(&call).await.is_ok()
            {}
            // Answers that are on their way still count.
            self.ended().await
        };
        tokio::select! {
            _ = write_calls => {}
            error = self.exchange.take_answers(BufReader::new(answers)) => {
                let _ = timeout(LAST_WORDS, self.ended()).await;
                self.kill_and_diagnose(&format!("the guest's agent broke off ({error})"));
            }
        }
    }

    /// Kills the machine. Calls fail with `reason` from now on, unless it had ended already.
    pub fn kill(&self, reason: &str) {
        self.kill_with(Death::ended(reason));
    }

    /// Kills the machine, and looks in the guest's console for the cause of `what` happened.
    fn kill_and_diagnose(&self, what: &str) {
        if self.ended.borrow().is_none() {
            warn!("{what}");
        }
        self.kill_with(post_mortem::explain(what, &self.machine.console()));
    }

    fn kill_with(&self, death: Death) {
        self.ended.send_modify(|ended| {
            ended.get_or_insert(death);
        });
        self.machine.kill();
    }

    /// Waits until the guest has ended, and says why it did.
    pub async fn ended(&self) -> Error {
        let mut ended = self.ended.subscribe();
        let reason = ended
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|reason| reason.clone());
        Error::Died(reason.unwrap_or_else(|| Death::ended("the sandbox has ended")))
    }

    /// Waits until the machine's processes have gone, and so can write nothing more.
    pub async fn wait_for_exit(&self) {
        let machine = Arc::clone(&self.machine);
        let _ = tokio::task::spawn_blocking(move || machine.wait()).await;
    }

    /// A fresh id, for a process.
    pub fn next_id(&self) -> Id {
        self.exchange.next_id()
    }

    /// Asks for `request`, and returns any outcome but a failure.
    pub async fn call(&self, request: Request) -> Result<Outcome> {
        let (id, answer) = self.exchange.expect_answer();
        let call = frame::encode(&Call { id, request }).map_err(Error::io("encode a request"))?;
        if call.len() > frame::MAX_HOST_MESSAGE {
            let limit = frame::MAX_HOST_MESSAGE;
            return Err(Error::CommandTooLarge { limit });
        }
        // The queue closes only when the guest has ended, which `receive` then reports.
        let _ = self.calls.send(call).await;
        match self.receive(answer).await? {
            Outcome::Failed(reason) => Err(Error::Guest(printable(reason))),
            outcome => Ok(outcome),
        }
    }

    /// As [`call`](Self::call), but asks again while the guest refuses, as it does when it is out of
    /// memory or threads.
    pub async fn call_with_retry(&self, request: impl Fn() -> Request) -> Result<Outcome> {
        loop {
            match self.call(request()).await {
                Err(Error::Guest(_)) => tokio::time::sleep(Duration::from_secs(1)).await,
                answer => return answer,
            }
        }
    }

    /// As [`call`](Self::call), but kills a guest that takes longer than `limit` to do `what`.
    pub async fn call_with_timeout(
        &self,
        limit: Duration,
        what: &str,
        request: Request,
    ) -> Result<Outcome> {
        self.within(limit, what, self.call(request)).await
    }

    async fn within<T>(
        &self,
        limit: Duration,
        what: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if let Ok(result) = timeout(limit, work).await {
            return result;
        }
        self.kill_and_diagnose(&format!(
            "the guest did not {what} within {} s",
            limit.as_secs()
        ));
        Err(self.ended().await)
    }

    /// An id to name in a request, and the stream that the agent will open for it.
    pub fn expect_stream(&self) -> (Id, impl Future<Output = Result<Stream>>) {
        let (id, stream) = self.exchange.expect_stream();
        (id, self.receive(stream))
    }

    /// Connects to a port on the guest's loopback.
    pub async fn connect(&self, port: u16) -> Result<Stream> {
        let (id, stream) = self.expect_stream();
        self.call(Request::Connect { port, stream: id }).await?;
        stream.await
    }

    /// Listens in the guest. Its root user can open such connections at will, whatever the address.
    pub async fn listen(&self, address: ListenAddress) -> Result<mpsc::Receiver<Stream>> {
        let (id, connections) = self.exchange.expect_connections();
        self.call(Request::Listen(id, address)).await?;
        Ok(connections)
    }

    async fn receive<T>(&self, expected: oneshot::Receiver<T>) -> Result<T> {
        tokio::select! {
            biased;
            Ok(value) = expected => Ok(value),
            error = self.ended() => Err(error),
        }
    }
}

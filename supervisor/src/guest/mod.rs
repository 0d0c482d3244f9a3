//! The supervisor's link to a running guest: calls to the guest agent, and streams from the guest.
//!
//! The guest agent is PID 1 in the guest. "The machine" is the VM with the host processes that run
//! it. Calls and their answers travel on one connection, the control connection.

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
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use belljar_logging::printable;
use belljar_protocol::{Call, Id, ListenAddress, Outcome, Request, frame};
use belljar_vmm::{Event, Machine};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tracing::{Instrument, Span, debug, info, warn};

use self::exchange::Exchange;
pub(crate) use self::exchange::{EgressHandler, Outbound};
pub use self::stream::Stream;
use crate::error::{Death, Error, Result};
use crate::event::{EventSink, RunEvent};

/// How many calls can wait to be written. When a guest stops reading, further callers wait too.
const MAX_QUEUED_CALLS: usize = 64;

/// How long a machine has to exit by itself after the control connection has failed. Its exit
/// status and its console explain more than the connection's error does.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How long to wait before repeating a request that the guest agent refused.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The reason that calls fail with after an orderly end.
pub(crate) const SANDBOX_ENDED: &str = "the sandbox has ended";

/// A handle on one guest. Every call fails once the guest has ended.
#[derive(Clone)]
pub(crate) struct Guest {
    machine: Arc<Machine>,
    exchange: Arc<Exchange>,
    /// The queue of encoded calls for the control connection.
    calls: mpsc::Sender<Vec<u8>>,
    /// Why the guest has ended. Only the first reason is kept.
    ended: watch::Sender<Option<Death>>,
    /// Whether the guest has been asked to power off, so that its exit is expected.
    powering_off: Arc<AtomicBool>,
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
        self.kill(SANDBOX_ENDED);
    }
}

impl Guest {
    /// Waits up to `limit` for the guest agent in `machine` to open the control connection. Starts
    /// a thread for the machine's events, and a task for that connection.
    ///
    /// At the limit, the machine is killed. After that or the guest's death, the machine's
    /// processes have exited and their output has been logged.
    pub async fn wait_until_ready(
        machine: Machine,
        egress: EgressHandler,
        events: EventSink,
        limit: Duration,
    ) -> Result<OwnedGuest> {
        let (exchange, control) = Exchange::new(egress);
        let (calls, queued_calls) = mpsc::channel(MAX_QUEUED_CALLS);
        let guest = OwnedGuest(Self {
            machine: Arc::new(machine),
            exchange: Arc::new(exchange),
            calls,
            ended: watch::Sender::new(None),
            powering_off: Arc::default(),
        });

        let thread_guest = guest.clone();
        let runtime = Handle::current();
        let span = Span::current();
        std::thread::Builder::new()
            .name("machine-events".into())
            .spawn(move || span.in_scope(|| thread_guest.handle_machine_events(&runtime, &events)))
            .map_err(Error::io("start a thread"))?;

        let connected = guest.wait_for(control);
        match guest
            .kill_on_timeout(limit, "become ready", connected)
            .await
        {
            Ok(control) => {
                let task = guest.clone().run_control_connection(control, queued_calls);
                tokio::spawn(task.in_current_span());
                Ok(guest)
            }
            Err(error) => {
                // A retry needs the disk, and the log of a failed start needs the last output.
                guest.wait_for_exit().await;
                Err(error)
            }
        }
    }

    /// Handles the machine's events until it exits, and then marks the guest as ended. This blocks.
    fn handle_machine_events(&self, runtime: &Handle, events: &EventSink) {
        loop {
            match self.machine.next_event() {
                Ok(Some(Event::Connection(socket))) => {
                    let task = accept_connection(Arc::clone(&self.exchange), socket);
                    runtime.spawn(task.in_current_span());
                }
                Ok(Some(Event::DiskFull)) => {
                    warn!("the state directory's disk is full, so the guest is paused");
                    events.send(RunEvent::DiskFull);
                }
                Ok(Some(Event::DiskFreed)) => {
                    info!("the state directory's disk has room again, so the guest continues");
                    events.send(RunEvent::DiskFreed);
                }
                Ok(None) => break,
                Err(error) => {
                    warn!(%error, "cannot read the machine's events");
                    break;
                }
            }
        }

        let exit = self.machine.wait();
        if self.powering_off.load(Relaxed) {
            self.kill(SANDBOX_ENDED);
        } else {
            self.kill_and_diagnose(&format!("the guest ended unexpectedly ({exit})"));
        }
    }

    /// Writes calls and reads answers until the guest ends. Kills the guest if reading fails.
    async fn run_control_connection(
        self,
        mut control: UnixStream,
        mut queued_calls: mpsc::Receiver<Vec<u8>>,
    ) {
        let (reader, mut writer) = control.split();
        let write_calls = async {
            while let Some(call) = queued_calls.recv().await {
                if let Err(error) = writer.write_all(&call).await {
                    debug!(%error, "cannot write to the guest agent");
                    break;
                }
            }
            // Keep the reading side running, because answers may still be on their way.
            self.ended().await
        };
        tokio::select! {
            _ = write_calls => {}
            error = self.exchange.read_answers(BufReader::new(reader)) => {
                debug!(%error, "the guest agent's control connection has closed");
                if timeout(EXIT_TIMEOUT, self.ended()).await.is_err() {
                    self.kill_and_diagnose(&format!("the guest agent broke off ({error})"));
                }
            }
        }
    }

    /// Kills the machine. Calls fail with `reason` from now on, unless the guest had ended already.
    pub fn kill(&self, reason: &str) {
        self.kill_with(Death::ended(reason));
    }

    /// Kills the machine, and waits until its processes have exited and their output is logged.
    pub async fn kill_and_wait(&self) {
        self.kill(SANDBOX_ENDED);
        self.wait_for_exit().await;
    }

    /// Kills the machine because of `problem`, and looks for the cause in the guest's console.
    fn kill_and_diagnose(&self, problem: &str) {
        if self.ended.borrow().is_none() {
            warn!("{problem}");
        }
        self.kill_with(post_mortem::explain(problem, &self.machine.console()));
    }

    /// Kills the machine, and records `death` as the reason unless there is one already.
    fn kill_with(&self, death: Death) {
        self.ended.send_modify(|ended| {
            ended.get_or_insert(death);
        });
        self.machine.kill();
    }

    /// Asks the guest to power off, and waits up to `limit` for that. A refusal or a timeout is
    /// only logged, so the guest may still run afterwards.
    pub async fn power_off(&self, limit: Duration) {
        self.powering_off.store(true, Relaxed);
        // A guest that powers off never answers, so the call fails when the machine exits.
        match timeout(limit, self.call(Request::PowerOff)).await {
            Ok(Ok(_) | Err(Error::Died(_))) => {}
            Ok(Err(error)) => warn!(%error, "the guest refused to power off"),
            Err(_) => warn!(?limit, "the guest did not power off in time"),
        }
    }

    /// Waits until the guest has ended, and returns the reason.
    pub async fn ended(&self) -> Error {
        let mut ended = self.ended.subscribe();
        // The wait cannot fail, because `self` holds a sender.
        if let Ok(reason) = ended.wait_for(Option::is_some).await
            && let Some(death) = &*reason
        {
            return Error::Died(death.clone());
        }
        Error::Died(Death::ended(SANDBOX_ENDED))
    }

    /// Waits until the machine's processes have exited. They write to no file after that, and all
    /// their output, with the guest's console, has been logged.
    async fn wait_for_exit(&self) {
        let machine = Arc::clone(&self.machine);
        if let Err(error) = tokio::task::spawn_blocking(move || machine.wait()).await {
            warn!(%error, "cannot wait for the machine's processes");
        }
    }

    /// Returns an unused id, for a process.
    pub fn next_id(&self) -> Id {
        self.exchange.next_id()
    }

    /// Sends `request` to the guest agent and waits for the answer.
    ///
    /// Fails with [`Error::Guest`] if the guest agent refuses, or [`Error::Died`] if the guest
    /// ends. There is no timeout.
    pub async fn call(&self, request: Request) -> Result<Outcome> {
        let (id, answer) = self.exchange.expect_answer();
        let call = frame::encode(&Call { id, request }).map_err(Error::io("encode a request"))?;
        if call.len() > frame::MAX_HOST_MESSAGE {
            let limit = frame::MAX_HOST_MESSAGE;
            return Err(Error::CommandTooLarge { limit });
        }

        // The queue closes only when the guest has ended, which `wait_for` then reports.
        let _ = self.calls.send(call).await;
        match self.wait_for(answer).await? {
            Outcome::Failed(reason) => Err(Error::Guest(printable(reason))),
            outcome => Ok(outcome),
        }
    }

    /// Like [`call`](Self::call), but retries for as long as the guest agent refuses. It refuses
    /// while the guest is out of memory or threads.
    pub async fn call_with_retry(&self, request: impl Fn() -> Request) -> Result<Outcome> {
        loop {
            match self.call(request()).await {
                Err(Error::Guest(reason)) => {
                    debug!(reason, "the guest agent refused a request; retrying");
                    tokio::time::sleep(RETRY_DELAY).await;
                }
                answer => return answer,
            }
        }
    }

    /// Like [`call`](Self::call), but kills the guest if it takes longer than `limit`. The error
    /// then reads "the guest did not `action` within …".
    pub async fn call_with_timeout(
        &self,
        limit: Duration,
        action: &str,
        request: Request,
    ) -> Result<Outcome> {
        self.kill_on_timeout(limit, action, self.call(request))
            .await
    }

    /// Runs `work`, but kills the guest and fails if that takes longer than `limit`.
    async fn kill_on_timeout<T>(
        &self,
        limit: Duration,
        action: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if let Ok(result) = timeout(limit, work).await {
            return result;
        }
        let seconds = limit.as_secs();
        self.kill_and_diagnose(&format!("the guest did not {action} within {seconds} s"));
        Err(self.ended().await)
    }

    /// Returns a new stream id to put in a request, and a future for the stream that the guest
    /// agent opens with that id.
    pub fn expect_stream(&self) -> (Id, impl Future<Output = Result<Stream>>) {
        let (id, stream) = self.exchange.expect_stream();
        (id, self.wait_for(stream))
    }

    /// Connects to a port on the guest's loopback.
    pub async fn connect(&self, port: u16) -> Result<Stream> {
        let (id, stream) = self.expect_stream();
        self.call(Request::Connect { port, stream: id }).await?;
        stream.await
    }

    /// Has the guest agent listen on `address`, and returns the connections that it accepts.
    ///
    /// The guest's root user can fake such connections at will, whatever the address is.
    pub async fn listen(&self, address: ListenAddress) -> Result<mpsc::Receiver<Stream>> {
        let (id, connections) = self.exchange.expect_connections();
        self.call(Request::Listen(id, address)).await?;
        Ok(connections)
    }

    /// Returns a new listener id to put in a request, and the connections that the guest agent opens
    /// with that id.
    pub fn expect_connections(&self) -> (Id, mpsc::Receiver<Stream>) {
        self.exchange.expect_connections()
    }

    /// Waits for a value that the guest is to send. Fails if the guest ends first.
    async fn wait_for<T>(&self, expected: oneshot::Receiver<T>) -> Result<T> {
        tokio::select! {
            biased;
            Ok(value) = expected => Ok(value),
            error = self.ended() => Err(error),
        }
    }
}

/// Passes a connection from the guest to whoever expects it, or else closes it.
async fn accept_connection(exchange: Arc<Exchange>, socket: std::os::unix::net::UnixStream) {
    let route = async {
        socket.set_nonblocking(true)?;
        exchange.route(UnixStream::from_std(socket)?).await
    };
    if let Err(reason) = route.await {
        debug!(%reason, "closed a connection from the guest");
    }
}

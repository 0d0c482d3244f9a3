//! Handles the requests that arrive on a running sandbox's control socket, through which other
//! processes of the same user (clients) manage the sandbox.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::task::JoinSet;
use tracing::{Instrument, debug, info, warn};

use crate::console::{Console, SharedLog};
use crate::control::{Channel, Client, Listener, RemoteExit, Request};
use crate::error::{Error, Result};
use crate::inbox::Inbox;
use crate::name::Name;
use crate::process::{Control, Process, Spawner};
use crate::stop::Interrupter;
use crate::{copy, egress};

/// How long to wait after `accept` has failed, which it does when descriptors run out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The parts of a running sandbox that clients can reach.
#[derive(Clone)]
pub(crate) struct Service {
    pub name: Name,
    /// Set once a detached sandbox's main command runs.
    pub console: Arc<OnceLock<Console>>,
    pub log: SharedLog,
    pub spawner: Spawner,
    pub interrupter: Interrupter,
    pub egress: egress::Controller,
    pub inbox: Inbox,
}

impl Service {
    /// Serves clients until this future is dropped, which also ends their connections.
    pub async fn serve(self, listener: Listener) {
        let mut clients = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok(client) => {
                    clients.spawn(self.clone().serve_client(client).in_current_span());
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    warn!("refused another user's connection to the control socket");
                }
                Err(error) => {
                    warn!(%error, "cannot accept on the control socket; retrying");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
            while clients.try_join_next().is_some() {}
        }
    }

    /// Reads and handles the one request of a connection.
    async fn serve_client(self, client: Client) {
        let result = match client.read_request().await {
            Ok(request) => self.handle_request(request, client.channel).await,
            Err(error) => {
                debug!(code = error.code(), "refused a control request");
                client.channel.reply(Err(error)).await
            }
        };
        if let Err(error) = result {
            debug!(code = error.code(), "a control connection failed");
        }
    }

    /// Carries out `request`, and replies on `channel`. `Exec` and `Attach` last until the process
    /// ends or the client disconnects. A process that `Exec` started then gets `SIGHUP`.
    async fn handle_request(self, request: Request, channel: Channel) -> Result<()> {
        match request {
            Request::Exec(command) => match self.spawner.spawn(command).await {
                Ok(process) => {
                    let handle = process.handle.clone();
                    let served = serve_process(&channel, process, drop).await;
                    handle.signal(libc::SIGHUP);
                    served
                }
                Err(error) => channel.reply(Err(error)).await,
            },
            Request::ExecDetached(command, time_limit) => {
                let started = self.log.spawn_detached(&self.spawner, command, time_limit);
                channel.reply(started.await).await
            }
            Request::Attach => match self.console.get() {
                Some(console) => {
                    let (process, _attached) = console.attach()?;
                    serve_process(&channel, process, |control| console.track_resize(control)).await
                }
                None => channel.reply(Err(Error::NotDetached(self.name))).await,
            },
            Request::Copy(transfer) => copy::serve(&self.spawner, transfer, &channel).await,
            Request::Stop { signal } => {
                info!(signal, "a client asked the sandbox to stop");
                self.interrupter.interrupt(signal);
                channel.reply(Ok(())).await
            }
            Request::RefreshShares => {
                let request = || belljar_protocol::Request::InvalidateCache;
                let refreshed = self.spawner.guest.call_with_retry(request).await;
                channel.reply(refreshed.map(drop)).await
            }
            Request::Egress(call) => self.egress.handle_request(call, channel).await,
            Request::Desktop(call) => self.inbox.handle_call(call, channel).await,
        }
    }
}

/// Gives the client the process's streams, and sends the exit status when the process ends. Until
/// then, or until the client disconnects, forwards the client's signals and window sizes.
/// `on_control` sees each of those first.
async fn serve_process(
    channel: &Channel,
    process: Process,
    on_control: impl Fn(Control),
) -> Result<()> {
    let Process {
        stdin,
        stdout,
        stderr,
        handle,
    } = process;
    channel
        .reply_with_streams([stdin, stdout].into_iter().chain(stderr).collect())
        .await?;
    loop {
        tokio::select! {
            exit = handle.wait() => {
                let exit: RemoteExit = exit.map_err(|error| error.with_causes());
                return channel.send(&exit).await;
            }
            control = channel.receive::<Control>() => {
                let Some(control) = control? else { return Ok(()) };
                on_control(control);
                handle.control(control);
            }
        }
    }
}

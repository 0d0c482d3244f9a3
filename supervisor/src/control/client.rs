//! The client side of the control socket, through which a process manages a sandbox that another
//! process, the supervisor, runs.

use std::io;
use std::time::Duration;

use rustix::net::SocketAddrUnix;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tracing::{Instrument, debug};

use super::channel::{self, Channel};
use super::{Address, FORMAT, Hello, RemoteExit, Request};
use crate::error::{Death, Error, Result};
use crate::process::{Control, ExitResult, Process, ProcessHandle};

const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Connects, sends a request, and returns the channel once the supervisor has replied with success.
/// Fails with the supervisor's error otherwise. Returns `None` if no supervisor is listening. This has
/// no deadline of its own: see [`Peer`](super::Peer).
pub(crate) async fn call(address: &Address, request: Request) -> Result<Option<Channel>> {
    let connect = || {
        let socket = channel::socket()?;
        rustix::net::connect(
            &socket,
            &SocketAddrUnix::new_abstract_name(address.socket.as_bytes())?,
        )?;
        Channel::new(socket)
    };
    let channel = loop {
        match connect() {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
            // The supervisor's backlog is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(RETRY_DELAY).await,
            connected => break connected.map_err(Error::io("use the sandbox's control socket"))?,
        }
    };
    channel
        .send(&Hello {
            format: FORMAT,
            token: address.token,
            request,
        })
        .await?;
    Ok(channel.receive_reply().await?.map(|()| channel))
}

/// Returns the process whose streams the supervisor sends on `channel`. Spawns a task that forwards
/// the handle's signals and resizes, and receives the exit status.
pub(crate) async fn remote_process(channel: Channel) -> Result<Process> {
    let mut streams = channel.receive_streams().await?.into_iter();
    let ended = || Error::Died(Death::ended("the sandbox ended as the command began"));
    let stdin = streams.next().ok_or_else(ended)?;
    let stdout = streams.next().ok_or_else(ended)?;
    let stderr = streams.next();

    let (handle, controls, exit_sender) = ProcessHandle::new();
    tokio::spawn(wait_for_exit(channel, controls, exit_sender).in_current_span());
    Ok(Process {
        stdin,
        stdout,
        stderr,
        handle,
    })
}

/// Waits for the process's exit status, and passes it to `exit_sender`. Meanwhile forwards signals
/// and resizes from `controls` to the supervisor. Returns early once every handle has been dropped.
async fn wait_for_exit(
    channel: Channel,
    mut controls: mpsc::UnboundedReceiver<Control>,
    exit_sender: watch::Sender<Option<ExitResult>>,
) {
    loop {
        tokio::select! {
            exit = channel.receive::<RemoteExit>() => {
                // If nothing is sent here, the handle reports that the sandbox ended first.
                match exit {
                    Ok(Some(exit)) => {
                        exit_sender.send_replace(Some(exit.map_err(Death::ended)));
                    }
                    Ok(None) => debug!("the supervisor disconnected before the process ended"),
                    Err(error) => debug!(%error, "cannot receive a process's exit status"),
                }
                return;
            }
            control = controls.recv() => {
                let Some(control) = control else { return };
                if let Err(error) = channel.send(&control).await {
                    debug!(%error, ?control, "cannot control a process");
                }
            }
        }
    }
}

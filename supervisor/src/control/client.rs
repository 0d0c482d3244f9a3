//! The control socket's client side.

use std::io;

use rustix::net::SocketAddrUnix;

use super::channel::{self, Channel};
use super::{Address, FORMAT, Hello, RemoteExit, Request};
use crate::error::{Death, Error, Result};
use crate::process::{Process, ProcessHandle};

/// Makes a request, and returns the channel once it is granted. `None` means that nobody listens.
pub(crate) async fn call(address: &Address, request: Request) -> Result<Option<Channel>> {
    let connect = || {
        let socket = channel::socket()?;
        rustix::net::connect(
            &socket,
            &SocketAddrUnix::new_abstract_name(address.socket.as_bytes())?,
        )?;
        Channel::new(socket)
    };
    let channel = match connect() {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
        connected => connected.map_err(Error::io("use the sandbox's control socket"))?,
    };
    channel
        .send(&Hello {
            format: FORMAT,
            token: address.token,
            request,
        })
        .await?;
    Ok(channel.verdict().await?.map(|()| channel))
}

/// The process that the supervisor hands over on `channel`.
pub(crate) async fn remote_process(channel: Channel) -> Result<Process> {
    let mut streams = channel.receive_streams().await?.into_iter();
    let (Some(stdin), Some(stdout), stderr) = (streams.next(), streams.next(), streams.next())
    else {
        return Err(Error::Died(Death::ended(
            "the sandbox ended as the command began",
        )));
    };
    let (handle, mut controls, ending) = ProcessHandle::new();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                exit = channel.receive::<RemoteExit>() => {
                    // Without a message, the handle reports that the sandbox ended first.
                    if let Ok(Some(exit)) = exit {
                        ending.send_replace(Some(exit.map_err(Death::ended)));
                    }
                    break;
                }
                control = controls.recv() => match control {
                    Some(control) => drop(channel.send(&control).await),
                    None => break,
                },
            }
        }
    });
    Ok(Process {
        stdin,
        stdout,
        stderr,
        handle,
    })
}

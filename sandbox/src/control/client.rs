//! The control socket's client side.

use std::io;

use rustix::net::SocketAddrUnix;

use super::channel::{self, Channel};
use super::{Address, FORMAT, Hello, Request};
use crate::process::End;
use crate::{Error, Process, ProcessHandle, Result};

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
        return Err(Error::Died("the sandbox ended as the command began".into()));
    };
    let (handle, mut controls, ending) = ProcessHandle::new();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                end = channel.receive::<End>() => break drop(ending.send_replace(end.ok().flatten())),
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

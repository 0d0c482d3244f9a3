//! The control socket's supervisor side.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::net::SocketAddrUnix;
use tokio::net::UnixListener;

use tokio::task::JoinSet;
use uuid::Uuid;

use super::channel::{self, Channel};
use super::{Address, FORMAT, Hello, Request};
use crate::detached::Console;
use crate::process::{Control, End, Spawner};
use crate::{Error, Interrupter, Name, Process, Result, copy, desktop, egress};

const BACKLOG: i32 = 128;

/// A bound control socket. Clients wait on it until it is served.
pub(crate) struct Listener {
    socket: UnixListener,
    token: Uuid,
}

/// What clients can reach.
#[derive(Clone)]
pub(crate) struct Service {
    pub name: Name,
    pub console: Arc<OnceLock<Console>>,
    pub spawner: Spawner,
    pub interrupter: Interrupter,
    pub egress: egress::Controller,
    pub desktop: desktop::Inbox,
}

impl Listener {
    pub fn bind(address: &Address) -> io::Result<Self> {
        let socket = channel::socket()?;
        rustix::net::bind(
            &socket,
            &SocketAddrUnix::new_abstract_name(address.socket.as_bytes())?,
        )?;
        rustix::net::listen(&socket, BACKLOG)?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self {
            socket: UnixListener::from_std(socket.into())?,
            token: address.token,
        })
    }

    async fn accept(&self) -> io::Result<Channel> {
        Channel::new(self.socket.accept().await?.0.into_std()?.into())
    }

    /// Serves clients until it is dropped, which also ends their connections.
    pub async fn serve(self, service: Service) {
        let mut clients = JoinSet::new();
        loop {
            match self.accept().await {
                Ok(channel) => drop(clients.spawn(service.clone().attend(channel, self.token))),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                // Out of descriptors, for now.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
            while clients.try_join_next().is_some() {}
        }
    }
}

/// The request on a new connection, if the client knows the token.
async fn admit(channel: &Channel, token: Uuid) -> Result<Request> {
    let hello = channel
        .receive::<Hello<serde_json::Value>>()
        .await?
        .filter(|hello| hello.token == token);
    let hello = hello.ok_or_else(|| Error::Refused("the control token is wrong".into()))?;
    let request = serde_json::from_value(hello.request)
        .ok()
        .filter(|_| hello.format <= FORMAT);
    request.ok_or_else(|| {
        Error::Refused(
            "an older belljar runs this sandbox, and cannot do that. Restart the sandbox".into(),
        )
    })
}

impl Service {
    async fn attend(self, channel: Channel, token: Uuid) -> Result<()> {
        match admit(&channel, token).await {
            Ok(Request::Exec(command)) => match self.spawner.spawn(command).await {
                Ok(process) => {
                    let handle = process.handle.clone();
                    let served = hand_over(&channel, process, drop).await;
                    handle.signal(libc::SIGHUP);
                    served
                }
                Err(error) => channel.reply(Err(error)).await,
            },
            Ok(Request::Attach) => match self.console.get() {
                Some(console) => {
                    let (process, _attached) = console.attach()?;
                    hand_over(&channel, process, |control| console.observe(control)).await
                }
                None => channel.reply(Err(Error::NotDetached(self.name))).await,
            },
            Ok(Request::Copy(transfer)) => copy::attend(&self.spawner, transfer, &channel).await,
            Ok(Request::Stop { signal }) => {
                self.interrupter.interrupt(signal);
                channel.reply(Ok(())).await
            }
            Ok(Request::Egress(request)) => self.egress.attend(request, channel).await,
            Ok(Request::Desktop(call)) => self.desktop.attend(call, channel).await,
            Err(error) => channel.reply(Err(error)).await,
        }
    }
}

/// Gives the client the process's streams, and passes on its controls until one of them has gone.
async fn hand_over(channel: &Channel, process: Process, observe: impl Fn(Control)) -> Result<()> {
    let Process {
        stdin,
        stdout,
        stderr,
        handle,
    } = process;
    channel
        .grant_streams([stdin, stdout].into_iter().chain(stderr).collect())
        .await?;
    loop {
        tokio::select! {
            end = handle.wait() => return channel.send::<End>(&end.map_err(|error| error.with_causes())).await,
            control = channel.receive::<Control>() => {
                let Some(control) = control? else { return Ok(()) };
                observe(control);
                handle.control(control);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::call;

    async fn admitted(listening: &Address, calling: &Address) -> Result<()> {
        let listener = Listener::bind(listening).unwrap();
        let server = async {
            let channel = listener.accept().await.unwrap();
            channel
                .reply(admit(&channel, listening.token).await.map(drop))
                .await
                .unwrap();
        };
        tokio::join!(server, call(calling, Request::Stop { signal: 15 }))
            .1
            .map(drop)
    }

    #[tokio::test]
    async fn only_a_client_that_has_read_the_record_is_admitted() {
        let address = Address::random();
        admitted(&address, &address).await.unwrap();
        let guessed = Address {
            token: Uuid::new_v4(),
            ..address.clone()
        };
        assert!(
            admitted(&address, &guessed)
                .await
                .unwrap_err()
                .to_string()
                .contains("token")
        );
    }
}

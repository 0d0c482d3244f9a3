//! Accepts connections to the control socket, through which other processes manage a running
//! sandbox. Each client must send the random token that is stored in the sandbox's private
//! directory.

use std::io;

use rustix::net::SocketAddrUnix;
use tokio::net::UnixListener;
use uuid::Uuid;

use super::channel::{self, Channel};
use super::{Address, FORMAT, Hello, Request};
use crate::error::{Error, Result};

const BACKLOG: i32 = 128;

/// A bound control socket. Clients wait in its backlog until the sandbox has started.
pub(crate) struct Listener {
    socket: UnixListener,
    token: Uuid,
}

/// A connection from a process of the same user, which has not shown its token yet.
pub(crate) struct Client {
    pub channel: Channel,
    expected_token: Uuid,
}

impl Listener {
    pub fn bind(address: &Address) -> io::Result<Self> {
        let socket = channel::socket()?;
        rustix::net::bind(
            &socket,
            &SocketAddrUnix::new_abstract_name(address.socket.as_bytes())?,
        )?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(Self {
            socket: UnixListener::from_std(socket.into())?,
            token: address.token,
        })
    }

    /// Waits for a client. Fails with `PermissionDenied` for a process of another user.
    pub async fn accept(&self) -> io::Result<Client> {
        let (stream, _) = self.socket.accept().await?;
        Ok(Client {
            channel: Channel::new(stream.into_std()?.into())?,
            expected_token: self.token,
        })
    }
}

impl Client {
    /// Reads the client's request. Fails if the token is wrong, the request is from a newer
    /// version of the protocol, or the client has gone.
    pub async fn read_request(&self) -> Result<Request> {
        let hello = match self.channel.receive::<Hello<serde_json::Value>>().await? {
            Some(hello) if hello.token == self.expected_token => hello,
            _ => return Err(Error::WrongControlToken),
        };
        // A client that gave up on a stopped supervisor has told its user that the request failed.
        if self.channel.is_disconnected() {
            return Err(Error::io("answer a client")(io::ErrorKind::BrokenPipe));
        }
        if hello.format > FORMAT {
            return Err(Error::OlderSupervisor);
        }
        // A request that does not parse is of a kind that was added after this supervisor was
        // built.
        serde_json::from_value(hello.request).map_err(|_| Error::OlderSupervisor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::call;

    async fn try_call(listening: &Address, calling: &Address) -> Result<()> {
        let listener = Listener::bind(listening).unwrap();
        let server = async {
            let client = listener.accept().await.unwrap();
            let result = client.read_request().await.map(drop);
            client.channel.reply(result).await.unwrap();
        };
        let ((), called) = tokio::join!(server, call(calling, Request::Stop { signal: 15 }));
        called.map(drop)
    }

    #[tokio::test]
    async fn client_needs_the_token() {
        let address = Address::random();
        try_call(&address, &address).await.unwrap();
        let guessed = Address {
            token: Uuid::new_v4(),
            ..address.clone()
        };
        let error = try_call(&address, &guessed).await.unwrap_err();
        assert!(error.to_string().contains("token"));
        assert_eq!(error.code(), "wrong_control_token");
    }
}

//! One connection to the control socket: JSON messages, a packet each, with descriptors attached.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::WireError;
use crate::error::{Error, Result};
use crate::guest::Stream;

/// Enough for a process's standard streams.
const MOST_FDS: usize = 3;

pub(super) fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// A connection between a supervisor and another process of its user.
#[derive(Debug)]
pub(crate) struct Channel(
    /// A packet socket, of which tokio only reports the readiness.
    UnixStream,
);

impl Channel {
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        if net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "it belongs to another user",
            ));
        }
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self(UnixStream::from_std(socket.into())?))
    }

    /// The supervisor's first message: whether it has done what was asked.
    pub async fn reply(&self, result: Result<()>) -> Result<()> {
        self.send(&result.map_err(WireError::from)).await
    }

    /// The supervisor's next [`reply`](Self::reply), or `None` if it has gone.
    pub async fn verdict(&self) -> Result<Option<()>> {
        Ok(self.receive::<Result<(), WireError>>().await?.transpose()?)
    }

    /// Grants a request, and gives the client these streams.
    pub async fn grant_streams(&self, streams: Vec<Stream>) -> Result<()> {
        self.reply(Ok(())).await?;
        self.send_with(&(), &streams.iter().map(Stream::fd).collect::<Vec<_>>())
            .await
    }

    /// The streams that follow a granted request. There are none if the supervisor has gone.
    pub async fn receive_streams(&self) -> Result<Vec<Stream>> {
        let fds = self
            .receive_with::<()>()
            .await?
            .map(|((), fds)| fds)
            .unwrap_or_default();
        fds.into_iter()
            .map(Stream::from_fd)
            .collect::<io::Result<_>>()
            .map_err(Error::io("take over a stream"))
    }

    pub async fn send<T: Serialize>(&self, message: &T) -> Result<()> {
        self.send_with(message, &[]).await
    }

    async fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let bytes = serde_json::to_vec(message).map_err(Error::io("encode a control message"))?;
        let send = || {
            let socket = &self.0;
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
            let mut rights = SendAncillaryBuffer::new(&mut space);
            if !fds.is_empty() && !rights.push(SendAncillaryMessage::ScmRights(fds)) {
                return Err(io::Error::other("too many descriptors"));
            }
            Ok(net::sendmsg(
                socket,
                &[IoSlice::new(&bytes)],
                &mut rights,
                SendFlags::NOSIGNAL,
            )
            .map(drop)?)
        };
        self.0
            .async_io(Interest::WRITABLE, send)
            .await
            .map_err(Error::io("write to the control socket"))
    }

    /// The next message, or `None` once the other side has gone. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(self.receive_with().await?.map(|(message, _)| message))
    }

    async fn receive_with<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let receive = || {
            let socket = &self.0;
            let (_, length) = net::recv(socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC)?;
            let mut bytes = vec![0; length];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            net::recvmsg(
                socket,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut rights,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            let mut fds = Vec::new();
            for message in rights.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    fds.extend(received);
                }
            }
            Ok((bytes, fds))
        };
        match self.0.async_io(Interest::READABLE, receive).await {
            Ok((bytes, _)) if bytes.is_empty() => Ok(None),
            Ok((bytes, fds)) => Ok(Some((
                serde_json::from_slice(&bytes).map_err(Error::io("read a control message"))?,
                fds,
            ))),
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(None),
            Err(error) => Err(Error::io("read from the control socket")(error)),
        }
    }
}

//! One connection to the control socket: one JSON message per packet, with optional descriptors.
//!
//! Through the control socket, other processes (clients) manage a running sandbox. The supervisor
//! is the process that owns the sandbox and listens on the socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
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
const MAX_FDS: usize = 3;

/// Creates an unconnected, non-blocking `SOCK_SEQPACKET` Unix socket.
pub(super) fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

/// A connection between a supervisor and another process of its user.
#[derive(Debug)]
pub(crate) struct Channel(
    /// This is a packet socket. The stream type is used only to wait for readiness.
    UnixStream,
);

impl Channel {
    /// Wraps a connected socket. Fails with `PermissionDenied` if the peer is another user.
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

    /// Returns whether the peer has disconnected, even if its messages are still unread.
    pub(super) fn is_disconnected(&self) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())).is_ok()
            && fds[0].revents().contains(PollFlags::HUP)
    }

    /// Tells the client whether its request has succeeded. This is the supervisor's first message.
    pub async fn reply(&self, result: Result<()>) -> Result<()> {
        self.send(&result.map_err(WireError::from)).await
    }

    /// Receives the supervisor's next [`reply`](Self::reply), and fails with the error in it, if
    /// there is one. Returns `None` if the supervisor has disconnected.
    pub async fn receive_reply(&self) -> Result<Option<()>> {
        Ok(self.receive::<Result<(), WireError>>().await?.transpose()?)
    }

    /// Replies with success, and then passes the streams' descriptors to the client.
    pub async fn reply_with_streams(&self, streams: Vec<Stream>) -> Result<()> {
        self.reply(Ok(())).await?;
        let fds: Vec<BorrowedFd<'_>> = streams.iter().map(Stream::fd).collect();
        self.send_with_fds(&(), &fds).await
    }

    /// Receives the streams that follow a reply. There are none if the supervisor has disconnected.
    pub async fn receive_streams(&self) -> Result<Vec<Stream>> {
        let Some(((), fds)) = self.receive_with_fds().await? else {
            return Ok(Vec::new());
        };
        fds.into_iter()
            .map(Stream::from_fd)
            .collect::<io::Result<_>>()
            .map_err(Error::io("take over a stream"))
    }

    pub async fn send<T: Serialize>(&self, message: &T) -> Result<()> {
        self.send_with_fds(message, &[]).await
    }

    async fn send_with_fds(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let bytes = serde_json::to_vec(message).map_err(Error::io("encode a control message"))?;
        let send = || {
            let socket = &self.0;
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
            let mut rights = SendAncillaryBuffer::new(&mut space);
            if !fds.is_empty() && !rights.push(SendAncillaryMessage::ScmRights(fds)) {
                return Err(io::Error::other("too many descriptors"));
            }
            let packet = [IoSlice::new(&bytes)];
            net::sendmsg(socket, &packet, &mut rights, SendFlags::NOSIGNAL)?;
            Ok(())
        };
        self.0
            .async_io(Interest::WRITABLE, send)
            .await
            .map_err(Error::io("write to the control socket"))
    }

    /// Receives the next message, or `None` once the peer has disconnected. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(self.receive_with_fds().await?.map(|(message, _)| message))
    }

    /// Receives one packet with its descriptors, or `None` once the peer has disconnected.
    async fn receive_with_fds<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let receive = || {
            let socket = &self.0;
            // With `TRUNC`, this returns the length of the whole packet.
            let (_, length) = net::recv(socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC)?;
            let mut bytes = vec![0; length];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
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
            Ok((bytes, fds)) => {
                let message =
                    serde_json::from_slice(&bytes).map_err(Error::io("read a control message"))?;
                Ok(Some((message, fds)))
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(None),
            Err(error) => Err(Error::io("read from the control socket")(error)),
        }
    }
}

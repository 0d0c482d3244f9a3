//! A byte stream to or from the guest, in the protocol's frames.
//!
//! A frame is a header with a length, and then that many bytes. A special header marks the end of
//! the stream, so that an orderly end differs from a broken connection.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use belljar_protocol::frame::{self, Header};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;

const HEADER_BYTES: usize = size_of::<Header>();
const MAX_FRAME_BYTES: usize = 64 << 10;

/// A stream of bytes between the host and the guest, with its own flow control.
///
/// `shutdown` closes only the direction from the host to the guest. Dropping the stream aborts both
/// directions. Nothing is buffered, so a guest cannot use up the host's memory with a huge frame.
#[derive(Debug)]
pub struct Stream {
    socket: UnixStream,
    incoming: Frame,
    outgoing: Frame,
}

/// The progress of the current frame in one direction.
#[derive(Debug, Default)]
struct Frame {
    header: Header,
    /// How many bytes of the header have been transferred.
    header_done: usize,
    /// How many bytes of the body have been transferred.
    body_done: usize,
}

impl Frame {
    /// Returns the part of the header that has not been transferred yet.
    fn header_left(&mut self) -> &mut [u8] {
        self.header.get_mut(self.header_done..).unwrap_or_default()
    }

    /// Returns how many bytes of the body have not been transferred yet.
    fn body_left(&self) -> usize {
        frame::length(self.header).saturating_sub(self.body_done)
    }

    /// Returns whether this is the end-of-stream marker, and all of it has been transferred.
    fn is_end(&self) -> bool {
        self.header_done == HEADER_BYTES && self.header == frame::END
    }

    /// Counts transferred bytes, and begins the next frame once this one is complete.
    fn advance(&mut self, header: usize, body: usize) {
        self.header_done += header;
        self.body_done += body;
        if body > 0 && self.body_left() == 0 {
            *self = Self::default();
        }
    }
}

impl Stream {
    pub(crate) fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            incoming: Frame::default(),
            outgoing: Frame::default(),
        }
    }

    /// Wraps the descriptor of a stream that nothing has read from or written to yet.
    pub(crate) fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        let socket = std::os::unix::net::UnixStream::from(fd);
        socket.set_nonblocking(true)?;
        Ok(Self::new(UnixStream::from_std(socket)?))
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Reads at least one byte. The socket must not close before the end-of-stream marker, so an end of
/// file is an error.
fn poll_read_some(
    socket: &mut UnixStream,
    cx: &mut Context<'_>,
    into: &mut [u8],
) -> Poll<io::Result<usize>> {
    let mut buffer = ReadBuf::new(into);
    ready!(Pin::new(socket).poll_read(cx, &mut buffer))?;
    Poll::Ready(match buffer.filled().len() {
        0 => Err(io::ErrorKind::ConnectionReset.into()),
        length => Ok(length),
    })
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            socket, incoming, ..
        } = self.get_mut();
        while incoming.header_done < HEADER_BYTES {
            let length = ready!(poll_read_some(socket, cx, incoming.header_left()))?;
            incoming.advance(length, 0);
        }
        let wanted = incoming.body_left().min(buffer.remaining());
        if wanted > 0 {
            let length = ready!(poll_read_some(
                socket,
                cx,
                buffer.initialize_unfilled_to(wanted)
            ))?;
            buffer.advance(length);
            incoming.advance(0, length);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self {
            socket, outgoing, ..
        } = self.get_mut();
        if outgoing.is_end() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if data.is_empty() {
            return Poll::Ready(Ok(0));
        }
        // After a short write, later writes fill the rest of the frame that was announced.
        if outgoing.header_done == 0 {
            outgoing.header = frame::header(data.len().min(MAX_FRAME_BYTES))?;
        }
        let body = data.get(..outgoing.body_left()).unwrap_or(data);
        loop {
            let header = outgoing.header_left();
            let header_length = header.len();
            let pieces = [IoSlice::new(header), IoSlice::new(body)];
            let written = ready!(Pin::new(&mut *socket).poll_write_vectored(cx, &pieces))?;
            let body_written = written.saturating_sub(header_length);
            outgoing.advance(written - body_written, body_written);
            if body_written > 0 {
                return Poll::Ready(Ok(body_written));
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self {
            socket, outgoing, ..
        } = self.get_mut();
        if outgoing.header_done == 0 {
            outgoing.header = frame::END;
        } else if outgoing.header != frame::END {
            return Poll::Ready(Err(io::Error::other(
                "the stream was shut down in the middle of a write",
            )));
        }
        while !outgoing.is_end() {
            let written = ready!(Pin::new(&mut *socket).poll_write(cx, outgoing.header_left()))?;
            outgoing.advance(written, 0);
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
#[path = "stream_test.rs"]
mod tests;

//! FUSE over vsock: carries the guest's file system requests where there is no virtio-fs device.
//!
//! A connection carries plain FUSE messages, each of which starts with its own length, and has one
//! request in flight. The guest opens several connections. So the limit on connections also limits
//! the requests, the threads and the memory.
//!
//! A request that may wait for ever, such as one for a file lock, is *deferred* by the server. Its
//! connection gets [`DEFERRED_HEADER`] at once, and is free again. The real reply goes to the one
//! connection on which the guest has sent a request with the opcode [`RECEIVE_DEFERRED`].

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::convert::Infallible;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::io::{pread, pwrite, retry_on_intr};
use tracing::{debug, warn};

use crate::file_server::{
    DeferredReply, FuseReply, FuseRequest, MAX_DEFERRED_REPLIES, MAX_FUSE_MESSAGE_BYTES,
};

/// The host's vsock port for the relay.
pub const FILES_PORT: u32 = 1025;
pub const MAX_CONNECTIONS: usize = 16;

const LENGTH_BYTES: usize = size_of::<u32>();
const REQUEST_HEADER_BYTES: usize = 40;
const REPLY_HEADER_BYTES: usize = 16;
/// An opcode that FUSE does not use.
const RECEIVE_DEFERRED: [u8; 4] = [0; 4];
/// The header of an empty reply to request number 0, which FUSE does not use.
const DEFERRED_HEADER: [u8; REPLY_HEADER_BYTES] = (REPLY_HEADER_BYTES as u128).to_le_bytes();

/// Handles one FUSE request.
pub type Handler =
    dyn Fn(&mut RequestBytes<'_>, &mut ReplyBytes<'_>) -> io::Result<()> + Send + Sync;

/// Serves the guest's connections to [`FILES_PORT`].
pub struct Relay {
    handler: Arc<Handler>,
    /// Each open connection holds a clone, so the reference count counts them.
    connection_count: Arc<()>,
    deferred: Arc<DeferredQueue>,
}

/// A reply, and its clone of [`DeferredQueue::count`].
type QueuedReply = (Vec<u8>, Arc<()>);

/// The deferred replies on their way to the guest.
struct DeferredQueue {
    sender: Sender<QueuedReply>,
    /// The connection that carries the replies takes this.
    receiver: Mutex<Option<Receiver<QueuedReply>>>,
    /// Each deferred request holds a clone until its reply is written, so the reference count
    /// counts them.
    count: Arc<()>,
}

impl DeferredQueue {
    fn new() -> Self {
        let (sender, receiver) = channel();
        Self {
            sender,
            receiver: Mutex::new(Some(receiver)),
            count: Arc::default(),
        }
    }

    /// Returns the function that queues one reply, or `None` if too many are outstanding.
    fn reserve(&self) -> Option<DeferredReply> {
        let slot = self.count.clone();
        if Arc::strong_count(&slot) > MAX_DEFERRED_REPLIES + 1 {
            return None;
        }
        let sender = self.sender.clone();
        Some(Box::new(move |message| {
            if sender.send((message, slot)).is_err() {
                debug!("dropped a deferred reply: its connection has ended");
            }
        }))
    }

    /// Writes the replies to `socket` until that fails. Fails at once for a second connection.
    fn forward_to(&self, mut socket: &UnixStream) -> io::Result<Infallible> {
        let receiver = self.receiver.lock();
        let receiver = receiver.unwrap_or_else(PoisonError::into_inner).take();
        let receiver = receiver.ok_or(ErrorKind::AlreadyExists)?;
        loop {
            let (message, _slot) = receiver.recv().map_err(io::Error::other)?;
            socket.write_all(&message)?;
        }
    }
}

impl Relay {
    pub fn new(handler: Arc<Handler>) -> Self {
        Self {
            handler,
            connection_count: Arc::default(),
            deferred: Arc::new(DeferredQueue::new()),
        }
    }

    /// Starts a thread that handles the requests on `socket` until the connection closes or fails.
    /// Closes the socket instead if too many connections are open, or if the thread cannot start.
    pub fn serve(&mut self, socket: UnixStream) {
        if Arc::strong_count(&self.connection_count) > MAX_CONNECTIONS {
            warn!(
                limit = MAX_CONNECTIONS,
                "refused a file relay connection: too many are open"
            );
            return;
        }

        let handler = self.handler.clone();
        let slot = self.connection_count.clone();
        let deferred = self.deferred.clone();
        let serve = move || {
            // The end of one connection does not affect the others.
            let Err(error) = serve_connection(&*handler, &deferred, &socket);
            debug!(%error, "a file relay connection ended");
            // Free the slot before the socket closes, so that the guest can reconnect at once.
            drop(slot);
        };
        let thread = std::thread::Builder::new().name("files-relay".to_owned());
        if let Err(error) = thread.spawn(serve) {
            warn!(%error, "closed a file relay connection: cannot start its thread");
        }
    }
}

/// Handles one request after another, until the connection closes or fails.
fn serve_connection(
    handler: &Handler,
    deferred: &DeferredQueue,
    mut socket: &UnixStream,
) -> io::Result<Infallible> {
    let mut requests = BufReader::new(socket);
    // A page of these buffers uses memory only after a message has been written to it.
    let mut request = vec![0; MAX_FUSE_MESSAGE_BYTES];
    let mut reply = vec![0; MAX_FUSE_MESSAGE_BYTES];
    loop {
        // The server holds its lock while it reads a request, so a request is buffered whole first.
        let request = read_request(&mut requests, &mut request)?;
        if request.get(LENGTH_BYTES..2 * LENGTH_BYTES) == Some(&RECEIVE_DEFERRED) {
            return deferred.forward_to(socket);
        }
        let mut reply = ReplyBytes::new(&mut reply, deferred);
        handler(&mut RequestBytes(request), &mut reply)?;
        socket.write_all(reply.finished()?)?;
    }
}

/// Reads one whole request into `buffer`. Fails if its length is out of range.
fn read_request<'a>(source: &mut impl Read, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut length = [0; LENGTH_BYTES];
    source.read_exact(&mut length)?;
    let request = buffer
        .get_mut(..u32::from_le_bytes(length) as usize)
        .filter(|request| request.len() >= REQUEST_HEADER_BYTES)
        .ok_or(ErrorKind::InvalidData)?;
    length.chain(source).read_exact(request)?;
    Ok(request)
}

/// The unread part of a request.
pub struct RequestBytes<'a>(&'a [u8]);

impl Read for RequestBytes<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl FuseRequest for RequestBytes<'_> {
    fn write_to_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let data = self.0.get(..len).unwrap_or(self.0);
        let written = retry_on_intr(|| pwrite(file, data, offset))?;
        self.0 = self.0.get(written..).unwrap_or_default();
        Ok(written)
    }
}

/// The buffer for a reply. The header is written last.
pub struct ReplyBytes<'a> {
    buffer: &'a mut [u8],
    deferred: &'a DeferredQueue,
    /// Where the body ends so far.
    end: usize,
    /// The length in the header. It stays 0 for a request that gets no reply, such as `FORGET`.
    len: usize,
}

impl<'a> ReplyBytes<'a> {
    fn new(buffer: &'a mut [u8], deferred: &'a DeferredQueue) -> Self {
        Self {
            buffer,
            deferred,
            end: REPLY_HEADER_BYTES,
            len: 0,
        }
    }

    /// Returns up to `limit` bytes of the buffer, after the body so far.
    fn unused_space(&mut self, limit: usize) -> &mut [u8] {
        let range = self.end..self.end + limit.min(self.capacity());
        self.buffer.get_mut(range).unwrap_or_default()
    }

    /// Returns the whole reply, which is empty if the request gets none. Fails if the length in the
    /// header exceeds the buffer.
    fn finished(&self) -> io::Result<&[u8]> {
        let reply = self.buffer.get(..self.len);
        Ok(reply.ok_or(ErrorKind::InvalidData)?)
    }
}

impl Write for ReplyBytes<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let written = self.unused_space(data.len()).write(data)?;
        self.end += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FuseReply for ReplyBytes<'_> {
    fn capacity(&self) -> usize {
        self.buffer.len().saturating_sub(self.end)
    }

    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let read = retry_on_intr(|| pread(file, self.unused_space(len), offset))?;
        self.end += read;
        Ok(read)
    }

    fn finish(&mut self, header: [u8; REPLY_HEADER_BYTES]) -> io::Result<()> {
        (&mut *self.buffer).write_all(&header)?;
        let [a, b, c, d, ..] = header;
        self.len = u32::from_le_bytes([a, b, c, d]) as usize;
        Ok(())
    }

    fn defer(&mut self) -> Option<DeferredReply> {
        let answer = self.deferred.reserve()?;
        self.finish(DEFERRED_HEADER).ok()?;
        Some(answer)
    }
}

#[cfg(test)]
#[path = "relay_test.rs"]
mod tests;

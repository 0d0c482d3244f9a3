//! FUSE over vsock: carries the guest's file system requests where there is no virtio-fs device.
//!
//! A connection carries bare FUSE messages, each of which starts with its own length, and has one
//! request in flight. The guest opens several, so the cap on connections also caps the requests,
//! the threads and the memory.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use belljar_share::{MAX_REQUEST_BYTES, Reply, Request};
use rustix::io::{pread, pwrite, retry_on_intr};

/// The host's vsock port for the relay.
pub const FILES_PORT: u32 = 1025;
pub const MAX_CONNECTIONS: usize = 16;

const LENGTH_BYTES: usize = size_of::<u32>();
const REQUEST_HEADER_BYTES: usize = 40;
const REPLY_HEADER_BYTES: usize = 16;

/// Answers one FUSE request.
pub type Handler =
    dyn Fn(&mut RequestBytes<'_>, &mut ReplyBytes<'_>) -> io::Result<()> + Send + Sync;

pub struct Relay {
    handler: Arc<Handler>,
    /// Each open connection holds a clone.
    open: Arc<()>,
}

impl Relay {
    pub fn new(handler: Arc<Handler>) -> Self {
        Self {
            handler,
            open: Arc::default(),
        }
    }

    /// Answers the requests on `socket` from a new thread, or closes it if too many are open.
    pub fn serve(&mut self, socket: UnixStream) {
        if Arc::strong_count(&self.open) > MAX_CONNECTIONS {
            return;
        }
        let (handler, place) = (self.handler.clone(), self.open.clone());
        let converse = move || {
            // However this connection ends, the others go on.
            let _ = answer_all(&*handler, &socket);
            // The place is free by the time that the guest sees the end.
            drop(place);
        };
        // Without a thread, the socket closes.
        let _ = std::thread::Builder::new()
            .name("files-relay".to_owned())
            .spawn(converse);
    }
}

fn answer_all(handler: &Handler, mut socket: &UnixStream) -> io::Result<()> {
    let mut requests = BufReader::new(socket);
    // The pages of these take memory only once a message has reached them.
    let (mut request, mut reply) = (vec![0; MAX_REQUEST_BYTES], vec![0; MAX_REQUEST_BYTES]);
    loop {
        // The server holds its lock while it reads a request, so it gets only whole ones.
        let request = read_request(&mut requests, &mut request)?;
        let mut reply = ReplyBytes::new(&mut reply);
        handler(&mut RequestBytes(request), &mut reply)?;
        socket.write_all(reply.finished()?)?;
    }
}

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

/// What is still unread of a request.
pub struct RequestBytes<'a>(&'a [u8]);

impl Read for RequestBytes<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Request for RequestBytes<'_> {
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

/// The room for a reply, whose header is written last.
pub struct ReplyBytes<'a> {
    buffer: &'a mut [u8],
    /// Where the body ends so far.
    end: usize,
    /// The length in the header. It stays 0 for a request that gets no reply, such as `FORGET`.
    len: usize,
}

impl<'a> ReplyBytes<'a> {
    fn new(buffer: &'a mut [u8]) -> Self {
        Self {
            buffer,
            end: REPLY_HEADER_BYTES,
            len: 0,
        }
    }

    fn free(&mut self, most: usize) -> &mut [u8] {
        let range = self.end..self.end + most.min(self.capacity());
        self.buffer.get_mut(range).unwrap_or_default()
    }

    fn finished(&self) -> io::Result<&[u8]> {
        let reply = self.buffer.get(..self.len);
        Ok(reply.ok_or(ErrorKind::InvalidData)?)
    }
}

impl Write for ReplyBytes<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let written = self.free(data.len()).write(data)?;
        self.end += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Reply for ReplyBytes<'_> {
    fn capacity(&self) -> usize {
        self.buffer.len().saturating_sub(self.end)
    }

    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let read = retry_on_intr(|| pread(file, self.free(len), offset))?;
        self.end += read;
        Ok(read)
    }

    fn finish(&mut self, header: [u8; REPLY_HEADER_BYTES]) -> io::Result<()> {
        (&mut *self.buffer).write_all(&header)?;
        let [a, b, c, d, ..] = header;
        self.len = u32::from_le_bytes([a, b, c, d]) as usize;
        Ok(())
    }
}

#[cfg(test)]
#[path = "relay_test.rs"]
mod tests;

//! The traits that a transport implements in order to carry FUSE messages to and from the server.

use std::io;
use std::os::fd::BorrowedFd;

/// The limit on the file data in one request or reply.
pub(crate) const MAX_DATA_BYTES: u32 = 1 << 20;

/// The size limit of a request or reply, including its headers.
pub const MAX_REQUEST_BYTES: usize = MAX_DATA_BYTES as usize + 4096;

/// Sends the whole reply to a [deferred](Reply::defer) request, header included. It must not block.
pub type DeferredReply = Box<dyn FnOnce(Vec<u8>) + Send>;

/// The bytes of one FUSE request, starting with its header.
pub trait Request: io::Read {
    /// Writes up to `len` of the request's next bytes to `file` at `offset`. Returns the number
    /// written.
    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: u64, len: usize)
    -> io::Result<usize>;
}

/// The buffer for one FUSE reply. [`io::Write`] appends to the body, which follows a 16-byte
/// header.
pub trait Reply: io::Write {
    /// Returns how many more bytes fit in the body.
    fn capacity(&self) -> usize;

    /// Appends up to `len` bytes of `file`, starting at `offset`, to the body. Returns the number
    /// appended.
    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize>;

    /// Writes the header, whose first field is the length of the whole reply.
    fn finish(&mut self, header: [u8; 16]) -> io::Result<()>;

    /// Leaves the request open without occupying a thread, and returns the function that answers
    /// it. Returns `None` if the transport has no room for another such request.
    fn defer(&mut self) -> Option<DeferredReply>;
}

//! What the file server needs from whatever carries FUSE messages to it.

use std::io;
use std::os::fd::BorrowedFd;

/// The most file data that one request or reply carries.
pub(crate) const MAX_DATA_BYTES: u32 = 1 << 20;

/// The size that no valid request or reply exceeds, headers included.
pub const MAX_REQUEST_BYTES: usize = MAX_DATA_BYTES as usize + 4096;

/// The bytes of one FUSE request, from its header on.
pub trait Request: io::Read {
    /// Writes up to `len` of the next bytes to `file` at `offset`, and returns how many.
    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: u64, len: usize)
    -> io::Result<usize>;
}

/// The room for one FUSE reply. [`io::Write`] appends to its body, which starts 16 bytes in.
pub trait Reply: io::Write {
    /// How many bytes of body are still free.
    fn capacity(&self) -> usize;

    /// Appends up to `len` bytes of `file`, from `offset`, to the body, and returns how many.
    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize>;

    /// Writes the header, whose first field is the length of the whole reply.
    fn finish(&mut self, header: [u8; 16]) -> io::Result<()>;
}

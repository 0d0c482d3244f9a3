//! The interface to the file server, which the program that uses this crate implements.
//!
//! This crate only carries FUSE messages, over virtio-fs or over the vsock relay. It knows nothing
//! about which directories are shared, or their rules.
//!
//! The server runs in the jailed child process (the "machine process"), so it is set up in two
//! steps: the parent passes a [`FileServerConfig`] to [`launch`](crate::launch), and the machine
//! process passes that to the [`FileServerFactory`] that [`init`](crate::init) was given.

use std::error::Error;
use std::ffi::c_long;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

/// The maximum size of a FUSE request or reply: 1 MiB of data, and a page for the headers. A longer
/// request never reaches the server.
pub const MAX_FUSE_MESSAGE_BYTES: usize = (1 << 20) + 4096;

/// The most requests whose replies can be [deferred](FuseReply::defer) at once. Each keeps an entry
/// of virtio-fs's queue, so some entries must be left for other requests.
pub const MAX_DEFERRED_REPLIES: usize = 480;

/// Sends the whole reply to a deferred request, header included. It never blocks, and any thread
/// may call it.
pub type DeferredReply = Box<dyn FnOnce(Vec<u8>) + Send>;

/// Creates the file server, in the machine process.
///
/// It is called before the process enters its jail. It must not start a thread, because the jail
/// would not apply to that thread.
pub type FileServerFactory =
    fn(FileServerConfig) -> Result<Box<dyn FileServer>, Box<dyn Error + Send + Sync>>;

/// Everything that a [`FileServerFactory`] needs. It reaches the machine process unchanged.
#[derive(Debug, Default)]
pub struct FileServerConfig {
    /// The server's configuration, in a format that only the server knows.
    pub bytes: Vec<u8>,
    /// The descriptors that the server needs. Their order is kept.
    pub fds: Vec<OwnedFd>,
}

impl FileServerConfig {
    /// Returns a copy, with each descriptor duplicated.
    pub fn try_clone(&self) -> io::Result<Self> {
        let fds = self.fds.iter().map(OwnedFd::try_clone);
        Ok(Self {
            bytes: self.bytes.clone(),
            fds: fds.collect::<io::Result<_>>()?,
        })
    }
}

/// Handles the guest's FUSE requests, inside the machine process's jail.
pub trait FileServer: Send + Sync {
    /// Returns the directories that the jail must let the server open.
    fn grants(&self) -> Vec<DirectoryGrant<'_>>;

    /// Returns the system calls that the jail must allow, besides those that the devices need. A
    /// call whose arguments the jail restricts, such as `fcntl`, stays restricted.
    fn syscalls(&self) -> &[c_long];

    /// Handles one request, whose bytes the guest chose. Several threads may call this at once.
    ///
    /// A failed file operation belongs in the reply. Returning an error ends the machine process
    /// or, with the relay, closes the request's connection.
    fn handle(&self, request: &mut dyn FuseRequest, reply: &mut dyn FuseReply) -> io::Result<()>;
}

/// Access to a directory and everything beneath it.
#[derive(Clone, Copy, Debug)]
pub struct DirectoryGrant<'a> {
    /// The directory.
    pub fd: BorrowedFd<'a>,
    /// Whether the server may change anything there.
    pub writable: bool,
}

/// The bytes of one FUSE request, starting with its header.
pub trait FuseRequest: io::Read {
    /// Writes up to `len` of the next bytes to `file` at `offset`, and returns how many.
    fn write_to_file(&mut self, file: BorrowedFd<'_>, offset: u64, len: usize)
    -> io::Result<usize>;
}

/// The buffer for one FUSE reply. [`io::Write`] appends to the body, which follows the header.
pub trait FuseReply: io::Write {
    /// Returns how many more bytes the body can take.
    fn capacity(&self) -> usize;

    /// Appends up to `len` bytes of `file`, from `offset`, to the body, and returns how many.
    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize>;

    /// Writes the header, whose first field is the length of the whole reply. If this is not
    /// called, the request gets no reply.
    fn finish(&mut self, header: [u8; 16]) -> io::Result<()>;

    /// Leaves the request open without occupying a thread, and returns the function that answers
    /// it. Call this instead of writing a reply. Returns `None` if the request cannot be deferred,
    /// as when [`MAX_DEFERRED_REPLIES`] others are.
    fn defer(&mut self) -> Option<DeferredReply>;
}

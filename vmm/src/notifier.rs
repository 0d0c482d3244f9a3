//! An eventfd that several threads can hold.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// A flag that one thread sets and another can poll. Clones share the flag.
#[derive(Clone, Debug)]
pub struct Notifier(Arc<OwnedFd>);

impl Notifier {
    pub fn new() -> io::Result<Self> {
        Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into())
    }

    /// Sets the flag, which makes the descriptor readable.
    pub fn notify(&self) -> io::Result<()> {
        ignore_would_block(rustix::io::write(self, &1u64.to_ne_bytes()))
    }

    /// Clears the flag.
    pub fn clear(&self) -> io::Result<()> {
        ignore_would_block(rustix::io::read(self, &mut [0; 8]))
    }
}

/// Treats `EAGAIN` as success, because it means that the flag already has the wanted state.
fn ignore_would_block(result: Result<usize, Errno>) -> io::Result<()> {
    match result {
        Ok(_) | Err(Errno::AGAIN) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

impl From<OwnedFd> for Notifier {
    fn from(fd: OwnedFd) -> Self {
        Self(Arc::new(fd))
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

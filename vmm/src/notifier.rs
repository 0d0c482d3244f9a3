//! An eventfd that several threads can hold.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// A flag that can be polled. Clones share it.
#[derive(Clone, Debug)]
pub struct Notifier(Arc<OwnedFd>);

impl Notifier {
    pub fn new() -> io::Result<Self> {
        Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into())
    }

    pub fn notify(&self) -> io::Result<()> {
        done_already_is_fine(rustix::io::write(self, &1u64.to_ne_bytes()))
    }

    pub fn clear(&self) -> io::Result<()> {
        done_already_is_fine(rustix::io::read(self, &mut [0; 8]))
    }
}

fn done_already_is_fine(result: Result<usize, Errno>) -> io::Result<()> {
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

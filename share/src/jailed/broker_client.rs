//! The server's end of the socket to the broker.

use std::fs::File;
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::common::disk::fail;
use crate::common::messages::{Call, Change, MAX_CALL_BYTES, Target};

/// The server's end. It makes one call at a time, under the server's lock.
#[derive(Debug)]
pub(crate) struct Broker(File);

impl Broker {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self(socket.into())
    }

    pub(crate) fn change(&self, target: Target, how: Change) -> io::Result<()> {
        self.call(&Call::Change(target, how), &[])?;
        self.result()
    }

    pub(crate) fn change_open(&self, file: &File, how: Change) -> io::Result<()> {
        self.call(&Call::ChangeOpen(how), &[file.as_fd()])?;
        self.result()
    }

    pub(crate) fn vouch(&self, dir: Target) -> io::Result<()> {
        self.call(&Call::Vouch(dir), &[])?;
        self.result()
    }

    pub(crate) fn watch(&self, view: usize, dir: &Path) {
        let dir = dir.into();
        // Without the supervisor there is nobody to tell the guest of changes anyway.
        let _ = self.call(&Call::Watch { view, dir }, &[]);
    }

    fn call(&self, call: &Call, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let message = serde_json::to_vec(call)?;
        if message.len() > MAX_CALL_BYTES {
            return fail(Errno::NAMETOOLONG);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let data = [IoSlice::new(&message)];
        retry_on_intr(|| sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    fn result(&self) -> io::Result<()> {
        let mut errno = [0; 4];
        (&self.0).read_exact(&mut errno)?;
        match i32::from_ne_bytes(errno) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

//! Passes descriptors over a Unix stream socket: singly, or as the fields of a message.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use zerocopy::IntoBytes;

use crate::error::{Context, Error};

/// Sends one byte, with `fd` attached if there is one.
pub fn send(socket: &UnixStream, byte: u8, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let byte = [byte];
    let data = [IoSlice::new(&byte)];
    retry_on_intr(|| sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Waits for a byte and descriptor from [`send`]. Returns `None` at the end of the stream. If this
/// process is at its limit of open files, the kernel drops the descriptor.
pub fn receive(socket: &UnixStream) -> io::Result<Option<(u8, Option<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let mut data = [IoSliceMut::new(&mut byte)];
    let message =
        retry_on_intr(|| recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok((message.bytes > 0).then_some((byte[0], fd)))
}

thread_local! {
    /// The descriptors of the message that this thread is encoding or decoding, in the order of
    /// its fields. serde has no other way to carry something beside the data.
    static ATTACHED: RefCell<VecDeque<OwnedFd>> = const { RefCell::new(VecDeque::new()) };
}

/// A descriptor as a field of a message for [`send_message`].
#[derive(Debug)]
pub struct Fd(OwnedFd);

impl Fd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(fd.into())
    }

    pub fn into<T: From<OwnedFd>>(self) -> T {
        self.0.into()
    }

    /// Keeps the descriptor open across `exec`, and returns its number.
    pub fn inherit(&self) -> Result<i32, Error> {
        fcntl_setfd(self, FdFlags::empty()).context("pass a descriptor on")?;
        Ok(self.0.as_raw_fd())
    }

    /// Keeps the descriptor open across `exec`, and returns a path by which the new program can
    /// open the file.
    pub fn inherited_path(&self) -> Result<String, Error> {
        Ok(format!("/proc/self/fd/{}", self.inherit()?))
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let copy = self.0.try_clone().map_err(ser::Error::custom)?;
        ATTACHED.with_borrow_mut(|fds| fds.push_back(copy));
        serializer.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <()>::deserialize(deserializer)?;
        let fd = ATTACHED.with_borrow_mut(VecDeque::pop_front);
        fd.map(Self)
            .ok_or_else(|| de::Error::custom("a descriptor is missing"))
    }
}

/// Returns a copy of `message`, with the descriptor in each [`Fd`] field duplicated. The copy is
/// made by serialising `message` and reading it back.
pub fn duplicate<T: Serialize + DeserializeOwned>(message: &T) -> io::Result<T> {
    let copy = serde_json::to_vec(message).and_then(|json| serde_json::from_slice(&json));
    // After a failure, descriptors may be left over.
    ATTACHED.take();
    Ok(copy?)
}

/// Sends `message` with the descriptors in its [`Fd`] fields.
pub fn send_message(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message);
    let fds = ATTACHED.take();
    let json = json?;
    socket.write_all([json.len(), fds.len()].as_bytes())?;
    socket.write_all(&json)?;
    fds.iter()
        .try_for_each(|fd| send(socket, 0, Some(fd.as_fd())))
}

/// Waits for a message from [`send_message`]. The sizes in the message are not limited, so the
/// sender must be trusted. Only a child process calls this, to read from the process that started
/// it.
pub fn receive_message<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut sizes = [0usize; 2];
    socket.read_exact(sizes.as_mut_bytes())?;
    let [json_len, fd_count] = sizes;
    let mut json = vec![0; json_len];
    socket.read_exact(&mut json)?;

    let mut fds = VecDeque::new();
    for _ in 0..fd_count {
        match receive(socket)? {
            Some((_, Some(fd))) => fds.push_back(fd),
            Some((_, None)) => return Err(io::Error::from_raw_os_error(libc::EMFILE)),
            None => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
    ATTACHED.set(fds);
    Ok(serde_json::from_slice(&json)?)
}

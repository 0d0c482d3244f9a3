//! The tasks that the guest agent does for the host's file server, so that file locks work.
//!
//! The server needs help, because virtio-fs lets it neither invalidate the guest's cache nor learn
//! of a signal. One thread of the guest agent calls [`IOCTL`] on the root of the shares, again and
//! again. It passes a [`frame`](crate::frame) with a `Vec` of [`Answer`]s, one for each task of the
//! last call. The call returns with a frame that has a `Vec` of further [`Task`]s, which is empty
//! if none came up for a while.
//!
//! A *node* is FUSE's number for a file. Threads and processes have their ids in the guest's first
//! PID namespace.

use serde::{Deserialize, Serialize};

/// The size of the buffer that [`IOCTL`] reads and writes.
pub const BUFFER_BYTES: usize = 2048;
/// The most tasks that one call returns. They fit in the buffer.
pub const MAX_TASKS: usize = 64;
/// `_IOWR('j', 1, [u8; BUFFER_BYTES])`.
pub const IOCTL: u32 = 0xc800_6a01;

const _: () = assert!((IOCTL >> 16 & 0x3fff) as usize == BUFFER_BYTES);

/// Something that only the guest can do or know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment describes its fields")]
pub enum Task {
    /// Write the file's dirty pages to the host, drop its cached pages, and fetch its attributes.
    /// If it has been deleted, look its name up again. With `drop_names`, also drop every cached
    /// name that is not in use. The answer is [`Answer::Yes`].
    Refresh { node: u64, drop_names: bool },
    /// Has a signal arrived for `thread`, which waits for the reply to a lock request?
    IsInterrupted { thread: u32 },
    /// `thread` waits for the reply to an `fcntl`. The answer is its [`Answer::Descriptor`] for a
    /// POSIX lock, and [`Answer::No`] for an OFD lock.
    FindPosixDescriptor { thread: u32 },
    /// Has `process` exited, or closed the descriptor `fd` that it had for `node`?
    IsClosed { process: u32, fd: u32, node: u64 },
}

/// The result of a [`Task`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The task is done, or the answer is yes.
    Yes,
    /// The answer is no.
    No,
    /// The number of a file descriptor.
    Descriptor(u32),
    /// The task could not be done.
    Failed,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn largest_tasks_fit() {
        let task = Task::IsClosed {
            process: u32::MAX,
            fd: u32::MAX,
            node: u64::MAX,
        };
        let frame = crate::frame::encode(&vec![task; MAX_TASKS]).unwrap();
        assert!(frame.len() <= BUFFER_BYTES);
    }
}

//! Starting threads.

use std::io::{self, ErrorKind};
use std::thread;

/// Small enough that a guest can have thousands of threads.
const STACK_BYTES: usize = 256 << 10;

/// Runs `work` on a new, detached thread.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(work)
        .map(drop)
        .map_err(explain_spawn_error)
}

/// Replaces `EAGAIN` ("try again") with a useful message. Linux returns that error when the limit
/// on processes and threads is reached.
pub fn explain_spawn_error(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock => io::Error::other(
            "the guest has too many processes. End some, or give it more with --memory",
        ),
        _ => error,
    }
}

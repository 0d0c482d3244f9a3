//! Copies a guest process's output to the caller's standard output or standard error.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use belljar::{Stream, TerminalFilter};
use rustix::event::PollFlags;
use rustix::io::Errno;
use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc};
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::debug;

use super::{CHUNK_SIZE, Event, retry_until_ready};

/// Copies `stream` to `fd` on a new thread. If `fd` is a terminal, each write takes `screen_lock`,
/// and the guest's attempts to set the clipboard are sent to `events` instead.
///
/// If the reader of `fd` goes away, the stream is dropped, which breaks the pipe in the guest too.
pub fn start_copy(
    mut stream: Stream,
    fd: BorrowedFd<'static>,
    screen_lock: Arc<Mutex<()>>,
    events: mpsc::Sender<Event>,
) -> JoinHandle<io::Result<()>> {
    let runtime = Handle::current();
    spawn_blocking(move || {
        let mut buffer = vec![0; CHUNK_SIZE];
        let mut writer = OutputWriter::new(fd);
        let is_terminal = writer.filter.is_some();
        loop {
            let length = runtime.block_on(stream.read(&mut buffer))?;
            if length == 0 {
                return Ok(());
            }

            let guard = is_terminal.then(|| screen_lock.blocking_lock());
            let written = writer.write(&buffer[..length]);
            drop(guard);

            if let Some(text) = writer.filter.as_mut().and_then(TerminalFilter::take_copied) {
                // This fails only after the relay has ended.
                _ = events.blocking_send(Event::CopyToClipboard(text));
            }
            // The pipe has closed, or the terminal has hung up.
            if let Err(error @ (Errno::PIPE | Errno::IO)) = written {
                debug!(%error, "the reader of the command's output has gone");
                return Ok(());
            }
            written?;
        }
    })
}

/// Writes guest output to one of the caller's descriptors.
///
/// Output for a terminal goes through a [`TerminalFilter`], which removes the control sequences
/// that could act on the host. Any other output is unchanged.
pub struct OutputWriter {
    fd: BorrowedFd<'static>,
    filter: Option<TerminalFilter>,
}

impl OutputWriter {
    pub fn new(fd: BorrowedFd<'static>) -> Self {
        Self {
            fd,
            filter: rustix::termios::isatty(fd).then(TerminalFilter::default),
        }
    }

    /// Writes all of `bytes`, filtered if this is a terminal, and blocks until that is done.
    pub fn write(&mut self, bytes: &[u8]) -> rustix::io::Result<()> {
        let filtered = self.filter.as_mut().map(|filter| filter.filter(bytes));
        let mut rest = filtered.as_ref().map_or(bytes, String::as_bytes);
        while !rest.is_empty() {
            let written =
                retry_until_ready(self.fd, PollFlags::OUT, |fd| rustix::io::write(fd, rest))?;
            rest = &rest[written..];
        }
        Ok(())
    }
}

//! Copies the caller's standard input to a guest process.
//!
//! On a terminal the user can type *escape sequences*, which are commands for belljar as in `ssh`:
//! Enter `~.` disconnects, and Enter `~?` shows the guest's requests to open a URL or to copy text.

use std::io;
use std::os::fd::AsFd;

use belljar::Stream;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::stdio;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tracing::debug;

use super::escape::{EscapeParser, Input};
use super::{CHUNK_SIZE, Event, retry_until_ready};
use crate::terminal;

/// How many chunks from a terminal may wait for the guest. The queue is long so that the escape
/// sequence is still read when the guest hangs.
const MAX_QUEUED_TERMINAL_CHUNKS: usize = 4096;
/// How many chunks from a pipe or file may wait for the guest.
const MAX_QUEUED_PIPE_CHUNKS: usize = 2;

/// Copies standard input to `stream` in the background, until the write end of `stop` closes.
///
/// With `is_terminal`, escape sequences are removed from the input and sent to `events`. If belljar
/// is a shell's background job, nothing is read, and `stream` is closed at once.
pub fn start_copy(
    stream: Stream,
    is_terminal: bool,
    stop: io::PipeReader,
    events: mpsc::Sender<Event>,
) {
    let capacity = if is_terminal {
        MAX_QUEUED_TERMINAL_CHUNKS
    } else {
        MAX_QUEUED_PIPE_CHUNKS
    };
    let (sender, receiver) = mpsc::channel(capacity);
    tokio::spawn(async move {
        if let Err(error) = write_chunks(receiver, stream).await {
            debug!(%error, "cannot write to the command's standard input");
        }
    });

    // A background job that reads its terminal is stopped, so the guest gets end of file instead.
    if terminal::in_background() {
        return;
    }
    spawn_blocking(move || read_chunks(is_terminal, &stop, &sender, &events));
}

/// Writes each chunk to `stream`, and closes it after the last one.
async fn write_chunks(mut chunks: mpsc::Receiver<Vec<u8>>, mut stream: Stream) -> io::Result<()> {
    while let Some(chunk) = chunks.recv().await {
        stream.write_all(&chunk).await?;
    }
    stream.shutdown().await
}

/// Reads standard input into `chunks` until it ends, `stop` closes, or the user disconnects.
///
/// With `is_terminal`, sends escape sequences to `events`, and pauses while the user answers the
/// guest's requests. Without it, also stops once the guest has closed its input.
fn read_chunks(
    is_terminal: bool,
    stop: &io::PipeReader,
    chunks: &mpsc::Sender<Vec<u8>>,
    events: &mpsc::Sender<Event>,
) {
    let mut buffer = vec![0; CHUNK_SIZE];
    let mut parser = EscapeParser::default();
    loop {
        let chunk = match read_unless_stopped(stop, &mut buffer) {
            Ok(0) => return,
            Ok(length) => &buffer[..length],
            Err(error) => {
                debug!(%error, "cannot read standard input");
                return;
            }
        };
        let inputs = if is_terminal {
            parser.parse(chunk)
        } else {
            vec![Input::Keys(chunk.to_vec())]
        };

        // Sending an event fails only after the relay has ended, when the event no longer matters.
        for input in inputs {
            match input {
                Input::Keys(keys) => {
                    let guest_closed_input = chunks.blocking_send(keys).is_err();
                    // A terminal is still read after that, for the escape sequences.
                    if guest_closed_input && !is_terminal {
                        return;
                    }
                }
                Input::Disconnect => {
                    _ = events.blocking_send(Event::Disconnect);
                    return;
                }
                Input::ShowRequests => {
                    let (resume_input, resumed) = oneshot::channel();
                    _ = events.blocking_send(Event::AnswerRequests { resume_input });
                    // Nothing is ever sent: this returns when the sender is dropped.
                    _ = resumed.blocking_recv();
                }
            }
        }
    }
}

/// Waits for standard input, and reads it into `buffer`. Returns the number of bytes, which is 0 at
/// end of file or once `stop` has closed.
fn read_unless_stopped(stop: &io::PipeReader, buffer: &mut [u8]) -> rustix::io::Result<usize> {
    let mut fds =
        [stop.as_fd(), stdio::stdin()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    retry_on_intr(|| poll(&mut fds, None))?;
    let is_stopped = !fds[0].revents().is_empty();
    if is_stopped {
        return Ok(0);
    }
    retry_until_ready(stdio::stdin(), PollFlags::IN, |fd| {
        rustix::io::read(fd, &mut *buffer)
    })
}

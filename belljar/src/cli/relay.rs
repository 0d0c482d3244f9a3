//! Joins a guest's process to the caller's own streams, terminal and signals.
//!
//! The caller's descriptors are shared with other programs, so their blocking mode is left as it
//! is, and each gets a thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use belljar::{Dirs, ExitStatus, Process, ProcessHandle, StoredSandbox, Stream, TerminalFilter};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::desktop;
use crate::errors;
use crate::terminal::{self, Escape, RawMode, Typed};

const PIECE: usize = 64 << 10;

/// Pieces of input that may wait for the guest. Keys are read on, so a hung guest can be escaped.
const TYPED_AHEAD: usize = 4096;
const PIPED_AHEAD: usize = 2;

/// What the streams bring up for belljar itself.
enum Event {
    Leave,
    /// The user wants to answer requests. No key is read until the sender is dropped.
    Requests(oneshot::Sender<()>),
    /// The output tried to put this on the clipboard.
    Copied(String),
}

/// A process whose streams are being copied.
pub struct Relay {
    handle: ProcessHandle,
    outputs: Vec<JoinHandle<io::Result<()>>>,
    events: mpsc::Receiver<Event>,
    sandbox: StoredSandbox,
    dirs: Dirs,
    /// Held while the user is asked, so that the guest cannot draw over the question.
    screen: Arc<Mutex<()>>,
    resized: Signal,
    raw: Option<RawMode>,
    /// Standard input is read until this closes. What is typed later is for belljar's own prompts.
    _reading: io::PipeWriter,
}

impl Relay {
    /// With `on_terminal`, the caller's terminal is raw until this is dropped.
    pub fn start(
        dirs: &Dirs,
        sandbox: &StoredSandbox,
        process: Process,
        on_terminal: bool,
    ) -> Result<Self> {
        let Process {
            stdin,
            stdout,
            stderr,
            handle,
            ..
        } = process;
        let resized = signal(SignalKind::window_change())?;
        let raw = on_terminal
            .then(RawMode::enter)
            .transpose()
            .context("cannot set up the terminal")?;
        if raw.is_some() {
            // The window may have changed since the process was started.
            handle.resize(terminal::size());
        }
        let (stopped, reading) = io::pipe()?;
        let ((raise, events), screen) = (mpsc::channel(4), Arc::default());
        copy_input(stdin, raw.is_some(), stopped, raise.clone());
        let outputs = [(Some(stdout), stdio::stdout()), (stderr, stdio::stderr())];
        let outputs = outputs
            .into_iter()
            .filter_map(|(stream, fd)| {
                Some(copy_output(stream?, fd, Arc::clone(&screen), raise.clone()))
            })
            .collect();
        Ok(Self {
            handle,
            outputs,
            events,
            sandbox: sandbox.clone(),
            dirs: dirs.clone(),
            screen,
            resized,
            raw,
            _reading: reading,
        })
    }

    /// Waits for the process and all of its output. `escape` runs if the user types the sequence.
    pub async fn until_exit(mut self, escape: impl Fn()) -> Result<ExitStatus> {
        let exit = async {
            let mut status = self.handle.wait().await.map_err(anyhow::Error::from);
            for output in self.outputs {
                let written = output.await?.context("cannot pass on the command's output");
                status = status.and_then(|status| written.map(|()| status));
            }
            status
        };
        let events = async {
            loop {
                tokio::select! {
                    _ = self.resized.recv() => self.handle.resize(terminal::size()),
                    Some(event) = self.events.recv() => match (event, &self.raw) {
                        (Event::Leave, _) => {
                            terminal::reset_modes();
                            escape();
                        }
                        (Event::Requests(_reading_goes_on), Some(raw)) => {
                            let _paused = self.screen.lock().await;
                            if let Err(error) = answer_requests(&self.dirs, &self.sandbox, raw, &self.handle).await {
                                errors::print(error);
                            }
                        }
                        // A refused copy is dropped, as every other sequence that acts on the host is.
                        (Event::Copied(text), _) => drop(self.sandbox.request_copy(text).await),
                        _ => {}
                    }
                }
            }
        };
        let status = tokio::select! {
            status = exit => status,
            never = events => never,
        };
        while let Ok(event) = self.events.try_recv() {
            if let Event::Copied(text) = event {
                drop(self.sandbox.request_copy(text).await);
            }
        }
        status
    }
}

async fn answer_requests(
    dirs: &Dirs,
    sandbox: &StoredSandbox,
    raw: &RawMode,
    process: &ProcessHandle,
) -> Result<()> {
    let suspended = raw.suspend()?;
    let answered = desktop::answer_all(dirs, sandbox).await;
    drop(suspended);
    // A change of size makes a full-screen program draw itself again.
    let size = terminal::size();
    process.resize(belljar::WindowSize {
        rows: size.rows.saturating_add(1),
        ..size
    });
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    process.resize(size);
    answered
}

fn copy_input(
    mut stream: Stream,
    typed: bool,
    stopped: io::PipeReader,
    raise: mpsc::Sender<Event>,
) {
    let (pieces, mut queued) =
        mpsc::channel::<Vec<u8>>(if typed { TYPED_AHEAD } else { PIPED_AHEAD });
    tokio::spawn(async move {
        while let Some(piece) = queued.recv().await {
            stream.write_all(&piece).await?;
        }
        stream.shutdown().await
    });
    if terminal::in_background() {
        return;
    }
    spawn_blocking(move || {
        let (mut buffer, mut sequence) = (vec![0; PIECE], Escape::default());
        while has_input(&stopped)
            && let Ok(length @ 1..) = patiently(stdio::stdin(), PollFlags::IN, |fd| {
                rustix::io::read(fd, &mut buffer)
            })
        {
            let piece = &buffer[..length];
            let meant = if typed {
                sequence.filter(piece)
            } else {
                Typed::Keys(piece.to_vec())
            };
            match meant {
                Typed::Keys(keys) => {
                    if pieces.blocking_send(keys).is_err() && !typed {
                        return;
                    }
                }
                Typed::Leave => return drop(raise.blocking_send(Event::Leave)),
                Typed::Requests => {
                    let (answering, answered) = oneshot::channel();
                    drop(raise.blocking_send(Event::Requests(answering)));
                    let _ = answered.blocking_recv();
                }
            }
        }
    });
}

/// Waits until standard input can be read, or says that it no longer should be.
fn has_input(stopped: &io::PipeReader) -> bool {
    let mut fds =
        [stopped.as_fd(), stdio::stdin()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut fds, None)).is_ok() && fds[0].revents().is_empty()
}

/// When the reader goes away the stream is dropped, which breaks the pipe in the guest too.
fn copy_output(
    mut stream: Stream,
    fd: BorrowedFd<'static>,
    screen: Arc<Mutex<()>>,
    raise: mpsc::Sender<Event>,
) -> JoinHandle<io::Result<()>> {
    let runtime = Handle::current();
    spawn_blocking(move || {
        let (mut buffer, mut sink) = (vec![0; PIECE], Sink::new(fd));
        while let length @ 1.. = runtime.block_on(stream.read(&mut buffer))? {
            let turn = sink.filter.is_some().then(|| screen.blocking_lock());
            let written = sink.write(&buffer[..length]);
            drop(turn);
            if let Some(text) = sink.filter.as_mut().and_then(TerminalFilter::take_copied) {
                drop(raise.blocking_send(Event::Copied(text)));
            }
            match written {
                // A closed pipe, or a terminal that has hung up.
                Err(Errno::PIPE | Errno::IO) => break,
                written => written?,
            }
        }
        Ok(())
    })
}

/// One of the caller's outputs. A terminal gets a guest's bytes filtered, and all else as they are.
pub struct Sink {
    fd: BorrowedFd<'static>,
    filter: Option<TerminalFilter>,
}

impl Sink {
    pub fn new(fd: BorrowedFd<'static>) -> Self {
        Self {
            fd,
            filter: rustix::termios::isatty(fd).then(TerminalFilter::default),
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> rustix::io::Result<()> {
        let filtered = self.filter.as_mut().map(|filter| filter.filter(bytes));
        let mut rest = filtered.as_ref().map_or(bytes, String::as_bytes);
        while !rest.is_empty() {
            rest = &rest[patiently(self.fd, PollFlags::OUT, |fd| rustix::io::write(fd, rest))?..];
        }
        Ok(())
    }
}

/// Repeats `operation` until it does not fail for the moment only.
fn patiently(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut operation: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> rustix::io::Result<usize> {
    loop {
        match operation(fd) {
            Err(Errno::AGAIN | Errno::INTR) => {
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, ready)], None))?
            }
            result => return result,
        };
    }
}

//! Connects a guest process to the caller's standard streams and terminal.
//!
//! The caller's descriptors are shared with other programs, so belljar does not make them
//! non-blocking. Each one gets a thread instead.
//!
//! A *desktop request* is a guest's request to open a URL or to copy text on the host, which the
//! user must approve.

mod escape;
mod input;
mod output;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use belljar::{Dirs, ExitStatus, Process, ProcessHandle, StoredSandbox, WindowSize};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinHandle;
use tracing::debug;

pub use self::output::OutputWriter;
use crate::terminal::{self, RawMode};
use crate::{desktop, errors};

/// The most bytes that one read returns.
const CHUNK_SIZE: usize = 64 << 10;

/// Something in the input or output that belljar must handle itself.
enum Event {
    /// The user typed Enter, `~` and `.`, to disconnect from the process.
    Disconnect,
    /// The user typed Enter, `~` and `?`, to answer the desktop requests.
    AnswerRequests {
        /// The input thread reads no keys until this is dropped.
        resume_input: oneshot::Sender<()>,
    },
    /// The output held a terminal sequence that puts this text on the clipboard.
    CopyToClipboard(String),
}

/// A guest process whose streams are being copied.
pub struct Relay {
    handle: ProcessHandle,
    output_tasks: Vec<JoinHandle<io::Result<()>>>,
    events: mpsc::Receiver<Event>,
    sandbox: StoredSandbox,
    dirs: Dirs,
    /// Locked during a prompt, so that the guest cannot draw over the question.
    screen_lock: Arc<Mutex<()>>,
    window_changes: Signal,
    raw_mode: Option<RawMode>,
    /// Closing this stops the input thread, so that later keys reach belljar's own prompts.
    _stop_input: io::PipeWriter,
}

impl Relay {
    /// Starts copying the streams of `process`. With `on_terminal`, the caller's terminal stays in
    /// raw mode until the relay is dropped.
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
        let window_changes = signal(SignalKind::window_change())?;
        let mut raw_mode = None;
        if on_terminal {
            raw_mode = Some(RawMode::enter().context("cannot set up the terminal")?);
            // The window may have been resized since the process started.
            handle.resize(terminal::size());
        }

        let (stop_reader, stop_writer) = io::pipe()?;
        let (event_sender, events) = mpsc::channel(4);
        input::start_copy(stdin, on_terminal, stop_reader, event_sender.clone());

        let screen_lock = Arc::default();
        let copy_output = |stream, fd| {
            output::start_copy(stream, fd, Arc::clone(&screen_lock), event_sender.clone())
        };
        let mut output_tasks = vec![copy_output(stdout, stdio::stdout())];
        if let Some(stderr) = stderr {
            output_tasks.push(copy_output(stderr, stdio::stderr()));
        }

        Ok(Self {
            handle,
            output_tasks,
            events,
            sandbox: sandbox.clone(),
            dirs: dirs.clone(),
            screen_lock,
            window_changes,
            raw_mode,
            _stop_input: stop_writer,
        })
    }

    /// Waits until the process has exited and all of its output is written. Meanwhile forwards
    /// window resizes, and handles desktop requests.
    ///
    /// If the user types Enter, `~` and `.`, calls `on_disconnect` and keeps waiting.
    pub async fn wait(mut self, on_disconnect: impl Fn()) -> Result<ExitStatus> {
        let handle = self.handle.clone();
        let output_tasks = std::mem::take(&mut self.output_tasks);
        let status = tokio::select! {
            status = wait_for_exit(&handle, output_tasks) => status,
            never = self.handle_events(on_disconnect) => match never {},
        };

        // The last of the output may have asked for a copy.
        while let Ok(event) = self.events.try_recv() {
            if let Event::CopyToClipboard(text) = event {
                self.request_copy(text).await;
            }
        }
        status
    }

    /// Handles window resizes and [`Event`]s forever.
    async fn handle_events(&mut self, on_disconnect: impl Fn()) -> std::convert::Infallible {
        loop {
            tokio::select! {
                _ = self.window_changes.recv() => self.handle.resize(terminal::size()),
                Some(event) = self.events.recv() => self.handle_event(event, &on_disconnect).await,
            }
        }
    }

    /// Handles one event. A disconnect first resets the terminal's modes. While the user answers
    /// desktop requests, the guest's input and its output to the terminal are paused.
    async fn handle_event(&self, event: Event, on_disconnect: &impl Fn()) {
        match event {
            Event::Disconnect => {
                terminal::reset_modes();
                on_disconnect();
            }
            Event::AnswerRequests { resume_input } => {
                let _screen = self.screen_lock.lock().await;
                if let Err(error) = self.answer_requests().await {
                    errors::print(error);
                }
                drop(resume_input);
            }
            Event::CopyToClipboard(text) => self.request_copy(text).await,
        }
    }

    /// Queues a desktop request to copy `text`. A refused request is dropped, like every other
    /// terminal sequence that would act on the host.
    async fn request_copy(&self, text: String) {
        if let Err(error) = self.sandbox.request_copy(text).await {
            debug!(code = error.code(), "dropped a clipboard request");
        }
    }

    /// Leaves raw mode to prompt for each desktop request, then makes the process redraw. Does
    /// nothing if the relay is not on a terminal.
    async fn answer_requests(&self) -> Result<()> {
        /// How long the process has to notice the first of the two resizes.
        const RESIZE_DELAY: Duration = Duration::from_millis(200);

        let Some(raw_mode) = &self.raw_mode else {
            return Ok(());
        };
        let suspended = raw_mode.suspend()?;
        let result = desktop::answer_pending(&self.dirs, &self.sandbox).await;
        drop(suspended);

        // A full-screen program redraws when its window changes size.
        let size = terminal::size();
        self.handle.resize(WindowSize {
            rows: size.rows.saturating_add(1),
            ..size
        });
        tokio::time::sleep(RESIZE_DELAY).await;
        self.handle.resize(size);
        result
    }
}

/// Waits for the process and then for every output task. Returns the first error, if any.
async fn wait_for_exit(
    process: &ProcessHandle,
    output_tasks: Vec<JoinHandle<io::Result<()>>>,
) -> Result<ExitStatus> {
    let mut status = process.wait().await.map_err(anyhow::Error::from);
    for task in output_tasks {
        if let Err(error) = task.await? {
            debug!(%error, "cannot copy the command's output");
            if status.is_ok() {
                status = Err(error).context("cannot pass on the command's output");
            }
        }
    }
    status
}

/// Runs `operation` on `fd`. After `EAGAIN` or `EINTR`, waits for the `ready` event and retries.
fn retry_until_ready(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut operation: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
) -> rustix::io::Result<usize> {
    loop {
        match operation(fd) {
            Err(Errno::AGAIN | Errno::INTR) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&fd, ready)], None))?;
            }
            result => return result,
        }
    }
}

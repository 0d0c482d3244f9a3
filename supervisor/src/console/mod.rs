//! The streams of the main command of a detached sandbox, which is one that runs in the background.
//! A client is a process that has attached to the command through the control socket.
//!
//! The output goes to the output log and to each attached client. If the command has a terminal,
//! the output also goes to a terminal emulator, so that a new client can be shown the current
//! screen.

mod log;
mod shared_log;

use std::io;
use std::num::NonZeroU16;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belljar_protocol::WindowSize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::timeout;
use tracing::{Instrument, debug, warn};

pub use self::log::{Chunk, Logs, Source};
pub(crate) use self::shared_log::SharedLog;
use crate::error::{Error, Result};
use crate::event::{EventFormatter, RunEvent};
use crate::guest::Stream;
use crate::process::{Control, Process, ProcessHandle};

const CHUNK_BYTES: usize = 16 << 10;
/// How many chunks a client may fall behind before it misses some. No client can block the command.
const MAX_CLIENT_LAG: usize = 256;
/// How long clients have to read the rest of the output after the command has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit on the emulated screen's rows, and on its columns.
const MAX_SCREEN_SIZE: u16 = 1000;
const ENTER_ALTERNATE_SCREEN: &str = "\x1b[?1049h";

/// The streams of a detached command, for any number of clients.
#[derive(Clone)]
pub(crate) struct Console {
    output: Arc<Mutex<Output>>,
    /// Carries all clients' input to the process.
    input: mpsc::Sender<Vec<u8>>,
    process: ProcessHandle,
    /// Counts the clients. Each holds a receiver until it has been sent all output and the exit
    /// status.
    clients: watch::Sender<()>,
    formatter: EventFormatter,
}

/// The places that the command's output goes to.
struct Output {
    log: SharedLog,
    /// The terminal emulator. `None` if the command has no terminal.
    screen: Option<vt100::Parser>,
    /// Carries new output to the attached clients. `None` once the output has ended.
    live: Option<broadcast::Sender<Arc<Chunk>>>,
}

impl Console {
    /// Takes over the process's streams, creates the file of `log`, and spawns the task that
    /// writes the process's input. `size` is that of the process's terminal, if it has one.
    ///
    /// The returned future records the output, and completes when the process has ended.
    pub fn start(
        process: Process,
        size: Option<WindowSize>,
        log: SharedLog,
        formatter: EventFormatter,
    ) -> Result<(Self, impl Future<Output = ()> + use<>)> {
        let Process {
            stdin,
            stdout,
            stderr,
            handle,
        } = process;
        log.create()?;
        let output = Output {
            log,
            screen: size
                .map(clamp_size)
                .map(|(rows, columns)| vt100::Parser::new(rows, columns, 0)),
            live: Some(broadcast::Sender::new(MAX_CLIENT_LAG)),
        };

        let (input, input_receiver) = mpsc::channel(1);
        let write_input = write_input(input_receiver, stdin, size.is_some());
        spawn_logged("write the command's input", write_input);

        let console = Self {
            output: Arc::new(Mutex::new(output)),
            input,
            process: handle,
            clients: watch::Sender::new(()),
            formatter,
        };
        Ok((console.clone(), console.record_until_exit(stdout, stderr)))
    }

    fn lock_output(&self) -> MutexGuard<'_, Output> {
        self.output.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records both streams until the process has ended, then gives the clients up to
    /// [`DRAIN_TIMEOUT`] to read the rest.
    async fn record_until_exit(self, stdout: Stream, stderr: Option<Stream>) {
        // The sandbox's shutdown reports how the process ended.
        let ((), (), _exit) = tokio::join!(
            self.record(Source::Stdout, Some(stdout)),
            self.record(Source::Stderr, stderr),
            self.process.wait()
        );
        self.lock_output().live = None;
        if timeout(DRAIN_TIMEOUT, self.clients.closed()).await.is_err() {
            debug!("a client did not read the end of the output in time");
        }
    }

    /// Adds everything that `stream` carries to the output.
    async fn record(&self, source: Source, stream: Option<Stream>) {
        shared_log::for_each_chunk(source, stream, |chunk| self.lock_output().add(chunk)).await;
    }

    /// Returns the line that tells the user of `event`, if there is one.
    fn event_line(&self, event: &RunEvent) -> Option<String> {
        (self.formatter)(event).map(|text| format!("belljar: {text}\n"))
    }

    /// Adds a line about `event` to the output.
    pub fn write_event(&self, event: &RunEvent) {
        let Some(mut line) = self.event_line(event) else {
            return;
        };
        let mut output = self.lock_output();
        if output.screen.is_some() {
            line = line.replace('\n', "\r\n");
        }
        output.add(Chunk {
            source: Source::Stderr,
            bytes: line.into(),
        });
    }

    /// Returns a [`Process`] with new streams for one client, and spawns the tasks that serve those
    /// streams. The caller must hold the returned guard for as long as the client is attached.
    pub fn attach(&self) -> Result<(Process, impl Send + use<>)> {
        let (our_stdin, stdin) = stream_pair()?;
        let (our_stdout, stdout) = stream_pair()?;
        let has_terminal = self.lock_output().screen.is_some();
        let (our_stderr, stderr) = if has_terminal {
            (None, None)
        } else {
            let (ours, theirs) = stream_pair()?;
            (Some(ours), Some(theirs))
        };

        let read_input = read_client_input(our_stdin, self.input.clone());
        spawn_logged("read a client's input", read_input);
        let send_output = self.clone().send_output(our_stdout, our_stderr);
        spawn_logged("send output to a client", send_output);

        let process = Process {
            stdin,
            stdout,
            stderr,
            handle: self.process.clone(),
        };
        Ok((process, self.clients.subscribe()))
    }

    /// Resizes the emulated screen if `control` resizes the process's terminal.
    pub fn track_resize(&self, control: Control) {
        if let Control::Resize(size) = control
            && let Some(screen) = &mut self.lock_output().screen
        {
            let (rows, columns) = clamp_size(size);
            screen.set_size(rows, columns);
        }
    }

    /// Sends one client the current screen and then all new output. `stderr` is `None` on a
    /// terminal.
    ///
    /// If the client falls behind, a terminal is redrawn. Any other client is told of the gap.
    async fn send_output(self, mut stdout: Stream, mut stderr: Option<Stream>) -> io::Result<()> {
        let _attached = self.clients.subscribe();
        'redraw: loop {
            let (screen, live) = self.lock_output().subscribe();
            stdout.write_all(screen.as_bytes()).await?;
            let Some(mut live) = live else { break };
            loop {
                match live.recv().await {
                    Ok(chunk) => {
                        let stream = match &mut stderr {
                            Some(stderr) if chunk.source == Source::Stderr => stderr,
                            _ => &mut stdout,
                        };
                        stream.write_all(&chunk.bytes).await?;
                    }
                    Err(RecvError::Lagged(chunks)) => {
                        debug!(chunks, "a slow client missed some output");
                        let Some(stderr) = &mut stderr else {
                            continue 'redraw;
                        };
                        if let Some(line) = self.event_line(&RunEvent::OutputSkipped) {
                            stderr.write_all(line.as_bytes()).await?;
                        }
                    }
                    Err(RecvError::Closed) => break 'redraw,
                }
            }
        }

        if let Some(stderr) = &mut stderr {
            stderr.shutdown().await?;
        }
        stdout.shutdown().await
    }
}

impl Output {
    /// Passes `chunk` to the output log, the screen and the attached clients.
    fn add(&mut self, chunk: Chunk) {
        self.log.append(&chunk);
        if let Some(screen) = &mut self.screen {
            // The guest's bytes could make the third-party parser panic. That only clears the
            // screen.
            if catch_unwind(AssertUnwindSafe(|| screen.process(&chunk.bytes))).is_err() {
                warn!("the terminal emulator panicked; clearing its screen");
                let (rows, columns) = screen.screen().size();
                *screen = vt100::Parser::new(rows, columns, 0);
            }
        }
        if let Some(live) = &self.live {
            // This fails only while no client is attached.
            let _ = live.send(Arc::new(chunk));
        }
    }

    /// Returns the text that draws the current screen, and a receiver for all later output. The
    /// receiver is `None` if the output has ended.
    fn subscribe(&self) -> (String, Option<broadcast::Receiver<Arc<Chunk>>>) {
        let mut text = String::new();
        if let Some(parser) = &self.screen {
            if parser.screen().alternate_screen() {
                text.push_str(ENTER_ALTERNATE_SCREEN);
            }
            text.push_str(&parser.screen().state_formatted());
        }
        (text, self.live.as_ref().map(broadcast::Sender::subscribe))
    }
}

/// Writes the clients' input to the process. A process without a terminal gets no input at all.
async fn write_input(
    mut input: mpsc::Receiver<Vec<u8>>,
    mut stdin: Stream,
    has_terminal: bool,
) -> io::Result<()> {
    if has_terminal {
        while let Some(bytes) = input.recv().await {
            stdin.write_all(&bytes).await?;
        }
    }
    stdin.shutdown().await
}

/// Sends one client's input to `input`, until it ends or the process takes no more.
async fn read_client_input(mut client: Stream, input: mpsc::Sender<Vec<u8>>) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let length = client.read(&mut buffer).await?;
        if length == 0 || input.send(buffer[..length].to_vec()).await.is_err() {
            return Ok(());
        }
    }
}

/// Spawns `task`, and logs "cannot `action`" if it fails. That is normal when a client disconnects.
fn spawn_logged(action: &'static str, task: impl Future<Output = io::Result<()>> + Send + 'static) {
    let task = async move {
        if let Err(error) = task.await {
            debug!(%error, "cannot {action}");
        }
    };
    tokio::spawn(task.in_current_span());
}

fn stream_pair() -> Result<(Stream, Stream)> {
    let (ours, theirs) = UnixStream::pair().map_err(Error::io("make a stream"))?;
    Ok((Stream::new(ours), Stream::new(theirs)))
}

/// Returns the rows and the columns, each between 1 and [`MAX_SCREEN_SIZE`].
fn clamp_size(size: WindowSize) -> (NonZeroU16, NonZeroU16) {
    let clamp = |cells: u16| NonZeroU16::new(cells.min(MAX_SCREEN_SIZE)).unwrap_or(NonZeroU16::MIN);
    (clamp(size.rows), clamp(size.columns))
}

//! A detached command's streams: its output goes to the log, a remembered screen, and each client.

mod log;

use std::io;
use std::num::NonZeroU16;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belljar_protocol::WindowSize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc, watch};

use self::log::Writer;
pub use self::log::{Chunk, Logs, Source};
use crate::error::{Error, Result};
use crate::event::{EventFormatter, RunEvent};
use crate::guest::Stream;
use crate::process::{Control, Process, ProcessHandle};

const PIECE: usize = 16 << 10;
/// How many pieces a client may fall behind. It never holds the command up.
const BACKLOG: usize = 256;
/// How long clients have to take the last of the output.
const FAREWELL: Duration = Duration::from_secs(2);
const LARGEST_SCREEN: u16 = 1000;

/// The streams of a detached command, for any number of clients.
#[derive(Clone)]
pub(crate) struct Console {
    output: Arc<Mutex<Output>>,
    input: mpsc::Sender<Vec<u8>>,
    process: ProcessHandle,
    /// Each client holds a receiver until it has been told of the end.
    clients: watch::Sender<()>,
    formatter: EventFormatter,
}

struct Output {
    log: Writer,
    screen: Option<vt100::Parser>,
    /// Dropped when the output has ended.
    live: Option<broadcast::Sender<Arc<Chunk>>>,
}

impl Console {
    /// Takes over the process's streams. The future copies them, and ends with the process.
    pub fn start(
        process: Process,
        size: Option<WindowSize>,
        dir: &Path,
        formatter: EventFormatter,
    ) -> Result<(Self, impl Future<Output = ()> + use<>)> {
        let Process {
            mut stdin,
            stdout,
            stderr,
            handle,
        } = process;
        let log = Writer::open(dir).map_err(Error::file("open the log in", dir))?;
        let screen = size
            .map(bounded)
            .map(|(rows, columns)| vt100::Parser::new(rows, columns, 0));
        let output = Arc::new(Mutex::new(Output {
            log,
            screen,
            live: Some(broadcast::Sender::new(BACKLOG)),
        }));
        let (input, mut typed) = mpsc::channel::<Vec<u8>>(1);
        tokio::spawn(async move {
            while size.is_some()
                && let Some(keys) = typed.recv().await
            {
                stdin.write_all(&keys).await?;
            }
            stdin.shutdown().await
        });

        let console = Self {
            output,
            input,
            process: handle,
            clients: watch::Sender::new(()),
            formatter,
        };
        let this = console.clone();
        Ok((console, async move {
            let _ = tokio::join!(
                this.record(Source::Stdout, Some(stdout)),
                this.record(Source::Stderr, stderr),
                this.process.wait()
            );
            this.output().live = None;
            let _ = tokio::time::timeout(FAREWELL, this.clients.closed()).await;
        }))
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.output.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn record(&self, source: Source, stream: Option<Stream>) {
        let Some(mut stream) = stream else { return };
        let mut buffer = vec![0; PIECE];
        while let Ok(length @ 1..) = stream.read(&mut buffer).await {
            self.output().add(Chunk {
                source,
                bytes: buffer[..length].to_vec(),
            });
        }
    }

    /// Returns the line that tells the user of `event`, if there is one.
    fn event_line(&self, event: &RunEvent) -> Option<String> {
        (self.formatter)(event).map(|text| format!("belljar: {text}\n"))
    }

    /// Adds a line about `event` to the output.
    pub fn write_event(&self, event: &RunEvent) {
        let Some(line) = self.event_line(event) else {
            return;
        };
        let mut output = self.output();
        let line = if output.screen.is_some() {
            line.replace('\n', "\r\n")
        } else {
            line
        };
        output.add(Chunk {
            source: Source::Stderr,
            bytes: line.into(),
        });
    }

    /// A new client's view of the process, and a token to hold for as long as it is attached.
    pub fn attach(&self) -> Result<(Process, impl Send + use<>)> {
        let pair = || -> Result<(Stream, Stream)> {
            let (ours, theirs) = UnixStream::pair().map_err(Error::io("make a stream"))?;
            Ok((Stream::new(ours), Stream::new(theirs)))
        };
        let ((mut keys, stdin), (out, stdout)) = (pair()?, pair()?);
        let has_terminal = self.output().screen.is_some();
        let (errors, stderr) = (!has_terminal).then(pair).transpose()?.unzip();

        let input = self.input.clone();
        tokio::spawn(async move {
            let mut buffer = vec![0; PIECE];
            while let Ok(length @ 1..) = keys.read(&mut buffer).await
                && input.send(buffer[..length].to_vec()).await.is_ok()
            {}
        });
        tokio::spawn(self.clone().show(out, errors));
        Ok((
            Process {
                stdin,
                stdout,
                stderr,
                handle: self.process.clone(),
            },
            self.clients.subscribe(),
        ))
    }

    /// Keeps the remembered screen the size of the process's terminal.
    pub fn observe(&self, control: Control) {
        if let (Control::Resize(size), Some(screen)) = (control, &mut self.output().screen) {
            let (rows, columns) = bounded(size);
            screen.set_size(rows, columns);
        }
    }

    async fn show(self, mut out: Stream, mut errors: Option<Stream>) -> io::Result<()> {
        let _attached = self.clients.subscribe();
        'catch_up: loop {
            let (screen, live) = self.output().snapshot();
            out.write_all(screen.as_bytes()).await?;
            let Some(mut live) = live else { break };
            loop {
                match (live.recv().await, &mut errors) {
                    (Ok(chunk), Some(errors)) if chunk.source == Source::Stderr => {
                        errors.write_all(&chunk.bytes).await?
                    }
                    (Ok(chunk), _) => out.write_all(&chunk.bytes).await?,
                    (Err(RecvError::Lagged(_)), None) => continue 'catch_up,
                    (Err(RecvError::Lagged(_)), Some(errors)) => {
                        if let Some(line) = self.event_line(&RunEvent::OutputSkipped) {
                            errors.write_all(line.as_bytes()).await?;
                        }
                    }
                    (Err(RecvError::Closed), _) => break 'catch_up,
                }
            }
        }
        if let Some(errors) = &mut errors {
            errors.shutdown().await?;
        }
        out.shutdown().await
    }
}

impl Output {
    fn add(&mut self, chunk: Chunk) {
        // A full disk costs log lines, and must not also stop the command.
        let _ = self.log.append(&chunk);
        if let Some(screen) = &mut self.screen
            // These are a guest's bytes in a parser that is not ours. At worst the screen goes blank.
            && catch_unwind(AssertUnwindSafe(|| screen.process(&chunk.bytes))).is_err()
        {
            let (rows, columns) = screen.screen().size();
            *screen = vt100::Parser::new(rows, columns, 0);
        }
        if let Some(live) = &self.live {
            // Fails while nobody is attached.
            let _ = live.send(Arc::new(chunk));
        }
    }

    /// What draws the present screen, and all output from this moment on.
    fn snapshot(&self) -> (String, Option<broadcast::Receiver<Arc<Chunk>>>) {
        const ALTERNATE_SCREEN: &str = "\x1b[?1049h";
        let draw = |screen: &vt100::Screen| {
            format!(
                "{}{}",
                if screen.alternate_screen() {
                    ALTERNATE_SCREEN
                } else {
                    ""
                },
                screen.state_formatted()
            )
        };
        let screen = self
            .screen
            .as_ref()
            .map(|parser| draw(parser.screen()))
            .unwrap_or_default();
        (screen, self.live.as_ref().map(broadcast::Sender::subscribe))
    }
}

fn bounded(size: WindowSize) -> (NonZeroU16, NonZeroU16) {
    let bound = |cells: u16| NonZeroU16::new(cells.min(LARGEST_SCREEN)).unwrap_or(NonZeroU16::MIN);
    (bound(size.rows), bound(size.columns))
}

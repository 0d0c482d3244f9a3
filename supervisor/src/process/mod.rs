//! Processes in a guest.

mod spawner;

use std::ffi::OsStr;
use std::time::Duration;

use belljar_protocol::{ExitStatus, WindowSize};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

pub(crate) use self::spawner::{Defaults, Spawner};
use crate::error::{Death, Error, Result};
use crate::guest::Stream;
use crate::text::OsText;

/// How much [`Process::output`] collects from each stream.
const MAX_OUTPUT_BYTES: u64 = 64 << 20;

/// How long a process has between the signal that asks it to end and `SIGKILL`.
pub(crate) const GRACE_PERIOD: Duration = Duration::from_secs(10);
/// How long a guest has to act on `SIGKILL`.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// A program to run in a sandbox. Children that it leaves behind run until the sandbox ends, and
/// their output goes to the sandbox's log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct Command {
    argv: Vec<OsText>,
    env: Vec<(OsText, OsText)>,
    dir: Option<OsText>,
    user: Option<String>,
    terminal: Option<Terminal>,
    /// Whether the sandbox ends with this command.
    #[serde(skip)]
    is_main: bool,
}

/// A terminal for a process's standard input and output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    /// The terminal's initial size.
    pub size: WindowSize,
    /// Whether standard error goes to the terminal too, rather than to a stream of its own.
    pub shows_errors: bool,
}

impl Command {
    /// Makes a command from a program and its arguments.
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self {
            argv: argv
                .into_iter()
                .map(|argument| OsText::from(&argument))
                .collect(),
            ..Self::default()
        }
    }

    /// Sets a variable, on top of the sandbox's environment.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((OsText::from(&name), OsText::from(&value)));
        self
    }

    /// Sets the working directory: an absolute guest path, or one relative to the sandbox's
    /// default.
    pub fn dir(mut self, directory: impl AsRef<OsStr>) -> Self {
        self.dir = Some(OsText::from(&directory));
        self
    }

    /// Sets the user, as `USER[:GROUP]`. The default is the sandbox's user.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Sets the terminal. With `None`, the process gets pipes.
    pub fn terminal(mut self, terminal: Option<Terminal>) -> Self {
        self.terminal = terminal;
        self
    }
}

/// A running process. It blocks while its output is not read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Process {
    /// Standard input. Shutting this down, or dropping it, ends the input.
    pub stdin: Stream,
    /// Standard output. After this is dropped, the process's writes fail with a broken pipe.
    pub stdout: Stream,
    /// Standard error. `None` if that goes to the terminal.
    pub stderr: Option<Stream>,
    /// Sends signals to the process, and waits for it.
    pub handle: ProcessHandle,
}

/// The exit status and the output of a finished process.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// How the process ended.
    pub status: ExitStatus,
    /// All of standard output.
    pub stdout: Vec<u8>,
    /// All of standard error.
    pub stderr: Vec<u8>,
}

impl Process {
    /// Ends the process's input, waits for the process to end, and returns its status and output.
    /// Fails if either output is over 64 MiB.
    pub async fn output(mut self) -> Result<Output> {
        // This fails only if the process has closed its input or has ended already.
        let _ = self.stdin.shutdown().await;
        let (stdout, stderr) = tokio::try_join!(collect(Some(self.stdout)), collect(self.stderr))?;
        Ok(Output {
            status: self.handle.wait().await?,
            stdout,
            stderr,
        })
    }
}

/// Reads `stream` to its end. Fails if it is longer than [`MAX_OUTPUT_BYTES`].
async fn collect(stream: Option<Stream>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let length = stream
            .take(MAX_OUTPUT_BYTES + 1)
            .read_to_end(&mut bytes)
            .await
            .map_err(Error::io("read the output"))?;
        if length as u64 > MAX_OUTPUT_BYTES {
            return Err(Error::OutputTooLarge {
                limit: MAX_OUTPUT_BYTES,
            });
        }
    }
    Ok(bytes)
}

/// Controls a process, from any task.
#[derive(Clone, Debug)]
pub struct ProcessHandle {
    controls: mpsc::UnboundedSender<Control>,
    exit: watch::Receiver<Option<ExitResult>>,
}

/// How a process ended, or why that will never be known.
pub(crate) type ExitResult = Result<ExitStatus, Death>;

/// A request for a running process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Control {
    Signal(i32),
    Resize(WindowSize),
}

impl ProcessHandle {
    /// Returns a handle, a receiver for the controls that it sends, and a sender for the exit
    /// status.
    pub(crate) fn new() -> (
        Self,
        mpsc::UnboundedReceiver<Control>,
        watch::Sender<Option<ExitResult>>,
    ) {
        let (controls, control_receiver) = mpsc::unbounded_channel();
        let (exit_sender, exit) = watch::channel(None);
        (Self { controls, exit }, control_receiver, exit_sender)
    }

    /// Queues a signal or a resize for the process. Does nothing if the process has ended.
    pub(crate) fn control(&self, control: Control) {
        // This fails only if the process has ended already.
        let _ = self.controls.send(control);
    }

    /// Sends a signal to the process and its group. Unread output does not delay it.
    pub fn signal(&self, signal: i32) {
        self.control(Control::Signal(signal));
    }

    /// Sends `SIGTERM` to the process and its group, and `SIGKILL` ten seconds later. Returns when
    /// the process has ended, or five seconds after that.
    pub async fn terminate(&self) {
        for (signal, time) in [(libc::SIGTERM, GRACE_PERIOD), (libc::SIGKILL, KILL_TIMEOUT)] {
            self.signal(signal);
            if timeout(time, self.wait()).await.is_ok() {
                return;
            }
        }
    }

    /// Resizes the process's terminal.
    pub fn resize(&self, size: WindowSize) {
        self.control(Control::Resize(size));
    }

    /// Waits until the process has ended. Fails if the sandbox ends first.
    pub async fn wait(&self) -> Result<ExitStatus> {
        let mut exit = self.exit.clone();
        if let Ok(exit) = exit.wait_for(Option::is_some).await
            && let Some(result) = &*exit
        {
            return result.clone().map_err(Error::Died);
        }
        let death = Death::ended("the sandbox ended before the command did");
        Err(Error::Died(death))
    }

    /// Returns the exit status. `None` while the process runs, or if the guest ended first.
    pub fn status(&self) -> Option<ExitStatus> {
        self.exit.borrow().clone()?.ok()
    }
}

//! Processes in a guest.

mod spawner;

use std::ffi::OsStr;

use belljar_protocol::{ExitStatus, WindowSize};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

pub(crate) use self::spawner::{Defaults, Spawner};
use crate::error::{Death, Error, Result};
use crate::guest::Stream;
use crate::text::OsText;

/// The most that [`Process::output`] collects from each stream.
const OUTPUT_LIMIT: u64 = 64 << 20;

/// A program to run in a sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct Command {
    argv: Vec<OsText>,
    env: Vec<(OsText, OsText)>,
    dir: Option<OsText>,
    user: Option<String>,
    terminal: Option<Terminal>,
}

/// A terminal for a process's standard input and output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terminal {
    /// Its first size.
    pub size: WindowSize,
    /// Whether standard error goes there too, rather than to a stream of its own.
    pub shows_errors: bool,
}

impl Command {
    /// The program and its arguments.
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

    /// Where it starts: a guest path, or one relative to the sandbox's working directory.
    pub fn dir(mut self, directory: impl AsRef<OsStr>) -> Self {
        self.dir = Some(OsText::from(&directory));
        self
    }

    /// Its user, as `USER[:GROUP]`, in place of the sandbox's.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Gives it a terminal, or else pipes.
    pub fn terminal(mut self, terminal: Option<Terminal>) -> Self {
        self.terminal = terminal;
        self
    }
}

/// A running process. It stalls while its output is not read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Process {
    /// Write its input here. Shutting this down, or dropping it, ends the input.
    pub stdin: Stream,
    /// Its output. Dropping this breaks its pipe.
    pub stdout: Stream,
    /// Its errors, unless they go to its terminal.
    pub stderr: Option<Stream>,
    /// Signals it, and waits for it.
    pub handle: ProcessHandle,
}

/// All that a finished process wrote.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

impl Process {
    /// Ends the process's input, and collects up to 64 MiB of each output. More is an error.
    pub async fn output(mut self) -> Result<Output> {
        // It may have ended already.
        let _ = self.stdin.shutdown().await;
        let (stdout, stderr) = tokio::try_join!(collect(Some(self.stdout)), collect(self.stderr))?;
        Ok(Output {
            status: self.handle.wait().await?,
            stdout,
            stderr,
        })
    }
}

async fn collect(stream: Option<Stream>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let length = stream
            .take(OUTPUT_LIMIT + 1)
            .read_to_end(&mut bytes)
            .await
            .map_err(Error::io("read the output"))?;
        if length as u64 > OUTPUT_LIMIT {
            return Err(Error::OutputTooLarge {
                limit: OUTPUT_LIMIT,
            });
        }
    }
    Ok(bytes)
}

/// Controls a process, from any task.
#[derive(Clone, Debug)]
pub struct ProcessHandle {
    controls: mpsc::UnboundedSender<Control>,
    end: watch::Receiver<Option<End>>,
}

/// How a process ended, or why that will never be known.
pub(crate) type End = Result<ExitStatus, Death>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Control {
    Signal(i32),
    Resize(WindowSize),
}

impl ProcessHandle {
    /// A handle, the controls that it sends, and the place to put the process's end.
    pub(crate) fn new() -> (
        Self,
        mpsc::UnboundedReceiver<Control>,
        watch::Sender<Option<End>>,
    ) {
        let ((controls, received), (ending, end)) =
            (mpsc::unbounded_channel(), watch::channel(None));
        (Self { controls, end }, received, ending)
    }

    pub(crate) fn control(&self, control: Control) {
        // A process that has ended needs no more.
        let _ = self.controls.send(control);
    }

    /// Sends a signal to the process and its group. Unread output does not delay it.
    pub fn signal(&self, signal: i32) {
        self.control(Control::Signal(signal));
    }

    /// Resizes its terminal.
    pub fn resize(&self, size: WindowSize) {
        self.control(Control::Resize(size));
    }

    /// Waits until it has ended. Fails if the sandbox ends first.
    pub async fn wait(&self) -> Result<ExitStatus> {
        let end = self
            .end
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|end| end.clone());
        end.unwrap_or_else(|| Err(Death::ended("the sandbox ended before the command did")))
            .map_err(Error::Died)
    }

    /// How it ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        self.end.borrow().clone()?.ok()
    }
}

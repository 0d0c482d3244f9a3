//! Processes in a guest.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use belljar_images::ImageConfig;
use belljar_protocol::{Exec, ExitStatus, Id, Outcome, Request, WindowSize};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{broadcast, mpsc, watch};

use crate::builder::Options;
use crate::guest::Guest;
use crate::text::OsText;
use crate::{Error, Result, Stream, printable};

/// The most that [`Process::output`] collects from each stream.
const OUTPUT_LIMIT: u64 = 64 << 20;

/// A signal or a new size that is not confirmed by then no longer holds up the next one.
const CONTROL_PATIENCE: Duration = Duration::from_secs(1);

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
            return Err(Error::Refused(format!(
                "the output is over {} MiB. Read it as a stream",
                OUTPUT_LIMIT >> 20
            )));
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
pub(crate) type End = Result<ExitStatus, String>;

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
        end.unwrap_or_else(|| Err("the sandbox ended before the command did".into()))
            .map_err(Error::Died)
    }

    /// How it ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        self.end.borrow().clone()?.ok()
    }
}

/// What a sandbox runs, and where, unless told otherwise.
#[derive(Clone)]
pub(crate) struct Defaults {
    pub main: Command,
    /// A build step has no user at hand, and must leave nothing of ours in its layer.
    pub has_desktop: bool,
    dir: PathBuf,
}

impl Defaults {
    pub fn new(options: &Options, image: &ImageConfig) -> Self {
        let mut main = Command::new(&image.entrypoint);
        main.argv.extend(if options.command.is_empty() {
            Command::new(&image.cmd).argv
        } else {
            options.command.clone()
        });
        Self {
            main,
            has_desktop: !options.is_step(),
            dir: within(options.workspace.clone(), options.workdir.clone()),
        }
    }

    /// The guest path that `path` means. `None` means the working directory.
    pub fn resolve(&self, path: Option<OsText>) -> PathBuf {
        within(self.dir.clone(), path)
    }
}

fn within(mut base: PathBuf, dir: Option<OsText>) -> PathBuf {
    base.extend(dir.map(OsString::from));
    base
}

/// Starts processes in one guest.
#[derive(Clone)]
pub(crate) struct Spawner {
    pub guest: Guest,
    pub defaults: Defaults,
    /// Signals for every process that was started here.
    pub signals: broadcast::Sender<i32>,
}

impl Spawner {
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        let Command {
            argv,
            env,
            dir,
            user,
            terminal,
        } = command;
        let argv: Vec<OsString> = argv.into_iter().map(OsString::from).collect();
        let program = printable(argv.first().ok_or(Error::NoCommand)?);
        let guest = &self.guest;
        let (process, signals) = (guest.next_id(), self.signals.subscribe());
        let ((stdin_id, stdin), (stdout_id, stdout)) =
            (guest.expect_stream(), guest.expect_stream());
        let has_stderr = !terminal.is_some_and(|terminal| terminal.shows_errors);
        let (stderr_id, stderr) = has_stderr.then(|| guest.expect_stream()).unzip();
        let exec = Exec {
            process,
            argv,
            env: env
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            dir: self.defaults.resolve(dir).into(),
            user,
            terminal: terminal.map(|terminal| terminal.size),
            stdin: stdin_id,
            stdout: stdout_id,
            stderr: stderr_id,
        };
        match guest.call(Request::Exec(exec)).await? {
            Outcome::NotFound => return Err(Error::CommandNotFound(program)),
            Outcome::NotExecutable(reason) => {
                return Err(Error::NotExecutable(program, printable(reason)));
            }
            _ => {}
        }
        let (handle, controls, ending) = ProcessHandle::new();
        tokio::spawn(follow(guest.clone(), process, controls, signals, ending));
        let stderr = match stderr {
            Some(stream) => Some(stream.await?),
            None => None,
        };
        Ok(Process {
            stdin: stdin.await?,
            stdout: stdout.await?,
            stderr,
            handle,
        })
    }
}

/// Passes controls to a process until it ends.
async fn follow(
    guest: Guest,
    process: Id,
    mut controls: mpsc::UnboundedReceiver<Control>,
    mut signals: broadcast::Receiver<i32>,
    ending: watch::Sender<Option<End>>,
) {
    let pass_controls = async {
        loop {
            let request = tokio::select! {
                Some(control) = controls.recv() => match control {
                    Control::Signal(signal) => Request::Signal(process, signal),
                    Control::Resize(size) => Request::Resize(process, size),
                },
                Ok(signal) = signals.recv() => Request::Signal(process, signal),
                else => return std::future::pending().await,
            };
            let _ = tokio::time::timeout(CONTROL_PATIENCE, guest.call(request)).await;
        }
    };
    let outcome = tokio::select! {
        outcome = guest.call(Request::Wait(process)) => outcome,
        never = pass_controls => never,
    };
    ending.send_replace(Some(match outcome {
        Ok(Outcome::Exited(status)) => Ok(status),
        Ok(_) => Err("the guest's agent did not say how the command ended".into()),
        Err(error) => Err(error.with_causes()),
    }));
}

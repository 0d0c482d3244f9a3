//! Has the guest agent (PID 1 in the guest) start a process, and waits for the process to end.

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use belljar_images::ImageConfig;
use belljar_logging::printable;
use belljar_protocol::{Exec, Id, Outcome, Request};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::timeout;
use tracing::{Instrument, debug, info};

use super::{Command, Control, ExitResult, Process, ProcessHandle};
use crate::error::{Death, Error, Result};
use crate::guest::Guest;
use crate::spec::GuestSpec;
use crate::text::OsText;

/// How long to wait for the guest agent to confirm a signal or a resize before sending the next
/// one.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(1);

/// A sandbox's main command, and the default working directory of its processes.
#[derive(Clone)]
pub(crate) struct Defaults {
    pub main: Command,
    dir: PathBuf,
}

impl Defaults {
    /// Works out the main command: the image's `Entrypoint`, followed by the spec's command or else
    /// the image's `Cmd`.
    pub fn new(guest: &GuestSpec, image: &ImageConfig) -> Self {
        let mut main = Command::new(&image.entrypoint);
        main.is_main = true;
        main.argv.extend(if guest.command.is_empty() {
            Command::new(&image.cmd).argv
        } else {
            guest.command.clone()
        });
        Self {
            main,
            dir: guest.workdir.clone(),
        }
    }

    /// Resolves `path` against the working directory. For `None`, returns the working directory.
    pub fn resolve(&self, path: Option<OsText>) -> PathBuf {
        let mut resolved = self.dir.clone();
        resolved.extend(path.map(OsString::from));
        resolved
    }
}

/// Starts processes in one guest.
#[derive(Clone)]
pub(crate) struct Spawner {
    pub guest: Guest,
    pub defaults: Defaults,
    /// Carries signals to every process that this spawner has started.
    pub signals: broadcast::Sender<i32>,
    /// The listeners that pass to the output log what a process's children write after it has ended.
    pub late_output: [Id; 2],
}

impl Spawner {
    /// Sends `signal` to every running process that this spawner has started.
    pub fn signal_all(&self, signal: i32) {
        // This fails only if no process is running.
        let _ = self.signals.send(signal);
    }

    /// Starts `command` in the guest, and returns once its streams are connected. Fails if the
    /// command is empty, not found or not executable.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        let result = self.try_spawn(command).await;
        if let Err(error) = &result {
            // The message can quote the command.
            debug!(code = error.code(), "cannot start a process");
        }
        result
    }

    /// Does the work of [`spawn`](Self::spawn), and leaves a task that forwards signals to the
    /// process and waits for its end.
    async fn try_spawn(&self, command: Command) -> Result<Process> {
        let Command {
            argv,
            env,
            dir,
            user,
            terminal,
            is_main,
        } = command;
        let argv: Vec<OsString> = argv.into_iter().map(OsString::from).collect();
        let program = printable(argv.first().ok_or(Error::NoCommand)?);

        let guest = &self.guest;
        let process = guest.next_id();
        // Subscribe first, so that a stop which begins during the call reaches this process too.
        let signals = self.signals.subscribe();
        let (stdin_id, stdin) = guest.expect_stream();
        let (stdout_id, stdout) = guest.expect_stream();
        let (stderr_id, stderr) = if terminal.is_some_and(|terminal| terminal.shows_errors) {
            (None, None)
        } else {
            let (id, stream) = guest.expect_stream();
            (Some(id), Some(stream))
        };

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
            late_output: (!is_main).then_some(self.late_output),
        };
        match guest.call(Request::Exec(exec)).await? {
            Outcome::NotFound => return Err(Error::CommandNotFound(program)),
            Outcome::NotExecutable(reason) => {
                return Err(Error::NotExecutable(program, printable(reason)));
            }
            _ => {}
        }
        info!(
            process = process.0,
            terminal = terminal.is_some(),
            "started a process"
        );

        let (handle, controls, exit_sender) = ProcessHandle::new();
        let task = wait_for_exit(guest.clone(), process, controls, signals, exit_sender);
        tokio::spawn(task.in_current_span());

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

/// Forwards signals and resizes to `process` until it ends, and then sends how it ended.
async fn wait_for_exit(
    guest: Guest,
    process: Id,
    controls: mpsc::UnboundedReceiver<Control>,
    signals: broadcast::Receiver<i32>,
    exit_sender: watch::Sender<Option<ExitResult>>,
) {
    let started = Instant::now();
    let outcome = tokio::select! {
        outcome = guest.call_with_retry(|| Request::Wait(process)) => outcome,
        never = forward_controls(&guest, process, controls, signals) => match never {},
    };
    let exit = match outcome {
        Ok(Outcome::Exited(status)) => Ok(status),
        Ok(_) => Err(Death::ended(
            "the guest agent did not say how the command ended",
        )),
        Err(Error::Died(death)) => Err(death),
        Err(error) => Err(Death::ended(error.with_causes())),
    };

    let process = process.0;
    let elapsed = started.elapsed();
    match &exit {
        Ok(status) => info!(process, ?status, ?elapsed, "a process has ended"),
        Err(death) => {
            info!(process, cause = ?death.cause, ?elapsed, "a process has no exit status");
        }
    }
    exit_sender.send_replace(Some(exit));
}

/// Sends the guest agent the signals and resizes from the process's handles (`controls`), and the
/// signals that are meant for every process (`signals`). Never returns, and only logs a failure.
async fn forward_controls(
    guest: &Guest,
    process: Id,
    mut controls: mpsc::UnboundedReceiver<Control>,
    mut signals: broadcast::Receiver<i32>,
) -> Infallible {
    loop {
        let control = tokio::select! {
            Some(control) = controls.recv() => control,
            Ok(signal) = signals.recv() => Control::Signal(signal),
            else => return std::future::pending().await,
        };
        let request = match control {
            Control::Signal(signal) => Request::Signal(process, signal),
            Control::Resize(size) => Request::Resize(process, size),
        };
        match timeout(CONTROL_TIMEOUT, guest.call(request)).await {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => {
                let code = error.code();
                debug!(
                    process = process.0,
                    ?control,
                    code,
                    "cannot control a process"
                );
            }
            Err(_) => {
                debug!(
                    process = process.0,
                    ?control,
                    "a control was not confirmed in time"
                );
            }
        }
    }
}

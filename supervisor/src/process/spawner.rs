//! Has the agent start a process, and follows it to its end.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use belljar_images::ImageConfig;
use belljar_logging::printable;
use belljar_protocol::{Exec, Id, Outcome, Request};
use tokio::sync::{broadcast, mpsc, watch};
use tracing::Instrument;

use super::{Command, Control, End, Process, ProcessHandle};
use crate::error::{Death, Error, Result};
use crate::guest::Guest;
use crate::spec::GuestSpec;
use crate::text::OsText;

/// A signal or a new size that is not confirmed by then no longer holds up the next one.
const CONTROL_PATIENCE: Duration = Duration::from_secs(1);

/// What a sandbox runs, and where, unless told otherwise.
#[derive(Clone)]
pub(crate) struct Defaults {
    pub main: Command,
    dir: PathBuf,
}

impl Defaults {
    pub fn new(guest: &GuestSpec, image: &ImageConfig) -> Self {
        let mut main = Command::new(&image.entrypoint);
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

    /// The guest path that `path` means. `None` means the working directory.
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
        tokio::spawn(follow(guest.clone(), process, controls, signals, ending).in_current_span());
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
        outcome = guest.call_with_retry(|| Request::Wait(process)) => outcome,
        never = pass_controls => never,
    };
    ending.send_replace(Some(match outcome {
        Ok(Outcome::Exited(status)) => Ok(status),
        Ok(_) => Err(Death::ended(
            "the guest agent did not say how the command ended",
        )),
        Err(Error::Died(death)) => Err(death),
        Err(error) => Err(Death::ended(error.with_causes())),
    }));
}

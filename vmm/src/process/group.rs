//! The child processes that run one VM (a "machine"). They start together, and when one ends the
//! others are killed.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tracing::{debug, info, warn};

use super::output::{Console, ConsoleTail, Stderr};
use super::{CHILD_NAME, ChildConfig, ChildRole, READY};
use crate::descriptors;
use crate::error::{Context, Error};
use crate::exit::Exit;
use crate::notifier::Notifier;

/// Why a machine's processes are being ended.
#[derive(Debug, PartialEq)]
enum EndReason {
    /// The child with this index has exited.
    ChildExited(usize),
    GuestHalted,
    KillRequested,
}

/// A machine's child processes. Dropping it kills and reaps them.
pub struct ProcessGroup {
    children: Vec<ChildProcess>,
    console: Console,
}

impl ProcessGroup {
    /// Starts a process for each role (a child's job), sends each its configuration, and waits with
    /// no timeout until each is set up and, if `jail` is set, jailed. If one fails, all are killed.
    pub fn start(
        roles: Vec<impl ChildRole>,
        jail: bool,
        console_tail: ConsoleTail,
    ) -> Result<Self, Error> {
        let started = Instant::now();
        let console = Console::new(console_tail).context("create the console's pipe")?;
        let mut children = Vec::new();
        for role in &roles {
            let child = ChildProcess::spawn(role, &console);
            children.push(child.context("start the machine's process")?);
        }

        for (child, role) in children.iter_mut().zip(roles) {
            let config = ChildConfig {
                supervisor_pid: std::process::id(),
                log_level: belljar_logging::child_level().to_string(),
                jail,
                role,
            };
            if let Err(error) = descriptors::send_message(&child.socket, &config) {
                return Err(child.start_error(error));
            }
        }

        for child in &mut children {
            if let Err(error) = child.wait_until_ready() {
                return Err(child.start_error(error));
            }
            info!(process = child.name, elapsed = ?started.elapsed(), "a process is ready");
        }
        Ok(Self { children, console })
    }

    pub fn pids(&self) -> Vec<u32> {
        self.children
            .iter()
            .map(|child| child.process.id())
            .collect()
    }

    /// Forwards the children's output until a child exits, the guest halts or `kill` is signalled.
    /// Then kills and reaps all the children, and returns how the machine ended.
    pub fn run_to_completion(mut self, kill: &Notifier) -> Exit {
        let reason = self.wait_for_end(kill);
        debug!(?reason, "ending the machine's processes");

        let mut first_failure = None;
        for (index, child) in self.children.iter_mut().enumerate() {
            let exited_by_itself = matches!(reason, Ok(EndReason::ChildExited(i)) if i == index);
            let failure = child.stop(exited_by_itself);
            // One failure can cause another. The machine process is listed first, so its failure
            // is the one that is reported.
            if first_failure.is_none() {
                first_failure = failure;
            }
        }
        self.console.finish();

        match (reason, first_failure) {
            (Ok(EndReason::KillRequested), _) => Exit::Killed,
            (_, Some(failure)) => failure,
            (Ok(_), None) => Exit::Stopped,
            (Err(error), None) => Exit::Failed {
                process: "the machine's monitor",
                status: None,
                stderr_tail: error.to_string(),
            },
        }
    }

    /// Forwards the children's output until there is a reason to end the machine.
    fn wait_for_end(&mut self, kill: &Notifier) -> io::Result<EndReason> {
        loop {
            let mut watched = Vec::new();
            watched.extend(self.children.iter().map(|child| child.pidfd.as_fd()));
            let kill_index = watched.len();
            watched.extend([kill.as_fd(), self.console.as_fd()]);
            watched.extend(self.children.iter().map(|child| child.stderr.as_fd()));
            match first_readable(&watched)? {
                Some(index) if index < kill_index => return Ok(EndReason::ChildExited(index)),
                Some(index) if index == kill_index => return Ok(EndReason::KillRequested),
                _ => {}
            }

            self.console.read_chunk();
            if self.console.shows_halt() {
                return Ok(EndReason::GuestHalted);
            }
            for child in &mut self.children {
                child.stderr.read_chunk();
            }
        }
    }
}

/// One child process. Dropping it kills and reaps the process, and removes `cleanup_dir`.
struct ChildProcess {
    name: &'static str,
    process: Child,
    /// Becomes readable when the process exits.
    pidfd: OwnedFd,
    /// The other end of the child's stdin.
    socket: UnixStream,
    stderr: Stderr,
    /// A directory to remove after the process has ended.
    cleanup_dir: Option<PathBuf>,
}

impl ChildProcess {
    /// Runs this program again as a child, which then waits for its configuration.
    fn spawn(role: &impl ChildRole, console: &Console) -> io::Result<Self> {
        let (socket, stdin) = UnixStream::pair()?;
        let stderr = Stderr::new(role.log_source())?;
        // This path is the running program, even after an upgrade has replaced its file.
        let mut process = Command::new("/proc/self/exe")
            .arg0(CHILD_NAME)
            .env_clear()
            .current_dir("/")
            // The terminal signals its foreground group, and Ctrl-C is for the guest's command.
            .process_group(0)
            .stdin(OwnedFd::from(stdin))
            .stdout(console.writer()?)
            .stderr(stderr.writer()?)
            .spawn()?;
        debug!(
            process = role.name(),
            pid = process.id(),
            "started a process"
        );

        let pidfd = match pidfd_open(Pid::from_child(&process), PidfdFlags::empty()) {
            Ok(pidfd) => pidfd,
            Err(error) => {
                kill_and_reap(&mut process);
                return Err(error.into());
            }
        };
        Ok(Self {
            name: role.name(),
            process,
            pidfd,
            socket,
            stderr,
            cleanup_dir: role.cleanup_dir(),
        })
    }

    /// Waits for the child's [`READY`] message. Forwards the child's log meanwhile, so that a full
    /// pipe cannot block the child, and so that a setup that hangs shows its last step.
    fn wait_until_ready(&mut self) -> io::Result<()> {
        const SOCKET_INDEX: usize = 0;
        loop {
            let readable = first_readable(&[self.socket.as_fd(), self.stderr.as_fd()])?;
            self.stderr.read_chunk();
            if readable == Some(SOCKET_INDEX) {
                return self.socket.read_exact(&mut [0; READY.len()]);
            }
        }
    }

    /// Kills and reaps the process, and logs the rest of its stderr. Returns how it failed, or
    /// `None` if it exited successfully or died from this kill. With `exited_by_itself`, a
    /// `SIGKILL` came from elsewhere, and counts as a failure.
    fn stop(&mut self, exited_by_itself: bool) -> Option<Exit> {
        let status = kill_and_reap(&mut self.process);
        self.stderr.finish();

        if let Some(status) = status {
            debug!(process = self.name, %status, "reaped a process");
            let was_killed_here = !exited_by_itself && status.signal() == Some(libc::SIGKILL);
            if status.success() || was_killed_here {
                return None;
            }
        }
        Some(Exit::Failed {
            process: self.name,
            status,
            stderr_tail: self.stderr.tail(),
        })
    }

    /// Stops a child whose socket failed with `error` during setup, and returns the most helpful
    /// error: the child's own message, else its exit status, else `error`.
    fn start_error(&mut self, error: io::Error) -> Error {
        let exited_by_itself = matches!(
            error.kind(),
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof
        );
        let failure = self.stop(exited_by_itself);
        debug!(process = self.name, %error, "a process did not become ready");

        let message = self.stderr.tail();
        if !message.is_empty() {
            let exit_status = match failure {
                Some(Exit::Failed { status, .. }) => status.and_then(|status| status.code()),
                _ => None,
            };
            return Error::from_child(message, exit_status);
        }
        match failure {
            Some(exit) => Error::from_child(exit.to_string(), None),
            None => Error::Io {
                action: "talk to the machine's process",
                source: error,
            },
        }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        kill_and_reap(&mut self.process);
        // If another child failed to start, this child's output has not been logged yet.
        self.stderr.finish();

        // Usually the directory was never created.
        if let Some(path) = &self.cleanup_dir
            && let Err(error) = std::fs::remove_dir_all(path)
            && error.kind() != ErrorKind::NotFound
        {
            warn!(%error, ?path, "cannot remove a process's directory");
        }
    }
}

/// Kills `process` unless it has exited, and returns its status if that is known. Calling this
/// again returns the same status.
fn kill_and_reap(process: &mut Child) -> Option<ExitStatus> {
    match process.kill().and_then(|()| process.wait()) {
        Ok(status) => Some(status),
        Err(error) => {
            warn!(%error, pid = process.id(), "cannot kill or reap a process");
            None
        }
    }
}

/// Waits until one of `fds` is readable or closed, and returns the lowest index of those that are.
fn first_readable(fds: &[BorrowedFd<'_>]) -> io::Result<Option<usize>> {
    let mut watched: Vec<_> = fds
        .iter()
        .map(|fd| PollFd::from_borrowed_fd(*fd, PollFlags::IN))
        .collect();
    retry_on_intr(|| poll(&mut watched, None))?;
    Ok(watched.iter().position(|fd| !fd.revents().is_empty()))
}

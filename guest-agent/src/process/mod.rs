//! Starts and tracks the processes that the host asks for.
//!
//! As PID 1, the guest agent also inherits every orphaned process, and must reap those too.

mod launch;
mod leader;
mod stdio;

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use belljar_protocol::{Exec, ExitStatus, Id, Outcome, WindowSize};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};
use tracing::{debug, warn};

pub use self::launch::DEFAULT_PATH;
use crate::threads;
use crate::users::User;

/// How long to wait for killed processes to exit, and so to write out and close their files.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// Every process that the host has started and not yet waited for.
#[derive(Default)]
pub struct Processes {
    table: Mutex<Table>,
    /// Notified whenever the table changes.
    changed: Condvar,
}

#[derive(Default)]
struct Table {
    started: HashMap<Id, Process>,
    /// Whether the guest agent has any child process, including those that are not in `started`.
    has_children: bool,
}

struct Process {
    pid: Pid,
    /// The master side of the process's terminal, if it has one.
    terminal: Option<Arc<OwnedFd>>,
    state: State,
}

enum State {
    Running {
        /// Closing this pipe tells the output threads that the process has ended.
        _alive: PipeWriter,
    },
    Ended(ExitStatus),
}

impl Process {
    fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }
}

impl Processes {
    /// Returns an empty table, and starts the thread that reaps child processes.
    pub fn start() -> Result<Arc<Self>> {
        let processes = Arc::new(Self::default());
        let reaper = Arc::clone(&processes);
        threads::spawn(move || reaper.reap_forever())?;
        Ok(processes)
    }

    fn lock_table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until `ready` is true of the table, and returns the table locked.
    fn lock_table_when(&self, ready: impl Fn(&Table) -> bool) -> MutexGuard<'_, Table> {
        self.changed
            .wait_while(self.lock_table(), |table| !ready(table))
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Connects a process's streams to the host, starts the process, and adds it to the table. Does
    /// not wait for it to end.
    ///
    /// A program that is missing or cannot be run gives [`Outcome::NotFound`] or
    /// [`Outcome::NotExecutable`], not an error. A missing working directory is an error.
    pub fn exec(&self, exec: &Exec, user: &User, env: &[(OsString, OsString)]) -> Result<Outcome> {
        let dir = Path::new(&exec.dir);
        ensure!(
            dir.is_dir(),
            "the working directory {} does not exist in the guest",
            dir.display()
        );

        let (child_ends, agent_ends) =
            stdio::open(exec, user).context("create the standard streams")?;
        let needs_leader = exec.terminal.is_some() && exec.late_output.is_some();
        let (command_id, leader_report) = needs_leader.then(std::io::pipe).transpose()?.unzip();
        let mut command = launch::command(exec, user, env, child_ends, leader_report)?;
        let (ended, alive) = std::io::pipe()?;
        // The streams are connected first, so that the command never runs if this request fails.
        let terminal = agent_ends.terminal();
        agent_ends
            .connect(ended)
            .context("connect the standard streams")?;

        // The lock is held during the spawn, so that the reaper never sees a child that is not in
        // the table yet.
        let mut table = self.lock_table();
        let spawned = command.spawn();
        // A command that cannot be run leaves a child to reap if it had a leader.
        table.has_children = true;
        self.changed.notify_all();
        drop(command);
        let child = match spawned {
            Ok(child) => child,
            Err(error) => {
                warn!(%error, "cannot start a process");
                if error.kind() == ErrorKind::NotFound {
                    return Ok(Outcome::NotFound);
                }
                let reason = threads::explain_spawn_error(error).to_string();
                return Ok(Outcome::NotExecutable(reason));
            }
        };
        let process = Process {
            pid: match command_id {
                Some(report) => leader::read_command_id(report).context("start the command")?,
                None => Pid::from_child(&child),
            },
            terminal,
            state: State::Running { _alive: alive },
        };
        table.started.insert(exec.process, process);
        Ok(Outcome::Done)
    }

    /// Starts a process that the host does not track. Returns a pidfd that becomes readable when
    /// the process exits.
    pub fn start_service(&self, command: &mut std::process::Command) -> std::io::Result<OwnedFd> {
        let mut table = self.lock_table();
        let pid = Pid::from_child(&command.spawn()?);
        table.has_children = true;
        self.changed.notify_all();
        Ok(rustix::process::pidfd_open(pid, PidfdFlags::empty())?)
    }

    /// Blocks until the process has ended, removes it from the table, and returns its status. Fails
    /// if `id` is unknown or was already waited for.
    pub fn wait(&self, id: Id) -> Result<ExitStatus> {
        let is_running = |table: &Table| table.started.get(&id).is_some_and(Process::is_running);
        let mut table = self.lock_table_when(|table| !is_running(table));
        match table.started.remove(&id).map(|process| process.state) {
            Some(State::Ended(status)) => Ok(status),
            _ => bail!("no such process"),
        }
    }

    /// Sends `signal` to the process's group, if the process is still running.
    pub fn signal(&self, id: Id, signal: i32) -> Result<()> {
        let signal = Signal::from_named_raw(signal).context("no such signal")?;
        if let Some(process) = self.lock_table().started.get(&id)
            && process.is_running()
        {
            rustix::process::kill_process_group(process.pid, signal)?;
        }
        Ok(())
    }

    /// Resizes the process's terminal, if it has one.
    pub fn resize(&self, id: Id, size: WindowSize) -> Result<()> {
        if let Some(process) = self.lock_table().started.get(&id)
            && let Some(terminal) = &process.terminal
        {
            stdio::resize(terminal, size)?;
        }
        Ok(())
    }

    /// Kills every process but the guest agent, and waits up to [`KILL_TIMEOUT`] for them to exit.
    ///
    /// When a process exits, the kernel writes its modified mapped pages back to the shares.
    pub fn kill_all(&self) {
        let table = self.lock_table();
        // Signalling process group 1 is `kill(-1)`, which Linux takes to mean every process except
        // PID 1. The call fails only if there is nothing to kill.
        _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
        let (_table, wait) = self
            .changed
            .wait_timeout_while(table, KILL_TIMEOUT, |table| table.has_children)
            .unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            warn!(timeout = ?KILL_TIMEOUT, "some killed processes have not exited");
        }
    }

    /// Reaps each child process when it exits, and records its status.
    fn reap_forever(&self) {
        loop {
            drop(self.lock_table_when(|table| table.has_children));
            // `NOWAIT` blocks without reaping. Children are reaped only under the lock, because
            // `Command::spawn` reaps its own child if the program cannot be run. An error here
            // means a signal or no children, and the next step handles both.
            _ = rustix::process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);

            let mut table = self.lock_table();
            table.has_children = loop {
                match rustix::process::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) => table.record_exit(pid, status),
                    Ok(None) => break true,
                    // `ECHILD`: no child is left.
                    Err(_) => break false,
                }
            };
            self.changed.notify_all();
        }
    }
}

impl Table {
    /// Stores the exit status of `pid`, if the host started that process. This drops the process's
    /// `_alive` pipe, so its output streams end soon after.
    fn record_exit(&mut self, pid: Pid, status: WaitStatus) {
        let mut processes = self.started.values_mut();
        let Some(process) = processes.find(|process| process.pid == pid && process.is_running())
        else {
            return;
        };
        let low_byte = |number: i32| number.to_le_bytes()[0];
        process.state = State::Ended(match status.terminating_signal() {
            Some(libc::SIGKILL) if was_oom_killed(pid) => ExitStatus::OutOfMemory,
            Some(signal) => ExitStatus::Signal(low_byte(signal)),
            None => ExitStatus::Code(status.exit_status().map_or(u8::MAX, low_byte)),
        });
    }
}

/// Returns whether the kernel's log says that the OOM killer killed `pid`.
fn was_oom_killed(pid: Pid) -> bool {
    let opened = fs::File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/kmsg");
    let log = match opened {
        Ok(log) => BufReader::new(log),
        Err(error) => {
            debug!(%error, "cannot read the kernel's log");
            return false;
        }
    };
    let message = format!("Killed process {pid} ");
    // A non-blocking read fails at the end of the log.
    let mut lines = log.lines().map_while(Result::ok);
    lines.any(|line| line.contains(&message))
}

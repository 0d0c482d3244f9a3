//! The processes that the host starts, and the reaping of all others.

mod launch;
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

use anyhow::{Context, Result, ensure};
use belljar_protocol::{Exec, ExitStatus, Id, Outcome, WindowSize};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

pub use self::launch::DEFAULT_PATH;
use crate::users::User;

/// How long killed processes get to close their files before the power goes.
const LAST_WRITES: Duration = Duration::from_secs(30);

/// Every process that the host has started and not yet waited for.
#[derive(Default)]
pub struct Processes {
    table: Mutex<Table>,
    changed: Condvar,
}

#[derive(Default)]
struct Table {
    started: HashMap<Id, Started>,
    has_children: bool,
}

struct Started {
    pid: Pid,
    terminal: Option<Arc<OwnedFd>>,

    state: State,
}

enum State {
    /// Dropping the pipe tells the output streams to finish.
    Running {
        _alive: PipeWriter,
    },
    Ended(ExitStatus),
}

impl Processes {
    /// An empty table, with a thread that reaps.
    pub fn start() -> Result<Arc<Self>> {
        let processes = Arc::new(Self::default());
        let reaper = Arc::clone(&processes);
        crate::spawn(move || reaper.reap())?;
        Ok(processes)
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn table_when(&self, ready: impl Fn(&Table) -> bool) -> MutexGuard<'_, Table> {
        self.changed
            .wait_while(self.table(), |table| !ready(table))
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a process and connects its streams.
    pub fn exec(&self, exec: &Exec, user: &User, env: &[(OsString, OsString)]) -> Result<Outcome> {
        let dir = Path::new(&exec.dir);
        ensure!(
            dir.is_dir(),
            "the working directory {} does not exist in the guest",
            dir.display()
        );
        let (child_ends, ours) = stdio::open(exec, user).context("make the standard streams")?;
        let mut command = launch::command(exec, user, env, child_ends)?;
        let (ended, alive) = std::io::pipe()?;
        // Connected first, so that a command never runs when the host is told that it failed.
        let terminal = ours.terminal();
        ours.connect(ended)
            .context("connect the standard streams")?;

        // Held across the start, so that the reaper never meets a child that is not listed yet.
        let mut table = self.table();
        let child = match command.spawn() {
            Ok(child) => child,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Outcome::NotFound),
            Err(error) => {
                return Ok(Outcome::NotExecutable(
                    crate::explain_start(error).to_string(),
                ));
            }
        };
        let (pid, state) = (Pid::from_child(&child), State::Running { _alive: alive });
        table.started.insert(
            exec.process,
            Started {
                pid,
                terminal,
                state,
            },
        );
        table.has_children = true;
        self.changed.notify_all();

        Ok(Outcome::Done)
    }

    /// Starts a process of the agent's own. The result becomes readable when that has ended.
    pub fn start_service(&self, command: &mut std::process::Command) -> std::io::Result<OwnedFd> {
        let mut table = self.table();
        let pid = Pid::from_child(&command.spawn()?);
        table.has_children = true;
        self.changed.notify_all();
        Ok(rustix::process::pidfd_open(pid, PidfdFlags::empty())?)
    }

    /// Blocks until the process has ended, and forgets it.
    pub fn wait(&self, id: Id) -> Result<ExitStatus> {
        let running = |table: &Table| {
            matches!(
                table.started.get(&id),
                Some(Started {
                    state: State::Running { .. },
                    ..
                })
            )
        };
        match self.table_when(|table| !running(table)).started.remove(&id) {
            Some(Started {
                state: State::Ended(status),
                ..
            }) => Ok(status),
            _ => anyhow::bail!("no such process"),
        }
    }

    /// Signals the process's group, if it still runs.
    pub fn signal(&self, id: Id, signal: i32) -> Result<()> {
        let signal = Signal::from_named_raw(signal).context("no such signal")?;
        if let Some(Started {
            pid,
            state: State::Running { .. },
            ..
        }) = self.table().started.get(&id)
        {
            rustix::process::kill_process_group(*pid, signal)?;
        }
        Ok(())
    }

    /// Resizes the process's terminal, if it has one.
    pub fn resize(&self, id: Id, size: WindowSize) -> Result<()> {
        if let Some(Started {
            terminal: Some(terminal),
            ..
        }) = self.table().started.get(&id)
        {
            stdio::resize(terminal, size)?;
        }
        Ok(())
    }

    /// Kills every process but the agent. Their exit writes mapped pages back to the shares.
    pub fn kill_all(&self) {
        let table = self.table();
        // For the group of init, this is `kill(-1)`. It fails only where there is nothing to kill.
        let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
        drop(
            self.changed
                .wait_timeout_while(table, LAST_WRITES, |table| table.has_children),
        );
    }

    fn reap(&self) {
        loop {
            drop(self.table_when(|table| table.has_children));
            // This only waits. Children are collected under the lock, since `Command::spawn`
            // collects one itself when its program cannot be run.
            let _ =
                rustix::process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut table = self.table();
            table.has_children = loop {
                match rustix::process::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) => table.record(pid, status),
                    Ok(None) => break true,
                    Err(_) => break false,
                }
            };
            self.changed.notify_all();
        }
    }
}

impl Table {
    fn record(&mut self, pid: Pid, status: WaitStatus) {
        let is_it = |process: &&mut Started| {
            process.pid == pid && matches!(process.state, State::Running { .. })
        };
        let Some(process) = self.started.values_mut().find(is_it) else {
            return;
        };
        let byte = |number: i32| number.to_le_bytes()[0];
        process.state = State::Ended(match status.terminating_signal() {
            Some(libc::SIGKILL) if was_killed_for_memory(pid) => ExitStatus::OutOfMemory,
            Some(signal) => ExitStatus::Signal(byte(signal)),
            None => ExitStatus::Code(status.exit_status().map_or(u8::MAX, byte)),
        });
    }
}

fn was_killed_for_memory(pid: Pid) -> bool {
    let log = fs::File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/kmsg");
    let verdict = format!("Killed process {pid} ");
    log.is_ok_and(|log| {
        BufReader::new(log)
            .lines()
            .map_while(Result::ok)
            .any(|line| line.contains(&verdict))
    })
}

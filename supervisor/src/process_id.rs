//! The process that supervises a sandbox, as other processes see it.
//!
//! A process ID alone can come to name another process. Together with the time at which the process
//! started, it cannot.

use std::fs;
use std::io;

use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// Identifies one process, until the host restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProcessId {
    pub pid: i32,
    /// When the process started, in clock ticks after the host's boot.
    started: u64,
}

impl ProcessId {
    /// Returns this process, or `None` without `/proc`.
    pub fn current() -> Option<Self> {
        Some(read_stat(getpid().as_raw_pid())?.0)
    }

    /// Returns whether the process exists, and a signal or a debugger has stopped it.
    pub fn is_stopped(self) -> bool {
        read_stat(self.pid).is_some_and(|(id, state)| id == self && matches!(state, 'T' | 't'))
    }

    /// Sends `signal` to the process. Fails if it has ended, even if another one has its ID.
    pub fn signal(self, signal: Signal) -> io::Result<()> {
        let pid = Pid::from_raw(self.pid.max(0)).ok_or(rustix::io::Errno::SRCH)?;
        // The descriptor keeps naming one process, so it is opened before the check.
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        if read_stat(self.pid).is_none_or(|(id, _)| id != self) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        Ok(pidfd_send_signal(process, signal)?)
    }
}

/// Returns the process that has the ID `pid` now, and the letter of its state.
fn read_stat(pid: i32) -> Option<(ProcessId, char)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // proc_pid_stat(5): field 2 is the program's name, which can hold anything, in parentheses.
    // Field 3 is the state, and field 22 is the start time.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let state = fields.next()?.chars().next()?;
    let started = fields.nth(18)?.parse().ok()?;
    Some((ProcessId { pid, started }, state))
}

//! Keeps a command's background children alive when the command on a terminal ends.
//!
//! When the leader of a session exits, Linux sends `SIGHUP` to the terminal's foreground process
//! group. On the host that leader is the user's shell, which stays. So here a small process takes
//! the shell's place, and moves itself to the foreground before it exits.

#![expect(unsafe_code, reason = "no crate wraps a fork that makes a sibling")]

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, setpgid};
use rustix::stdio::stdin;
use rustix::termios::tcsetpgrp;

/// Call this between fork and exec, in a session leader whose terminal is its standard input.
///
/// Returns only in a new process, which is a child of the guest agent too, and whose group is in
/// the foreground. That process's id is written to `report`. The caller waits for its end.
pub fn stay_behind(report: BorrowedFd<'_>) -> io::Result<()> {
    // Without this, a process in the background could not take the terminal.
    set_action(libc::SIGTTOU, libc::SIG_IGN);
    let flags = libc::c_long::from(libc::CLONE_PARENT);
    // SAFETY: without `CLONE_VM` this is a fork, and this process has one thread.
    let forked = unsafe { libc::syscall(libc::SYS_clone, flags, 0_u64, 0_u64, 0_u64, 0_u64) };
    let forked = i32::try_from(forked).ok().filter(|pid| *pid >= 0);
    let Some(command) = Pid::from_raw(forked.ok_or_else(io::Error::last_os_error)?) else {
        rustix::io::write(report, &getpid().as_raw_nonzero().get().to_ne_bytes())?;
        setpgid(None, None)?;
        tcsetpgrp(stdin(), getpid())?;
        set_action(libc::SIGTTOU, libc::SIG_DFL);
        return Ok(());
    };

    // The guest agent reaps nothing until the descriptors are closed, so the id is still valid.
    if let Ok(ended) = pidfd_open(command, PidfdFlags::empty()) {
        let kept = ended.as_raw_fd();
        // SAFETY: this process never returns to the code that owns those descriptors.
        unsafe {
            libc::syscall(libc::SYS_close_range, 1, kept - 1, 0);
            libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
        }
        // After a failure of either call, the command's group gets `SIGHUP`, as after a hang-up.
        let mut watched = [PollFd::from_borrowed_fd(ended.as_fd(), PollFlags::IN)];
        _ = rustix::io::retry_on_intr(|| poll(&mut watched, None));
        _ = tcsetpgrp(stdin(), getpid());
    }
    // SAFETY: this ends the process at once, and runs none of the guest agent's code.
    unsafe { libc::_exit(0) }
}

/// Returns the id that [`stay_behind`] has written to the other end of `report`.
pub fn read_command_id(mut report: PipeReader) -> io::Result<Pid> {
    let mut bytes = [0; size_of::<i32>()];
    report.read_exact(&mut bytes)?;
    Pid::from_raw(i32::from_ne_bytes(bytes)).ok_or(io::ErrorKind::InvalidData.into())
}

fn set_action(signal: i32, action: libc::sighandler_t) {
    // SAFETY: the callers pass no handler of ours.
    unsafe { libc::signal(signal, action) };
}

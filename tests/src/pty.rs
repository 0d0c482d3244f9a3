//! A terminal for a command under test.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::running::Captured;
use crate::{Running, TestCommand};

/// The master side of a pseudo-terminal, which the test uses as a user would.
pub struct Pty(File);

impl Pty {
    /// Starts `command` on a new terminal. Everything that it prints there counts as its stdout.
    #[expect(
        unsafe_code,
        reason = "a controlling terminal can only be set between fork and exec"
    )]
    /// Starts `command` on a new terminal of this size, as its controlling terminal. Everything
    /// that the command prints there, stderr included, counts as its stdout.
    pub fn start(mut command: TestCommand, columns: u16, rows: u16) -> (Self, Running) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = Self(pty::openpt(flags).unwrap().into());
        pty::unlockpt(&terminal.0).unwrap();
        terminal.resize(columns, rows);
        let slave = || pty::ioctl_tiocgptpeer(&terminal.0, flags).unwrap();
        command
            .command
            .stdin(slave())
            .stdout(slave())
            .stderr(slave());
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        unsafe { command.command.pre_exec(take_terminal) };
        let mut running = command.start();
        running.stdout = Captured::from(terminal.0.try_clone().unwrap());
        (terminal, running)
    }

    /// Types `keys`.
    pub fn press(&self, keys: &str) {
        (&self.0).write_all(keys.as_bytes()).unwrap();
    }

    /// Resizes the window.
    pub fn resize(&self, columns: u16, rows: u16) {
        termios::tcsetwinsize(
            &self.0,
            Winsize {
                ws_col: columns,
                ws_row: rows,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
        )
        .unwrap();
    }

    /// Returns whether the terminal is in raw mode.
    pub fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.0)
            .unwrap()
            .local_modes
            .contains(LocalModes::ICANON)
    }
}

//! A builder for a command under test.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::{Ran, Running, patience};

/// A command line that is being put together. It runs under a deadline.
#[must_use]
pub struct Belljar {
    /// The command so far, for what the methods here do not cover.
    pub command: Command,
    deadline: Duration,
}

impl From<Command> for Belljar {
    #[expect(
        unsafe_code,
        reason = "a child's signals can only be reset between fork and exec"
    )]
    fn from(mut command: Command) -> Self {
        // belljar leaves ignored signals ignored, and whatever runs the tests may ignore these.
        let heed_signals = || {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                // SAFETY: the default action involves no handler of ours.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls that are safe after a fork.
        unsafe { command.pre_exec(heed_signals) };
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self {
            command,
            deadline: patience(240),
        }
    }
}

impl Belljar {
    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Adds `-- sh -ec SCRIPT`.
    pub fn sh(self, script: &str) -> Self {
        self.args(["--", "sh", "-ec", script])
    }

    /// Sets a variable on the host.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs it somewhere other than the workspace.
    pub fn dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.command.current_dir(directory);
        self
    }

    /// Replaces the deadline of four minutes.
    pub fn deadline(self, seconds: u32) -> Self {
        Self {
            deadline: patience(seconds),
            ..self
        }
    }

    /// Starts it, with pipes for its streams.
    pub fn start(mut self) -> Running {
        let child = self
            .command
            .spawn()
            .unwrap_or_else(|error| panic!("{:?}: {error}", self.command.get_program()));
        Running::new(child, self.deadline)
    }

    /// Runs it to its end, with no input.
    #[track_caller]
    pub fn output(self) -> Ran {
        self.start().finish()
    }

    /// Runs it to its end, with this input.
    #[track_caller]
    pub fn output_with(self, input: Vec<u8>) -> Ran {
        let mut running = self.start();
        let mut stdin = running.child.stdin.take().unwrap();
        std::thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }
}

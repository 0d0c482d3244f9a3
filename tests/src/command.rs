//! A builder for a command under test.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::{Finished, Running, scaled_timeout};

/// A builder for a command, usually `belljar`. The test fails if the command exceeds its timeout.
#[must_use]
pub struct TestCommand {
    /// The underlying command, for settings that have no method here.
    pub command: Command,
    timeout: Duration,
}

impl From<Command> for TestCommand {
    #[expect(
        unsafe_code,
        reason = "a child's signals can only be reset between fork and exec"
    )]
    /// Wraps `command`. Pipes its three standard streams, resets `SIGHUP`, `SIGINT` and `SIGQUIT`
    /// to their defaults, and sets the default timeout.
    fn from(mut command: Command) -> Self {
        // belljar keeps ignoring a signal that it inherits as ignored, and the test runner may
        // ignore these.
        let reset_signals = || {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                // SAFETY: the default action involves no handler of ours.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls that are safe after a fork.
        unsafe { command.pre_exec(reset_signals) };
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self {
            command,
            timeout: scaled_timeout(240),
        }
    }
}

impl TestCommand {
    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Adds `-- sh -ec SCRIPT`, which makes `script` the guest's command. Add it after all options.
    pub fn sh(self, script: &str) -> Self {
        self.args(["--", "sh", "-ec", script])
    }

    /// Sets an environment variable for the command on the host.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets the working directory.
    pub fn dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.command.current_dir(directory);
        self
    }

    /// Sets the timeout, which is four minutes by default. It counts from the start, covers all
    /// waits together, and is multiplied by `BELLJAR_TEST_TIMEOUT_FACTOR`.
    pub fn timeout(self, seconds: u32) -> Self {
        Self {
            timeout: scaled_timeout(seconds),
            ..self
        }
    }

    /// Starts the command and its timeout. Background threads capture its stdout and stderr.
    pub fn start(mut self) -> Running {
        let child = self
            .command
            .spawn()
            .unwrap_or_else(|error| panic!("{:?}: {error}", self.command.get_program()));
        Running::new(child, self.timeout)
    }

    /// Runs the command to completion, with an empty stdin.
    #[track_caller]
    pub fn output(self) -> Finished {
        self.start().finish()
    }

    /// Runs the command to completion, with `input` on its stdin.
    #[track_caller]
    pub fn output_with(self, input: Vec<u8>) -> Finished {
        let mut running = self.start();
        let mut stdin = running.child.stdin.take().unwrap();
        std::thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }
}

//! A command under test, while it runs and after it has exited.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::{poll_until, usage};

/// The bytes read from a stream so far. A background thread does the reading.
#[derive(Default)]
pub(crate) struct Captured {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Captured {
    /// Starts a thread that reads `stream` until its end or its first error.
    pub fn from(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = Arc::clone(&bytes);
        let reader = std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = stream.read(&mut buffer) {
                sink.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self {
            bytes,
            reader: Some(reader),
        }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into()
    }

    /// Returns whether the stream has reached its end.
    fn is_complete(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

/// A running command. Dropping it kills the command.
pub struct Running {
    /// The process.
    pub child: Child,
    pub(crate) stdout: Captured,
    stderr: Captured,
    deadline: Instant,
}

impl Running {
    /// Starts capturing those output streams of `child` that are piped. All later waits share
    /// `timeout`.
    pub(crate) fn new(mut child: Child, timeout: Duration) -> Self {
        let stdout = child.stdout.take().map(Captured::from).unwrap_or_default();
        let stderr = child.stderr.take().map(Captured::from).unwrap_or_default();
        Self {
            child,
            stdout,
            stderr,
            deadline: Instant::now() + timeout,
        }
    }

    /// Writes to the command's stdin.
    pub fn write(&mut self, text: &str) {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    /// Sends a signal to the command.
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).unwrap();
    }

    /// Returns the command's stdout so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Returns the command's stderr so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until the command's stdout contains `text`. All output since the start counts, so a
    /// repeated call returns at once. Fails the test if the command exits or times out first.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        self.until(text, |running| running.stdout.text().contains(text));
    }

    /// Does the same as [`expect`](Self::expect), for stderr.
    #[track_caller]
    pub fn expect_stderr(&mut self, text: &str) {
        self.until(text, |running| running.stderr.text().contains(text));
    }

    /// Waits until `condition` is true. Fails the test with the label `what` if the command exits
    /// or times out first.
    #[track_caller]
    pub fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        poll_until(self.time_left(), || condition(self) || self.has_ended());
        assert!(
            condition(self),
            "gave up waiting for {what:?}\n{}",
            self.transcript()
        );
    }

    /// Returns the processes that the command has started, at any depth.
    pub fn descendants(&self) -> Vec<Pid> {
        usage::descendants(self.pid())
    }

    /// Returns the command's process id.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Closes the command's stdin, and waits until it has exited and its output has ended. Fails
    /// the test on a timeout, but not on any exit code.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        assert!(
            poll_until(self.time_left(), || self.has_ended()),
            "the command timed out\n{}",
            self.transcript()
        );
        let status = self.child.wait().unwrap();
        let code = status
            .code()
            .or(status.signal().map(|signal| -signal))
            .unwrap();
        Finished {
            code,
            stdout: std::mem::take(&mut self.stdout.bytes.lock().unwrap()),
            stderr: self.stderr.text(),
        }
    }

    /// Returns whether the process has exited and all of its output has been read.
    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
            && self.stdout.is_complete()
            && self.stderr.is_complete()
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Returns the end of the output so far, for a failure message.
    fn transcript(&self) -> String {
        transcript(&self.stdout.text(), &self.stderr.text())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // These fail only if the process has been reaped already, which is the usual case.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A command that has exited.
#[must_use]
pub struct Finished {
    /// The exit code, or the negated number of the signal that killed the command.
    pub code: i32,
    /// Everything that the command wrote to stdout.
    pub stdout: Vec<u8>,
    /// Everything that the command wrote to stderr.
    pub stderr: String,
}

impl Finished {
    /// Returns stdout as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Asserts that the exit code is `code`, and returns stdout.
    #[track_caller]
    pub fn exited(&self, code: i32) -> String {
        assert_eq!(
            self.code,
            code,
            "the exit code\n{}",
            transcript(&self.text(), &self.stderr)
        );
        self.text()
    }

    /// Asserts that the exit code is 0, and returns stdout.
    #[track_caller]
    pub fn success(&self) -> String {
        self.exited(0)
    }

    /// Asserts that stderr contains each of `phrases`.
    #[track_caller]
    pub fn assert_stderr(&self, phrases: &[&str]) {
        for phrase in phrases {
            assert!(
                self.stderr.contains(phrase),
                "no {phrase:?}\n{}",
                transcript(&self.text(), &self.stderr)
            );
        }
    }

    /// Asserts that belljar itself failed: exit code 125, an empty stdout, and each of `phrases` on
    /// stderr.
    #[track_caller]
    pub fn assert_refused(&self, phrases: &[&str]) {
        assert_eq!(self.exited(125), "");
        self.assert_stderr(phrases);
    }
}

/// Formats the last 4,000 bytes of each stream for a failure message.
fn transcript(stdout: &str, stderr: &str) -> String {
    let tail =
        |text: &str| text[text.floor_char_boundary(text.len().saturating_sub(4000))..].to_owned();
    format!("--- stdout\n{}\n--- stderr\n{}", tail(stdout), tail(stderr))
}

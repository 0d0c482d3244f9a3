//! A command under test, while it runs and once it has ended.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::{holds_within, usage};

/// What a stream has given so far.
#[derive(Default)]
pub(crate) struct Captured {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Captured {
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

    fn is_complete(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

/// A command that runs. Dropping it kills the command.
pub struct Running {
    /// The process.
    pub child: Child,
    pub(crate) stdout: Captured,
    stderr: Captured,
    deadline: Instant,
}

impl Running {
    pub(crate) fn new(mut child: Child, deadline: Duration) -> Self {
        let stdout = child.stdout.take().map(Captured::from).unwrap_or_default();
        let stderr = child.stderr.take().map(Captured::from).unwrap_or_default();
        Self {
            child,
            stdout,
            stderr,
            deadline: Instant::now() + deadline,
        }
    }

    /// Writes to its standard input.
    pub fn write(&mut self, text: &str) {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).unwrap();
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until its standard output contains `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        self.until(text, |running| running.stdout.text().contains(text));
    }

    /// Waits until its standard error contains `text`.
    #[track_caller]
    pub fn expect_error(&mut self, text: &str) {
        self.until(text, |running| running.stderr.text().contains(text));
    }

    /// Waits until `condition` holds, and fails the test if the command ends without that.
    #[track_caller]
    pub fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        holds_within(self.time_left(), || condition(self) || self.has_ended());
        assert!(
            condition(self),
            "waited in vain for {what:?}\n{}",
            self.transcript()
        );
    }

    /// The processes that it has started, at any depth.
    pub fn descendants(&self) -> Vec<Pid> {
        usage::descendants(self.pid())
    }

    /// Its process id.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Ends its input, and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Ran {
        drop(self.child.stdin.take());
        assert!(
            holds_within(self.time_left(), || self.has_ended()),
            "past its deadline\n{}",
            self.transcript()
        );
        let status = self.child.wait().unwrap();
        let code = status
            .code()
            .or(status.signal().map(|signal| -signal))
            .unwrap();
        Ran {
            code,
            stdout: std::mem::take(&mut self.stdout.bytes.lock().unwrap()),
            stderr: self.stderr.text(),
        }
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
            && self.stdout.is_complete()
            && self.stderr.is_complete()
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn transcript(&self) -> String {
        transcript(&self.stdout.text(), &self.stderr.text())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // It has usually ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A command that has ended.
#[must_use]
pub struct Ran {
    /// Its exit code, or minus the signal that killed it.
    pub code: i32,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: String,
}

impl Ran {
    /// Its standard output as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Asserts its exit code, and returns its standard output.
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

    /// Asserts that it succeeded, and returns its standard output.
    #[track_caller]
    pub fn success(&self) -> String {
        self.exited(0)
    }

    /// Asserts that its standard error has each of these phrases.
    #[track_caller]
    pub fn said(&self, phrases: &[&str]) {
        for phrase in phrases {
            assert!(
                self.stderr.contains(phrase),
                "no {phrase:?}\n{}",
                transcript(&self.text(), &self.stderr)
            );
        }
    }

    /// Asserts that belljar itself failed, with each of these phrases and no output.
    #[track_caller]
    pub fn refused(&self, phrases: &[&str]) {
        assert_eq!(self.exited(125), "");
        self.said(phrases);
    }
}

fn transcript(stdout: &str, stderr: &str) -> String {
    let tail =
        |text: &str| text[text.floor_char_boundary(text.len().saturating_sub(4000))..].to_owned();
    format!("--- stdout\n{}\n--- stderr\n{}", tail(stdout), tail(stderr))
}

//! Reads the output of the child processes: logs every line, and keeps the last lines that are not
//! log lines for use in error messages.
//!
//! A "log line" is one that belljar's own logging wrote in a child or in the guest. Other lines are
//! error messages, panics and the guest kernel's output.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use belljar_logging::Forwarder;
use tracing::warn;

use super::tail::Tail;

const CONSOLE_TAIL_BYTES: usize = 64 << 10;
const STDERR_TAIL_BYTES: usize = 2 << 10;
const CHUNK_BYTES: usize = 8 << 10;

/// The last line that Linux prints when it halts, and when it cannot power off, as on Firecracker.
/// The VM would then stay idle forever.
const HALT_MESSAGES: [&str; 2] = [
    "reboot: System halted\r\n",
    "reboot: Power off not available: System halted instead\r\n",
];
const MAX_HALT_MESSAGE_BYTES: usize = HALT_MESSAGES[1].len();

/// A pipe from the children to the monitor thread.
struct Pipe {
    /// Non-blocking.
    reader: PipeReader,
    /// Stays open so that `reader` never reports the end of the stream, which would make `poll`
    /// return at once.
    writer: PipeWriter,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok(Self { reader, writer })
    }

    /// Reads into `buffer` without waiting, and returns the bytes that were read, if any. An error
    /// is logged, and gives no bytes.
    fn read<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        match self.reader.read(buffer) {
            Ok(len) => &buffer[..len],
            Err(error) if error.kind() == ErrorKind::WouldBlock => &[],
            Err(error) => {
                warn!(%error, "cannot read a child's output");
                &[]
            }
        }
    }
}

/// The stderr of one child.
pub struct Stderr {
    pipe: Pipe,
    forwarder: Forwarder,
    tail: Tail,
}

impl Stderr {
    /// Creates the pipe. `source` labels its lines in the log.
    pub fn new(source: &'static str) -> io::Result<Self> {
        Ok(Self {
            pipe: Pipe::new()?,
            forwarder: Forwarder::new(source),
            tail: Tail::new(STDERR_TAIL_BYTES),
        })
    }

    /// Returns a write end of the pipe, for the child.
    pub fn writer(&self) -> io::Result<PipeWriter> {
        self.pipe.writer.try_clone()
    }

    /// Reads one chunk without waiting, logs the lines that it completes, and adds those that are
    /// not log lines to the tail. Returns false if there was no output.
    pub fn read_chunk(&mut self) -> bool {
        let mut buffer = [0; CHUNK_BYTES];
        let chunk = self.pipe.read(&mut buffer);
        self.forwarder.push(chunk, |line| self.tail.push_line(line));
        !chunk.is_empty()
    }

    /// Handles the remaining output, after the child has ended.
    pub fn finish(&mut self) {
        while self.read_chunk() {}
        self.forwarder.finish(|line| self.tail.push_line(line));
    }

    /// Returns the last lines that are not log lines. They are not escaped.
    pub fn tail(&mut self) -> String {
        self.tail.text().trim().to_owned()
    }
}

impl AsFd for Stderr {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.reader.as_fd()
    }
}

/// The last lines of the console that are not log lines. Clones share them.
#[derive(Clone)]
pub struct ConsoleTail(Arc<Mutex<Tail>>);

impl ConsoleTail {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Tail::new(CONSOLE_TAIL_BYTES))))
    }

    pub fn text(&self) -> String {
        self.lock().text()
    }

    fn lock(&self) -> MutexGuard<'_, Tail> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The guest's serial console, which is the stdout of every child.
pub struct Console {
    pipe: Pipe,
    forwarder: Forwarder,
    tail: ConsoleTail,
    /// The last bytes exactly as they arrived. A halt message may follow an unfinished log line or
    /// an overlong line, and would then not reach `tail`.
    raw_tail: Tail,
}

impl Console {
    /// Creates the pipe. Lines that are not log lines are added to `tail`.
    pub fn new(tail: ConsoleTail) -> io::Result<Self> {
        Ok(Self {
            pipe: Pipe::new()?,
            forwarder: Forwarder::new("console"),
            tail,
            raw_tail: Tail::new(MAX_HALT_MESSAGE_BYTES),
        })
    }

    /// Returns a write end of the pipe, for a child.
    pub fn writer(&self) -> io::Result<PipeWriter> {
        self.pipe.writer.try_clone()
    }

    /// Reads one chunk without waiting, logs the lines that it completes, and adds those that are
    /// not log lines to the tail. Returns false if there was no output.
    pub fn read_chunk(&mut self) -> bool {
        let mut buffer = [0; CHUNK_BYTES];
        let chunk = self.pipe.read(&mut buffer);
        self.raw_tail.push(chunk);
        self.forwarder
            .push(chunk, |line| self.tail.lock().push_line(line));
        !chunk.is_empty()
    }

    /// Handles the remaining output, after the children have ended.
    pub fn finish(&mut self) {
        while self.read_chunk() {}
        self.forwarder
            .finish(|line| self.tail.lock().push_line(line));
    }

    /// Returns whether the last thing that the guest printed says that its kernel has halted.
    pub fn shows_halt(&self) -> bool {
        HALT_MESSAGES
            .iter()
            .any(|message| self.raw_tail.ends_with(message))
    }
}

impl AsFd for Console {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.reader.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const LOG_LINE: &str = "belljar-log DEBUG belljar_vmm::jail: a step";

    /// Log lines neither appear in the tail nor push the error message out of it.
    #[test]
    fn stderr_tail_omits_log_lines() {
        let mut stderr = Stderr::new("machine").unwrap();
        let log = format!("{LOG_LINE}\n").repeat(60);
        write!(
            stderr.writer().unwrap(),
            "{log}cannot start\n{log}no newline"
        )
        .unwrap();
        stderr.finish();
        assert_eq!(stderr.tail(), "cannot start\nno newline");
    }

    #[test]
    fn halt_after_unfinished_log_line() {
        let tail = ConsoleTail::new();
        let mut console = Console::new(tail.clone()).unwrap();
        let mut guest = console.writer().unwrap();
        for message in HALT_MESSAGES {
            write!(guest, "booting\r\n{LOG_LINE}").unwrap();
            console.read_chunk();
            assert!(!console.shows_halt());

            guest.write_all(message.as_bytes()).unwrap();
            console.read_chunk();
            assert!(console.shows_halt());
        }
        assert_eq!(tail.text(), "booting\nbooting\n");
    }
}

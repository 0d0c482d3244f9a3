//! Saves a job's output to log files, and keeps its last lines as plain text for the report.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::collections::VecDeque;
use std::path::Path;

use tokio::fs::File;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWriteExt};
use tracing::warn;

pub(super) const MAX_LOG_BYTES: usize = 256 << 20;
const MAX_TAIL_LINES: usize = 400;
const MAX_LINE_BYTES: usize = 2000;

/// Where the output of a stream went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Saved {
    /// The log has all of it.
    Whole,
    /// The log has the start, and the overflow file has all the rest.
    Overflowed,
    /// The overflow file could not take all the rest.
    Cut,
}

/// Reads `stream` to its end, and writes the first [`MAX_LOG_BYTES`] to a new file at `path`. The
/// rest goes to a new file at `overflow_path`, as far as its disk has room.
///
/// `on_chunk` gets all the data. Fails only if `path` cannot be written.
pub(super) async fn copy_to_log(
    mut stream: impl AsyncRead + Unpin,
    path: &Path,
    overflow_path: &Path,
    mut on_chunk: impl FnMut(&[u8]),
) -> io::Result<Saved> {
    let mut file = File::create(path).await?;
    let mut overflow = None;
    let mut saved = Saved::Whole;
    let mut bytes_left = MAX_LOG_BYTES;
    let mut chunk = Vec::with_capacity(64 << 10);
    // A read fails when the guest dies, and the sandbox's shutdown reports that.
    while let Ok(1..) = stream.read_buf(&mut chunk).await {
        on_chunk(&chunk);
        let (logged, rest) = chunk.split_at(chunk.len().min(bytes_left));
        bytes_left -= logged.len();
        file.write_all(logged).await?;
        file.flush().await?;
        if !rest.is_empty() && saved != Saved::Cut {
            saved = match append_overflow(&mut overflow, overflow_path, rest).await {
                Ok(()) => Saved::Overflowed,
                Err(error) => {
                    warn!(%error, "cannot save the rest of a long log");
                    Saved::Cut
                }
            };
        }
        chunk.clear();
    }
    Ok(saved)
}

/// Appends `bytes` to `file`, which the first call creates at `path`. Fails if the file would be
/// larger than the free space that is left, so that endless output cannot fill the disk.
async fn append_overflow(file: &mut Option<File>, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = match file {
        Some(file) => file,
        None => file.insert(File::create(path).await?),
    };
    let disk = rustix::fs::fstatvfs(&*file)?;
    if file.metadata().await?.len() > disk.f_bavail.saturating_mul(disk.f_frsize) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    file.write_all(bytes).await?;
    file.flush().await
}

/// The last lines of stdout and stderr, in the order in which they ended, without escape sequences.
#[derive(Default)]
pub(super) struct Tail {
    stdout_parser: vte::Parser,
    stderr_parser: vte::Parser,
    buffer: LineBuffer,
}

/// One line of output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Line {
    pub text: String,
    pub is_stderr: bool,
}

/// Assembles lines from the characters that the escape sequence parsers let through.
#[derive(Default)]
struct LineBuffer {
    complete: VecDeque<Line>,
    /// How many lines have been removed from the front of `complete`.
    dropped: u64,
    stdout: PartialLine,
    stderr: PartialLine,
    /// Whether the bytes that are being parsed come from stderr.
    is_stderr: bool,
}

/// A line whose newline has not arrived yet.
#[derive(Default)]
struct PartialLine {
    text: String,
    /// Whether a carriage return came last. More text then replaces the line, as in a progress bar.
    after_carriage_return: bool,
}

impl Tail {
    /// Adds the next bytes of stdout or stderr. Only the last [`MAX_TAIL_LINES`] lines are kept,
    /// each cut at [`MAX_LINE_BYTES`]. Text after a carriage return replaces its line.
    pub fn add(&mut self, is_stderr: bool, bytes: &[u8]) {
        let parser = if is_stderr {
            &mut self.stderr_parser
        } else {
            &mut self.stdout_parser
        };
        self.buffer.is_stderr = is_stderr;
        parser.advance(&mut self.buffer, bytes);
    }

    /// Returns how many lines came before [`lines`](Self::lines).
    pub fn dropped(&self) -> u64 {
        self.buffer.dropped
    }

    /// Returns the last complete lines, followed by the partial line of each stream.
    pub fn lines(&self) -> Vec<Line> {
        let mut lines: Vec<Line> = self.buffer.complete.iter().cloned().collect();
        for (partial, is_stderr) in [(&self.buffer.stdout, false), (&self.buffer.stderr, true)] {
            if !partial.text.is_empty() {
                let text = partial.text.clone();
                lines.push(Line { text, is_stderr });
            }
        }
        lines
    }
}

impl LineBuffer {
    fn current_line(&mut self) -> &mut PartialLine {
        if self.is_stderr {
            &mut self.stderr
        } else {
            &mut self.stdout
        }
    }
}

impl vte::Perform for LineBuffer {
    /// Appends a printable character to the current line, unless the line is full. After a carriage
    /// return, first clears the line.
    fn print(&mut self, character: char) {
        let line = self.current_line();
        if line.after_carriage_return {
            *line = PartialLine::default();
        }
        if line.text.len() < MAX_LINE_BYTES {
            line.text.push(character);
        }
    }

    /// Handles a tab, a carriage return or a newline, and drops any other control character.
    fn execute(&mut self, byte: u8) {
        match byte {
            b'\t' => self.print('\t'),
            b'\r' => self.current_line().after_carriage_return = true,
            b'\n' => {
                let line = Line {
                    text: std::mem::take(self.current_line()).text,
                    is_stderr: self.is_stderr,
                };
                self.complete.push_back(line);
                if self.complete.len() > MAX_TAIL_LINES {
                    self.complete.pop_front();
                    self.dropped += 1;
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Colours and progress bars are removed, even if the two streams interleave.
    #[test]
    fn escape_sequences_are_removed() {
        let mut tail = Tail::default();
        tail.add(false, b"\x1b[3");
        tail.add(true, b"10%\r100%\r\n");
        tail.add(false, b"2mgreen\x1b[0m\nopen");
        let lines = tail.lines();
        let lines: Vec<_> = lines.iter().map(|l| (&*l.text, l.is_stderr)).collect();
        assert_eq!(lines, [("100%", true), ("green", false), ("open", false)]);
    }

    #[test]
    fn endless_output_takes_bounded_memory() {
        let mut tail = Tail::default();
        tail.add(false, &b"x\n".repeat(MAX_TAIL_LINES + 7));
        tail.add(false, &b"y".repeat(10 * MAX_LINE_BYTES));
        let lines = tail.lines();
        assert_eq!((tail.dropped(), lines.len()), (7, MAX_TAIL_LINES + 1));
        assert!(lines.iter().all(|line| line.text.len() <= MAX_LINE_BYTES));
    }
}

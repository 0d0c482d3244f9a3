//! A job's output: whole in its log files, and the end of it as plain text for the report.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::collections::VecDeque;
use std::path::Path;

use belljar_sandbox::{Error, Result};
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// How large a log file may grow.
pub(super) const MOST_BYTES: usize = 256 << 20;
const KEPT_LINES: usize = 400;
const LONGEST_LINE: usize = 2000;

/// Copies `stream` to the file `path` and to `see`. Returns whether the file has all of it.
pub(super) async fn record(
    mut stream: impl AsyncRead + Unpin,
    path: &Path,
    mut see: impl FnMut(&[u8]),
) -> Result<bool> {
    let mut record = async || -> std::io::Result<bool> {
        let (mut file, mut total) = (File::create(path).await?, 0_usize);
        let mut chunk = Vec::with_capacity(64 << 10);
        // A stream is cut when its guest dies, and that is reported elsewhere.
        while let Ok(1..) = stream.read_buf(&mut chunk).await {
            see(&chunk);
            let room = MOST_BYTES.saturating_sub(total);
            total = total.saturating_add(chunk.len());
            file.write_all(chunk.get(..room).unwrap_or(&chunk)).await?;
            file.flush().await?;
            chunk.clear();
        }
        Ok(total <= MOST_BYTES)
    };
    record().await.map_err(Error::file("write", path))
}

/// The last lines of both streams, in the order of their ends, without escape sequences.
#[derive(Default)]
pub(super) struct Tail {
    parsers: [vte::Parser; 2],
    screen: Screen,
}

/// One line of output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Line {
    pub text: String,
    pub is_error: bool,
}

#[derive(Default)]
struct Screen {
    ended: VecDeque<Line>,
    dropped: u64,
    open: [OpenLine; 2],
    is_error: bool,
}

#[derive(Default)]
struct OpenLine {
    text: String,
    /// A progress bar is about to draw over it.
    returned: bool,
}

impl Tail {
    pub fn add(&mut self, is_error: bool, bytes: &[u8]) {
        let [output, errors] = &mut self.parsers;
        self.screen.is_error = is_error;
        (if is_error { errors } else { output }).advance(&mut self.screen, bytes);
    }

    /// How many lines came before [`lines`](Self::lines).
    pub fn dropped(&self) -> u64 {
        self.screen.dropped
    }

    pub fn lines(&self) -> Vec<Line> {
        let open = self.screen.open.iter().zip([false, true]);
        let open = open
            .filter(|(line, _)| !line.text.is_empty())
            .map(|(line, is_error)| Line {
                text: line.text.clone(),
                is_error,
            });
        self.screen.ended.iter().cloned().chain(open).collect()
    }
}

impl Screen {
    fn current(&mut self) -> &mut OpenLine {
        let [output, errors] = &mut self.open;
        if self.is_error { errors } else { output }
    }
}

impl vte::Perform for Screen {
    fn print(&mut self, character: char) {
        let line = self.current();
        if std::mem::take(&mut line.returned) {
            line.text.clear();
        }
        if line.text.len() < LONGEST_LINE {
            line.text.push(character);
        }
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\t' => self.print('\t'),
            b'\r' => self.current().returned = true,
            b'\n' => {
                let (text, is_error) = (std::mem::take(self.current()).text, self.is_error);
                self.ended.push_back(Line { text, is_error });
                if self.ended.len() > KEPT_LINES {
                    self.ended.pop_front();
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

    #[test]
    fn colours_and_progress_bars_are_left_out_and_the_streams_stay_apart() {
        let mut tail = Tail::default();
        tail.add(false, b"\x1b[3");
        tail.add(true, b"10%\r100%\r\n");
        tail.add(false, b"2mgreen\x1b[0m\nopen");
        let lines = tail.lines();
        let lines: Vec<_> = lines.iter().map(|l| (&*l.text, l.is_error)).collect();
        assert_eq!(lines, [("100%", true), ("green", false), ("open", false)]);
    }

    #[test]
    fn endless_output_takes_bounded_memory() {
        let mut tail = Tail::default();
        tail.add(false, &b"x\n".repeat(KEPT_LINES + 7));
        tail.add(false, &b"y".repeat(10 * LONGEST_LINE));
        let lines = tail.lines();
        assert_eq!((tail.dropped(), lines.len()), (7, KEPT_LINES + 1));
        assert!(lines.iter().all(|line| line.text.len() <= LONGEST_LINE));
    }
}

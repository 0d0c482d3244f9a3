//! Collects a build step's output. It is reported as it arrives, or kept for the error message.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use crate::{Event, Reporter, printable};

const MAX_KEPT_LINES: usize = 40;
/// A longer line is split into several.
const MAX_LINE_BYTES: u64 = 1000;

/// The output of one build step.
pub(super) struct Transcript<'a> {
    /// Receives each line as it arrives. Without a reporter, the last lines are kept.
    reporter: Option<&'a dyn Reporter>,
    last_lines: Mutex<VecDeque<String>>,
}

impl<'a> Transcript<'a> {
    pub fn new(reporter: Option<&'a dyn Reporter>) -> Self {
        Self {
            reporter,
            last_lines: Mutex::default(),
        }
    }

    /// Adds each line of `stream`. A read error means that the guest has ended, which the caller
    /// finds out when it waits for the command.
    pub async fn read_to_end(&self, stream: Option<impl AsyncRead + Unpin>) {
        let Some(mut stream) = stream.map(BufReader::new) else {
            return;
        };
        let mut line = Vec::new();
        while let Ok(1..) = (&mut stream)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
            .await
        {
            self.add_line(&String::from_utf8_lossy(&line));
            line.clear();
        }
    }

    /// Escapes `line`, and reports or keeps it.
    fn add_line(&self, line: &str) {
        // A progress bar redraws itself after a carriage return.
        let visible = line.trim_end().rsplit('\r').next().unwrap_or_default();
        let line = printable(visible.replace('\t', "    "));
        if let Some(reporter) = self.reporter {
            return reporter.event(&Event::BuildOutput(line));
        }
        let mut last = self.lock_lines();
        if last.len() == MAX_KEPT_LINES {
            last.pop_front();
        }
        last.push_back(line);
    }

    /// Returns the lines that were kept, each after a line break.
    pub fn tail(&self) -> String {
        self.lock_lines()
            .iter()
            .flat_map(|line| ["\n  | ", line])
            .collect()
    }

    fn lock_lines(&self) -> MutexGuard<'_, VecDeque<String>> {
        self.last_lines
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn keeps_last_lines_escaped() {
        let transcript = Transcript::new(None);
        let output = "x".repeat(1 << 20) + "\n1%\r99%\r\n\x1b]52;c;x\x07\n";
        transcript.read_to_end(Some(output.as_bytes())).await;
        let tail = transcript.tail();
        assert!(tail.len() < 50_000);
        assert!(tail.ends_with("\n  | 99%\n  | \\u{1b}]52;c;x\\u{7}"));
    }
}

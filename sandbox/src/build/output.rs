//! Collects the output of a build step, which is a command that runs while an image is built. The
//! output is reported as it arrives, or its end is kept for the error message.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use super::secrets::SecretFinder;
use crate::{Event, Reporter, printable};

const MAX_KEPT_LINES: usize = 40;
/// A longer line is split into several.
const MAX_LINE_BYTES: usize = 1000;
/// A step with secrets has its lines searched whole, and a longer one is not shown.
const MAX_SEARCHED_BYTES: usize = 2 << 20;

/// Passes one build step's output to a reporter, or else keeps only its last 40 lines.
pub(super) struct Transcript<'a> {
    /// Receives each line as it arrives. If there is a reporter, no line is kept.
    reporter: Option<&'a dyn Reporter>,
    last_lines: Mutex<VecDeque<String>>,
    /// Finds the secrets that must not be shown.
    pub secrets: Option<SecretFinder>,
}

impl<'a> Transcript<'a> {
    pub fn new(reporter: Option<&'a dyn Reporter>) -> Self {
        Self {
            reporter,
            last_lines: Mutex::default(),
            secrets: None,
        }
    }

    /// Reports or keeps each line of `stream`, until the stream ends. A read error is ignored: it
    /// means that the guest has ended, which the caller finds out when it waits for the command.
    pub async fn read_to_end(&self, stream: Option<impl AsyncRead + Unpin>) {
        let Some(mut stream) = stream.map(BufReader::new) else {
            return;
        };
        let limit = match self.secrets {
            Some(_) => MAX_SEARCHED_BYTES,
            None => MAX_LINE_BYTES,
        };
        let mut line = Vec::new();
        let mut follows_cut = false;
        while let Ok(1..) = (&mut stream)
            .take(limit as u64)
            .read_until(b'\n', &mut line)
            .await
        {
            let is_cut = line.len() == limit && !line.ends_with(b"\n");
            match &self.secrets {
                None => {}
                // The cut may go through a secret.
                Some(_) if is_cut || follows_cut => line = b"(a very long line)".into(),
                Some(secrets) => line = secrets.redact(&line),
            }
            for piece in line.chunks(MAX_LINE_BYTES) {
                self.add_line(&String::from_utf8_lossy(piece));
            }
            follows_cut = is_cut;
            line.clear();
        }
    }

    /// Reports or keeps the part of `line` after its last carriage return, with tabs expanded and
    /// control characters escaped. If 40 lines are kept already, the oldest is dropped.
    fn add_line(&self, line: &str) {
        // A progress bar redraws itself after a carriage return, so only its last state is visible.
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

    /// Returns the kept lines, to append to an error message. Each starts with a line break and an
    /// indented `|`. The result is empty if the lines went to a reporter.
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

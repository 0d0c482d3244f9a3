//! What a step prints: shown as it comes, or kept for the message if the step fails.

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

const LINES_KEPT: usize = 40;
/// A longer line is taken as several.
const LINE_BYTES: u64 = 1000;

pub(super) struct Transcript<'a> {
    live: Option<&'a dyn Reporter>,
    last: Mutex<VecDeque<String>>,
}

impl<'a> Transcript<'a> {
    pub fn new(live: Option<&'a dyn Reporter>) -> Self {
        Self {
            live,
            last: Mutex::default(),
        }
    }

    /// Reads to the end. A stream that is cut means that the guest has ended, which its caller sees.
    pub async fn follow(&self, stream: Option<impl AsyncRead + Unpin>) {
        let Some(mut stream) = stream.map(BufReader::new) else {
            return;
        };
        let mut line = Vec::new();
        while let Ok(1..) = (&mut stream)
            .take(LINE_BYTES)
            .read_until(b'\n', &mut line)
            .await
        {
            self.add(&String::from_utf8_lossy(&line));
            line.clear();
        }
    }

    fn add(&self, line: &str) {
        // A progress bar redraws itself after a carriage return.
        let drawn = line.trim_end().rsplit('\r').next().unwrap_or_default();
        let line = printable(drawn.replace('\t', "    "));
        if let Some(reporter) = self.live {
            return reporter.event(&Event::BuildOutput(line));
        }
        let mut last = self.last();
        if last.len() == LINES_KEPT {
            last.pop_front();
        }
        last.push_back(line);
    }

    /// The last lines that were not shown, each after a line break.
    pub fn unseen(&self) -> String {
        self.last()
            .iter()
            .flat_map(|line| ["\n  | ", line])
            .collect()
    }

    fn last(&self) -> MutexGuard<'_, VecDeque<String>> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_last_lines_are_kept_and_they_stay_text() {
        let transcript = Transcript::new(None);
        let output = "x".repeat(1 << 20) + "\n1%\r99%\r\n\x1b]52;c;x\x07\n";
        transcript.follow(Some(output.as_bytes())).await;
        let unseen = transcript.unseen();
        assert!(unseen.len() < 50_000);
        assert!(unseen.ends_with("\n  | 99%\n  | \\u{1b}]52;c;x\\u{7}"));
    }
}

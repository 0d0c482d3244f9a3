//! Progress reports from slow steps, for a caller that shows a progress bar.

use std::io::{self, Read};

/// Receives progress reports, for one step at a time. Nothing is reported on a cache hit.
pub trait Progress: Send + Sync {
    /// Called when a step starts. `total_bytes` is its size, if that is known.
    fn begin(&self, what: &str, total_bytes: Option<u64>);
    /// Called when `bytes` more bytes have been processed.
    fn advance(&self, bytes: u64);
    /// Called when the step ends, whether or not it succeeded.
    fn end(&self);
}

/// Discards all progress reports.
pub struct NoProgress;

impl Progress for NoProgress {
    fn begin(&self, _: &str, _: Option<u64>) {}
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}

/// A step in progress, which ends when it is dropped.
pub(crate) struct ProgressStep<'a>(&'a dyn Progress);

impl<'a> ProgressStep<'a> {
    pub fn begin(progress: &'a dyn Progress, what: &str, total_bytes: Option<u64>) -> Self {
        progress.begin(what, total_bytes);
        Self(progress)
    }

    /// Returns a reader that reports each byte read from `reader` as this step's progress.
    pub fn track<R: Read>(&self, reader: R) -> ProgressReader<'a, R> {
        ProgressReader {
            reader,
            progress: self.0,
        }
    }
}

impl Drop for ProgressStep<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// See [`ProgressStep::track`].
pub(crate) struct ProgressReader<'a, R> {
    reader: R,
    progress: &'a dyn Progress,
}

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.progress.advance(count as u64);
        Ok(count)
    }
}

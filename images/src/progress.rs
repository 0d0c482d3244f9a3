//! How slow steps report to whoever shows a progress bar.

use std::io::{self, Read};

/// Receives one step at a time. A warm cache reports nothing.
pub trait Progress: Send + Sync {
    /// A step starts. Its size is given where it is known.
    fn begin(&self, what: &str, total_bytes: Option<u64>);
    /// That many more bytes are done.
    fn advance(&self, bytes: u64);
    /// The step is over, whether it worked or not.
    fn end(&self);
}

/// Shows nothing.
pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: Option<u64>) {}
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}

/// A step in progress, which ends when it is dropped.
pub(crate) struct Step<'a>(&'a dyn Progress);

impl<'a> Step<'a> {
    pub fn begin(progress: &'a dyn Progress, what: &str, total_bytes: Option<u64>) -> Self {
        progress.begin(what, total_bytes);
        Self(progress)
    }

    /// Counts what is read from `reader` towards this step.
    pub fn track<R: Read>(&self, reader: R) -> Tracked<'a, R> {
        Tracked {
            reader,
            progress: self.0,
        }
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}

pub(crate) struct Tracked<'a, R> {
    reader: R,
    progress: &'a dyn Progress,
}

impl<R: Read> Read for Tracked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.progress.advance(count as u64);
        Ok(count)
    }
}

//! The debug log of one sandbox.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tracing::{Metadata, Span, dispatcher, error_span};
use tracing_subscriber::Registry;
use tracing_subscriber::registry::LookupSpan;

use super::line::suppressed_line;
use super::storage::{Buffer, RotatingFile};
use crate::lock::lock;
use crate::rate_limit::{CallSiteLimits, Decision};

/// The debug log of one sandbox. Clones write to the same log.
#[derive(Clone, Debug, Default)]
pub struct LogFile(Arc<Mutex<State>>);

/// A layer that does nothing. Its presence shows that a subscriber writes to log files.
pub(super) struct RecordingMarker;

impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for RecordingMarker {}

impl LogFile {
    /// Returns a log that keeps its newest lines in memory until [`persist`](Self::persist) is
    /// called. A sandbox's name, and so the log's path, is not known when its start begins.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns a log that begins with `lines`, which another process took from its
    /// [`buffered`](Self::buffered) log.
    pub fn continuing(lines: &str) -> Self {
        let log = Self::new();
        for line in lines.lines() {
            log.write_line(line);
        }
        log
    }

    /// Returns the lines that are in memory, which is all of them until [`persist`](Self::persist).
    pub fn buffered(&self) -> String {
        lock(&self.0).buffer.contents()
    }

    /// Returns a new span. Events inside it or its descendants go to this log, on any thread.
    ///
    /// Where the spans of several logs are nested, an event goes to the innermost one only.
    pub fn span(&self) -> Span {
        // No level filter disables a span at the level `error`.
        let span = error_span!("sandbox");
        span.with_subscriber(|(id, subscriber)| {
            if let Some(registry) = subscriber.downcast_ref::<Registry>()
                && let Some(data) = registry.span(id)
            {
                data.extensions_mut().replace(self.clone());
            }
        });
        span
    }

    /// Appends the buffered lines to the file at `path`, and writes later lines straight to it.
    ///
    /// The file gets mode 0600, and its directory must exist. After a failure the log is unchanged.
    /// A second call sends later lines to the new path, and leaves the first file as it is.
    pub fn persist(&self, path: &Path) -> io::Result<()> {
        let mut state = lock(&self.0);
        let mut file = RotatingFile::open(path)?;
        file.append(&state.buffer.contents())?;
        state.buffer = Buffer::default();
        state.file = Some(file);
        Ok(())
    }

    /// Returns whether events can reach this log: that is, whether the current subscriber comes
    /// from [`init`](crate::init) or includes [`layer`](crate::layer).
    pub fn is_recording(&self) -> bool {
        dispatcher::get_default(|subscriber| subscriber.is::<RecordingMarker>())
    }

    /// Returns the path that was given to [`persist`](Self::persist), or `None` before that.
    pub fn path(&self) -> Option<PathBuf> {
        let state = lock(&self.0);
        state.file.as_ref().map(|file| file.path().to_owned())
    }

    /// Decides whether the call site `site` may write a line to this log now, and counts the line
    /// against the site's limit.
    pub(super) fn check_rate_limit(&self, site: &'static Metadata<'static>) -> Decision {
        lock(&self.0).limits.check(site)
    }

    /// Adds `line` to the file, or to the buffer if there is no file yet. Ignores a write error.
    pub(super) fn write_line(&self, line: &str) {
        lock(&self.0).write_line(line);
    }
}

#[derive(Debug, Default)]
struct State {
    /// Holds the lines while `file` is `None`.
    buffer: Buffer,
    file: Option<RotatingFile>,
    limits: CallSiteLimits,
}

impl State {
    fn write_line(&mut self, line: &str) {
        match &mut self.file {
            // A full disk must not stop the sandbox, and there is nowhere to log the failure.
            Some(file) => _ = file.append(&format!("{line}\n")),
            None => self.buffer.push(line),
        }
    }
}

impl Drop for State {
    /// Reports the suppressed lines of call sites that never logged again.
    fn drop(&mut self) {
        for (site, count) in self.limits.take_suppressed() {
            self.write_line(&suppressed_line(site, count));
        }
    }
}

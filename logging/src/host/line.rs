//! The format of a line on stderr or in a log file.
//!
//! ```text
//! 2026-01-02T03:04:05.678Z INFO  belljar::start: the guest is ready elapsed=84ms
//! 2026-01-02T03:04:05.679Z WARN  [machine] belljar_vmm::virtio: a child's log line
//! 2026-01-02T03:04:05.680Z DEBUG [console] any other line of a forwarded stream
//! ```
//!
//! A forwarded line is one that this process read from a child process or from the guest's console.
//! It always has its source in brackets, and this process's own lines never do.

use std::fmt;
use std::time::SystemTime;

use jiff::Timestamp;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata};

use crate::rate_limit::suppressed_message;
use crate::text::{BoundedText, event_text};

/// Returns the line for an event of this process, without a line ending.
pub(super) fn event_line(event: &Event<'_>) -> String {
    let site = event.metadata();
    own_line(*site.level(), site.target(), &event_text(event))
}

/// Returns the line which reports that `count` lines of the call site `site` were dropped.
pub(super) fn suppressed_line(site: &Metadata<'_>, count: u64) -> String {
    let message = suppressed_message(site, count);
    own_line(*site.level(), site.target(), &message)
}

/// Returns a line of this process. `text` must already be escaped.
pub(super) fn own_line(level: Level, target: &str, text: &str) -> String {
    format!("{} {target}: {text}", time_and_level(level))
}

/// Returns the start of a line: the current time in UTC, and the padded level.
fn time_and_level(level: Level) -> String {
    // A clock that is out of range is no reason to lose the line.
    let now = Timestamp::try_from(SystemTime::now()).unwrap_or_default();
    format!("{now:.3} {:5}", level.as_str())
}

/// The fields of an event from a [`Forwarder`](crate::Forwarder).
#[derive(Default)]
pub(super) struct ForwardedEvent {
    source: String,
    /// The module that logged the line, if the line is a child's log line.
    pub child_target: Option<String>,
    text: BoundedText,
}

impl ForwardedEvent {
    pub(super) fn new(event: &Event<'_>) -> Self {
        let mut fields = Self::default();
        event.record(&mut fields);
        fields
    }

    /// Returns the event's line, without a line ending.
    pub(super) fn into_line(self, level: Level) -> String {
        let start = time_and_level(level);
        let source = self.source;
        let text = self.text.into_string();
        match self.child_target {
            Some(target) => format!("{start} [{source}] {target}: {text}"),
            None => format!("{start} [{source}] {text}"),
        }
    }
}

impl Visit for ForwardedEvent {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "source" => self.source = value.to_owned(),
            "child_target" => self.child_target = Some(value.to_owned()),
            _ => self.record_debug(field, &value),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.text.record_debug(field, value);
    }
}

//! Turns the output of a child process, or a guest's console, into `tracing` events in the
//! supervisor (the host process that owns a sandbox).

use std::mem;
use std::time::Instant;

use tracing::level_filters::LevelFilter;
use tracing::{Level, event};

use crate::child::ChildLine;
use crate::rate_limit::{Decision, Rate, RateLimiter};
use crate::text::{BoundedText, MAX_TEXT_BYTES};

/// The target of every forwarded event. A stream cannot choose another.
pub(crate) const FORWARDED_TARGET: &str = "belljar_logging::forward";

/// The rest of a longer line is dropped. The longest log line of a child fits.
const MAX_LINE_BYTES: usize = MAX_TEXT_BYTES + 256;
/// About what the time, the level and the source add to a line in the log.
const LINE_OVERHEAD_BYTES: usize = 48;
/// The rate limit, in bytes of log. A burst holds some 2,000 kernel messages, and is a quarter of a
/// log file.
const RATE: Rate = Rate {
    burst: 256 * 1024,
    per_second: 1024,
};
/// `trace` lines are sent only on request, to a user who wants to see many lines.
const TRACE_RATE: Rate = Rate {
    burst: 256 * 1024,
    per_second: 64 * 1024,
};

/// Splits an untrusted stream into lines, and emits each as an event in the current span.
///
/// Every event names the stream's source, so no line can pass for one of the supervisor's own.
/// Each forwarder has its own rate limits, so a flood from one source does not silence another.
#[derive(Debug)]
pub struct Forwarder {
    source: &'static str,
    /// The start of a line whose end has not arrived yet.
    partial_line: Vec<u8>,
    /// Limits a child's log lines at `debug` and above.
    log_limiter: RateLimiter,
    /// Limits a child's log lines at `trace`.
    trace_limiter: RateLimiter,
    /// Limits all other lines, such as kernel messages.
    other_limiter: RateLimiter,
}

impl Forwarder {
    /// Returns a forwarder for the stream called `source`, such as `machine`, `qemu` or `console`.
    pub fn new(source: &'static str) -> Self {
        let now = Instant::now();
        Self {
            source,
            partial_line: Vec::new(),
            log_limiter: RateLimiter::new(RATE, now),
            trace_limiter: RateLimiter::new(TRACE_RATE, now),
            other_limiter: RateLimiter::new(RATE, now),
        }
    }

    /// Takes the next `bytes` of the stream, and emits each line that they complete.
    ///
    /// A line from [`init_child`](crate::init_child) is emitted at its own level. Any other line is
    /// emitted at `debug` and passed to `other_line`, even when the rate limit suppresses its
    /// event. `other_line` gets the line without its line ending, cut to about 2 KiB, and **not
    /// escaped**.
    pub fn push(&mut self, bytes: &[u8], mut other_line: impl FnMut(&[u8])) {
        for &byte in bytes {
            if byte == b'\n' {
                self.end_line(&mut other_line);
            } else if self.partial_line.len() < MAX_LINE_BYTES {
                self.partial_line.push(byte);
            }
        }
    }

    /// Ends the stream: handles a last line that has no newline as [`push`](Self::push) would, and
    /// reports any suppressed lines.
    pub fn finish(&mut self, mut other_line: impl FnMut(&[u8])) {
        if !self.partial_line.is_empty() {
            self.end_line(&mut other_line);
        }
        let suppressed = self.log_limiter.take_suppressed()
            + self.trace_limiter.take_suppressed()
            + self.other_limiter.take_suppressed();
        self.report_suppressed(suppressed);
    }

    /// Takes the buffered line and emits it. A line that is not a child's log line also goes to
    /// `other_line`. An empty line goes only there.
    fn end_line(&mut self, other_line: &mut impl FnMut(&[u8])) {
        let mut line = mem::take(&mut self.partial_line);
        // A serial console ends its lines with CR LF.
        while line.last() == Some(&b'\r') {
            line.pop();
        }

        let text = String::from_utf8_lossy(&line);
        if let Some(parsed) = ChildLine::parse(&text) {
            self.forward(parsed.level, Some(parsed.target), parsed.text);
            return;
        }
        if !text.is_empty() {
            self.forward(Level::DEBUG, None, &text);
        }
        other_line(&line);
    }

    /// Escapes and cuts `text`, and emits it unless its level is disabled or the rate limit is
    /// reached. `child_target` is the module that a child's log line names.
    fn forward(&mut self, level: Level, child_target: Option<&str>, text: &str) {
        if level > LevelFilter::current() {
            return;
        }
        let mut escaped = BoundedText::default();
        escaped.append(format_args!("{text}"));
        let text = escaped.into_string();

        let limiter = match (child_target, level) {
            (None, _) => &mut self.other_limiter,
            (Some(_), Level::TRACE) => &mut self.trace_limiter,
            (Some(_), _) => &mut self.log_limiter,
        };
        let cost = LINE_OVERHEAD_BYTES + child_target.map_or(0, str::len) + text.len();
        if let Decision::Write { suppressed } = limiter.check(cost, Instant::now()) {
            self.report_suppressed(suppressed);
            self.emit(level, child_target, &text);
        }
    }

    /// Emits a warning that `count` lines were dropped, unless `count` is 0.
    fn report_suppressed(&self, count: u64) {
        if count > 0 {
            self.emit(Level::WARN, None, &format!("suppressed {count} lines"));
        }
    }

    /// Emits one event, with no rate limit. `text` must already be escaped.
    fn emit(&self, level: Level, child_target: Option<&str>, text: &str) {
        let source = self.source;
        // The level of a call site must be a constant.
        macro_rules! emit_at {
            ($level:expr) => {
                event!(target: FORWARDED_TARGET, $level, source, child_target, "{text}")
            };
        }
        match level {
            Level::ERROR => emit_at!(Level::ERROR),
            Level::WARN => emit_at!(Level::WARN),
            Level::INFO => emit_at!(Level::INFO),
            Level::DEBUG => emit_at!(Level::DEBUG),
            Level::TRACE => emit_at!(Level::TRACE),
        }
    }
}

//! The `tracing` layer that sends each event to stderr and to its sandbox's log file.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use super::filter::{Error, EventFilter, Options};
use super::line::{ForwardedEvent, event_line, suppressed_line};
use super::log_file::{LogFile, RecordingMarker};
use crate::forward::FORWARDED_TARGET;
use crate::lock::lock;
use crate::rate_limit::{CallSiteLimits, Decision};

/// Whether the user asked for logs, with `verbose` or a filter.
static LOGS_REQUESTED: AtomicBool = AtomicBool::new(false);

/// Returns the level at which the guest agent should log.
///
/// Each byte on the serial console costs a VM exit, so the guest agent logs only failures unless
/// the user asked for logs.
pub fn guest_level() -> LevelFilter {
    if LOGS_REQUESTED.load(Relaxed) {
        return crate::child_level();
    }
    crate::child_level().min(LevelFilter::WARN)
}

/// Installs belljar's logging as the global subscriber.
///
/// Fails if the filter is not valid, or if the process already has a global subscriber.
pub fn init(options: Options) -> Result<(), Error> {
    let subscriber = Registry::default().with(layer(options)?);
    tracing::subscriber::set_global_default(subscriber).map_err(|_| Error::AlreadyInstalled)
}

/// Returns belljar's logging as a layer, for a program that has its own [`Registry`].
///
/// The layer does not change which events other layers see. `options` also decides what
/// [`guest_level`] returns, for the whole process. Fails if the filter is not valid.
pub fn layer<S>(options: Options) -> Result<impl Layer<S> + Send + Sync, Error>
where
    S: Subscriber + for<'span> LookupSpan<'span>,
{
    LOGS_REQUESTED.store(options.verbose || options.filter.is_some(), Relaxed);
    layer_with_stderr(options, write_to_stderr)
}

/// Returns a [`layer`] that calls `stderr` with each line that is meant for stderr.
pub(super) fn layer_with_stderr<S, F>(
    options: Options,
    stderr: F,
) -> Result<impl Layer<S> + Send + Sync, Error>
where
    S: Subscriber + for<'span> LookupSpan<'span>,
    F: Fn(&str) + Send + Sync + 'static,
{
    let filter = EventFilter::new(options)?;
    let layer = LogLayer {
        filter: filter.clone(),
        stderr,
        stderr_limits: Mutex::default(),
    };
    Ok(layer.and_then(RecordingMarker).with_filter(filter))
}

fn write_to_stderr(line: &str) {
    let mut stderr = io::stderr();
    // A terminal may be in raw mode, where a line feed does not return the cursor.
    let ending = if stderr.is_terminal() { "\r\n" } else { "\n" };
    // If stderr is closed, there is nowhere to report that.
    _ = stderr.write_all(format!("{line}{ending}").as_bytes());
}

struct LogLayer<F> {
    filter: EventFilter,
    stderr: F,
    stderr_limits: Mutex<CallSiteLimits>,
}

impl<F: Fn(&str)> LogLayer<F> {
    /// Writes an event of this process to `log`, and to stderr if the filter selects it. Each of
    /// the two has its own rate limit for the call site.
    fn write_own(&self, event: &Event<'_>, log: Option<LogFile>) {
        let site = event.metadata();
        if let Some(log) = log {
            let decision = log.check_rate_limit(site);
            write_if_allowed(event, decision, |line| log.write_line(line));
        }
        if self.filter.selects_for_stderr(site.target(), *site.level()) {
            let decision = lock(&self.stderr_limits).check(site);
            write_if_allowed(event, decision, &self.stderr);
        }
    }

    /// Writes an event from a forwarder, which has already applied its own rate limit.
    fn write_forwarded(&self, event: &Event<'_>, log: Option<LogFile>) {
        let level = *event.metadata().level();
        let forwarded = ForwardedEvent::new(event);
        let target = forwarded.child_target.as_deref();
        let target = target.unwrap_or(FORWARDED_TARGET);
        let is_for_file = self.filter.selects_for_file(target, level);
        let is_for_stderr = self.filter.selects_for_stderr(target, level);

        let line = forwarded.into_line(level);
        if is_for_file && let Some(log) = log {
            log.write_line(&line);
        }
        if is_for_stderr {
            (self.stderr)(&line);
        }
    }
}

impl<S, F> Layer<S> for LogLayer<F>
where
    S: Subscriber + for<'span> LookupSpan<'span>,
    F: Fn(&str) + 'static,
{
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let log = innermost_log(event, &context);
        if event.metadata().target() == FORWARDED_TARGET {
            self.write_forwarded(event, log);
        } else {
            self.write_own(event, log);
        }
    }
}

/// Returns the log of the innermost span around `event` that has one.
fn innermost_log<S>(event: &Event<'_>, context: &Context<'_, S>) -> Option<LogFile>
where
    S: Subscriber + for<'span> LookupSpan<'span>,
{
    let mut spans = context.event_scope(event)?;
    spans.find_map(|span| span.extensions().get::<LogFile>().cloned())
}

/// Passes the line for `event` to `write` if `decision` allows it, after a report of any lines that
/// were suppressed before it.
fn write_if_allowed(event: &Event<'_>, decision: Decision, write: impl Fn(&str)) {
    let Decision::Write { suppressed } = decision else {
        return;
    };
    if suppressed > 0 {
        write(&suppressed_line(event.metadata(), suppressed));
    }
    write(&event_line(event));
}

//! Logging in the two "children" whose output the supervisor (the host process that owns a sandbox)
//! reads: the jailed machine process, which runs the VM's devices, and the guest agent, which is
//! PID 1 in the VM.
//!
//! A child writes each event to stderr as `belljar-log LEVEL TARGET: TEXT`. The machine process
//! runs under seccomp, so this module opens no file and reads only the monotonic clock.

use std::io::{self, Write};
use std::sync::Mutex;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::lock::lock;
use crate::rate_limit::{CallSiteLimits, Decision, suppressed_message};
use crate::text::{event_text, is_belljar_target};

/// Tells a log line from anything else on the same stream, such as a panic or a kernel message.
const PREFIX: &str = "belljar-log ";
const MAX_TARGET_BYTES: usize = 100;

static MAX_LEVEL: Mutex<LevelFilter> = Mutex::new(LevelFilter::OFF);

/// Installs a global subscriber that writes events up to `max_level` to stderr, for a
/// [`Forwarder`](crate::Forwarder) to read. It drops the events of other crates, and those over a
/// call site's rate limit.
///
/// Leaves a global subscriber that is already installed in place.
pub fn init_child(max_level: LevelFilter) {
    *lock(&MAX_LEVEL) = max_level;
    // This fails only if the process already has a subscriber, which then gets the events.
    _ = tracing::subscriber::set_global_default(ChildSubscriber::new(write_to_stderr));
}

/// Changes the level that was given to [`init_child`].
pub fn set_child_level(max_level: LevelFilter) {
    *lock(&MAX_LEVEL) = max_level;
    tracing::callsite::rebuild_interest_cache();
}

/// Returns the level that the supervisor passes to its children.
///
/// This is the most verbose level that any subscriber records, or `OFF` if there is no subscriber.
pub fn child_level() -> LevelFilter {
    LevelFilter::current()
}

/// A log line of a child, split into its parts.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ChildLine<'a> {
    pub level: Level,
    pub target: &'a str,
    pub text: &'a str,
}

impl<'a> ChildLine<'a> {
    /// Parses an untrusted line. Returns `None` if it is not in the format that a child writes.
    pub(crate) fn parse(line: &'a str) -> Option<Self> {
        let (level, rest) = line.strip_prefix(PREFIX)?.split_once(' ')?;
        let (target, text) = rest.split_once(": ")?;
        let is_module_path = target
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b':');
        if !is_module_path || !is_belljar_target(target) || target.len() > MAX_TARGET_BYTES {
            return None;
        }
        Some(Self {
            level: level.parse().ok()?,
            target,
            text,
        })
    }
}

fn write_to_stderr(line: &str) {
    // Stderr is unbuffered and the line is shorter than `PIPE_BUF`, so this is one atomic write.
    // There is nowhere to report a failure.
    _ = io::stderr().write_all(line.as_bytes());
}

/// Formats events and passes each line to `output`. Ignores spans.
struct ChildSubscriber<F> {
    output: F,
    limits: Mutex<CallSiteLimits>,
}

impl<F: Fn(&str)> ChildSubscriber<F> {
    fn new(output: F) -> Self {
        Self {
            output,
            limits: Mutex::default(),
        }
    }

    fn write_line(&self, site: &Metadata<'_>, text: &str) {
        let line = format!("{PREFIX}{} {}: {text}\n", site.level(), site.target());
        (self.output)(&line);
    }
}

impl<F: Fn(&str) + 'static> Subscriber for ChildSubscriber<F> {
    fn register_callsite(&self, site: &'static Metadata<'static>) -> Interest {
        if self.enabled(site) {
            Interest::always()
        } else {
            Interest::never()
        }
    }

    fn enabled(&self, site: &Metadata<'_>) -> bool {
        site.is_event() && is_belljar_target(site.target()) && *site.level() <= *lock(&MAX_LEVEL)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(*lock(&MAX_LEVEL))
    }

    fn event(&self, event: &Event<'_>) {
        let site = event.metadata();
        let Decision::Write { suppressed } = lock(&self.limits).check(site) else {
            return;
        };
        if suppressed > 0 {
            self.write_line(site, &suppressed_message(site, suppressed));
        }
        self.write_line(site, &event_text(event));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tracing::{debug, warn};

    use super::*;
    use crate::rate_limit::CALL_SITE_RATE;

    /// This is one test because the level is global.
    #[test]
    fn format_level_and_rate_limit() {
        // While only one subscriber exists, `tracing` rebuilds its cache without a lock, which
        // would race with the tests that create subscribers.
        let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
        let (sender, lines) = mpsc::channel();
        let subscriber = ChildSubscriber::new(move |line| sender.send(line.to_owned()).unwrap());
        let _guard = tracing::subscriber::set_default(subscriber);
        let log_step = || debug!("step");

        set_child_level(LevelFilter::WARN);
        log_step();
        warn!(target: "h2::codec", "another crate");
        warn!(errno = 2, "cannot\nmount");
        let line = lines.try_recv().unwrap();
        let expected = ChildLine {
            level: Level::WARN,
            target: module_path!(),
            text: r"cannot\nmount errno=2",
        };
        let parsed = ChildLine::parse(line.strip_suffix('\n').unwrap());
        assert_eq!(parsed, Some(expected));

        set_child_level(LevelFilter::DEBUG);
        for _ in 0..1000 {
            log_step();
        }
        let count = lines.try_iter().count();
        assert!((CALL_SITE_RATE.burst..200).contains(&count), "{count}");
    }

    #[test]
    fn rejects_malformed_lines() {
        for line in [
            "WARN belljar: no prefix",
            "belljar-log LOUD belljar: unknown level",
            "belljar-log WARN h2: another crate",
            "belljar-log WARN belljar\x1b: odd target",
            "belljar-log WARN belljar",
            &format!("belljar-log WARN belljar{}: long", "a".repeat(100)),
        ] {
            assert_eq!(ChildLine::parse(line), None, "{line}");
        }
    }
}

//! Rate limits, so that a guest cannot flood a log or push other lines out of it.

use std::mem;
use std::time::Instant;

use tracing::{Level, Metadata};

/// The limit for one call site, in lines.
pub(crate) const CALL_SITE_RATE: Rate = Rate {
    burst: 100,
    per_second: 5,
};
/// A `trace` call site is enabled only on request, by a user who wants to see many lines.
const TRACE_CALL_SITE_RATE: Rate = Rate {
    burst: 1000,
    per_second: 100,
};

/// The size of a token bucket, and how fast it refills.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    pub burst: usize,
    pub per_second: usize,
}

/// Whether a line may be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    /// Write the line. `suppressed` lines were dropped since the previous one was written.
    Write { suppressed: u64 },
    /// Drop the line.
    Suppress,
}

/// A token bucket that counts the lines that it refuses.
#[derive(Debug)]
pub(crate) struct RateLimiter {
    rate: Rate,
    tokens: usize,
    refilled_at: Instant,
    suppressed: u64,
}

impl RateLimiter {
    pub(crate) fn new(rate: Rate, now: Instant) -> Self {
        Self {
            rate,
            tokens: rate.burst,
            refilled_at: now,
            suppressed: 0,
        }
    }

    /// Takes `cost` tokens for a line at the time `now`. If too few are left, takes none and counts
    /// the line as suppressed.
    pub(crate) fn check(&mut self, cost: usize, now: Instant) -> Decision {
        self.refill(now);
        if cost > self.tokens {
            self.suppressed += 1;
            return Decision::Suppress;
        }
        self.tokens -= cost;
        Decision::Write {
            suppressed: self.take_suppressed(),
        }
    }

    /// Returns the number of suppressed lines that have not been reported yet, and resets it.
    pub(crate) fn take_suppressed(&mut self) -> u64 {
        mem::take(&mut self.suppressed)
    }

    /// Adds tokens at most once a second, so a flood causes about one "suppressed" line a second.
    fn refill(&mut self, now: Instant) {
        let seconds = now.saturating_duration_since(self.refilled_at).as_secs();
        if seconds == 0 {
            return;
        }
        let seconds = usize::try_from(seconds).unwrap_or(usize::MAX);
        let earned = seconds.saturating_mul(self.rate.per_second);
        self.tokens = self.tokens.saturating_add(earned).min(self.rate.burst);
        self.refilled_at = now;
    }
}

/// A rate limiter for each call site that has logged.
///
/// This is a list because there are few call sites, and because a `HashMap` calls `getrandom`,
/// which a seccomp filter may forbid.
#[derive(Debug, Default)]
pub(crate) struct CallSiteLimits(Vec<(&'static Metadata<'static>, RateLimiter)>);

impl CallSiteLimits {
    /// Decides whether the call site `site` may write a line now, and counts the line against the
    /// site's limit.
    pub(crate) fn check(&mut self, site: &'static Metadata<'static>) -> Decision {
        let now = Instant::now();
        for (known, limiter) in &mut self.0 {
            if known.callsite() == site.callsite() {
                return limiter.check(1, now);
            }
        }

        let rate = match *site.level() {
            Level::TRACE => TRACE_CALL_SITE_RATE,
            _ => CALL_SITE_RATE,
        };
        let mut limiter = RateLimiter::new(rate, now);
        let decision = limiter.check(1, now);
        self.0.push((site, limiter));
        decision
    }

    /// Returns each call site that has unreported suppressed lines, with their number, and resets
    /// those numbers.
    #[cfg(feature = "host")]
    pub(crate) fn take_suppressed(&mut self) -> Vec<(&'static Metadata<'static>, u64)> {
        let mut counts = Vec::new();
        for (site, limiter) in &mut self.0 {
            let count = limiter.take_suppressed();
            if count > 0 {
                counts.push((*site, count));
            }
        }
        counts
    }
}

/// Returns the message which reports that `count` lines of the call site `site` were dropped.
pub(crate) fn suppressed_message(site: &Metadata<'_>, count: u64) -> String {
    let file = site.file().unwrap_or("?");
    let line = site.line().unwrap_or(0);
    format!("suppressed {count} lines from {file}:{line}")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const RATE: Rate = Rate {
        burst: 3,
        per_second: 1,
    };

    #[test]
    fn reports_suppressed_lines_once() {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(RATE, start);
        assert_eq!(limiter.check(3, start), Decision::Write { suppressed: 0 });
        assert_eq!(limiter.check(1, start), Decision::Suppress);
        assert_eq!(limiter.check(1, start), Decision::Suppress);

        let later = start + Duration::from_secs(2);
        assert_eq!(limiter.check(1, later), Decision::Write { suppressed: 2 });
        assert_eq!(limiter.check(1, later), Decision::Write { suppressed: 0 });
        assert_eq!(limiter.check(1, later), Decision::Suppress);
    }

    #[test]
    fn idle_time_earns_one_burst_only() {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(RATE, start);
        assert_eq!(limiter.check(3, start), Decision::Write { suppressed: 0 });

        let later = start + Duration::from_secs(3600);
        assert_eq!(limiter.check(3, later), Decision::Write { suppressed: 0 });
        assert_eq!(limiter.check(1, later), Decision::Suppress);
    }
}

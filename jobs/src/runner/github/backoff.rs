//! Exponential backoff.

use std::time::Duration;

const MAX_EXPONENT: u32 = 8;

/// Produces delays that double, from about a second to about five minutes.
#[derive(Default)]
pub(super) struct Backoff {
    exponent: u32,
}

impl Backoff {
    /// Returns the next delay, with up to 25% added at random, and doubles the one after it.
    pub fn next_delay(&mut self) -> Duration {
        let delay = Duration::from_secs(1 << self.exponent);
        self.exponent = (self.exponent + 1).min(MAX_EXPONENT);
        // The jitter keeps slots that failed together from retrying together.
        delay.mul_f32(1.0 + fastrand::f32() / 4.0)
    }
}

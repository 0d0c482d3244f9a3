//! Measures the frequency of the host's time stamp counter (TSC), which an emulated x86 guest reads
//! as its own.

#![expect(unsafe_code, reason = "reads the time stamp counter")]

use std::time::{Duration, Instant};

/// The time between the two samples. Each is accurate to tens of nanoseconds, so the result is
/// accurate to about 20 parts per million.
const INTERVAL: Duration = Duration::from_millis(3);

/// Measures the counter's frequency, which takes a sleep of [`INTERVAL`].
pub fn kilohertz() -> u128 {
    let (first_time, first_count) = sample();
    std::thread::sleep(INTERVAL);
    let (last_time, last_count) = sample();
    let cycles = u128::from(last_count.wrapping_sub(first_count));
    cycles * 1_000_000 / (last_time - first_time).as_nanos()
}

/// Returns the clock and the counter at the same moment. Of several attempts, it uses the one that
/// took the fewest cycles.
fn sample() -> (Instant, u64) {
    let attempt = || {
        let before = counter();
        let time = Instant::now();
        let after = counter();
        let spread = after.wrapping_sub(before);
        (spread, time, before.wrapping_add(spread / 2))
    };
    let mut best = attempt();
    for _ in 0..16 {
        best = best.min(attempt());
    }
    let (_, time, count) = best;
    (time, count)
}

fn counter() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

//! Measures the host's time stamp counter, which an emulated x86 guest reads as its own.

#![expect(unsafe_code, reason = "reads the time stamp counter")]

use std::time::{Duration, Instant};

/// Each sample is good to some tens of nanoseconds, so this gives about 20 parts in a million.
const INTERVAL: Duration = Duration::from_millis(3);

/// The counter's frequency.
pub fn kilohertz() -> u128 {
    let (first_time, first_count) = sample();
    std::thread::sleep(INTERVAL);
    let (last_time, last_count) = sample();
    let cycles = u128::from(last_count.wrapping_sub(first_count));
    cycles * 1_000_000 / (last_time - first_time).as_nanos()
}

/// The clock and the counter at one moment: the least interrupted of several tries.
fn sample() -> (Instant, u64) {
    let attempt = || {
        let (before, time, after) = (counter(), Instant::now(), counter());
        let spread = after.wrapping_sub(before);
        (spread, time, before.wrapping_add(spread / 2))
    };
    let (_, time, count) = (0..16).fold(attempt(), |best, _| best.min(attempt()));
    (time, count)
}

fn counter() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

//! The guest's wall clock, which the host keeps equal to its own.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec, clock_settime};
use tracing::debug;

/// A larger error is corrected at once. A smaller one is slewed, so that time never jumps.
const MAX_SLEWED_ERROR: Duration = Duration::from_millis(500);
/// The microseconds that the clock advances in each hundredth of a second.
const NORMAL_TICK: i64 = 10_000;
/// Linux lets the tick differ by a tenth. `adjtime(3)` would take ten minutes for 0.3 s.
const MAX_TICK_CHANGE: i64 = NORMAL_TICK / 10;
const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

pub fn set(now: SystemTime) -> Result<()> {
    let since_epoch = Timespec::try_from(now.duration_since(UNIX_EPOCH)?)?;
    clock_settime(ClockId::Realtime, since_epoch).context("set the clock")
}

/// Returns the nanoseconds since 1970.
pub fn read() -> Result<i64> {
    Ok(UNIX_EPOCH.elapsed()?.as_nanos().try_into()?)
}

/// Moves the clock forward by `nanoseconds`, which may be negative. A slew blocks until it is
/// complete, which takes one to five seconds.
pub fn adjust(nanoseconds: i64) -> Result<()> {
    debug!(nanoseconds, "correcting the clock");
    let error = Duration::from_nanos(nanoseconds.unsigned_abs());
    if error > MAX_SLEWED_ERROR {
        let now = SystemTime::now();
        let corrected = if nanoseconds > 0 {
            now + error
        } else {
            now - error
        };
        return set(corrected);
    }

    let change = nanoseconds * NORMAL_TICK / NANOSECONDS_PER_SECOND;
    let change = change.clamp(-MAX_TICK_CHANGE, MAX_TICK_CHANGE);
    if change == 0 {
        return Ok(());
    }
    // The sleep is timed by the slewed clock too.
    let tick = NORMAL_TICK + change;
    let duration = Duration::from_nanos((nanoseconds * tick / change).try_into()?);
    set_tick(tick).context("slew the clock")?;
    std::thread::sleep(duration);
    set_tick(NORMAL_TICK).context("restore the clock's rate")
}

#[expect(unsafe_code, reason = "rustix has no adjtimex")]
fn set_tick(microseconds: i64) -> io::Result<()> {
    // SAFETY: the structure has only integers.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    request.modes = libc::ADJ_TICK;
    request.tick = microseconds;
    // SAFETY: `request` is a valid `timex`, which outlives the call.
    if unsafe { libc::adjtimex(&raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

//! Keeps the guest's clock equal to the host's.

use std::time::{Duration, UNIX_EPOCH};

use belljar_protocol::{Outcome, Request};
use tracing::debug;

use crate::error::Result;
use crate::guest::Guest;

const CHECK_PERIOD: Duration = Duration::from_secs(2);
/// A smaller error, in nanoseconds, is left alone.
const TOLERANCE: u64 = 2_000_000;

/// Checks and corrects the guest's clock periodically. Never returns.
pub(crate) async fn synchronize(guest: Guest) {
    loop {
        tokio::time::sleep(CHECK_PERIOD).await;
        if let Err(error) = check_and_correct(&guest).await {
            debug!(code = error.code(), "cannot correct the guest's clock");
        }
    }
}

async fn check_and_correct(guest: &Guest) -> Result<()> {
    let now = || i64::try_from(UNIX_EPOCH.elapsed().ok()?.as_nanos()).ok();
    let asked = now();
    let answer = guest.call(Request::ReadClock).await?;
    if let (Some(asked), Outcome::Clock(guest_time), Some(answered)) = (asked, answer, now())
        && let Some(nanoseconds) = correction(asked, guest_time, answered)
    {
        guest.call(Request::AdjustClock(nanoseconds)).await?;
    }
    Ok(())
}

/// Returns what to add to a clock that read `guest_time` at some moment between `asked` and
/// `answered`. That is the least error which fits, so a slow answer never makes the clock worse.
fn correction(asked: i64, guest_time: i64, answered: i64) -> Option<i64> {
    if asked > answered {
        // The host's own clock was set back meanwhile.
        return None;
    }
    let nanoseconds = guest_time.clamp(asked, answered).saturating_sub(guest_time);
    (nanoseconds.unsigned_abs() > TOLERANCE).then_some(nanoseconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_certain_errors_are_corrected() {
        const MS: i64 = 1_000_000;
        for (label, guest_time, answered, expected) in [
            ("right", 1001, 1002, None),
            ("within the tolerance", 999, 1002, None),
            ("a slow answer", 4000, 9000, None),
            ("behind", 700, 1002, Some(300 * MS)),
            ("ahead", 6002, 1002, Some(-5000 * MS)),
            ("the host's clock jumped", 1000, 10, None),
        ] {
            let found = correction(1000 * MS, guest_time * MS, answered * MS);
            assert_eq!(found, expected, "{label}");
        }
        assert_eq!(correction(0, i64::MIN, 1), Some(i64::MAX));
    }
}

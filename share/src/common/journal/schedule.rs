//! Decides when the file server makes a checkpoint by itself.

use std::time::{Duration, Instant};

/// After this long, the next change that follows a pause makes a checkpoint. Without a pause, which
/// makes a half-written file less likely, it takes twice as long.
const INTERVAL: Duration = Duration::from_secs(3 * 60);
/// Changes that are further apart than this have a pause between them.
const PAUSE: Duration = Duration::from_secs(1);
/// Deletions make at most this many checkpoints in a row, and then one for each [`DELETION_COST`].
const MAX_DELETION_CHECKPOINTS: u32 = 4;
const DELETION_COST: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(super) struct Schedule {
    last_checkpoint: Instant,
    last_change: Instant,
    last_deletion: Option<Instant>,
    /// The time until which earlier checkpoints have used up the allowance for deletions.
    allowance_used_until: Instant,
    /// Whether the guest has written anything since the last checkpoint.
    pub(super) has_work: bool,
}

impl Schedule {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            last_checkpoint: now,
            last_change: now,
            last_deletion: None,
            allowance_used_until: now,
            has_work: false,
        }
    }

    pub(super) fn note_checkpoint(&mut self, now: Instant) {
        self.last_checkpoint = now;
        self.has_work = false;
    }

    /// Returns whether a checkpoint is due before a change at `now`.
    pub(super) fn is_due_before_change(&mut self, now: Instant) -> bool {
        let follows_pause = now - std::mem::replace(&mut self.last_change, now) >= PAUSE;
        let interval = if follows_pause {
            INTERVAL
        } else {
            2 * INTERVAL
        };
        self.has_work && now - self.last_checkpoint >= interval
    }

    /// Returns whether a checkpoint is due before a file that was `created` then is deleted at
    /// `now`.
    ///
    /// The first deletion of a burst looks like any other, so each one that follows a pause counts.
    /// Temporary files, which live for only a moment, do not.
    pub(super) fn is_due_before_deletion(
        &mut self,
        now: Instant,
        created: Option<Instant>,
    ) -> bool {
        if created.is_some_and(|created| now - created < PAUSE) {
            return false;
        }
        let previous = self.last_deletion.replace(now);
        let used_until = self.allowance_used_until.max(now) + DELETION_COST;
        let is_due = self.has_work
            && previous.is_none_or(|previous| now - previous >= PAUSE)
            && used_until - now <= MAX_DELETION_CHECKPOINTS * DELETION_COST;
        if is_due {
            self.allowance_used_until = used_until;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a schedule with unsaved work, and a function that gives the time some seconds later.
    fn working() -> (Schedule, impl Fn(f64) -> Instant) {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        schedule.has_work = true;
        (schedule, move |seconds| {
            start + Duration::from_secs_f64(seconds)
        })
    }

    #[test]
    fn timed_checkpoints_prefer_a_pause() {
        let (mut schedule, at) = working();
        assert!(!schedule.is_due_before_change(at(179.9)));
        assert!(!schedule.is_due_before_change(at(180.1)), "no pause");
        assert!(schedule.is_due_before_change(at(182.0)));

        schedule.note_checkpoint(at(182.0));
        assert!(!schedule.is_due_before_change(at(999.0)), "no work");

        let (mut schedule, at) = working();
        let first_due =
            (0..).find(|&half| schedule.is_due_before_change(at(f64::from(half) / 2.0)));
        assert_eq!(first_due, Some(720), "a guest that never pauses");
    }

    #[test]
    fn a_burst_of_deletions_gets_one_checkpoint() {
        let (mut schedule, at) = working();
        assert!(
            !schedule.is_due_before_deletion(at(5.0), Some(at(4.9))),
            "a temporary file"
        );
        assert!(schedule.is_due_before_deletion(at(5.1), Some(at(1.0))));
        assert!(
            !schedule.is_due_before_deletion(at(5.2), None),
            "the same burst"
        );

        let due = (4..64).filter(|&n| schedule.is_due_before_deletion(at(f64::from(2 * n)), None));
        assert_eq!(due.count(), 9, "three more at once, then one in 20 s");
    }
}

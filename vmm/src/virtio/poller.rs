//! How a device's thread waits for its next request.
//!
//! Waking a sleeping thread takes longer than most requests do, so the thread may busy poll for a
//! short time first. It does so only on an otherwise idle CPU. On a contended CPU, polling would
//! add delay, because the scheduler prefers a thread that has slept to one that has kept running.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::retry_on_intr;

/// How long busy polling stays off, after another thread was found to be using this CPU.
const CONTENTION_BACKOFF: Duration = Duration::from_millis(100);

/// Waits for descriptors, by busy polling first and then by sleeping.
pub struct Poller {
    busy_poll_time: Duration,
    contended_until: Instant,
}

impl Poller {
    pub fn new(busy_poll_time: Duration) -> Self {
        Self {
            busy_poll_time,
            contended_until: Instant::now(),
        }
    }

    /// Blocks until one of `watched` is ready. Busy polls for up to `busy_poll_time` before it
    /// sleeps, unless the CPU was recently found to be contended.
    pub fn wait(&mut self, watched: &mut [PollFd<'_>]) -> io::Result<()> {
        let started = Instant::now();
        while started >= self.contended_until && started.elapsed() < self.busy_poll_time {
            if retry_on_intr(|| poll(watched, Some(&Timespec::default())))? > 0 {
                return Ok(());
            }
            // If yielding takes long, another thread ran on this CPU.
            let yielded_at = Instant::now();
            std::thread::yield_now();
            if yielded_at.elapsed() > 2 * self.busy_poll_time {
                self.contended_until = yielded_at + CONTENTION_BACKOFF;
            }
        }

        retry_on_intr(|| poll(watched, None))?;
        Ok(())
    }
}

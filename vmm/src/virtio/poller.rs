//! How a device's thread waits for its next request.
//!
//! Waking a thread takes longer than most requests do, so it may stay awake for a moment. It does
//! that only on a CPU that nothing else wants: there a sleeper would be served sooner.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::retry_on_intr;

/// How long the host is taken to be busy, after another thread has held the CPU for longer than a wait.
const BUSY: Duration = Duration::from_millis(100);

pub struct Poller {
    busy_poll_time: Duration,
    busy_until: Instant,
}

impl Poller {
    pub fn new(busy_poll_time: Duration) -> Self {
        Self {
            busy_poll_time,
            busy_until: Instant::now(),
        }
    }

    /// Returns when one of `watched` is ready.
    pub fn wait(&mut self, watched: &mut [PollFd<'_>]) -> io::Result<()> {
        let began = Instant::now();
        while began >= self.busy_until && began.elapsed() < self.busy_poll_time {
            if retry_on_intr(|| poll(watched, Some(&Timespec::default())))? > 0 {
                return Ok(());
            }
            let yielded = Instant::now();
            std::thread::yield_now();
            if yielded.elapsed() > 2 * self.busy_poll_time {
                self.busy_until = yielded + BUSY;
            }
        }
        Ok(retry_on_intr(|| poll(watched, None)).map(drop)?)
    }
}

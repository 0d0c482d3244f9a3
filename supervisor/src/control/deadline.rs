//! Bounds how long a client waits for a supervisor, the process that runs a sandbox.

use std::time::Duration;

use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::name::Name;
use crate::process_id::ProcessId;

/// How long a supervisor has to answer a request. One that is booting its guest answers afterwards.
pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A supervisor that is stopped at this many polls in a row is given up on at once.
const MAX_STOPPED_POLLS: u32 = 6;

/// The supervisor that a client waits for.
pub(crate) struct Peer {
    pub sandbox: Name,
    /// `None` if the sandbox's record does not name the process.
    pub process: Option<ProcessId>,
}

impl Peer {
    /// Returns the result of `work`, unless the supervisor stays stopped, or `timeout` passes.
    pub async fn wait_for<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let sandbox = self.sandbox.clone();
        tokio::select! {
            biased;
            result = work => result,
            pid = self.stopped() => Err(Error::SupervisorStopped { sandbox, pid }),
            () = sleep(timeout) => Err(Error::SupervisorUnresponsive { sandbox, timeout }),
        }
    }

    /// Waits until the supervisor has been stopped for a few seconds, and returns its process ID.
    async fn stopped(&self) -> i32 {
        let Some(process) = self.process else {
            return std::future::pending().await;
        };
        let mut stopped_polls = 0;
        while stopped_polls < MAX_STOPPED_POLLS {
            sleep(POLL_INTERVAL).await;
            stopped_polls = if process.is_stopped() {
                stopped_polls + 1
            } else {
                0
            };
        }
        process.pid
    }
}

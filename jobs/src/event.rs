//! What jobs and runners report, besides the events of their sandboxes.
//!
//! A job is an unattended command whose result is written to a directory. A runner does the jobs of
//! a CI service.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use belljar_sandbox::policy::Size;
use belljar_sandbox::{ErrorReport, Quiet, Reporter};

use crate::status::Status;

/// Something that happened to a job or a runner. Text from a guest or a server is already escaped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum JobEvent {
    /// An attempt at a job did not succeed, and another attempt follows.
    Retrying {
        /// The number of the attempt that has ended, from 1.
        attempt: u32,
        /// That attempt's status.
        status: Status,
        /// That attempt's exit code.
        exit_code: Option<u8>,
    },
    /// A checkpoint, which is the periodic recording of a running job's changes, failed. The
    /// previous checkpoint is kept.
    CheckpointFailed(ErrorReport),
    /// The result of an attempt may lack some of its work, so its working copy stays at this path.
    CopyKept(PathBuf),
    /// The webhook or the command in a job's `[notify]` table failed.
    NotifyFailed(ErrorReport),

    /// A runner waits until the host can fit another sandbox.
    WaitingForCapacity(Shortage),
    /// A runner serves its metrics at this address.
    ServingMetrics(SocketAddr),

    /// GitHub's rate limit is reached, and no request is sent for this long.
    RateLimited(Duration),
    /// The image for GitHub's runners could not be updated, so the cached image stays in use.
    PullFailed(ErrorReport),
    /// This many runners had no sandbox any more, and were removed from GitHub.
    StaleRunnersRemoved(usize),
    /// Stale runners could not be listed or removed.
    StaleRunnerCleanupFailed(ErrorReport),
    /// A GitHub runner could not be started, or ended with an error. Its slot, the task that runs
    /// one runner after another, will try again.
    SlotFailed {
        /// What failed.
        error: ErrorReport,
        /// The time until the next try.
        retry_in: Duration,
    },
    /// Something happened to one GitHub runner.
    Runner {
        /// The name under which GitHub knows the runner.
        name: String,
        /// What happened.
        event: RunnerEvent,
    },

    /// The proxy refused a connection or a request of a GitLab job.
    Blocked(Blocked),
    /// A GitLab job's cache could not be restored or saved. The job continues.
    CacheFailed(ErrorReport),
    /// A GitLab job's service is being started from this image.
    StartingService(String),
    /// A GitLab job's own image, which has this name, is being pulled.
    PullingImage(String),
    /// A GitLab job's service did not open a port in time. The job continues.
    ServiceNotReady(ErrorReport),
    /// A GitLab job's containers could not be started, so the job has failed.
    ContainersFailed(ErrorReport),
}

/// Something that happened to one GitHub runner.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RunnerEvent {
    /// The runner is registered, and waits for a job.
    WaitingForJob,
    /// GitHub has given the runner a job.
    JobStarted,
    /// The job has ended.
    JobEnded,
    /// A stop was requested, and the runner finishes its job first.
    FinishingJob,
    /// belljar is stopping the runner, which cancels its job.
    Cancelling(CancelReason),
    /// The proxy refused a connection or a request.
    Blocked(Blocked),
    /// The cache could not be restored or saved.
    CacheFailed(ErrorReport),
    /// The cache was not saved within the time limit.
    CacheSaveTimedOut,
}

/// Why belljar stops a GitHub runner before its job has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CancelReason {
    /// The job has reached its time limit.
    TimedOut,
    /// GitHub has removed the runner, but the runner program has not exited.
    Unregistered,
    /// A stop was requested for the second time.
    Forced,
}

/// The resource that the host lacks for another sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shortage {
    /// Other sandboxes have claimed too many CPUs.
    Cpus {
        /// What the other sandboxes have claimed.
        claimed: u32,
        /// What all sandboxes together may claim.
        budget: u32,
    },
    /// Other sandboxes have claimed too much memory.
    Memory {
        /// What the other sandboxes have claimed.
        claimed: Size,
        /// What all sandboxes together may claim.
        budget: Size,
    },
    /// The sandbox fits the budget, but the host has too little free memory.
    FreeMemory {
        /// The sandbox's memory.
        needed: Size,
    },
}

/// A connection or a request that the proxy refused. It displays as a line for a CI job's log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Blocked {
    /// The host name and the port.
    pub destination: String,
    /// Why the proxy refused.
    pub reason: String,
    /// The entry for `[network] allow` that would permit it, if the cause was that no rule matched.
    pub missing_rule: Option<String>,
}

impl fmt::Display for Blocked {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "blocked {} ({})", self.destination, self.reason)?;
        if let Some(rule) = &self.missing_rule {
            write!(
                formatter,
                ". The runner's owner can add \"{rule}\" to [network] allow"
            )?;
        }
        Ok(())
    }
}

/// Receives the events of jobs and runners, and supplies the text of the errors that they store.
pub trait JobReporter: Reporter {
    /// Handles one event.
    fn job_event(&self, event: &JobEvent);

    /// Returns the text to store for an error, for example in a job's result.
    fn describe_error(&self, report: &ErrorReport) -> String {
        report.message.clone()
    }
}

impl JobReporter for Quiet {
    fn job_event(&self, _event: &JobEvent) {}
}

//! The sentences for the events of jobs and runners.

use belljar_jobs::{CancelReason, JobEvent, RunnerEvent, Shortage};

use super::errors;

/// Returns the line that tells the user of `event`.
pub fn job_event(event: &JobEvent) -> String {
    match event {
        JobEvent::Retrying {
            attempt,
            status,
            exit_code,
        } => {
            let verdict = status.verdict(*exit_code);
            format!("attempt {attempt} {verdict}, so the job is run again")
        }
        JobEvent::CheckpointFailed(error) => {
            format!("a checkpoint failed: {}", errors::error(error))
        }
        JobEvent::CopyKept(copy) => format!(
            "the result may lack some of the job's work, which is kept in {copy:?}. {}",
            errors::KEPT_COPY_ADVICE
        ),
        JobEvent::WaitingForCapacity(lacking) => {
            format!("waiting for capacity: {}", shortage(lacking))
        }
        JobEvent::ServingMetrics(address) => format!("metrics are at http://{address}/metrics"),
        JobEvent::RateLimited(wait) => {
            format!(
                "GitHub's rate limit is reached: waiting {}s",
                wait.as_secs()
            )
        }
        JobEvent::PullFailed(error) => {
            format!("the image was not updated: {}", errors::error(error))
        }
        JobEvent::StaleRunnersRemoved(count) => {
            format!("removed {count} of the runners that were left behind")
        }
        JobEvent::SlotFailed { error, retry_in } => {
            // Any further lines quote output or name a log.
            let mut text = errors::error(error);
            let end_of_first_line = text.find('\n').unwrap_or(text.len());
            text.insert_str(
                end_of_first_line,
                &format!(". Trying again in {}s", retry_in.as_secs()),
            );
            text
        }
        JobEvent::Runner { name, event } => format!("{name}: {}", runner_event(event)),
        JobEvent::Blocked(blocked) => blocked.to_string(),
        JobEvent::StartingService(image) => format!("starting the service {image}"),
        JobEvent::PullingImage(image) => format!("pulling the image {image}"),
        JobEvent::NotifyFailed(error)
        | JobEvent::StaleRunnerCleanupFailed(error)
        | JobEvent::CacheFailed(error)
        | JobEvent::ServiceNotReady(error)
        | JobEvent::ContainersFailed(error) => errors::error(error),
        other => format!("{other:?}"),
    }
}

/// Returns the words that follow a GitHub runner's name.
fn runner_event(event: &RunnerEvent) -> String {
    match event {
        RunnerEvent::WaitingForJob => "waiting for a job".into(),
        RunnerEvent::JobStarted => "running a job".into(),
        RunnerEvent::JobEnded => "the job has ended".into(),
        RunnerEvent::FinishingJob => "letting its job finish. A second signal cancels it".into(),
        RunnerEvent::Cancelling(reason) => {
            format!("stopping it, because {}", cancel_reason(*reason))
        }
        RunnerEvent::Blocked(blocked) => blocked.to_string(),
        RunnerEvent::CacheFailed(error) => errors::error(error),
        RunnerEvent::CacheSaveTimedOut => "the cache took too long to save".into(),
        other => format!("{other:?}"),
    }
}

/// Returns the words that follow "stopping it, because".
fn cancel_reason(reason: CancelReason) -> String {
    match reason {
        CancelReason::TimedOut => {
            "the job has reached its time limit (--timeout, or `timeout` in [resources])".into()
        }
        CancelReason::Unregistered => "GitHub no longer knows this runner".into(),
        CancelReason::Forced => "belljar got a second signal".into(),
        other => format!("{other:?}"),
    }
}

/// Returns the words that say which resource the host lacks for another sandbox.
fn shortage(shortage: &Shortage) -> String {
    match shortage {
        Shortage::Cpus { claimed, budget } => {
            format!("other sandboxes have {claimed} of {budget} CPUs")
        }
        Shortage::Memory { claimed, budget } => {
            format!("other sandboxes have {claimed} of {budget} of memory")
        }
        Shortage::FreeMemory { needed } => {
            format!("the host has less than {needed} of memory free")
        }
        other => format!("{other:?}"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use belljar_sandbox::ErrorReport;
    use belljar_sandbox::policy::Size;

    use super::*;

    #[test]
    fn each_kind_of_shortage() {
        let size = |gibibytes: u64| Size::from_bytes(gibibytes << 30);
        for (lacking, expected) in [
            (
                Shortage::Cpus {
                    claimed: 3,
                    budget: 4,
                },
                "other sandboxes have 3 of 4 CPUs",
            ),
            (
                Shortage::Memory {
                    claimed: size(7),
                    budget: size(8),
                },
                "other sandboxes have 7G of 8G of memory",
            ),
            (
                Shortage::FreeMemory { needed: size(2) },
                "the host has less than 2G of memory free",
            ),
        ] {
            assert_eq!(shortage(&lacking), expected);
        }
    }

    #[test]
    fn slot_failure_keeps_step_and_log() {
        let mut error = ErrorReport::new("result_directory_not_empty", "it failed");
        error.details = error.details.with("log", "/l");
        let text = job_event(&JobEvent::SlotFailed {
            error,
            retry_in: Duration::from_secs(2),
        });
        assert!(
            text.contains("--out") && text.contains(". Trying again in 2s\n"),
            "{text}"
        );
        assert!(text.ends_with("/l"), "{text}");
    }
}

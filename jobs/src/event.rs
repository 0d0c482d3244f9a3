//! What jobs and runners report, besides the events of their sandboxes.

use belljar_sandbox::{ErrorReport, Quiet, Reporter};

/// Something that happened to a job or a runner.
#[derive(Clone, Debug)]
pub enum JobEvent {
    /// A line for the user.
    Text(String),
}

/// Receives the events of jobs and runners, and words the errors that they have to store.
pub trait JobReporter: Reporter {
    /// Handles one event.
    fn job_event(&self, event: &JobEvent);

    /// Returns the text that a job's result or a CI job's log gives for an error.
    fn describe_error(&self, report: &ErrorReport) -> String {
        report.message.clone()
    }
}

impl JobReporter for Quiet {
    fn job_event(&self, _event: &JobEvent) {}
}

//! The status of a job.

use std::fmt;

use serde::Serialize;

/// The status of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// The job had not ended when the result was written: it still runs, or belljar was killed.
    Unfinished,
    /// The command exited with 0.
    Succeeded,
    /// The command exited with another code, or could not be started.
    Failed,
    /// The job reached its time limit.
    TimedOut,
    /// A signal to belljar ended the job.
    Interrupted,
    /// belljar itself failed. For example, it could not clone the source or start the guest.
    Error,
}

impl Status {
    /// Returns the words that follow the job's name in a sentence, such as "failed with exit code
    /// 2".
    pub fn verdict(self, exit_code: Option<u8>) -> String {
        match self {
            Self::Unfinished => "has not finished".into(),
            Self::Succeeded => "succeeded".into(),
            Self::Failed => format!("failed with exit code {}", exit_code.unwrap_or(1)),
            Self::TimedOut => "ran out of time".into(),
            Self::Interrupted => "was interrupted".into(),
            Self::Error => "could not be completed".into(),
        }
    }
}

/// Writes the name that `result.json` uses, such as `timed_out`.
impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

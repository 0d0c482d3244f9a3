//! Why a job cannot be run, or its result not be kept.

use std::path::PathBuf;

use belljar_policy::Size;

/// A failure of the machinery. Text from a guest is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Sandbox(#[from] belljar_sandbox::Error),
    #[error(transparent)]
    Mistake(#[from] belljar_policy::Error),
    #[error("{0:?} {1}")]
    Incomplete(PathBuf, &'static str),
    #[error("{0:?} is not empty, and a result replaces nothing. Give --out a new directory")]
    NotEmpty(PathBuf),
    #[error("cannot {action}: {said}")]
    Step { action: String, said: String },
    #[error("cannot {action}: it is over the limit of {limit}")]
    TooLarge { action: String, limit: Size },
}

impl Error {
    /// The message and all of its causes.
    pub fn with_causes(&self) -> String {
        match self {
            Self::Sandbox(error) => error.with_causes(),
            other => other.to_string(),
        }
    }

    pub(crate) fn step(action: impl Into<String>, said: impl ToString) -> Self {
        Self::Step {
            action: action.into(),
            said: said.to_string(),
        }
    }
}

impl belljar_sandbox::Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Sandbox(error) => error.code(),
            Self::Mistake(error) => error.code(),
            Self::Incomplete(..) => "job_file_incomplete",
            Self::NotEmpty(_) => "result_directory_not_empty",
            Self::Step { .. } => "job_step_failed",
            Self::TooLarge { .. } => "job_output_too_large",
        }
    }

    fn details(&self) -> belljar_sandbox::Details {
        match self {
            Self::Sandbox(error) => error.details(),
            _ => belljar_sandbox::Details::default(),
        }
    }
}

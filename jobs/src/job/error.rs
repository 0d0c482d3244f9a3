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

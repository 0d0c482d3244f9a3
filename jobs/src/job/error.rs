//! Why a job cannot be run, or its result cannot be written.

use std::path::PathBuf;

use belljar_sandbox::{Details, Diagnostic, ErrorReport};

use crate::step::StepError;

/// A failure of belljar, as opposed to one of the job's command. Guest text is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Sandbox(#[from] belljar_sandbox::Error),
    #[error(transparent)]
    Step(#[from] StepError),

    /// A key in the job's file has an invalid value.
    #[error(transparent)]
    InvalidFile(#[from] belljar_sandbox::policy::Error),
    /// The job's recipe cannot be used. The message starts with the position in the job's file.
    /// The code and the details are those of the recipe's error, plus the detail `job_file`.
    #[error(transparent)]
    Recipe(Box<ErrorReport>),
    #[error("{0:?} names no source. Add `repository = \"URL\"`, or `directory = \".\"`")]
    NoSource(PathBuf),
    #[error(
        "{0:?} has nothing to run. Add `command = [\"make\", \"test\"]`, or `recipe` and `prompt`"
    )]
    NothingToRun(PathBuf),
    #[error("cannot use the patterns in `collect`: {0}")]
    InvalidPatterns(String),

    #[error("{0:?} is not empty, and a job's result never overwrites files")]
    NotEmpty(PathBuf),
    /// The result cannot be written, so the job's working copy is kept.
    #[error("the result cannot be written, so the job's work is kept in {copy:?}")]
    ResultNotWritten {
        copy: PathBuf,
        source: belljar_sandbox::Error,
    },
    /// `url` has no credentials.
    #[error("cannot check out {url}: {reason}")]
    Checkout { url: String, reason: String },
    /// Only the host name is given, because the rest of a webhook's URL is often a secret.
    #[error("cannot notify {host}: {reason}")]
    Webhook { host: String, reason: String },
    #[error("cannot notify with {program:?}: {reason}")]
    NotifyCommand { program: String, reason: String },
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Sandbox(error) => error.code(),
            Self::Step(error) => error.code(),
            Self::InvalidFile(error) => error.code(),
            Self::Recipe(report) => &report.code,
            Self::NoSource(_) => "job_has_no_source",
            Self::NothingToRun(_) => "job_has_no_command",
            Self::InvalidPatterns(_) => "collect_patterns_invalid",
            Self::NotEmpty(_) => "result_directory_not_empty",
            Self::ResultNotWritten { .. } => "job_result_not_written",
            Self::Checkout { .. } => "checkout_failed",
            Self::Webhook { .. } => "webhook_failed",
            Self::NotifyCommand { .. } => "notify_command_failed",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::Sandbox(error) => error.details(),
            Self::Step(error) => error.details(),
            Self::Recipe(report) => report.details.clone(),
            Self::NoSource(file) | Self::NothingToRun(file) => {
                Details::default().with("job_file", file.display())
            }
            Self::NotEmpty(directory) => Details::default().with("directory", directory.display()),
            Self::ResultNotWritten { copy, .. } => Details::default().with("copy", copy.display()),
            _ => Details::default(),
        }
    }
}

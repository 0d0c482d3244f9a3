//! Why a runner cannot do its work.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::job;

/// A failure of a runner. Text from a guest or a server is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Sandbox(#[from] belljar_sandbox::Error),
    #[error(transparent)]
    Step(#[from] job::Error),
    #[error(transparent)]
    Mistake(#[from] belljar_policy::Error),
    #[error("{0}")]
    Setting(String),
    #[error("cannot serve metrics on {0}: {1}. Choose another address")]
    Metrics(SocketAddr, std::io::Error),
    #[error(
        "one sandbox needs {needed}, and this host admits {budget} in all. Lower it in [resources], or raise it in [admission]"
    )]
    NeverFits { needed: String, budget: String },
    #[error("{0:?} is not an RSA private key in PEM. Use the file that GitHub made for the App")]
    BadKey(PathBuf),
    #[error(
        "another belljar keeps the runners named {0}. Stop it, or set another `name` in [github]"
    )]
    AlreadyKept(String),
    #[error("GitHub answered {status} to {request}: {message}")]
    Api {
        request: String,
        status: u16,
        message: String,
    },
    #[error("{request} to GitHub failed: {cause}")]
    Unreachable { request: String, cause: String },
    #[error("the runner program ended with code {code} before it had a job: {said}")]
    NoJob { code: u8, said: String },
    #[error("{0}. GitLab's runner sets it when it calls a custom executor")]
    NotCalledByGitLab(String),
}

impl Error {
    /// The message and all of its causes.
    pub fn with_causes(&self) -> String {
        match self {
            Self::Sandbox(error) => error.with_causes(),
            Self::Step(error) => error.with_causes(),
            other => other.to_string(),
        }
    }

    /// The HTTP status, if this is an answer of GitHub's.
    pub(super) fn status(&self) -> Option<u16> {
        match self {
            Self::Api { status, .. } => Some(*status),
            _ => None,
        }
    }
}

impl belljar_sandbox::Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Sandbox(error) => error.code(),
            Self::Step(error) => error.code(),
            Self::Mistake(error) => error.code(),
            Self::Setting(_) => "invalid_runner_setting",
            Self::Metrics(..) => "metrics_listen_failed",
            Self::NeverFits { .. } => "sandbox_exceeds_admission",
            Self::BadKey(_) => "invalid_github_app_key",
            Self::AlreadyKept(_) => "runner_name_in_use",
            Self::Api { .. } => "github_api_error",
            Self::Unreachable { .. } => "github_unreachable",
            Self::NoJob { .. } => "runner_exited_without_job",
            Self::NotCalledByGitLab(_) => "not_called_by_gitlab",
        }
    }

    fn details(&self) -> belljar_sandbox::Details {
        match self {
            Self::Sandbox(error) => error.details(),
            Self::Step(error) => error.details(),
            _ => belljar_sandbox::Details::default(),
        }
    }
}

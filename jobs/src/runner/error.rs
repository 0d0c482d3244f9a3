//! Why a runner cannot do its work.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use belljar_sandbox::{Details, Diagnostic};

use crate::step::StepError;

/// A failure of a runner. Text from a guest or a server is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Sandbox(#[from] belljar_sandbox::Error),
    #[error(transparent)]
    Step(#[from] StepError),

    /// A key in the runner's file has an invalid value.
    #[error(transparent)]
    InvalidFile(#[from] belljar_sandbox::policy::Error),
    #[error("the runner's file has no [github] table. Add one")]
    NoGitHubTable,
    #[error("the runner's file has no `metrics` address. Add one")]
    NoMetricsAddress,

    #[error("cannot serve metrics on {address}: {cause}. Choose another address")]
    MetricsListen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("cannot encode the metrics")]
    MetricsEncode,
    #[error("/proc/meminfo has no {0}")]
    MeminfoField(&'static str),
    #[error(
        "one sandbox needs {needed}, and this host admits {budget} in all. Lower the sandbox's size in [resources], or raise the limit in [admission]"
    )]
    ExceedsBudget { needed: String, budget: String },

    #[error("{0} holds no GitHub token. Set it, or give `token_file` or `app` in [github]")]
    NoToken(String),
    #[error("{0:?} must hold a token, and nothing else")]
    InvalidTokenFile(PathBuf),
    #[error("{0:?} is not an RSA private key in PEM. Use the file that GitHub made for the App")]
    InvalidAppKey(PathBuf),
    #[error(
        "another belljar manages the runners named {0}. Stop it, or set another `name` in [github]"
    )]
    NameInUse(String),
    #[error("GitHub answered {status} to {request}: {message}")]
    Api {
        request: String,
        status: u16,
        message: String,
    },
    #[error("{request} to GitHub failed: {cause}")]
    RequestFailed { request: String, cause: String },
    #[error("the runner program exited with code {code} before it had a job: {output}")]
    ExitedWithoutJob { code: u8, output: String },

    #[error("{0}. GitLab's runner sets it when it calls a custom executor")]
    NotCalledByGitLab(String),
    #[error("the job's GitLab server is not a valid host name: {0}")]
    InvalidGitLabServer(String),
    #[error("the job was stopped while its sandbox was being prepared")]
    PrepareInterrupted,
    #[error("the script did not end when it was killed")]
    ScriptStillRunning,
}

impl Error {
    /// Returns the HTTP status, if this error is a response from GitHub.
    pub(super) fn http_status(&self) -> Option<u16> {
        match self {
            Self::Api { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// Returns whether a request to GitHub got no answer or a 5xx status, and so is worth retrying
    /// soon. A rate limit does not count.
    pub(super) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::RequestFailed { .. } | Self::Api { status: 500.., .. }
        )
    }
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Sandbox(error) => error.code(),
            Self::Step(error) => error.code(),
            Self::InvalidFile(error) => error.code(),
            Self::NoGitHubTable => "no_github_table",
            Self::NoMetricsAddress => "no_metrics_address",
            Self::MetricsListen { .. } => "metrics_listen_failed",
            Self::MetricsEncode => "metrics_encode_failed",
            Self::MeminfoField(_) => "host_memory_unknown",
            Self::ExceedsBudget { .. } => "sandbox_exceeds_admission",
            Self::NoToken(_) => "no_github_token",
            Self::InvalidTokenFile(_) => "invalid_github_token_file",
            Self::InvalidAppKey(_) => "invalid_github_app_key",
            Self::NameInUse(_) => "runner_name_in_use",
            Self::Api { .. } => "github_api_error",
            Self::RequestFailed { .. } => "github_unreachable",
            Self::ExitedWithoutJob { .. } => "runner_exited_without_job",
            Self::NotCalledByGitLab(_) => "not_called_by_gitlab",
            Self::InvalidGitLabServer(_) => "invalid_gitlab_server",
            Self::PrepareInterrupted => "prepare_interrupted",
            Self::ScriptStillRunning => "script_still_running",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::Sandbox(error) => error.details(),
            Self::Step(error) => error.details(),
            Self::Api { status, .. } => Details::default().with("status", status),
            Self::NoToken(variable) => Details::default().with("variable", variable),
            _ => Details::default(),
        }
    }
}

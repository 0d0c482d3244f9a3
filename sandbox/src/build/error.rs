//! Why an image or a layer could not be built.

use std::path::PathBuf;

use belljar_policy::HostName;

use super::dockerfile::Mistake;
use crate::{Details, Diagnostic, Name, Outcome, printable};

/// Why an image or a layer could not be built. Text from a guest is already escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error("{}:{}: {}", printable(path), mistake.line, mistake.reason)]
    Dockerfile { path: PathBuf, mistake: Mistake },
    #[error("{}:{line}: {instruction}", printable(path))]
    Instruction {
        path: PathBuf,
        line: usize,
        instruction: String,
        source: Box<crate::Error>,
    },
    #[error("cannot install {name}")]
    Layer {
        name: String,
        source: Box<crate::Error>,
    },
    #[error("{what} {}{output}", describe(*outcome))]
    Step {
        what: String,
        outcome: Outcome,
        sandbox: Name,
        /// The step's last lines of output, each after a line break.
        output: String,
    },

    #[error("a link in the workspace leads {given:?} to {real:?}. If you mean that, name it")]
    ContextLinksOut { given: PathBuf, real: PathBuf },
    #[error("no stage is named {name:?}")]
    StageNotFound { name: String, known: Vec<String> },
    /// The registry in an image's name is not a valid host name, for this reason.
    #[error("{0}")]
    InvalidRegistry(String),
    #[error("the registry {host} is denied ({origin})")]
    RegistryDenied { host: HostName, origin: String },
    /// A word's variables cannot be expanded, for this reason.
    #[error("{0}")]
    Expansion(String),

    #[error("{path:?} is not in {origin}")]
    SourceNotFound { path: PathBuf, origin: &'static str },
    /// A `COPY`'s wildcard pattern cannot be compiled, for this reason.
    #[error("{0}")]
    InvalidPattern(String),
    #[error("a file changed while it was being copied. Build again")]
    SourceChanged,
    #[error("there are several sources, so end the target with a /")]
    TargetNotDirectory,
    #[error("--chmod={0:?} is not a mode, such as 755 or u+x")]
    InvalidMode(String),
    #[error("{name:?} is not in the image's {file}. Give a number")]
    UnknownOwner { name: String, file: &'static str },
    #[error("the files to copy are over {} GiB", limit >> 30)]
    CopyTooLarge { limit: u64 },
    #[error("there are over {limit} files to copy")]
    TooManyFiles { limit: usize },
    #[error("the paths of the files to copy take over {} MiB", limit >> 20)]
    PathsTooLong { limit: usize },

    /// A git repository cannot be fetched, for this reason.
    #[error("{0}")]
    GitUnsupported(&'static str),
    #[error("the URL is not valid: {0}")]
    InvalidUrl(String),
    #[error("--checksum needs one URL as the only source")]
    ChecksumWithoutUrl,
    #[error("--checksum={0} is not sha256:, sha384: or sha512: and a digest in hex")]
    InvalidChecksum(String),
    #[error("the download has another checksum, {0}. Update --checksum only if you expect that")]
    WrongChecksum(String),
    #[error("{0:?} is not a signal. Give a number, or a name such as SIGINT")]
    InvalidSignal(String),

    /// A `--mount` cannot be used, for this reason.
    #[error("{0}")]
    InvalidMount(String),
    #[error("it requires the secret {0}")]
    SecretMissing(String),
    #[error("it left the secret {id} in {place}, so its layer is not kept")]
    SecretInLayer { id: String, place: String },
}

impl Diagnostic for Error {
    fn code(&self) -> &str {
        match self {
            Self::Dockerfile { mistake, .. } => mistake.code,
            Self::Instruction { source, .. } | Self::Layer { source, .. } => source.code(),
            Self::Step { .. } => "build_step_failed",
            Self::ContextLinksOut { .. } => "build_context_links_out",
            Self::StageNotFound { .. } => "build_stage_not_found",
            Self::InvalidRegistry(_) => "build_registry_invalid",
            Self::RegistryDenied { .. } => "build_registry_denied",
            Self::Expansion(_) => "build_expansion_failed",
            Self::SourceNotFound { .. } => "build_copy_source_not_found",
            Self::InvalidPattern(_) => "build_copy_pattern_invalid",
            Self::SourceChanged => "build_copy_source_changed",
            Self::TargetNotDirectory => "build_copy_target_not_directory",
            Self::InvalidMode(_) => "build_copy_mode_invalid",
            Self::UnknownOwner { .. } => "build_copy_owner_not_found",
            Self::CopyTooLarge { .. } => "build_copy_too_large",
            Self::TooManyFiles { .. } => "build_copy_too_many_files",
            Self::PathsTooLong { .. } => "build_copy_paths_too_long",
            Self::GitUnsupported(_) => "build_add_git_unsupported",
            Self::InvalidUrl(_) => "build_add_url_invalid",
            Self::ChecksumWithoutUrl | Self::InvalidChecksum(_) => "build_add_checksum_invalid",
            Self::WrongChecksum(_) => "build_add_checksum_mismatch",
            Self::InvalidSignal(_) => "build_signal_invalid",
            Self::InvalidMount(_) => "build_mount_invalid",
            Self::SecretMissing(_) => "build_secret_missing",
            Self::SecretInLayer { .. } => "build_secret_in_layer",
        }
    }

    fn details(&self) -> Details {
        match self {
            Self::Instruction { source, .. } | Self::Layer { source, .. } => source.details(),
            Self::Step { sandbox, .. } => Details::default().with("sandbox", sandbox),
            Self::StageNotFound { known, .. } => Details::default().with_list("known", known),
            Self::SecretMissing(id) => Details::default().with("id", id),
            _ => Details::default(),
        }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Returns the end of the sentence that says how a step's command failed.
fn describe(outcome: Outcome) -> String {
    match outcome {
        Outcome::TimedOut => "ran past the time limit".into(),
        Outcome::Signalled(signal) => format!("was ended by signal {signal}"),
        Outcome::OutOfMemory => "ran out of memory".into(),
        other => format!("exited with {}", other.exit_code()),
    }
}

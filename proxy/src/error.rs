//! The errors that the proxy's caller gets. The guest gets a `Refusal` instead.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// A failure to start the proxy, to change its rules, or to read its audit log.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text of an [`AddHost`](crate::AddHost) is malformed.
    #[error("{0:?} is not NAME:IP or NAME:IP:PORT, such as db.example.com:10.0.0.5")]
    AddHost(String),
    /// The text of an [`SshHost`](crate::SshHost) is malformed.
    #[error("{0:?} is not HOST or HOST:PORT; give one server, without a user or a wildcard")]
    SshHost(String),
    /// The guest cannot be given the host's SSH agent for a server.
    #[error("cannot use SSH keys for {host}: {reason}")]
    Ssh {
        /// The server.
        host: String,
        /// The cause, and the next step.
        reason: String,
    },
    /// A secret has no usable value.
    #[error("the secret {name} is not available")]
    Secret {
        /// The secret's name.
        name: String,
        /// The cause.
        source: SecretError,
    },
    /// A decoy (a file of fake credentials) has the same path as a file that holds a placeholder
    /// (the guest's fake value for a secret).
    #[error("{0} is both a decoy and a secret's guest_file; take it out of [decoys]")]
    DecoyConflict(String),
    /// There are too many placeholders and decoys to search for.
    #[error("there are too many secrets and decoys to scan for leaks")]
    LeakScanner(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// The audit log cannot be opened, read or written.
    #[error("cannot use the audit log {}", path.display())]
    AuditLog {
        /// The log.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// A line of the audit log is damaged.
    #[error("line {line} of the audit log {} is not a record", path.display())]
    AuditRecord {
        /// The log.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// The cause.
        source: serde_json::Error,
    },
    /// A new allow rule would have no effect, because a deny rule or the ceiling (the system
    /// policy's limit on all other rules) takes precedence.
    #[error("cannot allow {rule}: {by} takes precedence")]
    Denied {
        /// The new rule.
        rule: String,
        /// The deny rule or ceiling that comes first.
        by: String,
    },
    /// A key cannot be bound to a host, because one of the two is malformed.
    #[error(transparent)]
    Binding(belljar_policy::ValueError),
    /// The question that was answered is not waiting for an answer.
    #[error("question {0} is not waiting any more")]
    NoQuestion(u64),
    /// The sandbox's certificate authority cannot be made.
    #[error("cannot make the sandbox's certificate authority")]
    Authority(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Returns a stable code that names the problem, for programs to match on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::AddHost(_) => "add_host_invalid",
            Self::SshHost(_) => "ssh_host_invalid",
            Self::Ssh { .. } => "ssh_agent_unusable",
            Self::Secret { .. } => "secret_unavailable",
            Self::DecoyConflict(_) => "decoy_path_conflict",
            Self::LeakScanner(_) => "too_many_secrets",
            Self::AuditLog { .. } => "audit_log_unusable",
            Self::AuditRecord { .. } => "audit_record_damaged",
            Self::Denied { .. } => "network_rule_denied",
            Self::Binding(_) => "secret_binding_invalid",
            Self::NoQuestion(_) => "question_not_waiting",
            Self::Authority(_) => "ca_creation_failed",
        }
    }
}

/// Returns an error's message and those of its sources, joined into one line. A message that
/// repeats the one before it is left out.
pub(crate) fn full_message(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let mut causes: Vec<String> = causes.map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}

/// The reason why a secret has no usable value. The guest may see this error's own message, but not
/// its [`source`](std::error::Error::source).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SecretError {
    /// The host has no such variable.
    #[error("the host's variable {0} is not set; export it, or take the secret out of the policy")]
    Unset(String),
    /// No masked file has a value with that key.
    #[error("no masked file has a value with that key")]
    NotMasked,
    /// The file cannot be read.
    #[error("cannot read its file {}", .0.display())]
    File(PathBuf, #[source] io::Error),
    /// The command cannot be run.
    #[error("cannot run its command {0:?}")]
    Spawn(String, #[source] io::Error),
    /// The command failed. The source is the last line of its standard error.
    #[error("its command failed ({0})")]
    Failed(
        std::process::ExitStatus,
        #[source] Option<Box<dyn std::error::Error + Send + Sync>>,
    ),
    /// The command timed out.
    #[error("its command did not finish in {0:?}")]
    TimedOut(Duration),
    /// The secret has had more values recently than the proxy can swap out of responses.
    #[error("its value has changed too many times in the last hours")]
    TooManyValues,
    /// The value is empty.
    #[error("it is empty")]
    Empty,
    /// The JSON has no string where `field` points.
    #[error("its source is not JSON with a string at {0}")]
    NoField(String),
    /// Several secrets are not available. This holds the other secrets' names, and the first
    /// secret's error.
    #[error("nor is {}. As for the first", .0.join(", nor "))]
    WithOthers(Vec<String>, #[source] Box<Self>),
    /// The value does not have the format that the secret's kind needs.
    #[error("{0}")]
    Malformed(&'static str),
}

impl SecretError {
    /// Returns a stable code that names the problem. Unlike the error's text, it is safe to log.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Unset(_) => "secret_variable_unset",
            Self::File(..) => "secret_file_unreadable",
            Self::Spawn(..) => "secret_command_unusable",
            Self::Failed(..) => "secret_command_failed",
            Self::TimedOut(_) => "secret_command_timed_out",
            Self::TooManyValues => "secret_changes_too_often",
            Self::NotMasked => "secret_not_masked",
            Self::Empty => "secret_empty",
            Self::NoField(_) => "secret_field_missing",
            Self::WithOthers(..) => "several_secrets_unavailable",
            Self::Malformed(_) => "secret_malformed",
        }
    }

    /// Returns whether the error counts as the host not having the secret, so that an optional
    /// secret is skipped. A command that fails and an empty value both count.
    pub(crate) fn is_missing(&self) -> bool {
        match self {
            Self::File(_, error) | Self::Spawn(_, error) => error.kind() == io::ErrorKind::NotFound,
            Self::Unset(_)
            | Self::NotMasked
            | Self::Failed(..)
            | Self::Empty
            | Self::NoField(_) => true,
            Self::TimedOut(_) | Self::TooManyValues | Self::Malformed(_) | Self::WithOthers(..) => {
                false
            }
        }
    }
}

//! What can go wrong on the host's side. What the guest is told is a `Refusal`.

use std::io;
use std::path::PathBuf;

use crate::secrets::SecretFault;

/// A failure to set a proxy up, to change it, or to read its log.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text of an [`AddHost`](crate::AddHost) is malformed.
    #[error("{0:?} is not NAME:IP or NAME:IP:PORT, such as db.example.com:10.0.0.5")]
    AddHost(String),
    /// The text of an [`SshHost`](crate::SshHost) is malformed.
    #[error("{0:?} is not HOST or HOST:PORT; give one server, without a user or a wildcard")]
    SshHost(String),
    /// The host's SSH agent cannot be lent for a server.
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
        /// Its name.
        name: String,
        /// The cause.
        source: SecretFault,
    },
    /// A decoy would overwrite a file that holds a placeholder.
    #[error("{0} is both a decoy and a secret's guest_file; take it out of [decoys]")]
    DecoyClash(String),
    /// There are too many placeholders and decoys to search for.
    #[error("cannot watch for so many secrets and decoys")]
    Canaries(#[source] Box<dyn std::error::Error + Send + Sync>),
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
    /// A rule was to be added that could have no effect.
    #[error("cannot allow {rule}: no rule lifts {by}")]
    Denied {
        /// The new rule.
        rule: String,
        /// The deny rule or ceiling that comes first.
        by: String,
    },
    /// An answer came for something that is not held.
    #[error("question {0} is not waiting any more")]
    NoQuestion(u64),
    /// The sandbox's certificate authority cannot be made.
    #[error("cannot make the sandbox's certificate authority")]
    Authority(#[source] Box<dyn std::error::Error + Send + Sync>),
}

/// An error and its sources on one line, for a reader who gets no more than that line.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let mut causes: Vec<String> = causes.map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}

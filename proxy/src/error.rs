//! What can go wrong on the host's side. What the guest is told is a `Refusal`.

use std::io;
use std::path::PathBuf;

/// A failure to set a proxy up, to change it, or to read its log.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text of an [`AddHost`](crate::AddHost) is malformed.
    #[error("{0:?} is not NAME:IP or NAME:IP:PORT, such as db.example.com:10.0.0.5")]
    AddHost(String),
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

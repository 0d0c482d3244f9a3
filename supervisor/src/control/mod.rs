//! The control socket, through which other processes of the same user manage a running sandbox.
//!
//! Its address is abstract, so no limit on a path's length applies, and it vanishes with its
//! supervisor. An abstract address has no file permissions. Instead each side checks the other's
//! user, and the client proves with a token that it can read the sandbox's private record. No guest
//! can reach it.

mod channel;
mod client;
mod deadline;
mod listener;

use belljar_policy::Rule;
use belljar_protocol::ExitStatus;
use belljar_proxy::Answer;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(crate) use self::channel::Channel;
pub(crate) use self::client::{call, remote_process};
pub(crate) use self::deadline::{Peer, REPLY_TIMEOUT};
pub(crate) use self::listener::{Client, Listener};
use crate::error::{Diagnostic, Error, ErrorReport};
use crate::process::Command;
use crate::spec::Publish;
use crate::text::OsText;

/// The protocol's version. Increase it when a request or a reply changes. A supervisor serves every
/// version up to its own.
const FORMAT: u32 = 1;

/// The name of a supervisor's socket, and the token that a client must send.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    socket: String,
    token: Uuid,
}

impl Address {
    pub fn random() -> Self {
        Self {
            socket: format!("belljar/{}", Uuid::new_v4()),
            token: Uuid::new_v4(),
        }
    }
}

/// A client's first message.
#[derive(Serialize, Deserialize)]
struct Hello<R> {
    format: u32,
    token: Uuid,
    request: R,
}

/// What a client can ask. The supervisor's first message is a `Result<(), WireError>`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Starts a process. Its streams follow as descriptors, and then a [`RemoteExit`]. The client
    /// may send controls meanwhile. If the client disconnects, the process gets `SIGHUP`.
    Exec(Command),
    /// Starts a process whose output goes to the log, with an optional time limit.
    ExecDetached(Command, Option<std::time::Duration>),
    /// Attaches to a detached sandbox's main command. The messages are those of `Exec`, but
    /// disconnecting leaves the command running.
    Attach,
    /// Copies files. A stream follows as a descriptor, and then a second reply for the outcome.
    Copy(Transfer),
    /// Stops the sandbox, beginning with this signal.
    Stop { signal: i32 },
    /// Makes the guest drop what it has cached of the shares.
    RefreshShares,
    /// A request about the network.
    Egress(EgressCall),
    /// A call about the queue of the guest's desktop requests, which ask to open a URL or to set
    /// the clipboard on the host.
    Desktop(DesktopCall),
}

/// A copy, as the guest sees it. Its paths may be relative to the sandbox's working directory.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Transfer {
    /// Receives a tree whose top entry is called `name`, and puts it at or in `target`.
    In { target: OsText, name: OsText },
    /// Sends the tree at `source`.
    Out { source: OsText },
    /// Receives the content of the file `target`.
    Write { target: OsText },
    /// Sends the content of the file `source`.
    Read { source: OsText },
}

/// A request about the network.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EgressCall {
    /// Adds an allow rule.
    Allow(Rule),
    /// Removes an allow rule. The result follows the reply.
    RemoveAllow(Rule),
    /// Binds a key of the masked files to a host.
    BindMasked {
        key: String,
        host: belljar_policy::HostPattern,
    },
    /// Publishes a port. The ports that were bound follow the reply.
    Publish(Publish),
    /// Follows the audit log. Records follow the reply, until one side disconnects.
    Watch,
    /// Asks for the oldest connection that waits for the user's decision in `ask` mode. An `Option`
    /// of its audit record follows the reply.
    NextQuestion,
    /// Allows or refuses a connection that waits for the user's decision.
    Answer { question: u64, answer: Answer },
}

/// A client's call about the queue of the guest's desktop requests. The desktop requests that it
/// returns follow the reply, one per message.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DesktopCall {
    /// Returns all queued desktop requests.
    List,
    /// Removes and returns the oldest queued desktop request.
    Take,
    /// Queues a desktop request to put this text on the clipboard.
    Copy(String),
}

/// The last message for a process: its exit status, or why that will never be known.
pub(crate) type RemoteExit = Result<ExitStatus, String>;

/// An [`Error`] on its way to the client.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WireError {
    CommandNotFound(String),
    NotExecutable(String, String),
    /// Any other error, with its code.
    Report(ErrorReport),
    /// Any other error, from a supervisor that belljar 0.1 started and that still runs.
    Other(String),
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        match error {
            Error::CommandNotFound(program) => Self::CommandNotFound(program),
            Error::NotExecutable(program, reason) => Self::NotExecutable(program, reason),
            other => Self::Report(other.report()),
        }
    }
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Self {
        match error {
            WireError::CommandNotFound(program) => Self::CommandNotFound(program),
            WireError::NotExecutable(program, reason) => Self::NotExecutable(program, reason),
            WireError::Report(report) => Self::Reported(Box::new(report)),
            WireError::Other(message) => {
                Self::Reported(Box::new(ErrorReport::new("unknown", message)))
            }
        }
    }
}

//! The control socket, by which other processes of the same user manage a running sandbox.
//!
//! Its address is abstract, so it needs no short path and vanishes with its supervisor. Such an
//! address has no permissions. Instead each side checks the other's user, and the client proves
//! with a token that it can read the sandbox's private record. No guest can reach it.

mod channel;
mod client;
mod server;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(crate) use self::channel::Channel;
pub(crate) use self::client::{call, remote_process};
pub(crate) use self::server::{Listener, Service};
use crate::copy::Transfer;
use crate::{Command, Error, desktop, egress};

/// Raised when a request or a reply changes. A supervisor serves every version up to its own.
const FORMAT: u32 = 1;

/// Where a supervisor listens, and what lets a client in.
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

/// What a client can ask. The supervisor's first message is a `Result<(), Refusal>`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Starts a process. Its streams follow as descriptors, and then its end. The client may send
    /// controls meanwhile, and hangs the process up by going away.
    Exec(Command),
    /// Joins a detached sandbox's main command, as for `Exec`. Going away leaves it running.
    Attach,
    /// Copies files. A stream follows as a descriptor, and then a second reply for the outcome.
    Copy(Transfer),
    /// Interrupts the sandbox.
    Stop { signal: i32 },
    /// Concerns the network.
    Egress(egress::Request),
    /// Concerns what the guest asks of the desktop.
    Desktop(desktop::Call),
}

/// An [`Error`] on its way to the client.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Refusal {
    CommandNotFound(String),
    NotExecutable(String, String),
    Other(String),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::CommandNotFound(program) => Self::CommandNotFound(program),
            Error::NotExecutable(program, reason) => Self::NotExecutable(program, reason),
            other => Self::Other(other.with_causes()),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::CommandNotFound(program) => Self::CommandNotFound(program),
            Refusal::NotExecutable(program, reason) => Self::NotExecutable(program, reason),
            Refusal::Other(message) => Self::Refused(message),
        }
    }
}

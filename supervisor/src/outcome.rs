//! How a sandbox ended.

use belljar_protocol::ExitStatus;
use belljar_proxy::audit::Alarms;

use crate::desktop;
use crate::name::Name;

/// The exit code when the time limit has run out. It is the same as that of `timeout(1)`.
pub const TIMED_OUT: u8 = 124;

/// What a sandbox's shutdown returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// The sandbox's name, under which its logs and its unapplied changes to the workspace are
    /// kept.
    pub name: Name,
    /// How the main command ended. `None` if there was none, and the time limit was not reached.
    pub outcome: Option<Outcome>,
    /// The [exit code](Outcome::exit_code) of `outcome`.
    pub exit_code: Option<u8>,
    /// What happened in the workspace.
    pub workspace: belljar_share::Summary,
    /// What happened on the network.
    pub egress: Alarms,
    /// The guest's requests to open a URL or to set the clipboard that nobody answered.
    pub requests: Vec<desktop::Request>,
}

/// How a sandbox's main command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It exited with this code.
    Exited(u8),
    /// This signal ended it.
    Signalled(u8),
    /// The guest's kernel killed it for lack of memory.
    OutOfMemory,
    /// The sandbox's time limit was reached.
    TimedOut,
    /// The guest ended, or was killed, before it reported the command's status.
    Died,
    /// It could not be started. The exit code is that of the error.
    NotStarted(u8),
}

impl Outcome {
    /// Returns the exit code that a shell would give: the command's own, 128 plus the signal, or
    /// 124 for a timeout. A guest that died counts as `SIGKILL`.
    pub fn exit_code(self) -> u8 {
        const SIGKILL: u8 = 9;
        match self {
            Self::Exited(code) | Self::NotStarted(code) => code,
            Self::Signalled(signal) => ExitStatus::Signal(signal).code(),
            Self::OutOfMemory => ExitStatus::OutOfMemory.code(),
            Self::TimedOut => TIMED_OUT,
            Self::Died => ExitStatus::Signal(SIGKILL).code(),
        }
    }
}

impl From<ExitStatus> for Outcome {
    fn from(status: ExitStatus) -> Self {
        match status {
            ExitStatus::Code(code) => Self::Exited(code),
            ExitStatus::Signal(signal) => Self::Signalled(signal),
            ExitStatus::OutOfMemory => Self::OutOfMemory,
        }
    }
}

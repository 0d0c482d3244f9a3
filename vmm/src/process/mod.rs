//! Starts and monitors the child processes that run one VM (a "machine"). Their parent is the
//! "supervisor".
//!
//! Each child is this same program, run again with a special `argv[0]`. Its standard streams are:
//!
//! - stdin: a Unix socket. The supervisor sends a [`ChildConfig`] with all the descriptors that the
//!   child needs, and the child answers [`READY`] from inside its jail.
//! - stdout: the guest's serial console.
//! - stderr: the child's log lines, and its error message if it fails. A child is untrusted, so it
//!   never holds the log file: the supervisor reads these lines and logs them.

pub mod child;
mod group;
pub mod monitor;
mod output;
mod tail;

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A child process's job, as far as the code that starts the child needs to know it. The back ends
/// implement this trait.
pub trait ChildRole: Serialize + DeserializeOwned + Send + 'static {
    /// Returns the name of the process in errors.
    fn name(&self) -> &'static str;

    /// Returns the label of the process's stderr lines in the log.
    fn log_source(&self) -> &'static str;

    /// Returns a directory that the process may create but cannot remove from inside its jail.
    fn cleanup_dir(&self) -> Option<PathBuf>;

    /// Enters the jail's namespaces, if it has any. That needs privileges, so the child calls this
    /// before it drops them.
    fn enter_namespaces(&mut self) -> Result<(), Error>;
}

/// The `argv[0]` that tells a process that it is a child.
const CHILD_NAME: &str = "belljar-machine";

/// The first and only message from the supervisor to a child, on the child's standard input.
#[derive(Serialize, Deserialize)]
struct ChildConfig<R> {
    supervisor_pid: u32,
    /// The most verbose level to log, as the text of a `LevelFilter`.
    log_level: String,
    jail: bool,
    role: R,
}

/// The only message from a child: it is set up, and in its jail.
const READY: [u8; 1] = *b"R";

//! The processes of a machine. Each is this same program, started again and told what to be.

pub mod child;
pub mod monitor;
mod tail;

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// What starting a child process needs to know about the child's job. The back ends implement it.
pub trait ChildRole: Serialize + DeserializeOwned + Send + 'static {
    /// Returns the name of the process in errors and logs.
    fn name(&self) -> &'static str;

    /// Returns a directory that the process may create but cannot remove from inside its jail.
    fn cleanup_dir(&self) -> Option<PathBuf>;

    /// Builds the part of the jail that needs privileges. The child calls this before it drops them.
    fn enter_namespaces(&mut self) -> Result<(), Error>;
}

/// The `argv[0]` by which a process knows that it is one of ours.
const CHILD_NAME: &str = "belljar-machine";

/// The first and only message from the supervisor to a child, on the child's standard input.
#[derive(Serialize, Deserialize)]
struct ChildConfig<R> {
    supervisor: u32,
    jail: bool,
    role: R,
}

/// The only answer: the child is set up, and in its jail.
const READY: [u8; 1] = *b"R";

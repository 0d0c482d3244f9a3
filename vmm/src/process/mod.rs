//! The processes of a machine. Each is this same program, started again and told what to be.

pub mod child;
pub mod descriptors;
pub mod fatal;
pub mod monitor;
mod tail;

use serde::{Deserialize, Serialize};

use crate::backend::Role;

/// The `argv[0]` by which a process knows that it is one of ours.
const CHILD_NAME: &str = "belljar-machine";

/// The first and only message from the supervisor to a child, on the child's standard input.
#[derive(Serialize, Deserialize)]
struct Order {
    supervisor: u32,
    jail: bool,
    role: Role,
}

/// The only answer: the child is set up, and in its jail.
const READY: [u8; 1] = *b"R";

//! Debug logs: filtering, escaping, rate limits and size limits.
//!
//! All of belljar logs with the `tracing` macros. This crate decides where the events go. Three
//! kinds of process log: the supervisor, which owns a sandbox on the host; the jailed machine
//! process, which runs the VM's devices; and the guest agent, which is PID 1 in the VM.
//!
//! - A child (the machine process or the guest agent) calls [`init_child`], which writes each event
//!   to stderr as one line.
//! - The supervisor reads each child's stream with a [`Forwarder`], which turns the lines back into
//!   events.
//! - A program on the host calls `init` (feature `host`), which writes events to stderr and to the
//!   `LogFile` of the sandbox that they belong to.
//!
//! A guest can trigger events and choose parts of their text. So every line is escaped and cut to a
//! maximum length, and every call site is rate limited.

#![deny(
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

mod child;
mod forward;
#[cfg(feature = "host")]
mod host;
mod lock;
mod rate_limit;
mod text;

pub use child::{child_level, init_child, set_child_level};
pub use forward::Forwarder;
#[cfg(feature = "host")]
pub use host::{Error, LogFile, Options, guest_level, init, layer, read, remove};
pub use text::printable;
pub use tracing::level_filters::LevelFilter;

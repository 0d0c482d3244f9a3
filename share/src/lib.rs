//! The workspace file server and its held changes.
//!
//! The supervisor calls [`prepare`], keeps the [`Host`], and passes the [`Handoff`] to the machine
//! process, which makes a [`Server`] of it and feeds that the guest's FUSE requests.

#![expect(
    dead_code,
    unused_imports,
    reason = "held changes cannot be read back yet"
)]

mod config;
mod disk;
mod error;
mod git;
mod held;
mod host;
mod prepare;
mod server;
mod spec;
mod transport;
mod view;

pub use error::{Error, Result};
pub use host::Host;
pub use prepare::prepare;
pub use server::{Grant, SYSCALLS, Server, TOUCH_MTIME};
pub use spec::{Mount, Spec, Volume};
pub use transport::{Handoff, MAX_REQUEST_BYTES, Reply, Request};

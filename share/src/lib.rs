//! The workspace file server and its held changes.
//!
//! The supervisor calls [`prepare`], keeps the [`Host`], and passes the [`Handoff`] to the machine
//! process, which makes a [`Server`] of it and feeds that the guest's FUSE requests.
//! [`Held`] reads back what the server held, during the run or after it.

mod config;
mod disk;
mod error;
mod git;
mod held;
mod host;
mod prepare;
mod server;
mod spec;
#[cfg(any(test, feature = "fuzz"))]
mod testing;
mod transport;
mod view;

pub use error::{Error, Result};
pub use held::{
    Action, Applied, ApplyOptions, Change, Conflict, Held, HeldRef, Line, LineKind, Passed, Patch,
    Pending, Summary,
};
pub use host::{Edits, Host};
pub use prepare::prepare;
pub use server::{Grant, SYSCALLS, Server, TOUCH_MTIME};
pub use spec::{Mount, Spec, Volume};
pub use transport::{Handoff, MAX_REQUEST_BYTES, Reply, Request};

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::git::fuzz::git_files;
    pub use crate::testing::fuzz::fuse;
}

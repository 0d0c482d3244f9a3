//! The file server, which shares the workspace and other directories with a guest. It holds back
//! the guest's writes to some files, such as git hooks, until the user applies these *held
//! changes*.
//!
//! The supervisor (the unjailed process that owns a sandbox) calls [`prepare`], keeps the [`Host`],
//! and passes the [`Handoff`] to the machine process (the jailed process that runs the VM). That
//! process builds a [`Server`] from it and feeds the server the guest's FUSE requests. [`Held`]
//! reads the changes that the server held back, during the run or after it. [`Journal`] takes back
//! what the guest did.
//!
//! # Where the code runs
//!
//! | folder | runs in | contains |
//! |---|---|---|
//! | `jailed/` | the machine process, inside its jail | the FUSE server, and every write that it makes for the guest |
//! | `supervisor/` | the supervisor or the command line, with all of the user's rights | [`prepare`], the broker, the watcher of host edits, and `diff`, `apply`, `discard` and `undo` |
//! | `common/` | both | confined file access, read access to a view, git config parsing, the journal's writer, and the messages between the two sides |
//!
//! `jailed` and `supervisor` import `common` and never each other. Code in `jailed` and `common`
//! may make only the system calls in [`SYSCALLS`], unless its comment says that it does not work in
//! the jail. Code in `supervisor` assumes that the guest has taken over the machine process.
//!
//! Start with `common/view.rs`, which defines the crate's terms. Then read `jailed/fuse/mod.rs`,
//! `supervisor/host/broker.rs` and `supervisor/held/apply.rs`.
//!
//! Logs may contain file names. They never contain file contents or git config values, which
//! includes the paths that a git config names.

mod common;
mod error;
mod jailed;
mod supervisor;
#[cfg(any(test, feature = "fuzz"))]
mod testing;

pub use common::config::Handoff;
pub use common::disk::FreeSpace;
pub use common::git::GitSetting;
pub use common::journal::CheckpointKind;
pub use error::{Error, Result};
pub use jailed::fuse::{Grant, Server};
pub use jailed::syscalls::SYSCALLS;
pub use jailed::transport::{DeferredReply, MAX_REQUEST_BYTES, Reply, Request};
pub use supervisor::held::{
    Action, Applied, ApplyOptions, Branch, BranchState, Change, Conflict, Discarded, Held, HeldRef,
    Line, LineKind, MaskConflict, Notable, Pass, Patch, Pending, Progress, Restored, Summary,
    Transfer,
};
pub use supervisor::host::{Host, HostEdits, OutdatedLocal, WalConflict, mount_point};
pub use supervisor::journal::{Expired, Expiry, JournalSpec, Unrestorable};
pub use supervisor::local::{LocalFiles, Reset};
pub use supervisor::mask::{MaskedFile, MaskedFiles, Seen};
pub use supervisor::prepare::{check_shares, prepare, workspace_rules};
pub use supervisor::search_path::USER_PATH_VARIABLE;
pub use supervisor::spec::{Mount, Spec, Volume};
pub use supervisor::undo::{
    Checkpoint, Counts, HostVersion, Journal, LandedChange, LandedChanges, Run, UndoOptions, Undone,
};
pub use supervisor::unhidden::{Unhidden, find_unhidden};

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::testing::fuzz::fuse;
    pub use crate::testing::git_fuzz::git_files;
}

//! Code that runs both inside the jail and in the supervisor or the command line.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

pub(crate) mod config;
pub(crate) mod disk;
pub(crate) mod git;
pub(crate) mod journal;
pub(crate) mod mask;
pub(crate) mod messages;
pub(crate) mod ofd;
pub(crate) mod other_checkouts;
pub(crate) mod owners;
pub(crate) mod sqlite;
pub(crate) mod survey;
pub(crate) mod view;
pub(crate) mod xattrs;

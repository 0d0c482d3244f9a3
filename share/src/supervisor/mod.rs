//! Code that runs only outside the file server's jail: in the supervisor or the command line.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

pub(crate) mod git;
pub(crate) mod held;
pub(crate) mod host;
pub(crate) mod journal;
mod loan;
pub(crate) mod local;
pub(crate) mod mask;
pub(crate) mod prepare;
pub(crate) mod search_path;
mod share_builder;
mod shared_dir;
pub(crate) mod spec;
pub(crate) mod undo;
pub(crate) mod unhidden;
#[cfg(test)]
mod volumes_test;

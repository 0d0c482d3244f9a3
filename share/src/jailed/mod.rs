//! Code that runs only in the machine process, which runs the VM and the file server inside a jail.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod broker_client;
pub(crate) mod fuse;
pub(crate) mod syscalls;
pub(crate) mod transport;
pub(crate) mod view;

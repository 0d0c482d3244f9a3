//! Runs the host's programs, and uses its package manager.

pub(crate) mod apt;
mod command;
pub mod packages;
pub(crate) mod sources;

pub(crate) use command::HostCommand;

#[cfg(test)]
mod host_test;

//! What is asked of the host's own programs and package manager.

pub(crate) mod apt;
pub mod packages;
pub(crate) mod sources;
mod tool;

pub(crate) use tool::Tool;

#[cfg(test)]
mod host_test;

//! Unattended jobs and CI runners. They use only the public API of `belljar-sandbox`.

pub mod job;
pub mod runner;

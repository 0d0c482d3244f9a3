//! Unattended jobs and CI runners. They use only the public API of `belljar-sandbox`.

mod event;
pub mod job;
pub mod runner;

pub use event::{JobEvent, JobReporter};

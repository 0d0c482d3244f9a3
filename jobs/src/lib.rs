//! Unattended jobs and CI runners. They use only the public API of `belljar-sandbox`.

mod audit;
mod event;
mod host;
mod http;
pub mod job;
pub mod runner;
mod step;
mod stop;
mod workdir;

pub use event::{JobEvent, JobReporter};

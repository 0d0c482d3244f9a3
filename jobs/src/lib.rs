//! Unattended jobs and CI runners. They use only the public API of `belljar-sandbox`.
//!
//! [`job`] and [`runner`] do not depend on each other. The private modules hold what they share.

mod audit;
mod blocking;
mod event;
mod file_values;
mod host;
mod http;
pub mod job;
pub mod runner;
mod status;
mod step;
mod stop;
mod usage;
mod workdir;

pub use event::{Blocked, CancelReason, JobEvent, JobReporter, RunnerEvent, Shortage};
pub use usage::add_jobs_to_inventory;

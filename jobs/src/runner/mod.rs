//! Self-hosted CI runners, with a new sandbox for each job.
//!
//! [`github`] keeps runners booted and waiting. [`gitlab`] is a custom executor, which GitLab's own
//! runner calls. Both share the configuration, the admission, the caches and the metrics.

mod admission;
mod cache;
mod config;
mod error;
pub mod github;
pub mod gitlab;
mod metrics;
mod pool;

pub use self::config::Config;
pub use self::error::Error;

type Result<T, E = Error> = std::result::Result<T, E>;

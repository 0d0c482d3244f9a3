//! Self-hosted CI runners, with a new sandbox for each job.
//!
//! [`github`] keeps runners booted and waiting. [`gitlab`] is a custom executor, which GitLab's own
//! runner calls. They share the configuration, admission control, the caches and the metrics.

mod admission;
mod cache;
mod config;
mod error;
pub mod github;
pub mod gitlab;
mod metrics;
mod pool;

pub(crate) use self::cache::CACHES;
pub use self::config::Config;
pub use self::error::Error;
pub(crate) use self::pool::AUDIT_LOGS;
pub use crate::step::StepError;

type Result<T, E = Error> = std::result::Result<T, E>;

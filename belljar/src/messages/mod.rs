//! The command line's sentences for the library's events and errors.
//!
//! This is the only place outside the program itself that names belljar's flags and commands. A
//! program that embeds the library can print these sentences, or write its own.

mod errors;
mod events;
#[cfg(feature = "jobs")]
mod jobs;
mod tools;

pub use self::errors::{error, next_step};
pub(crate) use self::events::run_event;
pub use self::events::{event, policy_notices, step};
#[cfg(feature = "jobs")]
pub use self::jobs::job_event;
pub use self::tools::missing_command;

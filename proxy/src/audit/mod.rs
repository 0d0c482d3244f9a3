//! The audit log: one JSON object per line. Each record is written before the action that it
//! describes.

mod log;
mod record;
mod suggest;
mod summary;

pub(crate) use log::AuditLog;
pub use log::read;
pub use record::{Decision, Kind, Record, printable};
pub use suggest::Suggestion;
pub use summary::{Alarms, Summary, Totals};

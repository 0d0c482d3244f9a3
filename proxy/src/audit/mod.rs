//! The audit log: the record of a sandbox's traffic, with one JSON object per line. Allowed traffic
//! is recorded before it is forwarded.

mod log;
mod record;
mod suggest;
mod summary;

pub(crate) use log::AuditLog;
pub use log::read;
pub use record::{Decision, Kind, Record, printable};
pub use suggest::Suggestion;
pub use summary::{Alarms, Summary, Totals};

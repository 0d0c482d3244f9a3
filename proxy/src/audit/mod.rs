//! The audit log: one JSON object a line, written before the thing that it records is done.

mod log;
mod record;
mod suggest;
mod summary;

pub(crate) use log::Log;
pub use log::read;
pub use record::{Decision, Kind, Record, printable};
pub use suggest::Suggestion;
pub use summary::{Alarms, Summary, Totals};

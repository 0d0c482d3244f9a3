//! The audit log: one JSON object a line, written before the thing that it records is done.

mod log;
mod record;

pub(crate) use log::Log;
pub use log::read;
pub use record::{Decision, Kind, Record, printable};

//! Logging in the host's unjailed processes, such as the command line: filters, stderr and each
//! sandbox's log file.

mod filter;
mod line;
mod log_file;
mod storage;
mod subscriber;
#[cfg(test)]
mod tests;

pub use filter::{Error, Options};
pub use log_file::LogFile;
pub use storage::{read, remove};
pub use subscriber::{guest_level, init, layer};

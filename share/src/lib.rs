//! The workspace file server and its held changes.

mod transport;

pub use transport::{Handoff, MAX_REQUEST_BYTES, Reply, Request};

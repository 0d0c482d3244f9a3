//! Connections to servers: looks up a name, checks its addresses, connects, and verifies the
//! server.

mod address;
mod client;
mod counters;
mod dial;
mod host_proxy;
mod low_memory_tls;
mod trust;

pub use address::refused_address;
pub(crate) use client::{Client, Scheme};
pub(crate) use dial::Dialer;

//! The way out: looks a name up, checks its address, connects, and verifies the server.

mod address;
mod client;
mod dial;
mod meter;
mod records;
mod relay;
mod trust;

pub use address::refused_address;
pub(crate) use client::{Client, Scheme};
pub(crate) use dial::Dialer;

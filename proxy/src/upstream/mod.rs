//! The way out: looks a name up, checks its address, connects, and verifies the server.

mod address;
mod client;
mod dial;
mod meter;
mod relay;
mod trust;

pub use address::Resolver;
pub(crate) use address::SystemResolver;
pub(crate) use client::{Client, Scheme};
pub(crate) use dial::{Dialer, Reach};

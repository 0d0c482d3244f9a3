//! The way out: looks a name up, checks its address, connects, and verifies the server.

mod address;
mod client;
mod dial;
mod meter;
mod records;
mod relay;
mod trust;

pub(crate) use address::SystemResolver;
pub use address::{Resolver, refused_address};
pub(crate) use client::{Client, Scheme};
pub(crate) use dial::{Dialer, Reach};

//! Container images in their published forms, and how one becomes a stored image.

mod auth;
mod export;
mod local;
pub(crate) mod manifest;
mod pending;
mod registry;

pub(crate) use export::export;
pub(crate) use local::read_local;
pub(crate) use pending::{Configuration, PendingImage};
pub(crate) use registry::pull;

//! Container images in their published forms, and how one becomes a stored image.

mod auth;
mod draft;
mod export;
mod local;
mod manifest;
mod registry;
mod stage;

pub(crate) use draft::Draft;
pub(crate) use export::export;
pub(crate) use local::read_local;
pub(crate) use registry::pull;
pub(crate) use stage::STEPS;
pub use stage::{Claim, Settings, Stage};

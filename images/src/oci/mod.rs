//! Container images in their published forms, and how one becomes a stored image.

mod auth;
mod draft;
mod local;
mod manifest;
mod registry;

pub(crate) use draft::Draft;
pub(crate) use local::read_local;
pub(crate) use registry::pull;

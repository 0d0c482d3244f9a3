//! Images made of steps that run in a guest: layers on top of a sandbox's image, and Dockerfiles.

mod layer;

pub use self::layer::Layer;

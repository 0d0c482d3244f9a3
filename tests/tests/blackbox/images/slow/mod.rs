//! Tests that bootstrap a whole image, or need Debian's registry and skopeo.

mod bootstrap;
pub mod real_registry;

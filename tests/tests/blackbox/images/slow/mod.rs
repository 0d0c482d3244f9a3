//! Tests that bootstrap a whole image, or need Debian's registry and skopeo.

mod bootstrap;
mod real_registry;

//! Pulls, imports and exports container images in the OCI and Docker formats.
//!
//! An image is a tree of *blobs*. Each is named by the SHA-256 *digest* of its content, and a
//! *descriptor* points to a blob by its digest and size:
//!
//! ```text
//! index (optional)          one manifest for each platform
//! `- manifest
//!    |- configuration       environment, user, command, and each layer's diff id
//!    `- layers              tars, usually compressed, applied in order
//! ```
//!
//! A *diff id* is the digest of a layer after decompression. The image's id is the digest of the
//! configuration, so it identifies every file once the diff ids have been checked. A *layout* is a
//! directory with `index.json` and the blobs in `blobs/sha256/`.
//!
//! `registry` and `local` are the sources of blobs, `manifest` walks the tree, and `pending`
//! collects and verifies the layers and builds the root filesystem from them.

mod auth;
mod export;
mod local;
pub(crate) mod manifest;
mod pending;
mod registry;

#[cfg(test)]
mod registry_test;

pub(crate) use export::export;
pub(crate) use local::import;
pub(crate) use pending::{Configuration, PendingImage};
pub(crate) use registry::pull;

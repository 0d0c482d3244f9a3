//! What a guest boots from: root filesystems made from container images, kernels, the initramfs
//! and the empty disk. Everything is reached through a [`Store`], and every call blocks.

mod cache;
mod compression;
mod digest;
mod disk;
mod error;
mod files;
mod host;
mod image;
mod kernel;
mod layer_writer;
mod limits;
mod oci;
mod progress;
mod reference;
mod rootfs;
mod store;

#[cfg(any(test, feature = "fuzz"))]
#[cfg_attr(not(test), expect(dead_code, reason = "fuzzing uses only a part"))]
mod fixtures;

pub use error::{Error, Result};
pub use files::{FileInfo, FileKind, Files};
pub use host::packages;
pub use image::{Image, ImageConfig, Listing};
pub use kernel::{Kernel, KernelChoice, Modules};
pub use layer_writer::LayerWriter;
pub use oci::{Claim, Settings, Stage};
pub use progress::{Progress, Silent};
pub use reference::{BASE, local_path};
pub use store::{Store, Tag};

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::rootfs::fuzz::layers;
}

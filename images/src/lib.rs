//! Prepares what a guest boots from: root filesystems made from container images, kernels, the
//! initramfs and the empty disk. [`Store`] is the entry point, and every call blocks.
//!
//! The modules form levels. Each imports only from its own row and the rows below it, with no
//! cycle.
//!
//! | level | modules | job |
//! |---|---|---|
//! | API | `store` | decides between using the cache and fetching or building |
//! | builders | `base`, `stage`, `mount_cache`, `kernel`, `disk` | make the `base` image, images built in steps, kernels and the initramfs, and disks |
//! | container images | `oci` | pulls, imports, verifies and exports images |
//! | file formats | `rootfs`, `tar_reader`, `layer_writer` | read tar layers, merge them and write EROFS; write new layers |
//! | storage and host | `index`, `host`, `cache` | find stored images by name; run host programs and apt; lock and publish cache entries |
//! | basics | `compression`, `digest`, `files`, `image`, `limits`, `progress`, `reference` | plain types and stream adapters |
//!
//! Every level uses `error`.

mod base;
mod cache;
mod compression;
mod digest;
mod disk;
mod error;
mod files;
mod host;
mod image;
mod index;
mod kernel;
mod layer_writer;
mod limits;
mod mount_cache;
mod oci;
mod progress;
mod reference;
mod rootfs;
mod stage;
mod store;
mod tar_reader;

#[cfg(any(test, feature = "fuzz"))]
#[cfg_attr(not(test), expect(dead_code, reason = "fuzzing uses only a part"))]
mod fixtures;

pub use error::{Error, Result};
pub use files::{FileInfo, FileKind, Files};
pub use host::packages;
pub use image::{Image, ImageConfig, Listing};
pub use kernel::{Kernel, KernelChoice, Modules};
pub use layer_writer::LayerWriter;
pub use mount_cache::MountCache;
pub use progress::{NoProgress, Progress};
pub use reference::{BASE, local_path};
pub use rootfs::ImageFiles;
pub use stage::{Settings, Stage, StepLock};
pub use store::{PREVIOUS_BASE, Store, Tag};
pub use tar_reader::TarReader;

#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::rootfs::fuzz::layers;
}

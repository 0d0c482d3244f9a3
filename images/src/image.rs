//! The public types that describe a stored image.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// An image that is ready to boot.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// `sha256:HEX`, the digest of the image's configuration, as in Docker. The configuration lists
    /// the digest of every layer.
    pub id: String,
    /// The path of the root filesystem, a file in Linux's read-only EROFS format. The file never
    /// changes, so a caller can keep it with a hard link.
    pub erofs: PathBuf,
    /// The image's defaults for running commands.
    pub config: ImageConfig,
}

impl Image {
    /// Returns the directory of a standard OCI layout (`index.json` and `blobs/`) that holds only
    /// this image and its layers.
    pub fn layout(&self) -> &Path {
        self.erofs.parent().unwrap_or(&self.erofs)
    }
}

/// The parts of an OCI configuration that belljar uses to run commands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageConfig {
    /// `NAME=VALUE` pairs.
    pub env: Vec<String>,
    /// `USER[:GROUP]`, by name or number. `None` is root.
    pub user: Option<String>,
    /// The arguments that are put before every command.
    pub entrypoint: Vec<String>,
    /// The command to run when none is given.
    pub cmd: Vec<String>,
}

/// One entry in the result of [`Store::list`](crate::Store::list).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// The image itself.
    pub image: Image,
    /// The image's names, and the paths that it was read from.
    pub names: Vec<String>,
    /// The disk space that the root filesystem and the layers use.
    pub bytes: u64,
    /// When the image was added to the cache.
    pub stored: SystemTime,
}

//! What callers get to know about a stored image.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// An image that is ready to boot.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// `sha256:` and the digest of its configuration, as in Docker. That covers every layer.
    pub id: String,
    /// The root filesystem. It never changes, so a hard link pins it.
    pub erofs: PathBuf,
    /// How the image wants commands run.
    pub config: ImageConfig,
}

impl Image {
    /// A standard OCI layout that holds this image alone, with its layers.
    pub fn layout(&self) -> &Path {
        self.erofs.parent().unwrap_or(&self.erofs)
    }
}

/// The parts of an OCI configuration that count.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageConfig {
    /// `NAME=VALUE` pairs.
    pub env: Vec<String>,
    /// `USER[:GROUP]`, by name or number. `None` is root.
    pub user: Option<String>,
    /// What goes before every command.
    pub entrypoint: Vec<String>,
    /// The command to run when none is given.
    pub cmd: Vec<String>,
}

/// One image of [`Store::list`](crate::Store::list).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// The image itself.
    pub image: Image,
    /// Its names, and the paths that it was read from.
    pub names: Vec<String>,
    /// The space that its root filesystem and its layers take.
    pub bytes: u64,
    /// When it entered the cache.
    pub stored: SystemTime,
}

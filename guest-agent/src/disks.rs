//! A way back to the two disks beneath the overlay, whose mount points the new root covers.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The first root, held open.
pub struct Disks(File);

impl Disks {
    /// Call this before the root is switched.
    pub fn hold() -> Result<Self> {
        File::open("/").map(Self).context("open the first root")
    }

    /// The image, as it is without the guest's changes.
    pub fn image(&self) -> PathBuf {
        self.path("image")
    }

    /// The guest's changes to the image.
    pub fn upper(&self) -> PathBuf {
        self.path("disk/upper")
    }

    /// A directory on the guest's disk that is no part of the overlay.
    pub fn docker(&self) -> PathBuf {
        self.path("disk/docker")
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

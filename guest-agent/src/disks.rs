//! Access to the two disks beneath the overlay root: the read-only image, and the sandbox's
//! writable disk.
//!
//! The disks are mounted in the initramfs, which the new root hides. An open descriptor of the
//! initramfs keeps them reachable through `/proc/self/fd`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// An open descriptor of the initramfs.
pub struct Disks(File);

impl Disks {
    /// Opens the current root. Call this before the root is switched.
    pub fn open() -> Result<Self> {
        File::open("/").map(Self).context("open the initramfs")
    }

    /// Returns the path of the image, without the guest's changes.
    pub fn image(&self) -> PathBuf {
        self.path("image")
    }

    /// Returns the path of the overlay's upper directory, which holds the guest's changes.
    pub fn upper(&self) -> PathBuf {
        self.path("disk/upper")
    }

    /// Returns the path for Docker's data, which is on the writable disk but outside the overlay.
    pub fn docker(&self) -> PathBuf {
        self.path("disk/docker")
    }

    /// Opens the top directory of the writable disk.
    pub fn open_writable(&self) -> Result<File> {
        File::open(self.path("disk")).context("open the disk")
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

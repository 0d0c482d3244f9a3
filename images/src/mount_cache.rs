//! Stores the directories of `RUN --mount=type=cache`. Each is a tar that a guest wrote, and that
//! only guests read.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::cache::{self, Cache};
use crate::digest::Digest;
use crate::error::IoContext;
use crate::stage::STEPS_DIR;

/// The place of one cache directory. It is among the steps, and is pruned with them.
pub struct MountCache(PathBuf);

impl MountCache {
    pub(crate) fn new(cache: &Cache, key: &str) -> Self {
        let name = format!("mount-{}", Digest::of(key).hex());
        Self(cache.path(STEPS_DIR).join(name))
    }

    /// Opens the stored tar, if there is one.
    pub fn open(&self) -> Result<Option<File>> {
        match File::open(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).context("open", &self.0),
        }
    }

    /// Replaces the stored tar with `new`, which must be on the cache's file system.
    pub fn replace(&self, new: &Path) -> Result<()> {
        cache::sync_tree(new)?;
        cache::publish(new, &self.0)
    }
}

//! The [`Store`] methods for image builds: starting and storing a stage, pruning, and saving.
//!
//! A stage is an image that is being built, one step at a time. A layered image is one that belljar
//! built by itself, to add the `setup` commands, a coding agent or Docker to another image.

use std::fs::File;
use std::io::Write;

use tracing::{debug, info};

use super::{Store, parse_tag};
use crate::cache;
use crate::error::IoContext;
use crate::oci;
use crate::reference::{BASE, RegistryReference};
use crate::stage::STEPS_DIR;
use crate::{Error, Image, MountCache, NoProgress, Progress, Result, Stage};

/// The start of a layered image's fingerprint, the text that is stored with a name to say what the
/// image was made from. A layered image is rebuilt whenever it is missing, so it may be pruned.
const LAYERED_PREFIX: &str = "layered ";

/// A valid name for a built image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tag(String);

impl std::str::FromStr for Tag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_tag(text).map(Self)
    }
}

impl std::fmt::Display for Tag {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Store {
    /// Starts building an image on top of `base`, or from an empty root filesystem.
    #[doc(hidden)]
    pub fn new_stage(&self, base: Option<&Image>) -> Result<Stage> {
        Stage::new(&self.cache, base)
    }

    /// Returns the place of the cache mount that `key` identifies.
    #[doc(hidden)]
    pub fn mount_cache(&self, key: &str) -> MountCache {
        MountCache::new(&self.cache, key)
    }

    /// Creates a file without a name, on the cache's file system.
    #[doc(hidden)]
    pub fn temporary_file(&self) -> Result<File> {
        let directory = self.cache.path("tmp");
        tempfile::tempfile_in(&directory).context("create a file in", &directory)
    }

    /// Stores the image that `stage` has built under `tag`. The stage must not be used afterwards.
    #[doc(hidden)]
    pub fn store_built(
        &self,
        stage: &mut Stage,
        tag: &Tag,
        progress: &dyn Progress,
    ) -> Result<Image> {
        stage.finish(&tag.0, None, progress)
    }

    /// Returns the image that [`store_layered`](Self::store_layered) stored under this name and
    /// key. The lookup takes two small reads.
    #[doc(hidden)]
    pub fn find_layered(&self, name: &str, key: &str) -> Option<Image> {
        let image = self
            .index()
            .get_by_name(name, Some(&format!("{LAYERED_PREFIX}{key}")));
        match &image {
            Some(image) => debug!(image = name, id = image.id, "layered image cache hit"),
            None => debug!(image = name, "layered image cache miss"),
        }
        image
    }

    /// Like [`store_built`](Self::store_built), for an image that is rebuilt whenever it is
    /// missing, and so may be pruned. `key` identifies the build's inputs, and
    /// [`find_layered`](Self::find_layered) finds the image only with the same key.
    #[doc(hidden)]
    pub fn store_layered(
        &self,
        stage: &mut Stage,
        name: &str,
        key: &str,
        progress: &dyn Progress,
    ) -> Result<Image> {
        stage.finish(name, Some(&format!("{LAYERED_PREFIX}{key}")), progress)
    }

    /// Removes the names of the layered images, each such image that has no other name, and every
    /// cached step. Returns the number of names and the number of steps.
    pub fn prune(&self) -> Result<(usize, usize)> {
        let work = self.lock_name(STEPS_DIR, &NoProgress)?;
        let names = self.index().names_with_fingerprint_prefix(LAYERED_PREFIX)?;
        for name in &names {
            self.index().remove_name(&work, name)?;
        }

        let steps = self.cache.path(STEPS_DIR);
        let count = cache::list_dir(&steps)?.len();
        if count > 0 {
            // The work directory deletes the steps when it is dropped.
            cache::publish(&steps, &work.path(STEPS_DIR))?;
        }
        info!(images = names.len(), steps = count, "pruned the cache");
        Ok((names.len(), count))
    }

    /// Writes the stored image of this name or id as an OCI archive, which `docker load` reads too.
    /// Nothing is pulled. A layered image, or one that is stored under its path, can be saved only
    /// by id.
    pub fn save(&self, reference: &str, out: impl Write) -> Result<()> {
        if let Some(image) = self.index().get_by_id_prefix(reference) {
            return oci::export(&image, None, out);
        }

        let RegistryReference { name, parsed } = RegistryReference::parse(reference)?;
        let Some(image) = self.index().get_by_name(&name, None) else {
            return Err(Error::NotStored(reference.into()));
        };
        let tag = if parsed.digest().is_some() {
            None
        } else if name == BASE {
            Some("base:latest")
        } else {
            Some(name.as_str())
        };
        oci::export(&image, tag, out)
    }
}

//! The store's part in builds: stages, the images that they become, and the cache of their steps.

use std::io::Write;

use super::{Store, parse_tag};
use crate::cache;
use crate::oci;
use crate::reference::{BASE, Named};
use crate::stage::STEPS;
use crate::{Error, Image, Progress, Result, Silent, Stage};

/// Begins the stamp of an image that only stands for its layers, and so may be pruned.
const LAYERED: &str = "layered ";

/// A name that a built image may take.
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
    /// Begins an image on top of a stored one, or of nothing.
    #[doc(hidden)]
    pub fn stage(&self, base: Option<&Image>) -> Result<Stage> {
        Stage::new(&self.cache, base)
    }

    /// Stores what `stage` has become. It is used up.
    #[doc(hidden)]
    pub fn put(&self, stage: &mut Stage, tag: &Tag, progress: &dyn Progress) -> Result<Image> {
        stage.finish(&tag.0, None, progress)
    }

    /// What [`put_layered`](Self::put_layered) stored under this name and key. It costs two small reads.
    #[doc(hidden)]
    pub fn layered(&self, name: &str, key: &str) -> Option<Image> {
        self.shelf().named(name, Some(&format!("{LAYERED}{key}")))
    }

    /// As [`put`](Self::put), for an image that is made again whenever it is missing.
    #[doc(hidden)]
    pub fn put_layered(
        &self,
        stage: &mut Stage,
        name: &str,
        key: &str,
        progress: &dyn Progress,
    ) -> Result<Image> {
        stage.finish(name, Some(&format!("{LAYERED}{key}")), progress)
    }

    /// Removes the layered images and every cached step, and returns how many of each.
    pub fn prune(&self) -> Result<(usize, usize)> {
        let work = self.work(STEPS, &Silent)?;
        let names = self.shelf().stamped(LAYERED)?;
        for name in &names {
            self.shelf().remove_name(&work, name)?;
        }
        let steps = self.cache.path(STEPS);
        let count = cache::list(&steps)?.len();
        if count > 0 {
            cache::publish(&steps, &work.path(STEPS))?;
        }
        Ok((names.len(), count))
    }

    /// Writes the stored image of this name or id as an OCI archive, which `docker load` reads too.
    pub fn save(&self, reference: &str, out: impl Write) -> Result<()> {
        let shelf = self.shelf();
        if let Some(image) = shelf.by_id(reference).and_then(|id| shelf.get(&id)) {
            return oci::export(&image, None, out);
        }
        let Named {
            name,
            reference: parsed,
        } = Named::parse(reference)?;
        let image = shelf.named(&name, None);
        let image = image.ok_or_else(|| Error::NotStored(reference.into()))?;
        let tag = if name == BASE { "base:latest" } else { &name };
        oci::export(&image, Some(tag).filter(|_| parsed.digest().is_none()), out)
    }
}

//! The cache of images, kernels and disk templates, which any number of processes may share.

mod builds;

#[cfg(test)]
mod format_test;
#[cfg(test)]
mod store_test;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub use self::builds::Tag;
use crate::cache::{Cache, Work};
use crate::digest::Digest;
use crate::error::At;
use crate::index::{Finished, ImageIndex};
use crate::oci::{self, PendingImage};
use crate::reference::{BASE, Local, Named};
use crate::{
    Error, Image, Kernel, KernelChoice, Listing, Progress, Result, Silent, base, disk, kernel,
    packages,
};

/// A cache directory.
#[derive(Clone, Debug)]
pub struct Store {
    cache: Cache,
}

impl Store {
    /// Opens the cache, creating it if need be, and deletes what killed processes left there.
    pub fn open(cache_dir: &Path) -> Result<Self> {
        Ok(Self {
            cache: Cache::open(cache_dir)?,
        })
    }

    /// The image for [`BASE`], a registry reference, an id, `oci:DIR[:NAME]` or the path of a tar.
    ///
    /// One that is stored costs two small reads. A path is read again when its file has changed.
    pub fn image(&self, reference: &str, progress: &dyn Progress) -> Result<Image> {
        in_context(reference, || {
            if let Some(local) = Local::parse(reference) {
                let (name, stamp) = identify(&local)?;
                let stored = || self.shelf().named(&name, Some(&stamp));
                return self.obtain(&name, Some(&stamp), progress, stored, |draft| {
                    Ok(oci::read_local(&local, draft)?.image)
                });
            }
            if let Some(image) = self.stored_as(reference) {
                return Ok(image);
            }
            if reference.starts_with("sha256:") {
                return Err(Error::NotStored(reference.into()));
            }
            let named = Named::parse(reference)?;
            let stored = || self.shelf().named(&named.name, None);
            self.obtain(&named.name, None, progress, stored, |draft| {
                self.fetch(&named, draft)
            })
        })
    }

    /// Parsing a reference compiles a regular expression, so the usual spellings come first.
    fn stored_as(&self, reference: &str) -> Option<Image> {
        let (usual, shelf) = (
            [reference.to_owned(), format!("{reference}:latest")],
            self.shelf(),
        );
        let named = usual.iter().find_map(|name| shelf.named(name, None));
        named.or_else(|| shelf.get(&shelf.by_id(reference)?))
    }

    /// The registry that [`image`](Self::image) would contact for a name, as `HOST[:PORT]`.
    #[doc(hidden)]
    pub fn registry_to_ask(&self, name: &str) -> Result<Option<String>> {
        if self.stored_as(name).is_some() || name.starts_with("sha256:") {
            return Ok(None);
        }
        let named = Named::parse(name)?;
        let is_here = named.name == BASE || self.shelf().named(&named.name, None).is_some();
        Ok((!is_here).then(|| named.reference.resolve_registry().into()))
    }

    /// Gets what a name stands for now, even if it is stored. [`BASE`] is made afresh.
    pub fn pull(&self, reference: &str, progress: &dyn Progress) -> Result<Image> {
        if Local::parse(reference).is_some() {
            return self.image(reference, progress);
        }
        in_context(reference, || {
            let named = Named::parse(reference)?;
            self.obtain(
                &named.name,
                None,
                progress,
                || None,
                |draft| self.fetch(&named, draft),
            )
        })
    }

    /// Stores a tar, an OCI layout or `oci:DIR[:NAME]`, and returns the name that it got: `tag`,
    /// else the name that it carries, else its path.
    pub fn import(
        &self,
        path: &Path,
        tag: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<(String, Image)> {
        in_context(&path.to_string_lossy(), || {
            let tag = tag.map(parse_tag).transpose()?;
            let local = path
                .to_str()
                .and_then(Local::parse)
                .unwrap_or(Local { path, name: None });
            let (source, stamp) = identify(&local)?;
            let work = self.work(&source, progress)?;
            let found = oci::read_local(&local, PendingImage::new(self.shelf(), &work, progress)?)?;
            // Only the user may replace the default image.
            let carried = found
                .name
                .and_then(|name| parse_tag(&name).ok())
                .filter(|name| name != BASE);
            let (name, stamp) = tag
                .or(carried)
                .map_or((source, Some(stamp)), |name| (name, None));
            let image = self
                .shelf()
                .put(&work, &found.image, &name, stamp.as_deref())?;
            Ok((name, image))
        })
    }

    /// Every stored image, sorted by name.
    pub fn list(&self) -> Result<Vec<Listing>> {
        self.shelf().list()
    }

    /// Removes a name, and its image with the last one. An id removes the image and all its names.
    /// A running sandbox keeps the file that it has open.
    pub fn remove(&self, reference: &str) -> Result<()> {
        let work = self.work(reference, &Silent)?;
        if self.shelf().remove_name(&work, reference)? {
            return Ok(());
        }
        if let Some(id) = self.shelf().by_id(reference) {
            return self.shelf().remove_image(&work, &id);
        }
        let name = match Local::parse(reference) {
            Some(local) => name_of(&local)?,
            None => Named::parse(reference)?.name,
        };
        match self.shelf().remove_name(&work, &name)? {
            true => Ok(()),
            false => Err(Error::NotStored(reference.into())),
        }
    }

    /// The chosen kernel, fetched or built if it is not stored.
    pub fn kernel(&self, choice: &KernelChoice, progress: &dyn Progress) -> Result<Kernel> {
        kernel::obtain(&self.cache, choice, progress)
    }

    /// Fails with every host package that a start with this image and kernel would find missing,
    /// those in `also` included, so that the user is asked once and not at each step.
    pub fn require_packages(
        &self,
        reference: &str,
        kernel: &KernelChoice,
        also: &[&'static str],
    ) -> Result<()> {
        let makes_base = reference == BASE && self.shelf().named(BASE, None).is_none();
        let for_image = if makes_base {
            base::host_packages()
        } else {
            &[]
        };
        let for_kernel = kernel::host_packages(&self.cache, kernel);
        packages::require(&[also, packages::DISK, for_image, for_kernel].concat())
    }

    /// What [`KernelChoice::Default`] stands for at present, and whether that is stored.
    pub fn default_kernel(&self) -> (KernelChoice, bool) {
        kernel::default(&self.cache)
    }

    /// An uncompressed cpio archive with `agent` as `/init`, `/dev/console`, and the modules that
    /// `kernel` needs to boot as `/modules/NNN-NAME.ko`. `agent_id` must change when `agent` does.
    #[doc(hidden)]
    pub fn initramfs(&self, kernel: &Kernel, agent: &[u8], agent_id: &str) -> Result<PathBuf> {
        kernel::initramfs::obtain(&self.cache, kernel, agent, agent_id)
    }

    /// Creates an empty, sparse ext4 disk at `path`, which must not exist.
    #[doc(hidden)]
    pub fn create_disk(&self, path: &Path, bytes: u64) -> Result<()> {
        disk::create(&self.cache, path, bytes)
    }

    /// What `stored` finds, at once or after waiting for another process; else what `make` makes.
    fn obtain(
        &self,
        name: &str,
        stamp: Option<&str>,
        progress: &dyn Progress,
        stored: impl Fn() -> Option<Image>,
        make: impl FnOnce(PendingImage) -> Result<Finished>,
    ) -> Result<Image> {
        if let Some(image) = stored() {
            return Ok(image);
        }
        let work = self.work(name, progress)?;
        if let Some(image) = stored() {
            return Ok(image);
        }
        let made = make(PendingImage::new(self.shelf(), &work, progress)?)?;
        self.shelf().put(&work, &made, name, stamp)
    }

    fn fetch(&self, named: &Named, draft: PendingImage) -> Result<Finished> {
        if named.name == BASE {
            base::make(draft)
        } else {
            oci::pull(&named.reference, draft, None)
        }
    }

    fn work(&self, name: &str, progress: &dyn Progress) -> Result<Work> {
        self.cache
            .work(&format!("image-{}", Digest::of(name).short()), progress)
    }

    fn shelf(&self) -> ImageIndex<'_> {
        ImageIndex(&self.cache)
    }
}

fn in_context<T>(reference: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
    step().map_err(|source| Error::Image {
        reference: reference.into(),
        source: source.into(),
    })
}

/// A name that an import or a build may take: not one that reads as a path, or that vouches for a digest.
fn parse_tag(text: &str) -> Result<String> {
    let named = Named::parse(text)?;
    if Local::parse(text).is_some() || named.reference.digest().is_some() {
        return Err(Error::Unsupported(format!(
            "{text:?} cannot name a stored image. Use NAME[:TAG]"
        )));
    }
    Ok(named.name)
}

fn name_of(local: &Local) -> Result<String> {
    let path = std::path::absolute(local.path).at("find", local.path)?;
    Ok(match local.name {
        Some(name) => format!("oci:{}:{name}", path.display()),
        None => path.display().to_string(),
    })
}

/// The name that a local image is stored under, and a stamp that changes with its content.
fn identify(local: &Local) -> Result<(String, String)> {
    let file = if local.path.is_dir() {
        local.path.join("index.json")
    } else {
        local.path.to_owned()
    };
    let meta = fs::metadata(&file).at("open", &file)?;
    let stamp = format!(
        "{} {} {} {}.{}",
        meta.dev(),
        meta.ino(),
        meta.len(),
        meta.ctime(),
        meta.ctime_nsec()
    );
    Ok((name_of(local)?, stamp))
}

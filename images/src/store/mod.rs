//! [`Store`], the crate's entry point: it returns what is cached, and fetches or builds the rest.

mod base_upgrade;
mod builds;

#[cfg(test)]
mod format_test;
#[cfg(test)]
mod store_test;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use tracing::{debug, info};

pub use self::base_upgrade::PREVIOUS_BASE;
pub use self::builds::Tag;
use crate::cache::{Cache, WorkDir};
use crate::digest::Digest;
use crate::error::IoContext;
use crate::index::{FinishedImage, ImageIndex};
use crate::oci::{self, PendingImage};
use crate::reference::{BASE, LocalReference, RegistryReference};
use crate::{
    Error, Image, Kernel, KernelChoice, Listing, NoProgress, Progress, Result, base, disk, kernel,
    packages,
};

/// A cache directory of images and kernels, which any number of processes may share.
#[derive(Clone, Debug)]
pub struct Store {
    cache: Cache,
}

impl Store {
    /// Opens the cache, creating it if necessary, and deletes the temporary files of killed
    /// processes.
    pub fn open(cache_dir: &Path) -> Result<Self> {
        Ok(Self {
            cache: Cache::open(cache_dir)?,
        })
    }

    /// Returns the image that `reference` names, after pulling, importing or building it if
    /// necessary.
    ///
    /// `reference` is [`BASE`], a registry reference, an id, `oci:DIR[:NAME]` or the path of a tar.
    /// Finding a stored image takes two small reads. A path is imported again if its file has
    /// changed.
    pub fn image(&self, reference: &str, progress: &dyn Progress) -> Result<Image> {
        with_image_context(reference, || {
            if let Some(local) = LocalReference::parse(reference) {
                let fingerprint = local_fingerprint(&local)?;
                let name = local_name(&local)?;
                return self.get_or_create(&name, Some(&fingerprint), progress, |pending| {
                    Ok(oci::import(&local, pending)?.image)
                });
            }

            if let Some(image) = self.find_without_parsing(reference) {
                debug!(image = reference, id = image.id, "image cache hit");
                return Ok(image);
            }
            if reference.starts_with("sha256:") {
                return Err(Error::NotStored(reference.into()));
            }

            let remote = RegistryReference::parse(reference)?;
            self.get_or_create(&remote.name, None, progress, |pending| {
                fetch(&remote, pending)
            })
        })
    }

    /// Returns what [`image`](Self::image) would, if that is stored. Fetches and builds nothing.
    pub fn find(&self, reference: &str) -> Option<Image> {
        let name = Self::full_name(reference).ok()?;
        match LocalReference::parse(reference) {
            Some(local) => {
                let fingerprint = local_fingerprint(&local).ok()?;
                self.index().get_by_name(&name, Some(&fingerprint))
            }
            None => self
                .find_without_parsing(reference)
                .or_else(|| self.index().get_by_name(&name, None)),
        }
    }

    /// Returns one spelling for all the references that name the same image or path.
    pub fn full_name(reference: &str) -> Result<String> {
        match LocalReference::parse(reference) {
            Some(local) => local_name(&local),
            None if reference == BASE || reference.starts_with("sha256:") => Ok(reference.into()),
            None => Ok(RegistryReference::parse(reference)?.name),
        }
    }

    /// Looks for a stored image by the usual spellings of its name, and then by id.
    ///
    /// This is the fast path, because parsing a reference compiles a regular expression.
    fn find_without_parsing(&self, reference: &str) -> Option<Image> {
        let index = self.index();
        index
            .get_by_name(reference, None)
            .or_else(|| index.get_by_name(&format!("{reference}:latest"), None))
            .or_else(|| index.get_by_id_prefix(reference))
    }

    /// Returns the registry that [`image`](Self::image) would contact for `name`, as `HOST[:PORT]`.
    /// Returns `None` for a stored image, an id and [`BASE`].
    #[doc(hidden)]
    pub fn registry_to_contact(&self, name: &str) -> Result<Option<String>> {
        if self.find_without_parsing(name).is_some() || name.starts_with("sha256:") {
            return Ok(None);
        }
        let remote = RegistryReference::parse(name)?;
        if remote.name == BASE || self.index().get_by_name(&remote.name, None).is_some() {
            return Ok(None);
        }
        Ok(Some(remote.parsed.resolve_registry().into()))
    }

    /// Fetches the image that a name refers to now, even if the name is stored, and stores it under
    /// that name. [`BASE`] is rebuilt. A path is handled as in [`image`](Self::image).
    pub fn pull(&self, reference: &str, progress: &dyn Progress) -> Result<Image> {
        if LocalReference::parse(reference).is_some() {
            return self.image(reference, progress);
        }
        with_image_context(reference, || {
            let remote = RegistryReference::parse(reference)?;
            let work = self.lock_name(&remote.name, progress)?;
            self.create_and_insert(&work, &remote.name, None, progress, |pending| {
                fetch(&remote, pending)
            })
        })
    }

    /// Stores a tar, an OCI layout or `oci:DIR[:NAME]`, and returns the image with its name.
    ///
    /// The name is `tag` if that is given, or else the name in the archive, or else the path.
    pub fn import(
        &self,
        path: &Path,
        tag: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<(String, Image)> {
        with_image_context(&path.to_string_lossy(), || {
            let tag = tag.map(parse_tag).transpose()?;
            let local = path
                .to_str()
                .and_then(LocalReference::parse)
                .unwrap_or(LocalReference { path, name: None });
            let fingerprint = local_fingerprint(&local)?;
            let path_name = local_name(&local)?;

            let work = self.lock_name(&path_name, progress)?;
            let started = Instant::now();
            let imported = oci::import(&local, PendingImage::new(self.index(), &work, progress)?)?;

            let (name, fingerprint) = match tag.or_else(|| tag_from_archive(imported.name?)) {
                Some(tag) => (tag, None),
                None => (path_name, Some(fingerprint.as_str())),
            };
            let image = self
                .index()
                .insert(&work, &imported.image, &name, fingerprint)?;
            info!(image = name, id = image.id, elapsed = ?started.elapsed(), "imported an image");
            Ok((name, image))
        })
    }

    /// Returns every stored image, sorted by name.
    pub fn list(&self) -> Result<Vec<Listing>> {
        self.index().list()
    }

    /// Removes a name, and its image if that has no other name. Given an id, removes the image and
    /// all its names. A running sandbox is not affected, because it has the image's file open.
    /// Fails if nothing is stored under `reference`.
    pub fn remove(&self, reference: &str) -> Result<()> {
        let work = self.lock_name(reference, &NoProgress)?;
        if self.index().remove_name(&work, reference)? {
            return Ok(());
        }
        if let Some(id) = self.index().find_id(reference) {
            return self.index().remove_image(&work, &id);
        }

        let canonical_name = match LocalReference::parse(reference) {
            Some(local) => local_name(&local)?,
            None => RegistryReference::parse(reference)?.name,
        };
        if self.index().remove_name(&work, &canonical_name)? {
            return Ok(());
        }
        Err(Error::NotStored(reference.into()))
    }

    /// Returns the chosen kernel, after fetching or building it if it is not stored.
    pub fn kernel(&self, choice: &KernelChoice, progress: &dyn Progress) -> Result<Kernel> {
        kernel::prepare(&self.cache, choice, progress)
    }

    /// Fails if the host lacks a package in `also`, or one that a start with this image and kernel
    /// needs. The error lists all the missing packages, so that the user is asked only once.
    pub fn require_packages(
        &self,
        reference: &str,
        kernel: &KernelChoice,
        also: &[&'static str],
    ) -> Result<()> {
        let mut needed = [also, packages::DISK].concat();
        if reference == BASE && self.index().get_by_name(BASE, None).is_none() {
            needed.extend(base::required_packages());
        }
        needed.extend(kernel::required_packages(&self.cache, kernel));
        packages::require(&needed)
    }

    /// Returns the kernel that [`KernelChoice::Default`] selects now, and whether it is stored.
    pub fn default_kernel(&self) -> (KernelChoice, bool) {
        kernel::resolve_default(&self.cache)
    }

    /// Returns the path of an initramfs that has the guest agent `agent` as `/init`, and the
    /// modules that `kernel` needs to boot. `agent_id` is the cache key, so it must change when
    /// `agent` does.
    #[doc(hidden)]
    pub fn initramfs(&self, kernel: &Kernel, agent: &[u8], agent_id: &str) -> Result<PathBuf> {
        kernel::initramfs::prepare(&self.cache, kernel, agent, agent_id)
    }

    /// Creates an empty, sparse ext4 disk at `path`, which must not exist.
    #[doc(hidden)]
    pub fn create_disk(&self, path: &Path, bytes: u64) -> Result<()> {
        disk::create(&self.cache, path, bytes)
    }

    /// Returns the image stored under `name` and `fingerprint`. If there is none, waits for any
    /// other process that is creating one, and looks again. If there is still none, calls `create`
    /// and stores the result. `fingerprint` identifies the state of a local file, and is `None` for
    /// a pull.
    fn get_or_create(
        &self,
        name: &str,
        fingerprint: Option<&str>,
        progress: &dyn Progress,
        create: impl FnOnce(PendingImage) -> Result<FinishedImage>,
    ) -> Result<Image> {
        if let Some(image) = self.index().get_by_name(name, fingerprint) {
            debug!(image = name, id = image.id, "image cache hit");
            return Ok(image);
        }
        let work = self.lock_name(name, progress)?;
        if let Some(image) = self.index().get_by_name(name, fingerprint) {
            debug!(
                image = name,
                id = image.id,
                "image cache hit after waiting for another process"
            );
            return Ok(image);
        }

        debug!(image = name, "image cache miss");
        self.create_and_insert(&work, name, fingerprint, progress, create)
    }

    /// Calls `create` to make an image in `work`, and stores the image under `name`.
    fn create_and_insert(
        &self,
        work: &WorkDir,
        name: &str,
        fingerprint: Option<&str>,
        progress: &dyn Progress,
        create: impl FnOnce(PendingImage) -> Result<FinishedImage>,
    ) -> Result<Image> {
        let started = Instant::now();
        let finished = create(PendingImage::new(self.index(), work, progress)?)?;
        let image = self.index().insert(work, &finished, name, fingerprint)?;
        info!(image = name, id = image.id, elapsed = ?started.elapsed(), "stored an image");
        Ok(image)
    }

    /// Returns the locked work directory for an image name, waiting while another process holds it.
    fn lock_name(&self, name: &str, progress: &dyn Progress) -> Result<WorkDir> {
        let key = format!("image-{}", Digest::of(name).short());
        self.cache.lock_work_dir(&key, progress)
    }

    fn index(&self) -> ImageIndex<'_> {
        ImageIndex(&self.cache)
    }
}

/// Builds the image if it is [`BASE`], and otherwise pulls it from its registry.
fn fetch(remote: &RegistryReference, pending: PendingImage) -> Result<FinishedImage> {
    if remote.name == BASE {
        base::create(pending)
    } else {
        oci::pull(&remote.parsed, pending, None)
    }
}

/// Runs `operation`, and wraps its error in one that names the image.
fn with_image_context<T>(reference: &str, operation: impl FnOnce() -> Result<T>) -> Result<T> {
    operation().map_err(|source| Error::Image {
        reference: reference.into(),
        source: source.into(),
    })
}

/// Returns the canonical form of a name for an imported or built image.
///
/// Fails if the name looks like a path, or has a digest, which the image would not be checked
/// against.
fn parse_tag(text: &str) -> Result<String> {
    let reference = RegistryReference::parse(text)?;
    if LocalReference::parse(text).is_some() || reference.parsed.digest().is_some() {
        return Err(Error::InvalidTag(text.into()));
    }
    Ok(reference.name)
}

/// Returns the canonical form of the name that an archive gives its image. Returns `None` if the
/// name is invalid or is [`BASE`], so that an archive cannot replace the default image.
fn tag_from_archive(name: String) -> Option<String> {
    match parse_tag(&name) {
        Ok(tag) if tag == BASE => {
            debug!("ignoring the name in the archive: only the user may replace the default image");
            None
        }
        Ok(tag) => Some(tag),
        Err(error) => {
            debug!(code = error.code(), "ignoring the name in the archive");
            None
        }
    }
}

/// Returns the name that a local image is stored under: its reference, with an absolute path.
fn local_name(local: &LocalReference) -> Result<String> {
    let path = std::path::absolute(local.path).context("find", local.path)?;
    Ok(match local.name {
        Some(name) => format!("oci:{}:{name}", path.display()),
        None => path.display().to_string(),
    })
}

/// Returns a string that changes whenever a local image's tar, or its layout's index, changes.
fn local_fingerprint(local: &LocalReference) -> Result<String> {
    let file = if local.path.is_dir() {
        local.path.join("index.json")
    } else {
        local.path.to_owned()
    };
    let metadata = fs::metadata(&file).context("open", &file)?;
    Ok(format!(
        "{} {} {} {}.{}",
        metadata.dev(),
        metadata.ino(),
        metadata.len(),
        metadata.ctime(),
        metadata.ctime_nsec()
    ))
}

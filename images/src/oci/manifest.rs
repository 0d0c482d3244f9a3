//! Follows indexes and manifests, in a registry or a layout, to the image for the host's platform.
//!
//! An index lists one manifest for each platform. A manifest lists an image's configuration and
//! layers. Each of these is a blob, named by the SHA-256 digest of its content, and a descriptor is
//! a reference to a blob. A layout is a directory with `index.json` and the blobs.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use oci_spec::image::{Arch, Descriptor, ImageManifest, Os};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::error::{IoContext, printable};
use crate::limits::{self, Limit};
use crate::{Error, Image, Result};

const MAX_INDEX_DEPTH: Limit = Limit::new(8, "nested indexes");
const MAX_PLATFORMS_IN_ERROR: usize = 16;

/// The digest and size of a blob, such as a layer.
#[derive(Clone, Debug)]
pub(crate) struct Blob {
    pub digest: Digest,
    pub size: u64,
}

impl Blob {
    /// Returns the digest and size that `descriptor` states. Fails unless the digest is SHA-256.
    pub fn from_descriptor(descriptor: &Descriptor) -> Result<Self> {
        Ok(Self {
            digest: Digest::parse(descriptor.digest().as_ref())?,
            size: descriptor.size(),
        })
    }

    /// Returns the words that name this layer in an error.
    pub fn label(&self) -> String {
        format!("layer {}", self.digest.short())
    }
}

/// A registry or a layout that blobs can be read from. The caller must verify what it reads.
pub(super) trait BlobSource: Sync {
    /// Opens the configuration or the layer that has this digest.
    fn open_blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>>;

    /// Opens a manifest or an index. Registries serve these from a different URL than other blobs.
    fn open_manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.open_blob(digest)
    }
}

/// The directory of a stored image, which is an OCI layout.
#[derive(Clone, Copy)]
pub(crate) struct Layout<'a>(pub &'a Path);

impl Layout<'_> {
    /// Returns the content of `index.json`.
    pub fn read_index(self) -> Result<Vec<u8>> {
        let path = self.0.join("index.json");
        fs::read(&path).context("read", &path)
    }

    /// Returns the image's configuration and its list of layers.
    pub fn read(self) -> Result<(Vec<u8>, Vec<Blob>)> {
        resolve(&self, self.read_index()?)
    }

    pub fn blob_path(self, digest: &Digest) -> PathBuf {
        self.0.join("blobs/sha256").join(digest.hex())
    }
}

impl Image {
    /// Returns the value of one of the stored image's labels.
    pub fn label(&self, name: &str) -> Result<Option<String>> {
        let (config, _) = Layout(self.layout()).read()?;
        let config: serde_json::Value = parse(&config, "the configuration")?;
        Ok(config["config"]["Labels"][name].as_str().map(String::from))
    }
}

impl BlobSource for Layout<'_> {
    fn open_blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        let path = self.blob_path(digest);
        Ok(Box::new(File::open(&path).context("open", &path)?))
    }
}

/// An OCI index or a Docker manifest list. A manifest also parses as this type, with `manifests`
/// unset.
#[derive(Deserialize)]
pub(super) struct Index {
    pub manifests: Option<Vec<Descriptor>>,
}

/// Reads the configuration of the manifest in `document` from `source`, and verifies its digest.
/// Returns the configuration and the list of layers. The layers are not read.
///
/// If `document` is an index, follows it to the manifest for the host's platform first.
pub(super) fn resolve(
    source: &dyn BlobSource,
    mut document: Vec<u8>,
) -> Result<(Vec<u8>, Vec<Blob>)> {
    let mut depth = MAX_INDEX_DEPTH.budget();
    while let Some(entries) = parse::<Index>(&document, "the manifest")?.manifests {
        depth.spend(1)?;
        let blob = Blob::from_descriptor(select_for_host(&entries)?)?;
        document = read_verified(
            source.open_manifest(&blob.digest)?,
            &blob.digest,
            "the manifest",
        )?;
    }

    let manifest: ImageManifest = parse(&document, "the manifest")?;
    let digest = Blob::from_descriptor(manifest.config())?.digest;
    let config = read_verified(source.open_blob(&digest)?, &digest, "the configuration")?;
    let layers = manifest.layers().iter().map(Blob::from_descriptor);
    Ok((config, layers.collect::<Result<_>>()?))
}

/// Returns the index entry for the host's platform, or else the first entry that names no platform.
/// Fails if there is neither.
pub(super) fn select_for_host(entries: &[Descriptor]) -> Result<&Descriptor> {
    let with_platform: Vec<_> = entries
        .iter()
        .filter_map(|entry| Some((entry, entry.platform().as_ref()?)))
        .collect();

    // Prefer the variant that needs the fewest CPU features: none, then `v1`, `v2` and so on.
    let best = with_platform
        .iter()
        .filter(|(_, platform)| is_host_platform(platform.os(), platform.architecture()))
        .min_by_key(|(_, platform)| platform.variant());
    if let Some((entry, _)) = best {
        return Ok(entry);
    }
    if let Some(entry) = entries.iter().find(|entry| entry.platform().is_none()) {
        return Ok(entry);
    }

    let offered = with_platform
        .iter()
        .map(|(_, platform)| (platform.os(), platform.architecture()));
    Err(wrong_platform(offered))
}

pub(super) fn is_host_platform(os: &Os, architecture: &Arch) -> bool {
    *os == Os::Linux && *architecture == Arch::default()
}

/// Returns the error for an image that exists only for the `offered` platforms.
pub(super) fn wrong_platform<'a>(offered: impl Iterator<Item = (&'a Os, &'a Arch)>) -> Error {
    let offered: Vec<String> = offered
        .take(MAX_PLATFORMS_IN_ERROR)
        .map(|(os, arch)| printable(&format!("{os}/{arch}")))
        .collect();
    Error::WrongPlatform {
        offered: if offered.is_empty() {
            "no platform".into()
        } else {
            offered.join(", ")
        },
        needed: format!("linux/{}", Arch::default()),
    }
}

/// Reads a small JSON document, such as a manifest, up to the size limit. `what` names it in
/// errors.
pub(super) fn read_document(reader: impl Read, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    limits::MAX_DOCUMENT_BYTES
        .budget()
        .limit_reader(reader)
        .read_to_end(&mut bytes)
        .map_err(|error| Error::from_read(what, error))?;
    Ok(bytes)
}

/// Like [`read_document`], but fails unless the document has this digest.
pub(super) fn read_verified(reader: impl Read, digest: &Digest, what: &str) -> Result<Vec<u8>> {
    let bytes = read_document(reader, what)?;
    Digest::of(&bytes).verify(digest, what)?;
    Ok(bytes)
}

/// Parses a JSON document. `what` names it in errors.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::damaged(what, error))
}

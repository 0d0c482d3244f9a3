//! Finds this host's image among indexes and manifests, wherever they are kept.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use oci_spec::image::{Arch, Descriptor, ImageManifest, Os};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::error::{At, printable};
use crate::limits::{self, Limit};
use crate::{Error, Result};

const NESTING: Limit = Limit(8, "indexes within one another");

/// Content, known by its digest.
#[derive(Clone, Debug)]
pub(crate) struct Blob {
    pub digest: Digest,
    pub size: u64,
}

impl Blob {
    pub fn described(descriptor: &Descriptor) -> Result<Self> {
        Ok(Self {
            digest: Digest::parse(descriptor.digest().as_ref())?,
            size: descriptor.size(),
        })
    }
}

/// A registry or a layout. What it gives is not yet verified.
pub(super) trait Source: Sync {
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>>;

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.blob(digest)
    }
}

/// The directory of a stored image.
#[derive(Clone, Copy)]
pub(crate) struct Layout<'a>(pub &'a Path);

impl Layout<'_> {
    pub fn index(self) -> Result<Vec<u8>> {
        let path = self.0.join("index.json");
        fs::read(&path).at("read", &path)
    }

    /// Its configuration and its layers.
    pub fn read(self) -> Result<(Vec<u8>, Vec<Blob>)> {
        resolve(&self, self.index()?)
    }

    pub fn blob_path(self, digest: &Digest) -> PathBuf {
        self.0.join("blobs/sha256").join(digest.hex())
    }
}

impl Source for Layout<'_> {
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        let path = self.blob_path(digest);
        Ok(Box::new(File::open(&path).at("open", &path)?))
    }
}

/// An OCI index or a Docker manifest list. A manifest has no such field.
#[derive(Deserialize)]
pub(super) struct Index {
    pub manifests: Option<Vec<Descriptor>>,
}

/// The configuration and the layers that a manifest names, or an index names for this host.
pub(super) fn resolve(source: &dyn Source, mut document: Vec<u8>) -> Result<(Vec<u8>, Vec<Blob>)> {
    let mut depth = NESTING.budget();
    while let Some(entries) = parse::<Index>(&document, "the manifest")?.manifests {
        depth.spend(1)?;
        let blob = Blob::described(for_this_host(&entries)?)?;
        document = read_verified(source.manifest(&blob.digest)?, &blob.digest, "the manifest")?;
    }
    let manifest: ImageManifest = parse(&document, "the manifest")?;
    let config = Blob::described(manifest.config())?.digest;
    let config = read_verified(source.blob(&config)?, &config, "the configuration")?;
    Ok((
        config,
        manifest
            .layers()
            .iter()
            .map(Blob::described)
            .collect::<Result<_>>()?,
    ))
}

pub(super) fn for_this_host(entries: &[Descriptor]) -> Result<&Descriptor> {
    let platforms = || {
        entries
            .iter()
            .filter_map(|entry| Some((entry, entry.platform().as_ref()?)))
    };
    // The variant that asks least of the processor: none, then `v1`, `v2` and so on.
    let ours =
        platforms().filter(|(_, platform)| runs_here(platform.os(), platform.architecture()));
    let best = ours
        .min_by_key(|(_, platform)| platform.variant())
        .map(|(entry, _)| entry);
    best.or_else(|| entries.iter().find(|entry| entry.platform().is_none()))
        .ok_or_else(|| {
            wrong_platform(
                platforms().map(|(_, platform)| (platform.os(), platform.architecture())),
            )
        })
}

pub(super) fn runs_here(os: &Os, architecture: &Arch) -> bool {
    *os == Os::Linux && *architecture == Arch::default()
}

pub(super) fn wrong_platform<'a>(offered: impl Iterator<Item = (&'a Os, &'a Arch)>) -> Error {
    let offered: Vec<String> = offered
        .take(16)
        .map(|(os, arch)| printable(&format!("{os}/{arch}")))
        .collect();
    let offered = if offered.is_empty() {
        "no platform".into()
    } else {
        offered.join(", ")
    };
    Error::Unsupported(format!(
        "it is built for {offered}. Use an image for linux/{}",
        Arch::default()
    ))
}

pub(super) fn read_document(reader: impl Read, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    limits::DOCUMENT
        .budget()
        .guard(reader)
        .read_to_end(&mut bytes)
        .map_err(|error| Error::reading(what, error))?;
    Ok(bytes)
}

pub(super) fn read_verified(reader: impl Read, digest: &Digest, what: &str) -> Result<Vec<u8>> {
    let bytes = read_document(reader, what)?;
    Digest::of(&bytes).verify(digest, what)?;
    Ok(bytes)
}

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::damaged(what, error))
}

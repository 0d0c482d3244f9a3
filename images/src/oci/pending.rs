//! An image in the making: its layers are gathered in a work directory, verified, and streamed
//! into the EROFS.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use oci_spec::image::{Arch, ImageConfiguration, MediaType};
use serde_json::{Value, json};

use super::manifest::{self, Blob};
use crate::cache::{self, Work};
use crate::compression::{CHUNK, Compression, ReadAhead};
use crate::digest::{Digest, Hashing};
use crate::error::At;
use crate::index::{EROFS, Finished, ImageIndex};
use crate::limits::{self, Limit};
use crate::progress::Step;
use crate::rootfs::Builder;
use crate::{Error, ImageConfig, Progress, Result};

/// As in Docker.
const PARALLEL_LAYERS: usize = 3;

/// How often a layer's transfer is begun before a broken connection counts as failure.
const ATTEMPTS: usize = 3;

pub(crate) struct PendingImage<'a> {
    pub work: &'a Work,
    pub progress: &'a dyn Progress,
    shelf: ImageIndex<'a>,
    dir: PathBuf,
    incoming: AtomicUsize,
}

/// A checked OCI configuration.
pub(crate) struct Configuration {
    bytes: Vec<u8>,
    /// The digests of the uncompressed layers. Checking them makes the id stand for the content.
    diff_ids: Vec<Digest>,
    settings: ImageConfig,
}

impl Configuration {
    pub fn parse(bytes: Vec<u8>, layers: usize) -> Result<Self> {
        limits::LAYERS.check(layers)?;
        let parsed: ImageConfiguration = manifest::parse(&bytes, "the configuration")?;
        if !manifest::runs_here(parsed.os(), parsed.architecture()) {
            return Err(manifest::wrong_platform(
                [(parsed.os(), parsed.architecture())].into_iter(),
            ));
        }
        let diff_ids = parsed.rootfs().diff_ids();
        if diff_ids.len() != layers {
            let reason = format!(
                "it lists {} layers, and the manifest {layers}",
                diff_ids.len()
            );
            return Err(Error::damaged("the configuration", reason));
        }
        let run = parsed.config().clone().unwrap_or_default();
        let settings = ImageConfig {
            env: run.env().clone().unwrap_or_default(),
            user: run.user().clone().filter(|user| !user.is_empty()),
            entrypoint: run.entrypoint().clone().unwrap_or_default(),
            cmd: run.cmd().clone().unwrap_or_default(),
        };
        let diff_ids = diff_ids
            .iter()
            .map(|id| Digest::parse(id))
            .collect::<Result<_>>()?;
        Ok(Self {
            bytes,
            diff_ids,
            settings,
        })
    }
}

impl<'a> PendingImage<'a> {
    pub fn new(shelf: ImageIndex<'a>, work: &'a Work, progress: &'a dyn Progress) -> Result<Self> {
        let dir = work.path("image");
        cache::create_dirs(&dir.join("blobs/sha256"))?;
        Ok(Self {
            work,
            progress,
            shelf,
            dir,
            incoming: AtomicUsize::new(0),
        })
    }

    /// Copies a blob in, under the digest that it turns out to have.
    pub fn add_blob(&self, reader: impl Read, limit: Limit, what: &str) -> Result<Blob> {
        let path = self.work.path(&format!(
            "blob-{}",
            self.incoming.fetch_add(1, Ordering::Relaxed)
        ));
        let mut budget = limit.budget();
        let mut reader = Hashing::new(budget.guard(reader));
        let size = save(&mut reader, &path, what)?;
        let blob = Blob {
            digest: reader.finish(),
            size,
        };
        cache::publish(&path, &self.blob_path(&blob.digest))?;
        Ok(blob)
    }

    /// Makes the image that a manifest describes, fetching only the layers that no image has.
    pub(super) fn fetch(
        self,
        source: &dyn manifest::Source,
        config: Configuration,
        layers: &[Blob],
        what: &str,
    ) -> Result<Finished> {
        let id = Digest::of(&config.bytes);
        if self.shelf.get(&id).is_some() {
            return Ok(Finished { id, dir: None });
        }
        limits::PACKED.check(
            layers
                .iter()
                .fold(0, |sum: u64, layer| sum.saturating_add(layer.size)),
        )?;
        let mut missing = layers.to_vec();
        missing.sort_by(|a, b| (a.size, &a.digest).cmp(&(b.size, &b.digest)));
        missing.dedup_by(|a, b| a.digest == b.digest);
        missing.retain(|layer| {
            !self
                .shelf
                .link_blob(&layer.digest, &self.blob_path(&layer.digest))
        });

        let step = Step::begin(
            self.progress,
            what,
            Some(missing.iter().map(|layer| layer.size).sum()),
        );
        let queue = Mutex::new((missing, Ok(())));
        let lock = || {
            queue
                .lock()
                .unwrap_or_else(|poisoned| poisoned.into_inner())
        };
        thread::scope(|scope| {
            for _ in 0..PARALLEL_LAYERS {
                scope.spawn(|| {
                    let next = || lock().0.pop();
                    while let Some(layer) = next() {
                        if let Err(error) = self.fetch_layer(source, &layer, &step) {
                            *lock() = (Vec::new(), Err(error));
                        }
                    }
                });
            }
        });
        drop(step);
        std::mem::replace(&mut lock().1, Ok(()))?;
        // The sizes decide how far the layers may expand, so they must be true.
        for layer in layers {
            let path = self.blob_path(&layer.digest);
            if fs::metadata(&path).at("inspect", &path)?.len() != layer.size {
                let what = format!("layer {}", layer.digest.short());
                return Err(Error::damaged(
                    what,
                    "it is not the size that its manifest says",
                ));
            }
        }
        self.finish(config, layers)
    }

    fn fetch_layer(&self, source: &dyn manifest::Source, layer: &Blob, step: &Step) -> Result<()> {
        let what = format!("layer {}", layer.digest.short());
        let limit = Limit(layer.size, "bytes that its manifest gives for a layer");
        let attempt = || self.add_blob(step.track(source.blob(&layer.digest)?), limit, &what);
        let mut fetched = attempt();
        for _ in 1..ATTEMPTS {
            if let Err(Error::Network { .. }) = fetched {
                fetched = attempt();
            }
        }
        match fetched {
            Err(Error::OverLimit { .. }) => {
                Err(Error::damaged(what, "it is longer than its manifest says"))
            }
            fetched => fetched?.digest.verify(&layer.digest, what),
        }
    }

    /// Makes the image from layers that were added.
    pub(super) fn finish(self, config: Configuration, layers: &[Blob]) -> Result<Finished> {
        self.build(layers, &config.diff_ids)?;
        self.seal(config, layers)
    }

    /// Makes an image of one layer that was added, which has no configuration of its own.
    pub fn finish_plain(self, layer: Blob, settings: &ImageConfig) -> Result<Finished> {
        let layers = [layer];
        let diff_ids: Vec<String> = self
            .build(&layers, &[])?
            .iter()
            .map(Digest::to_string)
            .collect();
        let config = json!({
            "architecture": Arch::default(),
            "os": "linux",
            "config": {
                "Env": settings.env,
                "User": settings.user.as_deref().unwrap_or_default(),
                "Entrypoint": settings.entrypoint,
                "Cmd": settings.cmd,
            },
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        });
        self.seal(Configuration::parse(config.to_string().into(), 1)?, &layers)
    }

    /// Writes the EROFS, and returns each layer's uncompressed digest, having checked the `expected`.
    fn build(&self, layers: &[Blob], expected: &[Digest]) -> Result<Vec<Digest>> {
        let packed = layers.iter().map(|layer| layer.size).sum();
        let step = Step::begin(self.progress, "Building the root filesystem", Some(packed));
        let distinct: BTreeMap<_, _> = layers
            .iter()
            .map(|layer| (&layer.digest, layer.size))
            .collect();
        let mut unpacked = limits::expansion(distinct.values().sum()).budget();
        let mut builder = Builder::create(&self.dir.join(EROFS))?;
        let mut diff_ids = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let what = format!("layer {}", layer.digest.short());
            let (file, compression) = self.open_blob(&layer.digest)?;
            let decoder = compression
                .decode(step.track(file))
                .map_err(|error| Error::reading(&what, error))?;
            let diff_id = if compression == Compression::None {
                builder.add_layer(decoder, &what)?;
                layer.digest.clone()
            } else {
                thread::scope(|scope| {
                    let mut tar = Hashing::new(unpacked.guard(ReadAhead::spawn(scope, decoder)));
                    builder.add_layer(&mut tar, &what)?;
                    // The digest, and the compression's own checksum, cover the padding too.
                    io::copy(&mut tar, &mut io::sink())
                        .map_err(|error| Error::reading(&what, error))?;
                    Result::<_>::Ok(tar.finish())
                })?
            };
            if let Some(expected) = expected.get(index) {
                diff_id.verify(expected, format_args!("the content of {what}"))?;
            }
            diff_ids.push(diff_id);
        }
        builder.finish()?;
        Ok(diff_ids)
    }

    /// Adds what makes the directory an OCI layout.
    pub fn seal(self, config: Configuration, layers: &[Blob]) -> Result<Finished> {
        let describe = |kind: MediaType, blob: &Blob| json!({ "mediaType": kind, "digest": blob.digest.to_string(), "size": blob.size });
        let describe_layer = |layer: &Blob| {
            let kind = match self.open_blob(&layer.digest)?.1 {
                Compression::Gzip => MediaType::ImageLayerGzip,
                Compression::Zstd => MediaType::ImageLayerZstd,
                // OCI has no type for xz. Readers go by the first bytes, as we do.
                Compression::None | Compression::Xz => MediaType::ImageLayer,
            };
            Ok(describe(kind, layer))
        };
        let id = self.add_blob(
            config.bytes.as_slice(),
            limits::DOCUMENT,
            "the configuration",
        )?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MediaType::ImageManifest,
            "config": describe(MediaType::ImageConfig, &id),
            "layers": layers.iter().map(describe_layer).collect::<Result<Vec<Value>>>()?,
        });
        let manifest = self.add_blob(
            manifest.to_string().as_bytes(),
            limits::DOCUMENT,
            "the manifest",
        )?;
        let index = json!({ "schemaVersion": 2, "manifests": [describe(MediaType::ImageManifest, &manifest)] });
        for (name, document) in [
            ("index.json", index),
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ] {
            let path = self.dir.join(name);
            fs::write(&path, document.to_string()).at("write", &path)?;
        }
        Finished::seal(id.digest, self.dir, config.settings)
    }

    pub fn open_blob(&self, digest: &Digest) -> Result<(File, Compression)> {
        let path = self.blob_path(digest);
        let file = File::open(&path).at("open", &path)?;
        let compression = Compression::of_file(&file).at("read", &path)?;
        Ok((file, compression))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.dir.join("blobs/sha256").join(digest.hex())
    }
}

/// Copies `reader` to a new file. Unlike `io::copy`, it tells a damaged source from a full disk.
pub(super) fn save(reader: &mut impl Read, path: &Path, what: &str) -> Result<u64> {
    let mut file = File::create_new(path).at("create", path)?;
    let mut buffer = vec![0; CHUNK];
    let mut size = 0;
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(size),
            Ok(count) => {
                file.write_all(&buffer[..count]).at("write", path)?;
                size += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::reading(what, error)),
        }
    }
}

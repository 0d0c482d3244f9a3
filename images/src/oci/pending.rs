//! Assembles an image in a work directory: collects its layers, verifies them, and streams them
//! into the EROFS root filesystem.
//!
//! A blob is a file of the image (a layer, the configuration or the manifest), named by its SHA-256
//! digest. A layer's diff id is its digest after decompression. EROFS is the read-only filesystem
//! that the guest mounts. The finished image is not stored until the caller adds it to the
//! [`ImageIndex`].

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use oci_spec::image::{Arch, ImageConfiguration, MediaType};
use serde_json::{Value, json};
use tracing::{Span, debug, info, warn};

use super::manifest::{self, Blob, BlobSource};
use crate::cache::{self, WorkDir};
use crate::compression::{CHUNK_SIZE, Compression, ReadAhead};
use crate::digest::{Digest, HashingReader};
use crate::error::IoContext;
use crate::index::{EROFS_FILE, FinishedImage, ImageIndex};
use crate::limits::{self, Budget, Limit};
use crate::progress::ProgressStep;
use crate::rootfs::RootfsBuilder;
use crate::{Error, ImageConfig, Progress, Result};

/// How many layers are fetched at once. Docker uses the same number.
const MAX_PARALLEL_FETCHES: usize = 3;

/// How many times a layer's download is tried before a network error fails the pull.
const MAX_FETCH_ATTEMPTS: usize = 3;

/// An image that is being assembled, and is not in the index yet.
pub(crate) struct PendingImage<'a> {
    pub work: &'a WorkDir,
    pub progress: &'a dyn Progress,
    index: ImageIndex<'a>,
    /// The directory inside `work` that becomes the stored image.
    dir: PathBuf,
    /// Numbers the temporary files of blobs whose digest is not known yet.
    next_blob_number: AtomicUsize,
}

/// An OCI configuration that has been parsed and validated.
pub(crate) struct Configuration {
    bytes: Vec<u8>,
    /// The digests of the uncompressed layers. Once they are verified, the image's id
    /// identifies its content.
    diff_ids: Vec<Digest>,
    settings: ImageConfig,
}

impl Configuration {
    /// Parses the JSON in `bytes`. Fails unless the configuration is for the host's platform and
    /// lists `layer_count` layers, or if that count is over the limit.
    pub fn parse(bytes: Vec<u8>, layer_count: usize) -> Result<Self> {
        limits::MAX_LAYERS.check(layer_count)?;
        let parsed: ImageConfiguration = manifest::parse(&bytes, "the configuration")?;
        if !manifest::is_host_platform(parsed.os(), parsed.architecture()) {
            return Err(manifest::wrong_platform(
                [(parsed.os(), parsed.architecture())].into_iter(),
            ));
        }

        let diff_ids = parsed.rootfs().diff_ids();
        if diff_ids.len() != layer_count {
            let reason = format!(
                "it lists {} layers, and the manifest {layer_count}",
                diff_ids.len()
            );
            return Err(Error::damaged("the configuration", reason));
        }

        // Every field of the `config` object is optional.
        let defaults = parsed.config().clone().unwrap_or_default();
        let settings = ImageConfig {
            env: defaults.env().clone().unwrap_or_default(),
            user: defaults.user().clone().filter(|user| !user.is_empty()),
            entrypoint: defaults.entrypoint().clone().unwrap_or_default(),
            cmd: defaults.cmd().clone().unwrap_or_default(),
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
    /// Creates the image directory in `work`, or reuses it if it exists.
    pub fn new(
        index: ImageIndex<'a>,
        work: &'a WorkDir,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let dir = work.path("image");
        cache::create_dirs(&dir.join("blobs/sha256"))?;
        Ok(Self {
            work,
            progress,
            index,
            dir,
            next_blob_number: AtomicUsize::new(0),
        })
    }

    /// Copies `reader` into the image as a blob, and returns its digest and size. Fails if the
    /// content exceeds `limit`. `what` names the blob in errors.
    pub fn add_blob(&self, reader: impl Read, limit: Limit, what: &str) -> Result<Blob> {
        let number = self.next_blob_number.fetch_add(1, Ordering::Relaxed);
        let temporary = self.work.path(&format!("blob-{number}"));
        let mut budget = limit.budget();
        let mut reader = HashingReader::new(budget.limit_reader(reader));
        let size = copy_to_new_file(&mut reader, &temporary, what)?;

        let digest = reader.finish();
        cache::publish(&temporary, &self.blob_path(&digest))?;
        Ok(Blob { digest, size })
    }

    /// Collects and verifies `layers`, builds the root filesystem, and completes the image. Only
    /// the layers that no stored image has are fetched from `source`, while the user is shown
    /// `progress_label`. Does none of this if an image with the same id is already stored.
    pub(super) fn fetch_and_finish(
        self,
        source: &dyn BlobSource,
        config: Configuration,
        layers: &[Blob],
        progress_label: &str,
    ) -> Result<FinishedImage> {
        let id = Digest::of(&config.bytes);
        if self.index.get(&id).is_some() {
            return Ok(FinishedImage::already_stored(id));
        }
        let total_bytes = layers
            .iter()
            .map(|layer| layer.size)
            .fold(0, u64::saturating_add);
        limits::MAX_COMPRESSED_BYTES.check(total_bytes)?;

        let missing = self.link_stored_layers(layers);
        self.fetch_layers(source, missing, progress_label)?;

        // The limit on decompression is computed from the manifest's sizes, so they must be
        // correct.
        for layer in layers {
            let path = self.blob_path(&layer.digest);
            if fs::metadata(&path).context("inspect", &path)?.len() != layer.size {
                return Err(Error::damaged(
                    layer.label(),
                    "it is not the size that its manifest says",
                ));
            }
        }
        self.finish(config, layers)
    }

    /// Hard-links the layers that stored images already have. Returns the other layers, without
    /// duplicates, smallest first.
    fn link_stored_layers(&self, layers: &[Blob]) -> Vec<Blob> {
        let mut distinct = layers.to_vec();
        distinct.sort_by(|a, b| (a.size, &a.digest).cmp(&(b.size, &b.digest)));
        distinct.dedup_by(|a, b| a.digest == b.digest);

        let mut missing = Vec::new();
        for layer in distinct {
            if self
                .index
                .link_blob(&layer.digest, &self.blob_path(&layer.digest))
            {
                debug!(layer = layer.digest.short(), "layer cache hit");
            } else {
                debug!(
                    layer = layer.digest.short(),
                    bytes = layer.size,
                    "layer cache miss"
                );
                missing.push(layer);
            }
        }
        missing
    }

    /// Fetches `layers` on several threads, from the end of the list, and waits for the threads. No
    /// new fetch starts after a failure, and the last error is returned.
    fn fetch_layers(
        &self,
        source: &dyn BlobSource,
        layers: Vec<Blob>,
        progress_label: &str,
    ) -> Result<()> {
        let bytes = layers.iter().map(|layer| layer.size).sum();
        let step = ProgressStep::begin(self.progress, progress_label, Some(bytes));
        let queue = Mutex::new(FetchQueue {
            layers,
            error: None,
        });
        let lock_queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
        // A closure, so that the lock is released before the body of the loop runs.
        let next_layer = || lock_queue().layers.pop();

        let span = Span::current();
        thread::scope(|scope| {
            for _ in 0..MAX_PARALLEL_FETCHES {
                scope.spawn(|| {
                    let _entered = span.enter();
                    while let Some(layer) = next_layer() {
                        if let Err(error) = self.fetch_layer(source, &layer, &step) {
                            // Only the last error is returned, so each one is logged.
                            warn!(
                                layer = layer.digest.short(),
                                code = error.code(),
                                "cannot fetch a layer"
                            );
                            let mut queue = lock_queue();
                            queue.layers.clear();
                            queue.error = Some(error);
                        }
                    }
                });
            }
        });

        match lock_queue().error.take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Fetches one layer into the image and verifies its digest. After a network error, retries at
    /// once from the first byte, for up to [`MAX_FETCH_ATTEMPTS`] attempts in all.
    fn fetch_layer(
        &self,
        source: &dyn BlobSource,
        layer: &Blob,
        step: &ProgressStep,
    ) -> Result<()> {
        let what = layer.label();
        let limit = Limit::new(layer.size, "bytes that its manifest gives for a layer");
        let mut attempt = 1;
        loop {
            let started = Instant::now();
            let fetched = source
                .open_blob(&layer.digest)
                .and_then(|reader| self.add_blob(step.track(reader), limit, &what));
            let elapsed = started.elapsed();

            match fetched {
                Ok(blob) => {
                    blob.digest.verify(&layer.digest, what)?;
                    info!(
                        layer = layer.digest.short(),
                        bytes = blob.size,
                        attempt,
                        ?elapsed,
                        "fetched a layer"
                    );
                    return Ok(());
                }
                Err(Error::Network { source: error, .. }) if attempt < MAX_FETCH_ATTEMPTS => {
                    debug!(%error, layer = layer.digest.short(), attempt, ?elapsed, "a download failed; retrying");
                    attempt += 1;
                }
                Err(Error::OverLimit { .. }) => {
                    return Err(Error::damaged(what, "it is longer than its manifest says"));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Builds the root filesystem from `layers`, which have already been added as blobs, and
    /// completes the image. Fails if a layer does not have the diff id that `config` lists.
    pub(super) fn finish(self, config: Configuration, layers: &[Blob]) -> Result<FinishedImage> {
        self.build_rootfs(layers, &config.diff_ids)?;
        self.finalize(config, layers)
    }

    /// Completes the image from a plain tar of a root filesystem, which has already been added as
    /// the blob `layer`. Such a tar has no configuration, so one is generated from `settings`.
    pub fn finish_from_root_tar(
        self,
        layer: Blob,
        settings: &ImageConfig,
    ) -> Result<FinishedImage> {
        let layers = [layer];
        let diff_ids = self.build_rootfs(&layers, &[])?;
        let diff_ids: Vec<String> = diff_ids.iter().map(Digest::to_string).collect();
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
        self.finalize(Configuration::parse(config.to_string().into(), 1)?, &layers)
    }

    /// Writes the EROFS file, and returns each layer's diff id. Fails if one differs from its
    /// counterpart in `expected_diff_ids`, which may be empty.
    fn build_rootfs(&self, layers: &[Blob], expected_diff_ids: &[Digest]) -> Result<Vec<Digest>> {
        let started = Instant::now();
        let bytes = layers.iter().map(|layer| layer.size).sum();
        let step = ProgressStep::begin(self.progress, "Building the root filesystem", Some(bytes));

        // A layer that is listed several times raises the limit only once.
        let distinct: BTreeMap<_, _> = layers
            .iter()
            .map(|layer| (&layer.digest, layer.size))
            .collect();
        let mut decompressed = limits::max_decompressed_size(distinct.values().sum()).budget();

        let mut builder = RootfsBuilder::create(&self.dir.join(EROFS_FILE))?;
        let mut diff_ids = Vec::new();
        for (position, layer) in layers.iter().enumerate() {
            let what = layer.label();
            let (file, compression) = self.open_blob(&layer.digest)?;
            let decoder = compression
                .decode(step.track(file))
                .map_err(|error| Error::from_read(&what, error))?;
            let diff_id = if compression == Compression::None {
                builder.add_layer(decoder, &what)?;
                layer.digest.clone()
            } else {
                apply_and_hash(&mut builder, decoder, &mut decompressed, &what)?
            };

            if let Some(expected) = expected_diff_ids.get(position) {
                diff_id.verify(expected, format_args!("the content of {what}"))?;
            }
            diff_ids.push(diff_id);
        }
        builder.finish()?;

        info!(layers = layers.len(), bytes, elapsed = ?started.elapsed(), "built the root filesystem");
        Ok(diff_ids)
    }

    /// Writes the configuration, the manifest and `index.json`, which make the image directory a
    /// standard OCI layout. Then adds belljar's summary, and syncs the directory to disk. The
    /// layers and the EROFS file must be there already.
    pub fn finalize(self, config: Configuration, layers: &[Blob]) -> Result<FinishedImage> {
        let limit = limits::MAX_DOCUMENT_BYTES;
        let config_blob = self.add_blob(config.bytes.as_slice(), limit, "the configuration")?;

        let mut layer_descriptors = Vec::new();
        for layer in layers {
            let (_, compression) = self.open_blob(&layer.digest)?;
            let media_type = match compression {
                Compression::Gzip => MediaType::ImageLayerGzip,
                Compression::Zstd => MediaType::ImageLayerZstd,
                // OCI has no media type for xz. Other tools detect it from the first bytes, as we
                // do.
                Compression::None | Compression::Xz => MediaType::ImageLayer,
            };
            layer_descriptors.push(descriptor(media_type, layer));
        }
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MediaType::ImageManifest,
            "config": descriptor(MediaType::ImageConfig, &config_blob),
            "layers": layer_descriptors,
        });
        let manifest_blob =
            self.add_blob(manifest.to_string().as_bytes(), limit, "the manifest")?;

        let index = json!({
            "schemaVersion": 2,
            "manifests": [descriptor(MediaType::ImageManifest, &manifest_blob)],
        });
        for (name, document) in [
            ("index.json", index),
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ] {
            let path = self.dir.join(name);
            fs::write(&path, document.to_string()).context("write", &path)?;
        }
        FinishedImage::finalize(config_blob.digest, self.dir, config.settings)
    }

    /// Opens a blob that was added, and detects its compression.
    pub fn open_blob(&self, digest: &Digest) -> Result<(File, Compression)> {
        let path = self.blob_path(digest);
        let file = File::open(&path).context("open", &path)?;
        let compression = Compression::detect_file(&file).context("read", &path)?;
        Ok((file, compression))
    }

    /// Returns the path of `name` in the image directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.dir.join("blobs/sha256").join(digest.hex())
    }
}

/// The state that the threads of [`PendingImage::fetch_layers`] share.
struct FetchQueue {
    /// The layers that no thread has started to fetch.
    layers: Vec<Blob>,
    /// The most recent failure.
    error: Option<Error>,
}

/// Applies the layer that `decoder` decompresses, and returns its diff id. The decoder runs on
/// another thread, and its output is spent from `budget`.
fn apply_and_hash(
    builder: &mut RootfsBuilder,
    decoder: impl Read + Send,
    budget: &mut Budget,
    what: &str,
) -> Result<Digest> {
    thread::scope(|scope| {
        let mut tar = HashingReader::new(budget.limit_reader(ReadAhead::spawn(scope, decoder)));
        builder.add_layer(&mut tar, what)?;
        // Read the padding after the tar's end marker too. The diff id and the compression format's
        // own checksum both cover it.
        io::copy(&mut tar, &mut io::sink()).map_err(|error| Error::from_read(what, error))?;
        Ok(tar.finish())
    })
}

/// Returns the OCI descriptor of `blob`.
fn descriptor(media_type: MediaType, blob: &Blob) -> Value {
    json!({ "mediaType": media_type, "digest": blob.digest.to_string(), "size": blob.size })
}

/// Copies `reader`, which errors call `what`, to a new file, and returns the size.
///
/// Unlike `io::copy`, this distinguishes a damaged source from a full disk.
pub(super) fn copy_to_new_file(reader: &mut impl Read, path: &Path, what: &str) -> Result<u64> {
    let mut file = File::create_new(path).context("create", path)?;
    let mut buffer = vec![0; CHUNK_SIZE];
    let mut size = 0;
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(size),
            Ok(count) => {
                file.write_all(&buffer[..count]).context("write", path)?;
                size += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::from_read(what, error)),
        }
    }
}

//! Builds an image step by step, as a stage of a Dockerfile does.
//!
//! A step is one instruction, such as `RUN` or `COPY`, and its layer is a tar of the files that it
//! changed. Each step's layer is cached in `steps/KEY/DIGEST`. A step has two possible keys:
//!
//! - The *general* key covers the step's description and the layers below it.
//! - The *narrow* key also covers the policy rules that the step ran under. It is used when the
//!   rules may have affected the result, for example because they blocked a download.
//!
//! The root filesystem is not written until a step needs it. After that, each step appends to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Instant;

use oci_spec::image::Arch;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tracing::{debug, info, warn};

use crate::cache::{self, Cache, WorkDir};
use crate::compression::CHUNK_SIZE;
use crate::digest::{Digest, HashingReader};
use crate::error::IoContext;
use crate::index::{EROFS_FILE, FinishedImage, ImageIndex};
use crate::oci::manifest::{self, Blob, Layout};
use crate::oci::{Configuration, PendingImage};
use crate::progress::ProgressStep;
use crate::rootfs::RootfsBuilder;
use crate::{Error, Files, Image, ImageConfig, NoProgress, Progress, Result, limits};

/// The directory in the cache that holds the steps' layers.
pub(crate) const STEPS_DIR: &str = "steps";
/// Part of every step's key. Increase it when layers cached by an older belljar would be wrong.
const FORMAT_VERSION: u32 = 1;
/// The size of a tar that has only its end marker.
const EMPTY_TAR_BYTES: u64 = 1024;
/// The file in a [`StepLock`]'s work directory that receives the new layer.
const NEW_LAYER_FILE: &str = "layer.tar";

/// The `config` object of an OCI configuration, with Docker's additions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Settings {
    /// `NAME=VALUE` pairs.
    pub env: Vec<String>,
    /// `USER[:GROUP]`. Empty means root.
    pub user: String,
    /// The directory that commands start in. Empty means `/`.
    pub working_dir: String,
    /// The arguments that are put before every command.
    pub entrypoint: Vec<String>,
    /// The command to run when none is given.
    pub cmd: Vec<String>,
    /// The command that runs the shell form of a Dockerfile instruction.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// Instructions for builds that start from this image.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
    /// The values of labels, by name.
    pub labels: BTreeMap<String, String>,
    /// The keys are `PORT/PROTOCOL`, and the values are empty.
    pub exposed_ports: BTreeMap<String, Map<String, Value>>,
    /// The fields that belljar only records, such as `Healthcheck`.
    #[serde(flatten)]
    pub other_fields: Map<String, Value>,
}

/// An image that is being built.
pub struct Stage {
    /// The image's defaults for running commands.
    pub settings: Settings,
    /// What a `MAINTAINER` has set.
    pub author: Option<String>,
    cache: Cache,
    layers: Vec<Blob>,
    /// The digest of each layer when it is uncompressed.
    diff_ids: Vec<String>,
    /// The `history` entries of the OCI configuration.
    history: Vec<Value>,
    /// How many layers have a history entry.
    layers_in_history: usize,
    /// The root filesystem, and how many layers have been applied to it.
    rootfs: Option<(RootfsBuilder, usize)>,
    /// Whether any step so far is cached under its narrow key.
    is_narrow: bool,
    /// Whether any step so far may be incomplete, and so was not cached.
    is_provisional: bool,
    work: WorkDir,
}

/// An exclusive lock on building one step's layer. Dropping it leaves the cache unchanged.
pub struct StepLock {
    work: WorkDir,
    /// The cache entry that every build may use.
    general_entry: PathBuf,
    /// The cache entry that only builds with the same policy rules may use.
    narrow_entry: PathBuf,
    started: Instant,
    /// Whether the layer goes to `narrow_entry` instead of `general_entry`.
    is_narrow: bool,
    /// Whether the layer goes to neither entry.
    is_provisional: bool,
}

impl StepLock {
    /// Makes [`Stage::commit`] use the layer for this build alone, because it may be incomplete.
    pub fn mark_provisional(&mut self) {
        self.is_provisional = true;
    }

    /// Makes [`Stage::commit`] cache the layer only for builds with the same policy rules, because
    /// other rules might have produced a different layer.
    pub fn mark_rule_dependent(&mut self) {
        self.is_narrow = true;
    }

    /// Creates the empty file that the caller writes the layer's uncompressed tar to. Fails on a
    /// second call.
    pub fn file(&self) -> Result<File> {
        let path = self.work.path(NEW_LAYER_FILE);
        File::create_new(&path).context("create", &path)
    }

    /// Returns the path of `name` in a directory that is deleted when the step ends.
    pub fn scratch_path(&self, name: &str) -> PathBuf {
        self.work.path(name)
    }
}

impl Stage {
    /// Starts a stage in a new work directory, with the layers of `base` if it is given.
    pub(crate) fn new(cache: &Cache, base: Option<&Image>) -> Result<Self> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .context("name a directory in", &cache.path("tmp"))?;
        let key = format!("stage-{}", Digest::of(random).short());
        let mut stage = Self {
            settings: Settings::default(),
            author: None,
            cache: cache.clone(),
            layers: Vec::new(),
            diff_ids: Vec::new(),
            history: Vec::new(),
            layers_in_history: 0,
            rootfs: None,
            is_narrow: false,
            is_provisional: false,
            work: cache.lock_work_dir(&key, &NoProgress)?,
        };
        if let Some(base) = base {
            stage.start_from(Layout(base.layout()))?;
        }
        Ok(stage)
    }

    /// Takes over the settings, layers and history of the base image. The layers are hard-linked. A
    /// history that does not match the number of layers is replaced with blank entries.
    fn start_from(&mut self, base: Layout) -> Result<()> {
        let (config, layers) = base.read()?;
        let mut config: Value = manifest::parse(&config, "the configuration")?;
        if let Value::Object(mut settings) = config["config"].take() {
            // Go writes an empty list as null.
            settings.retain(|_, value| !value.is_null());
            self.settings = serde_json::from_value(settings.into())
                .map_err(|error| Error::damaged("the configuration", error))?;
        }

        let diff_ids = config["rootfs"]["diff_ids"]
            .as_array()
            .into_iter()
            .flatten();
        for (layer, diff_id) in layers.into_iter().zip(diff_ids) {
            let path = base.blob_path(&layer.digest);
            self.add_layer(&path, layer, diff_id.as_str().unwrap_or_default().into())?;
        }

        // Other tools pair each non-empty history entry with a layer, so the counts must match.
        self.layers_in_history = self.layers.len();
        let history = config["history"].as_array().cloned().unwrap_or_default();
        let non_empty = history.iter().filter(|entry| entry["empty_layer"] != true);
        self.history = if non_empty.count() == self.layers_in_history {
            history
        } else {
            vec![json!({}); self.layers_in_history]
        };
        Ok(())
    }

    /// Returns a new stage that starts with this stage's layers, settings and history.
    pub fn fork(&self) -> Result<Self> {
        let mut fork = Self::new(&self.cache, None)?;
        let pending = self.pending_image(&NoProgress)?;
        for (layer, diff_id) in self.layers.iter().zip(&self.diff_ids) {
            fork.add_layer(
                &pending.blob_path(&layer.digest),
                layer.clone(),
                diff_id.clone(),
            )?;
        }
        fork.settings = self.settings.clone();
        fork.author = self.author.clone();
        fork.is_narrow = self.is_narrow;
        fork.is_provisional = self.is_provisional;
        fork.history = self.history.clone();
        fork.layers_in_history = self.layers_in_history;
        Ok(fork)
    }

    /// Returns a digest that identifies the content of all the stage's layers.
    pub fn content_id(&self) -> String {
        Digest::of(self.diff_ids.join(" ")).to_string()
    }

    /// Returns whether any step's layer is valid only for the policy rules that it was built under.
    pub fn depends_on_rules(&self) -> bool {
        self.is_narrow
    }

    /// Returns whether any step's layer is [provisional](StepLock::mark_provisional).
    pub fn is_provisional(&self) -> bool {
        self.is_provisional
    }

    /// Starts a step, and waits while another process builds the same step. If `reuse` is set and
    /// the step is cached, adds its layer and returns `None`. Otherwise returns a lock: the caller
    /// writes the layer to [`StepLock::file`], and passes the lock to [`commit`](Self::commit).
    ///
    /// `description` must include every input of the step except the layers below it. `rules`
    /// describes the policy, and matters only for a step that is [marked as depending on
    /// it](StepLock::mark_rule_dependent).
    pub fn begin(
        &mut self,
        description: &str,
        rules: &str,
        reuse: bool,
        progress: &dyn Progress,
    ) -> Result<Option<StepLock>> {
        // Only the key is logged, because the description holds a command and its environment.
        let key = Digest::of(format!(
            "{FORMAT_VERSION} {} {description}",
            self.content_id()
        ));
        let narrow_key = Digest::of(format!("{key} {rules}"));
        let general_entry = self.cache.path(STEPS_DIR).join(key.hex());
        let narrow_entry = self.cache.path(STEPS_DIR).join(narrow_key.hex());
        let work = self
            .cache
            .lock_work_dir(&format!("step-{}", key.hex()), progress)?;

        if reuse {
            for (entry, is_narrow) in [(&narrow_entry, true), (&general_entry, false)] {
                match self.add_cached_step(entry) {
                    Ok(true) => {
                        debug!(key = key.short(), is_narrow, "step cache hit");
                        self.is_narrow |= is_narrow;
                        return Ok(None);
                    }
                    Ok(false) => {}
                    // The entry is damaged or is being pruned, so the step is built again.
                    Err(error) => warn!(?error, ?entry, "cannot use a cached step"),
                }
            }
        }

        debug!(key = key.short(), reuse, "step cache miss");
        Ok(Some(StepLock {
            work,
            general_entry,
            narrow_entry,
            started: Instant::now(),
            is_narrow: false,
            is_provisional: false,
        }))
    }

    /// Adds the layer that was written to [`StepLock::file`], applies it to the root filesystem,
    /// and caches it in place of any older layer for this step, unless it is provisional. An
    /// invalid layer is an error and is not cached. The stage must not be used after an error.
    pub fn commit(&mut self, lock: StepLock, progress: &dyn Progress) -> Result<()> {
        self.is_narrow |= lock.is_narrow;
        let tar = lock.work.path(NEW_LAYER_FILE);
        let layer = hash_file(&tar)?;
        let bytes = layer.size;
        let new_entry = lock.work.path("entry");
        let layer_path = new_entry.join(layer.digest.hex());
        cache::publish(&tar, &layer_path)?;

        // Applying the layer to the root filesystem validates it.
        self.add_step_layer(&layer_path, layer)?;
        self.update_rootfs(progress)?;

        if lock.is_provisional {
            self.is_provisional = true;
            info!(bytes, elapsed = ?lock.started.elapsed(), "built a step that is not cached");
            return Ok(());
        }
        cache::sync_tree(&new_entry)?;
        let entry = if lock.is_narrow {
            &lock.narrow_entry
        } else {
            &lock.general_entry
        };
        // An old narrow entry is always removed, because lookups prefer it to the general one.
        move_old_entry(&lock.narrow_entry, &lock.work.path("replaced-narrow"));
        move_old_entry(entry, &lock.work.path("replaced"));
        cache::publish(&new_entry, entry)?;
        info!(?entry, bytes, elapsed = ?lock.started.elapsed(), "built and cached a step");
        Ok(())
    }

    /// Adds an entry with the text `created_by` to the image's history for each layer since the
    /// last call. If no layer was added, adds one entry that is marked as having no layer.
    pub fn record(&mut self, created_by: &str) {
        let added = self.layers.len() - self.layers_in_history;
        let entry = json!({ "created_by": created_by, "empty_layer": added == 0 });
        self.history.extend(vec![entry; added.max(1)]);
        self.layers_in_history = self.layers.len();
    }

    /// Returns the stage's current files. First applies any new layers to the root filesystem,
    /// which on the first call means reading the whole base image.
    pub fn files(&mut self, progress: &dyn Progress) -> Result<&dyn Files> {
        Ok(self.update_rootfs(progress)?)
    }

    /// Brings the root filesystem up to date, and returns it as an image that can be booted until
    /// the stage next changes. The image is not stored, and its `id` is the
    /// [`content_id`](Self::content_id).
    pub fn bootable_image(&mut self, progress: &dyn Progress) -> Result<Image> {
        self.update_rootfs(progress)?.finish()?;
        let settings = self.settings.clone();
        Ok(Image {
            id: self.content_id(),
            erofs: self.pending_image(progress)?.path(EROFS_FILE),
            config: ImageConfig {
                env: settings.env,
                user: Some(settings.user).filter(|user| !user.is_empty()),
                entrypoint: settings.entrypoint,
                cmd: settings.cmd,
            },
        })
    }

    /// Returns the id that the image would get if it were stored now.
    pub fn id(&self) -> String {
        Digest::of(self.configuration()).to_string()
    }

    /// Completes the root filesystem, unless an identical image is already stored, and stores the
    /// image under `name`. A later lookup of `name` must give the same `fingerprint`. The stage
    /// must not be used afterwards.
    pub(crate) fn finish(
        &mut self,
        name: &str,
        fingerprint: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Image> {
        let started = Instant::now();
        let config = self.configuration();
        let id = Digest::of(&config);
        let finished = if ImageIndex(&self.cache).get(&id).is_some() {
            FinishedImage::already_stored(id)
        } else {
            let config = Configuration::parse(config.into(), self.layers.len())?;
            self.update_rootfs(progress)?.finish()?;
            self.pending_image(progress)?
                .finalize(config, &self.layers)?
        };

        let image = ImageIndex(&self.cache).insert(&self.work, &finished, name, fingerprint)?;
        info!(image = name, id = image.id, elapsed = ?started.elapsed(), "stored a built image");
        Ok(image)
    }

    /// Returns the OCI configuration as JSON. It has no timestamp, so that a build from cached
    /// steps gives the same image id.
    fn configuration(&self) -> String {
        let rootfs = json!({ "type": "layers", "diff_ids": self.diff_ids });
        let mut configuration = json!({
            "architecture": Arch::default(),
            "os": "linux",
            "config": self.settings,
            "rootfs": rootfs,
            "history": self.history,
        });
        if let Some(author) = &self.author {
            configuration["author"] = author.as_str().into();
        }
        configuration.to_string()
    }

    /// Adds the layer in the cache entry `entry`. Returns false if the entry has no layer.
    fn add_cached_step(&mut self, entry: &Path) -> Result<bool> {
        let Some(path) = cache::list_dir(entry)?.pop() else {
            return Ok(false);
        };
        let Some(digest) = Digest::from_file_name(&path) else {
            return Err(Error::damaged(
                "a cached step",
                "its file name is not a digest",
            ));
        };
        let size = fs::metadata(&path).context("inspect", &path)?.len();
        self.add_step_layer(&path, Blob { digest, size })?;
        Ok(true)
    }

    /// Adds a step's layer, which is an uncompressed tar, unless the layer is empty.
    fn add_step_layer(&mut self, path: &Path, layer: Blob) -> Result<()> {
        if layer.size == EMPTY_TAR_BYTES {
            return Ok(());
        }
        let diff_id = layer.digest.to_string();
        self.add_layer(path, layer, diff_id)
    }

    /// Adds a layer by hard-linking it into the work directory. The link keeps the layer even if
    /// another process removes it from the cache.
    fn add_layer(&mut self, path: &Path, layer: Blob, diff_id: String) -> Result<()> {
        limits::MAX_LAYERS.check(self.layers.len() + 1)?;
        let link = self.pending_image(&NoProgress)?.blob_path(&layer.digest);
        if !link.exists() {
            fs::hard_link(path, &link).context("link to", path)?;
        }
        self.layers.push(layer);
        self.diff_ids.push(diff_id);
        Ok(())
    }

    /// Applies the layers that the root filesystem does not have yet, creating it if necessary.
    fn update_rootfs(&mut self, progress: &dyn Progress) -> Result<&RootfsBuilder> {
        let pending = PendingImage::new(ImageIndex(&self.cache), &self.work, progress)?;
        let (mut rootfs, applied) = match self.rootfs.take() {
            Some(existing) => existing,
            None => (RootfsBuilder::create(&pending.path(EROFS_FILE))?, 0),
        };

        let new_layers = &self.layers[applied..];
        let bytes = new_layers.iter().map(|layer| layer.size).sum();
        // Only the first update, which applies the base image, is shown to the user.
        let progress = if applied == 0 && bytes > 0 {
            progress
        } else {
            &NoProgress
        };
        let step = ProgressStep::begin(progress, "Building the root filesystem", Some(bytes));
        for layer in new_layers {
            let started = Instant::now();
            let what = layer.label();
            let (file, compression) = pending.open_blob(&layer.digest)?;
            let tar = compression
                .decode(step.track(file))
                .map_err(|error| Error::from_read(&what, error))?;
            rootfs.add_layer(tar, &what)?;
            debug!(layer = layer.digest.short(), elapsed = ?started.elapsed(), "applied a layer");
        }

        let (rootfs, _) = self.rootfs.insert((rootfs, self.layers.len()));
        Ok(rootfs)
    }

    /// Returns a handle to the image directory inside the stage's work directory, and creates that
    /// directory if it is missing.
    fn pending_image<'a>(&'a self, progress: &'a dyn Progress) -> Result<PendingImage<'a>> {
        PendingImage::new(ImageIndex(&self.cache), &self.work, progress)
    }
}

/// Returns the digest and size of the file at `path`.
fn hash_file(path: &Path) -> Result<Blob> {
    let mut hasher = HashingReader::new(File::open(path).context("open", path)?);
    let mut buffered = BufReader::with_capacity(CHUNK_SIZE, &mut hasher);
    let size = io::copy(&mut buffered, &mut io::sink()).context("read", path)?;
    Ok(Blob {
        digest: hasher.finish(),
        size,
    })
}

/// Moves a step's cache entry to `to`, if the entry exists. It usually does not. `to` is in a work
/// directory, which deletes it later. A failure is only logged.
fn move_old_entry(entry: &Path, to: &Path) {
    if let Err(error) = fs::rename(entry, to)
        && error.kind() != ErrorKind::NotFound
    {
        warn!(%error, ?entry, "cannot remove an old cached step");
    }
}

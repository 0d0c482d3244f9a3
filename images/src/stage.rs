//! An image that grows by one step after another.
//!
//! Each step's layer is cached in `steps/KEY/DIGEST`, where the key covers the step's description
//! and the content beneath it. The root filesystem is written only once a step needs it, and from
//! then on each step appends to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use oci_spec::image::Arch;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::cache::{self, Cache, Work};
use crate::compression::CHUNK;
use crate::digest::{Digest, Hashing};
use crate::error::At;
use crate::index::{EROFS, Finished, ImageIndex};
use crate::oci::manifest::{self, Blob, Layout};
use crate::oci::{Configuration, PendingImage};
use crate::progress::Step;
use crate::{Error, Files, Image, ImageConfig, Progress, Result, Silent, limits, rootfs};

/// The cache's folder of layers.
pub(crate) const STEPS: &str = "steps";
/// Goes up when an older belljar's layers would be wrong for this one.
const FORMAT: u32 = 1;
/// The size of a tar that has only its end marker.
const EMPTY_TAR: u64 = 1024;
const NEW_LAYER: &str = "layer.tar";

/// The `config` of an OCI configuration, with Docker's additions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Settings {
    /// `NAME=VALUE` pairs.
    pub env: Vec<String>,
    /// `USER[:GROUP]`. Empty is root.
    pub user: String,
    /// Where commands start. Empty is `/`.
    pub working_dir: String,
    /// What goes before every command.
    pub entrypoint: Vec<String>,
    /// The command to run when none is given.
    pub cmd: Vec<String>,
    /// What runs the shell form of an instruction.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// Instructions for builds that start from this image.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
    /// Free text, by name.
    pub labels: BTreeMap<String, String>,
    /// By `PORT/PROTOCOL`. The values are empty.
    pub exposed_ports: BTreeMap<String, Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// An image that is being built.
pub struct Stage {
    /// What the image will say about running commands.
    pub settings: Settings,
    cache: Cache,
    layers: Vec<Blob>,
    diff_ids: Vec<String>,
    history: Vec<Value>,
    /// How many layers the history accounts for.
    recorded: usize,
    /// The root filesystem, and how many layers are in it.
    root: Option<(rootfs::Builder, usize)>,
    is_narrow: bool,
    work: Work,
}

/// The sole right to make one step's layer. Dropping it leaves the cache as it was.
pub struct Claim {
    work: Work,
    /// Where the layer is cached for every build, and for those under the same rules alone.
    entries: [PathBuf; 2],
    is_narrow: bool,
}

impl Claim {
    /// Keeps the layer from builds under other rules, which might have given another.
    pub fn narrow(&mut self) {
        self.is_narrow = true;
    }

    /// The empty file to write the layer's uncompressed tar to.
    pub fn file(&self) -> Result<File> {
        let path = self.work.path(NEW_LAYER);
        File::create_new(&path).at("create", &path)
    }
}

impl Stage {
    pub(crate) fn new(cache: &Cache, base: Option<&Image>) -> Result<Self> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .at("name a directory in", &cache.path("tmp"))?;
        let key = format!("stage-{}", Digest::of(random).short());
        let mut stage = Self {
            settings: Settings::default(),
            cache: cache.clone(),
            layers: Vec::new(),
            diff_ids: Vec::new(),
            history: Vec::new(),
            recorded: 0,
            root: None,
            is_narrow: false,
            work: cache.work(&key, &Silent)?,
        };
        if let Some(base) = base {
            stage.start_from(Layout(base.layout()))?;
        }
        Ok(stage)
    }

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
            self.push(&path, layer, diff_id.as_str().unwrap_or_default().into())?;
        }
        // Readers pair the entries that are not empty with the layers.
        self.recorded = self.layers.len();
        let history = config["history"].as_array().cloned().unwrap_or_default();
        let filled = history.iter().filter(|entry| entry["empty_layer"] != true);
        self.history = match filled.count() == self.recorded {
            true => history,
            false => vec![json!({}); self.recorded],
        };
        Ok(())
    }

    /// A stage that starts where this one is.
    pub fn fork(&self) -> Result<Self> {
        let mut fork = Self::new(&self.cache, None)?;
        let draft = self.draft(&Silent)?;
        for (layer, diff_id) in self.layers.iter().zip(&self.diff_ids) {
            fork.push(
                &draft.blob_path(&layer.digest),
                layer.clone(),
                diff_id.clone(),
            )?;
        }
        (fork.settings, fork.is_narrow) = (self.settings.clone(), self.is_narrow);
        (fork.history, fork.recorded) = (self.history.clone(), self.recorded);
        Ok(fork)
    }

    /// A digest that stands for all of its files.
    pub fn content_id(&self) -> String {
        Digest::of(self.diff_ids.join(" ")).to_string()
    }

    /// Whether any of its steps holds only under that step's rules.
    pub fn is_narrow(&self) -> bool {
        self.is_narrow
    }

    /// Takes a step from the cache if `reuse` allows that, or else returns the right to make it.
    ///
    /// `description` has to hold all that decides the step's result, but for the files beneath.
    /// `rules` count only for a step that was [narrowed](Claim::narrow). While another process makes the same step, this waits.
    pub fn begin(
        &mut self,
        description: &str,
        rules: &str,
        reuse: bool,
        progress: &dyn Progress,
    ) -> Result<Option<Claim>> {
        let key = Digest::of(format!("{FORMAT} {} {description}", self.content_id()));
        let work = self.cache.work(&format!("step-{}", key.hex()), progress)?;
        let narrow = Digest::of(format!("{key} {rules}"));
        let entries = [key, narrow].map(|key| self.cache.path(STEPS).join(key.hex()));
        // An entry that is damaged, or is being pruned, is made again.
        for is_narrow in [true, false] {
            if reuse && self.push_entry(&entries[usize::from(is_narrow)]).is_some() {
                self.is_narrow |= is_narrow;
                return Ok(None);
            }
        }
        Ok(Some(Claim {
            work,
            entries,
            is_narrow: false,
        }))
    }

    /// Adds the layer that was written to [`Claim::file`], and caches it if it proves sound.
    pub fn commit(&mut self, claim: Claim, progress: &dyn Progress) -> Result<()> {
        let Claim {
            work,
            entries,
            is_narrow,
        } = claim;
        self.is_narrow |= is_narrow;
        let (written, made) = (work.path(NEW_LAYER), work.path("entry"));
        let mut tar = Hashing::new(File::open(&written).at("open", &written)?);
        let size = io::copy(
            &mut BufReader::with_capacity(CHUNK, &mut tar),
            &mut io::sink(),
        )
        .at("read", &written)?;
        let digest = tar.finish();
        let path = made.join(digest.hex());
        cache::publish(&written, &path)?;
        self.push_step(&path, Blob { digest, size })?;
        self.root(progress)?;

        cache::flush(&made)?;
        let [general, narrow] = &entries;
        let entry = if is_narrow { narrow } else { general };
        // There is seldom one to replace.
        let _ = fs::rename(narrow, work.path("replaced-narrow"));
        let _ = fs::rename(entry, work.path("replaced"));
        cache::publish(&made, entry)
    }

    /// Notes in the image's history what made the last change.
    pub fn record(&mut self, created_by: &str) {
        let added = self.layers.len() - self.recorded;
        let entry = json!({ "created_by": created_by, "empty_layer": added == 0 });
        self.history.extend(vec![entry; added.max(1)]);
        self.recorded = self.layers.len();
    }

    /// Its files so far.
    pub fn files(&mut self, progress: &dyn Progress) -> Result<&dyn Files> {
        Ok(self.root(progress)?)
    }

    /// The image so far, which can be booted until the stage next changes.
    pub fn bootable(&mut self, progress: &dyn Progress) -> Result<Image> {
        self.root(progress)?.finish()?;
        let settings = self.settings.clone();
        Ok(Image {
            id: self.content_id(),
            erofs: self.draft(progress)?.path(EROFS),
            config: ImageConfig {
                env: settings.env,
                user: Some(settings.user).filter(|user| !user.is_empty()),
                entrypoint: settings.entrypoint,
                cmd: settings.cmd,
            },
        })
    }

    /// The id that the image would get.
    pub fn id(&self) -> String {
        Digest::of(self.configuration()).to_string()
    }

    /// Stores the image, after which the stage has no further use.
    pub(crate) fn finish(
        &mut self,
        name: &str,
        stamp: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Image> {
        let config = self.configuration();
        let id = Digest::of(&config);
        let finished = if ImageIndex(&self.cache).get(&id).is_some() {
            Finished { id, dir: None }
        } else {
            let config = Configuration::parse(config.into(), self.layers.len())?;
            self.root(progress)?.finish()?;
            self.draft(progress)?.seal(config, &self.layers)?
        };
        ImageIndex(&self.cache).put(&self.work, &finished, name, stamp)
    }

    /// It holds no time, so that a build from cached steps gives the same id.
    fn configuration(&self) -> String {
        let rootfs = json!({ "type": "layers", "diff_ids": self.diff_ids });
        json!({
            "architecture": Arch::default(),
            "os": "linux",
            "config": self.settings,
            "rootfs": rootfs,
            "history": self.history,
        })
        .to_string()
    }

    fn push_entry(&mut self, entry: &Path) -> Option<()> {
        let path = cache::list(entry).ok()?.pop()?;
        let digest = Digest::parse(&format!("sha256:{}", path.file_name()?.to_str()?)).ok()?;
        let size = fs::metadata(&path).ok()?.len();
        self.push_step(&path, Blob { digest, size }).ok()
    }

    fn push_step(&mut self, path: &Path, layer: Blob) -> Result<()> {
        if layer.size == EMPTY_TAR {
            return Ok(());
        }
        let diff_id = layer.digest.to_string();
        self.push(path, layer, diff_id)
    }

    /// The link keeps the layer, whatever is removed from the cache meanwhile.
    fn push(&mut self, path: &Path, layer: Blob, diff_id: String) -> Result<()> {
        limits::LAYERS.check(self.layers.len() + 1)?;
        let ours = self.draft(&Silent)?.blob_path(&layer.digest);
        if !ours.exists() {
            fs::hard_link(path, &ours).at("link to", path)?;
        }
        self.layers.push(layer);
        self.diff_ids.push(diff_id);
        Ok(())
    }

    /// Brings the root filesystem up to date.
    fn root(&mut self, progress: &dyn Progress) -> Result<&rootfs::Builder> {
        let draft = PendingImage::new(ImageIndex(&self.cache), &self.work, progress)?;
        let (mut root, applied) = match self.root.take() {
            Some(root) => root,
            None => (rootfs::Builder::create(&draft.path(EROFS))?, 0),
        };
        let missing = &self.layers[applied..];
        let packed = missing.iter().map(|layer| layer.size).sum();
        let shown = if applied == 0 && packed > 0 {
            progress
        } else {
            &Silent
        };
        let step = Step::begin(shown, "Building the root filesystem", Some(packed));
        for layer in missing {
            let what = format!("layer {}", layer.digest.short());
            let (file, compression) = draft.open_blob(&layer.digest)?;
            let tar = compression.decode(step.track(file));
            root.add_layer(tar.map_err(|error| Error::reading(&what, error))?, &what)?;
        }
        Ok(&self.root.insert((root, self.layers.len())).0)
    }

    fn draft<'a>(&'a self, progress: &'a dyn Progress) -> Result<PendingImage<'a>> {
        PendingImage::new(ImageIndex(&self.cache), &self.work, progress)
    }
}

//! The index of stored images and their names.
//!
//! `images/HEX/` is an OCI layout (the standard directory form of an image) that also holds the
//! root filesystem's EROFS file and a summary, so one rename adds or removes a whole image. Images
//! share a layer by hard link. `names/` has a small JSON file for each name, which says which image
//! the name refers to.
//!
//! Every change waits for a lock on the index, and lookups take no lock. A removed image is moved
//! into the caller's work directory, `work`, and is deleted when that is dropped.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use crate::cache::{self, Cache, WorkDir};
use crate::digest::{Digest, is_hex};
use crate::error::IoContext;
use crate::{Image, ImageConfig, Listing, Result};

pub(crate) const EROFS_FILE: &str = "root.erofs";
const SUMMARY_FILE: &str = "summary.json";

/// Increase this when images stored by an older belljar would be wrong. They are then rebuilt.
const FORMAT_VERSION: u32 = 1;

/// How long an image is kept after its last name has moved to another image. A sandbox that is
/// starting may have been given the old image's path and not have opened it yet.
const GRACE_PERIOD: Duration = Duration::from_secs(600);

/// The shortest id prefix that selects an image. `image ls` shows this many digits.
const MIN_ID_DIGITS: usize = 12;

/// The content of `summary.json`: all that a start needs to know about an image.
#[derive(Serialize, Deserialize)]
struct Summary {
    format: u32,
    erofs_bytes: u64,
    config: ImageConfig,
}

/// The content of a file in `names/`.
#[derive(Serialize, Deserialize)]
struct NameRecord {
    name: String,
    id: String,
    /// Identifies what the image was made from: the state of a local file when it was read, or the
    /// cache key of an image that belljar built by adding layers. A lookup with a different
    /// fingerprint is a cache miss.
    #[serde(rename = "stamp")]
    fingerprint: Option<String>,
}

/// A complete image that is ready for [`ImageIndex::insert`].
pub(crate) struct FinishedImage {
    id: Digest,
    /// The image's temporary directory, or `None` if the index already has the image.
    dir: Option<PathBuf>,
}

impl FinishedImage {
    /// Writes the summary of the image in `dir`, and syncs the directory to disk.
    pub fn finalize(id: Digest, dir: PathBuf, config: ImageConfig) -> Result<Self> {
        let erofs = dir.join(EROFS_FILE);
        let summary = Summary {
            format: FORMAT_VERSION,
            erofs_bytes: fs::metadata(&erofs).context("inspect", &erofs)?.len(),
            config,
        };
        write_json(&dir.join(SUMMARY_FILE), &summary)?;
        cache::sync_tree(&dir)?;
        Ok(Self { id, dir: Some(dir) })
    }

    /// Refers to an image that the index already has, and that only needs a name.
    pub fn already_stored(id: Digest) -> Self {
        debug!(%id, "cache hit: an image with this id is already stored");
        Self { id, dir: None }
    }
}

/// Looks up, adds and removes the images in a cache.
#[derive(Clone, Copy)]
pub(crate) struct ImageIndex<'a>(pub &'a Cache);

impl ImageIndex<'_> {
    /// Returns the image with this id, or `None` if it is missing, truncated or in another format.
    pub fn get(self, id: &Digest) -> Option<Image> {
        let dir = self.image_dir(id);
        let summary: Summary = read_json(&dir.join(SUMMARY_FILE))?;
        if summary.format != FORMAT_VERSION {
            debug!(%id, format = summary.format, "ignoring an image in another format");
            return None;
        }

        let erofs = dir.join(EROFS_FILE);
        let size = fs::metadata(&erofs)
            .inspect_err(|error| warn!(%error, %id, "ignoring an image without a root filesystem"))
            .ok()?
            .len();
        if size != summary.erofs_bytes {
            warn!(%id, size, expected = summary.erofs_bytes, "ignoring an image of the wrong size");
            return None;
        }
        Some(Image {
            id: id.to_string(),
            erofs,
            config: summary.config,
        })
    }

    /// Returns the image that `name` refers to, if the name was stored with this `fingerprint`.
    pub fn get_by_name(self, name: &str, fingerprint: Option<&str>) -> Option<Image> {
        let record: NameRecord = read_json(&self.name_file(name))?;
        if record.fingerprint.as_deref() != fingerprint {
            debug!(
                image = name,
                "the stored image was made from a different source"
            );
            return None;
        }
        self.get(&record.image_id()?)
    }

    /// Returns the image whose id starts with `prefix`, as [`find_id`](Self::find_id) selects it.
    pub fn get_by_id_prefix(self, prefix: &str) -> Option<Image> {
        self.get(&self.find_id(prefix)?)
    }

    /// Returns the names whose fingerprint starts with `prefix`.
    pub fn names_with_fingerprint_prefix(self, prefix: &str) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for record in self.name_records()? {
            if let Some(fingerprint) = record.fingerprint
                && fingerprint.starts_with(prefix)
            {
                names.push(record.name);
            }
        }
        Ok(names)
    }

    /// Returns the full id that starts with `prefix`, if exactly one stored image has such an id.
    /// `prefix` may start with `sha256:`, and needs at least [`MIN_ID_DIGITS`] digits.
    pub fn find_id(self, prefix: &str) -> Option<Digest> {
        let hex = prefix.strip_prefix("sha256:").unwrap_or(prefix);
        if hex.len() < MIN_ID_DIGITS || !is_hex(hex) {
            return None;
        }
        let mut matches = self.ids_or_empty();
        matches.retain(|id| id.hex().starts_with(hex));
        if matches.len() == 1 {
            matches.pop()
        } else {
            None
        }
    }

    /// Looks for the blob (a layer, for example) with this `digest` in every usable image, and
    /// creates `to` as a hard link to it. Returns whether that succeeded.
    pub fn link_blob(self, digest: &Digest, to: &Path) -> bool {
        for id in self.ids_or_empty() {
            if self.get(&id).is_none() {
                continue;
            }
            let blob = self.image_dir(&id).join("blobs/sha256").join(digest.hex());
            match fs::hard_link(&blob, to) {
                Ok(()) => return true,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => warn!(%error, path = ?blob, "cannot link to a stored layer"),
            }
        }
        false
    }

    /// Moves `image` into the index, unless a usable copy is there, and makes `name` refer to it.
    /// The image that had the name before starts its [`GRACE_PERIOD`]. Also removes the unnamed
    /// images whose grace period has passed.
    pub fn insert(
        self,
        work: &WorkDir,
        image: &FinishedImage,
        name: &str,
        fingerprint: Option<&str>,
    ) -> Result<Image> {
        let _lock = self.lock()?;
        let dir = self.image_dir(&image.id);
        if let Some(new_dir) = &image.dir
            && self.get(&image.id).is_none()
        {
            // A damaged or outdated copy may be in the way.
            self.remove_image_dir(work, &image.id)?;
            cache::publish(new_dir, &dir)?;
        }
        // This fails only if an already stored image was removed before we took the lock.
        let stored = self
            .get(&image.id)
            .ok_or(ErrorKind::NotFound)
            .context("open", &dir)?;

        let previous: Option<NameRecord> = read_json(&self.name_file(name));
        let record = NameRecord {
            name: name.into(),
            id: stored.id.clone(),
            fingerprint: fingerprint.map(Into::into),
        };
        let temporary = work.path("name");
        write_json(&temporary, &record)?;
        cache::sync_tree(&temporary)?;
        cache::publish(&temporary, &self.name_file(name))?;

        if let Some(previous_id) = previous.and_then(|previous| previous.image_id()) {
            self.start_grace_period(&previous_id);
        }
        for id in self.ids()? {
            if self.is_past_grace_period(&id) {
                self.remove_if_unnamed(work, &id.to_string())?;
            }
        }
        Ok(stored)
    }

    /// Removes a name, and its image if that has no other name. Returns whether the name existed.
    pub fn remove_name(self, work: &WorkDir, name: &str) -> Result<bool> {
        let _lock = self.lock()?;
        let file = self.name_file(name);
        let Some(record) = read_json::<NameRecord>(&file) else {
            return Ok(false);
        };
        fs::remove_file(&file).context("remove", &file)?;
        self.remove_if_unnamed(work, &record.id)?;
        Ok(true)
    }

    /// Removes an image with all its names.
    pub fn remove_image(self, work: &WorkDir, id: &Digest) -> Result<()> {
        let _lock = self.lock()?;
        for record in self.name_records()? {
            if record.id == id.to_string() {
                let file = self.name_file(&record.name);
                fs::remove_file(&file).context("remove", &file)?;
            }
        }
        self.remove_image_dir(work, id)
    }

    /// Returns every usable image, sorted by name.
    pub fn list(self) -> Result<Vec<Listing>> {
        let records = self.name_records()?;
        let mut listings = Vec::new();
        for image in self.ids()?.iter().filter_map(|id| self.get(id)) {
            // Another process may remove the image at any time, so missing files are skipped.
            let Ok(erofs) = fs::metadata(&image.erofs) else {
                continue;
            };
            let blobs = cache::list_dir(&image.layout().join("blobs/sha256"))?;
            let blob_blocks: u64 = blobs
                .iter()
                .flat_map(fs::metadata)
                .map(|blob| blob.blocks())
                .sum();

            let mut names: Vec<String> = records
                .iter()
                .filter(|record| record.id == image.id)
                .map(|record| record.name.clone())
                .collect();
            names.sort();

            let stored = erofs.modified().context("inspect", &image.erofs)?;
            listings.push(Listing {
                image,
                names,
                // `stat` counts blocks of 512 bytes on every filesystem.
                bytes: (erofs.blocks() + blob_blocks) * 512,
                stored,
            });
        }
        listings.sort_by(|a, b| a.names.cmp(&b.names));
        Ok(listings)
    }

    /// Sets the modification time of an image's directory, from which the grace period is counted.
    fn start_grace_period(self, id: &Digest) {
        let dir = File::open(self.image_dir(id));
        match dir.and_then(|dir| dir.set_modified(SystemTime::now())) {
            Ok(()) => {}
            // An image that is already gone needs no grace period.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => warn!(%error, %id, "cannot start a replaced image's grace period"),
        }
    }

    /// Returns whether the image's directory was last modified more than [`GRACE_PERIOD`] ago.
    /// Returns false if the time cannot be read.
    fn is_past_grace_period(self, id: &Digest) -> bool {
        match fs::metadata(self.image_dir(id)).and_then(|dir| dir.modified()) {
            // `elapsed` fails for a time in the future, which is not past the period.
            Ok(modified) => modified.elapsed().is_ok_and(|age| age > GRACE_PERIOD),
            Err(error) => {
                warn!(%error, %id, "cannot read an image's age");
                false
            }
        }
    }

    /// Removes the image at once, unless a name refers to it. The caller must hold the index's
    /// lock.
    fn remove_if_unnamed(self, work: &WorkDir, id: &str) -> Result<()> {
        if self.name_records()?.iter().any(|record| record.id == id) {
            return Ok(());
        }
        debug!(id, "removing an image that has no name");
        self.remove_image_dir(work, &Digest::parse(id)?)
    }

    /// Moves an image's directory, if it exists, into `work`, which deletes it on drop.
    fn remove_image_dir(self, work: &WorkDir, id: &Digest) -> Result<()> {
        let dir = self.image_dir(id);
        match fs::rename(&dir, work.path(id.hex())) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            moved => moved.context("remove", &dir),
        }
    }

    /// Waits for the index's lock, and holds it until the returned file is dropped. Each change
    /// holds the lock for its few renames, so that one process cannot remove an image while another
    /// gives it a name.
    fn lock(self) -> Result<File> {
        let dir = self.0.path("");
        let file = File::open(&dir).context("lock", &dir)?;
        file.lock().context("lock", &dir)?;
        Ok(file)
    }

    /// Returns the id of every directory in `images/`, usable or not.
    fn ids(self) -> Result<Vec<Digest>> {
        let dirs = cache::list_dir(&self.0.path("images"))?;
        Ok(dirs
            .iter()
            .filter_map(|dir| Digest::from_file_name(dir))
            .collect())
    }

    /// Like [`ids`](Self::ids), for lookups in which a failure only means a cache miss.
    fn ids_or_empty(self) -> Vec<Digest> {
        self.ids()
            .inspect_err(|error| warn!(?error, "cannot list the stored images"))
            .unwrap_or_default()
    }

    /// Returns every readable record in `names/`.
    fn name_records(self) -> Result<Vec<NameRecord>> {
        let files = cache::list_dir(&self.0.path("names"))?;
        Ok(files.iter().filter_map(|file| read_json(file)).collect())
    }

    fn image_dir(self, id: &Digest) -> PathBuf {
        self.0.path("images").join(id.hex())
    }

    fn name_file(self, name: &str) -> PathBuf {
        self.0.path("names").join(Digest::of(name).hex())
    }
}

impl NameRecord {
    /// Returns the id of the image that the name refers to, or `None` if the record is damaged.
    fn image_id(&self) -> Option<Digest> {
        Digest::parse(&self.id)
            .inspect_err(|error| warn!(%error, image = self.name, "ignoring a damaged name record"))
            .ok()
    }
}

/// Parses a JSON file. Returns `None` if the file is missing, unreadable or damaged.
fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        Err(error) => {
            warn!(%error, ?path, "ignoring an unreadable cache file");
            return None;
        }
    };
    // The error's message is not logged, because it may quote the image's environment.
    serde_json::from_slice(&bytes)
        .inspect_err(
            |error| warn!(kind = ?error.classify(), ?path, "ignoring a damaged cache file"),
        )
        .ok()
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(value).context("write", path)?;
    fs::write(path, json).context("write", path)
}

//! The stored images and their names.
//!
//! `images/HEX/` is an OCI layout with the EROFS and a summary beside it, so an image comes and goes
//! in one rename. Images share a layer by hard link. `names/` has a small file for each name.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cache::{self, Cache, Work};
use crate::digest::{Digest, is_hex};
use crate::error::At;
use crate::{Image, ImageConfig, Listing, Result};

pub(crate) const EROFS: &str = "root.erofs";
const SUMMARY: &str = "summary.json";

/// Goes up when an older belljar's images would be wrong for this one. They are then made again.
const FORMAT: u32 = 1;

/// How long an image outlives a name that moved on, for the starts that have just been given its path.
const GRACE: Duration = Duration::from_secs(600);

/// As many digits of an id as `image ls` shows.
const SHORTEST_ID: usize = 12;

#[derive(Serialize, Deserialize)]
struct Summary {
    format: u32,
    erofs_bytes: u64,
    config: ImageConfig,
}

#[derive(Serialize, Deserialize)]
struct NameRecord {
    name: String,
    id: String,
    /// For a path, the state of the file when it was read.
    stamp: Option<String>,
}

/// An image in a work directory, or with no directory if the shelf has it already.
pub(crate) struct Finished {
    pub id: Digest,
    pub dir: Option<PathBuf>,
}

impl Finished {
    /// Completes the image in `dir`, and gets it onto the disk.
    pub fn seal(id: Digest, dir: PathBuf, config: ImageConfig) -> Result<Self> {
        let erofs = dir.join(EROFS);
        let erofs_bytes = fs::metadata(&erofs).at("inspect", &erofs)?.len();
        write_json(
            &dir.join(SUMMARY),
            &Summary {
                format: FORMAT,
                erofs_bytes,
                config,
            },
        )?;
        cache::flush(&dir)?;
        Ok(Self { id, dir: Some(dir) })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ImageIndex<'a>(pub &'a Cache);

impl ImageIndex<'_> {
    /// An image that is missing, cut short or of another format counts as absent.
    pub fn get(self, id: &Digest) -> Option<Image> {
        let dir = self.image_dir(id);
        let summary: Summary = read_json(&dir.join(SUMMARY))?;
        let erofs = dir.join(EROFS);
        let whole =
            summary.format == FORMAT && fs::metadata(&erofs).ok()?.len() == summary.erofs_bytes;
        whole.then(|| Image {
            id: id.to_string(),
            erofs,
            config: summary.config,
        })
    }

    pub fn named(self, name: &str, stamp: Option<&str>) -> Option<Image> {
        let record: NameRecord = read_json(&self.name_file(name))?;
        (record.stamp.as_deref() == stamp).then(|| self.get(&Digest::parse(&record.id).ok()?))?
    }

    /// The names whose stamp starts with `prefix`.
    pub fn stamped(self, prefix: &str) -> Result<Vec<String>> {
        let mut records = self.names()?;
        records.retain(|record| {
            record
                .stamp
                .as_ref()
                .is_some_and(|it| it.starts_with(prefix))
        });
        Ok(records.into_iter().map(|record| record.name).collect())
    }

    /// The one image whose id starts with `text`.
    pub fn by_id(self, text: &str) -> Option<Digest> {
        let hex = text.strip_prefix("sha256:").unwrap_or(text);
        if hex.len() < SHORTEST_ID || !is_hex(hex) {
            return None;
        }
        let mut matches = self
            .ids()
            .ok()?
            .into_iter()
            .filter(|id| id.hex().starts_with(hex));
        matches.next().filter(|_| matches.next().is_none())
    }

    /// Hard-links a blob from whichever image has it.
    pub fn link_blob(self, digest: &Digest, to: &Path) -> bool {
        let ids = self.ids().unwrap_or_default();
        let mut whole = ids.iter().filter(|id| self.get(id).is_some());
        whole.any(|id| {
            fs::hard_link(
                self.image_dir(id).join("blobs/sha256").join(digest.hex()),
                to,
            )
            .is_ok()
        })
    }

    /// Publishes an image under `name`. Those that lost their last name a while ago go.
    pub fn put(
        self,
        work: &Work,
        image: &Finished,
        name: &str,
        stamp: Option<&str>,
    ) -> Result<Image> {
        let _lock = self.lock()?;
        let dir = self.image_dir(&image.id);
        if let (None, Some(made)) = (self.get(&image.id), &image.dir) {
            self.discard(work, &image.id)?;
            cache::publish(made, &dir)?;
        }
        // Fails only if it was removed between our finding it and taking the lock.
        let stored = self
            .get(&image.id)
            .ok_or(ErrorKind::NotFound)
            .at("open", &dir)?;

        let previous: Option<NameRecord> = read_json(&self.name_file(name));
        let record = work.path("name");
        write_json(
            &record,
            &NameRecord {
                name: name.into(),
                id: stored.id.clone(),
                stamp: stamp.map(Into::into),
            },
        )?;
        cache::flush(&record)?;
        cache::publish(&record, &self.name_file(name))?;
        if let Some(previous) = previous.and_then(|previous| Digest::parse(&previous.id).ok()) {
            let dir = File::open(self.image_dir(&previous));
            // If it is gone already, it needs no grace.
            let _ = dir.and_then(|dir| dir.set_modified(SystemTime::now()));
        }
        for id in self.ids()? {
            let changed = fs::metadata(self.image_dir(&id)).and_then(|dir| dir.modified());
            if changed.is_ok_and(|changed| changed.elapsed().is_ok_and(|age| age > GRACE)) {
                self.collect(work, &id.to_string())?;
            }
        }
        Ok(stored)
    }

    /// Removes a name, and its image if that was the last. False if there is no such name.
    pub fn remove_name(self, work: &Work, name: &str) -> Result<bool> {
        let _lock = self.lock()?;
        let file = self.name_file(name);
        let Some(record) = read_json::<NameRecord>(&file) else {
            return Ok(false);
        };
        fs::remove_file(&file).at("remove", &file)?;
        self.collect(work, &record.id)?;
        Ok(true)
    }

    /// Removes an image with all its names.
    pub fn remove_image(self, work: &Work, id: &Digest) -> Result<()> {
        let _lock = self.lock()?;
        for record in self
            .names()?
            .iter()
            .filter(|record| record.id == id.to_string())
        {
            let file = self.name_file(&record.name);
            fs::remove_file(&file).at("remove", &file)?;
        }
        self.discard(work, id)
    }

    pub fn list(self) -> Result<Vec<Listing>> {
        let records = self.names()?;
        let mut listings = Vec::new();
        for image in self.ids()?.iter().filter_map(|id| self.get(id)) {
            let Ok(erofs) = fs::metadata(&image.erofs) else {
                continue;
            };
            let own = records.iter().filter(|record| record.id == image.id);
            let mut names: Vec<String> = own.map(|record| record.name.clone()).collect();
            names.sort();
            let blobs = cache::list(&image.layout().join("blobs/sha256"))?;
            let blocks: u64 = blobs
                .iter()
                .flat_map(fs::metadata)
                .map(|blob| blob.blocks())
                .sum();
            let stored = erofs.modified().at("inspect", &image.erofs)?;
            listings.push(Listing {
                image,
                names,
                bytes: (erofs.blocks() + blocks) * 512,
                stored,
            });
        }
        listings.sort_by(|a, b| a.names.cmp(&b.names));
        Ok(listings)
    }

    fn collect(self, work: &Work, id: &str) -> Result<()> {
        if self.names()?.iter().any(|record| record.id == id) {
            return Ok(());
        }
        self.discard(work, &Digest::parse(id)?)
    }

    /// Moves an image into `work`, to be deleted with it.
    fn discard(self, work: &Work, id: &Digest) -> Result<()> {
        let dir = self.image_dir(id);
        match fs::rename(&dir, work.path(id.hex())) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            moved => moved.at("remove", &dir),
        }
    }

    /// Held for the few renames of a change, so that no image is collected as it gets a name.
    fn lock(self) -> Result<File> {
        let dir = self.0.path("");
        File::open(&dir)
            .and_then(|file| file.lock().map(|()| file))
            .at("lock", &dir)
    }

    fn ids(self) -> Result<Vec<Digest>> {
        let id =
            |dir: &PathBuf| Digest::parse(&format!("sha256:{}", dir.file_name()?.to_str()?)).ok();
        Ok(cache::list(&self.0.path("images"))?
            .iter()
            .filter_map(id)
            .collect())
    }

    fn names(self) -> Result<Vec<NameRecord>> {
        Ok(cache::list(&self.0.path("names"))?
            .iter()
            .filter_map(|file| read_json(file))
            .collect())
    }

    fn image_dir(self, id: &Digest) -> PathBuf {
        self.0.path("images").join(id.hex())
    }

    fn name_file(self, name: &str) -> PathBuf {
        self.0.path("names").join(Digest::of(name).hex())
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    fs::write(path, serde_json::to_vec(value).at("write", path)?).at("write", path)
}

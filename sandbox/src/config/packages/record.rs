//! The package indexes that one image names. They are cached, because finding them can mean
//! searching a large program.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use belljar_images::Image;
use belljar_supervisor::directory_key;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::distribution::{Source, read_sources};
use super::installed::{Installed, Setting};
use crate::Dirs;
use crate::config::Error;
use crate::config::store::write_atomically;

/// The directory of [`Record`]s, in the cache.
const RECORDS_DIR: &str = "indexes";

/// What one image names.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub settings: BTreeMap<Setting, String>,
    pub sources: Vec<Source>,
}

impl Record {
    fn read(image: &Image) -> Result<Self, Error> {
        let files = image.files().map_err(image_error)?;
        let installed = Installed::in_image(&files, &image.config);
        let settings = Setting::ALL.into_iter();
        let found = settings.filter_map(|it| Some((it, installed.read_setting(it)?)));
        Ok(Self {
            settings: found.collect(),
            sources: read_sources(&files),
        })
    }

    /// Returns the record of `image`, from the cache if it is there.
    pub fn of(dirs: &Dirs, image: &Image) -> Result<Self, Error> {
        if let Some(record) = Self::load(dirs, &image.id) {
            return Ok(record);
        }
        let record = Self::read(image)?;
        if let Err(error) = record.save(dirs, &image.id) {
            warn!(%error, "cannot cache an image's package indexes");
        }
        Ok(record)
    }

    /// Returns the cached record with `key`. One that is missing or damaged is made again.
    pub fn load(dirs: &Dirs, key: &str) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::path(dirs, key)).ok()?).ok()
    }

    pub fn save(&self, dirs: &Dirs, key: &str) -> Result<(), Error> {
        let text = serde_json::json!(self).to_string();
        write_atomically(&Self::path(dirs, key), &text)
    }

    /// Each release has its own records, since it may read more of an image.
    fn path(dirs: &Dirs, key: &str) -> PathBuf {
        let key = format!("{} {key}", env!("CARGO_PKG_VERSION"));
        dirs.cache
            .join(RECORDS_DIR)
            .join(directory_key(key.as_ref()))
    }

    /// Returns the distribution's sources, and the indexes of the settings that `is_needed` picks.
    pub fn sources_with(&self, is_needed: impl Fn(Setting) -> bool) -> Vec<Source> {
        let mut sources = self.sources.clone();
        for (setting, value) in &self.settings {
            if is_needed(*setting) {
                sources.extend(sources_of(*setting, value));
            }
        }
        sources
    }
}

pub(super) fn image_error(error: belljar_images::Error) -> Error {
    Error::State(Box::new(error.into()))
}

/// Returns the indexes that the `value` of a built-in setting names.
pub(super) fn sources_of(setting: Setting, value: &str) -> impl Iterator<Item = Source> {
    let indexes = setting.indexes(value).into_iter();
    indexes.map(move |(kind, url)| Source {
        manager: setting.manager().into(),
        kind,
        url,
    })
}

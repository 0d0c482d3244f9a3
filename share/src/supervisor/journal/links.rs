//! The links from a sandbox's held directory to its journals.

use std::path::Path;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::common::disk::{RootDir, is_errno, read_json, write_json};
use crate::error::Context;

/// The file in a held directory that names its journals.
const LINKS_FILE: &str = "journals.json";

/// The journals that describe the changes in one held directory, by their directories' names.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Links {
    pub(super) own: Option<String>,
    /// Those of earlier runs whose held changes this sandbox took over.
    pub(super) inherited: Vec<String>,
}

impl Links {
    pub(super) fn read(held_dir: &Path) -> Result<Self> {
        let links = match RootDir::new(held_dir) {
            Err(error) if is_errno(&error, Errno::NOENT) => Ok(None),
            other => other.and_then(|dir| read_json(&dir, LINKS_FILE)),
        };
        Ok(links
            .context("read", &held_dir.join(LINKS_FILE))?
            .unwrap_or_default())
    }

    pub(super) fn write(&self, held_dir: &Path) -> Result<()> {
        let written =
            RootDir::new(held_dir).and_then(|dir| write_json(&dir, LINKS_FILE, self, false));
        written.context("write", &held_dir.join(LINKS_FILE))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &String> {
        self.own.iter().chain(&self.inherited)
    }
}

//! `sandbox.json`, the record of one sandbox.

use std::path::{Path, PathBuf};

use belljar_images::BASE;
use belljar_vmm::Backend;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::control::Address;
use crate::error::{Error, Result};
use crate::json;
use crate::spec::{Spec, Storage};
use crate::text::{OsText, os_path};

/// The version of everything in a sandbox's directory that has none of its own.
const FORMAT: u32 = 1;
const FILE: &str = "sandbox.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub format: u32,
    pub created: Timestamp,
    #[serde(with = "os_path")]
    pub workspace: PathBuf,
    pub image: String,
    pub command: Vec<OsText>,
    pub backend: Backend,
    /// Whether the sandbox and its disk stay until they are removed by name.
    pub kept: bool,
    pub control: Address,
    /// Absent while it runs, and for ever if it died.
    pub ended: Option<Ended>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ended {
    pub at: Timestamp,
    pub exit_code: Option<u8>,
}

impl Record {
    pub fn new(spec: &Spec) -> Self {
        Self {
            format: FORMAT,
            created: Timestamp::now(),
            workspace: spec.workspace.clone(),
            image: spec.policy.image.clone().unwrap_or_else(|| BASE.into()),
            command: spec.guest.command.clone(),
            backend: spec.machine.backend,
            kept: spec.storage != Storage::Temporary,
            control: Address::random(),
            ended: None,
        }
    }

    pub fn read(dir: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = dir.join(FILE);
        match json::read(&path)? {
            Versioned { format: found } if found > FORMAT => Err(Error::NewerFormat {
                path,
                found,
                known: FORMAT,
            }),
            _ => json::read(&path),
        }
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        json::write(&dir.join(FILE), self)
    }
}

//! `sandbox.json`, the record of one sandbox.

use std::path::{Path, PathBuf};

use belljar_images::BASE;
use belljar_vmm::Backend;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::control::Address;
use crate::error::{Error, Result};
use crate::json;
use crate::process_id::ProcessId;
use crate::spec::{Spec, Storage};
use crate::text::{OsText, os_path};

/// The format version of the record, and of every other file in the directory that has no version.
const FORMAT: u32 = 1;
const FILE: &str = "sandbox.json";

/// A sandbox's metadata.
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
    /// Whether the guest can change the workspace with no journal to record that.
    #[serde(default)]
    pub is_unrecorded: bool,
    /// The address and the token of the socket through which other processes manage the sandbox.
    pub control: Address,
    /// The process that runs the sandbox, or that last did.
    #[serde(default)]
    pub supervisor: Option<ProcessId>,
    /// `None` while the sandbox runs, and also if it died.
    pub ended: Option<Ended>,
}

/// When and how a sandbox came to an orderly end.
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
            is_unrecorded: spec
                .shares
                .as_ref()
                .is_some_and(|shares| !shares.undo && !shares.review),
            control: Address::random(),
            supervisor: ProcessId::current(),
            ended: None,
        }
    }

    /// Reads the record in a sandbox's directory. Fails if a newer belljar wrote it in a newer
    /// format.
    pub fn read(dir: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = dir.join(FILE);
        let Versioned { format } = json::read(&path)?;
        if format > FORMAT {
            return Err(Error::NewerFormat {
                path,
                found: format,
                known: FORMAT,
            });
        }
        json::read(&path)
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        json::write(&dir.join(FILE), self)
    }
}

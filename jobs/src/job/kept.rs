//! Working copies that outlive their job, because its result may not have all its work.
//!
//! A copy is marked before the job's command starts, and the mark goes only once the whole result
//! is on the disk. So the copy is kept whatever ends belljar in between.

use std::path::{Path, PathBuf};

use belljar_sandbox::{Dirs, json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Outcome, Result};
use crate::workdir::{self, JOBS, Workdir, Workdirs};

const FORMAT: u32 = 1;

/// The contents of the file that marks a copy.
#[derive(Serialize, Deserialize)]
struct Mark {
    format: u32,
    name: String,
    started: Timestamp,
    source: Option<String>,
}

/// The working copy of a job that has ended without a whole result.
///
/// The job's guest wrote it, git's configuration and hooks included, so never run git in it on the
/// host.
pub struct KeptCopy {
    workdir: Workdir,
    mark: Option<Mark>,
}

impl KeptCopy {
    /// Returns the kept copies, oldest first. Also removes what killed jobs left of copies that
    /// have no work.
    pub async fn list(dirs: &Dirs) -> Result<Vec<Self>> {
        if !workdir::exists(dirs, JOBS) {
            return Ok(Vec::new());
        }
        let mut copies = Vec::new();
        for workdir in Workdirs::lock(dirs, JOBS).await?.kept {
            let mark = json::read(&workdir.keep_file())
                .inspect_err(|error| warn!(code = error.code(), "cannot read a copy's mark"));
            copies.push(Self {
                mark: mark.ok(),
                workdir,
            });
        }
        copies.sort_by_key(Self::started);
        Ok(copies)
    }

    /// Returns the directory with the job's files.
    pub fn path(&self) -> PathBuf {
        self.workdir.workspace()
    }

    /// Returns the job's name, unless its record is damaged.
    pub fn name(&self) -> Option<&str> {
        Some(&self.mark.as_ref()?.name)
    }

    /// Returns the job's repository or directory, unless its record is damaged.
    pub fn source(&self) -> Option<&str> {
        self.mark.as_ref()?.source.as_deref()
    }

    /// Returns when the job began, unless its record is damaged.
    pub fn started(&self) -> Option<Timestamp> {
        Some(self.mark.as_ref()?.started)
    }

    /// Deletes the copy with its sandboxes. Whatever work only it has is lost.
    pub async fn remove(self) -> Result<()> {
        Ok(self.workdir.remove().await?)
    }
}

/// Marks `workdir` as having work, so that only [`Workdir::remove`] deletes it.
pub(super) fn mark(workdir: &Workdir, outcome: &Outcome) -> Result<()> {
    let source = &outcome.source;
    let mark = Mark {
        format: FORMAT,
        name: outcome.name.clone(),
        started: outcome.started,
        source: source.repository.clone().or(source.directory.clone()),
    };
    json::write(&workdir.keep_file(), &mark)?;
    Ok(sync(workdir.path())?)
}

/// Flushes a file, or a directory's entries, to the disk.
pub(super) fn sync(path: &Path) -> belljar_sandbox::Result<()> {
    std::fs::File::open(path)
        .and_then(|file| file.sync_all())
        .map_err(belljar_sandbox::Error::file("write", path))
}

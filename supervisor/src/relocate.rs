//! Points a stopped sandbox at the new path of a directory that it shared.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::dirs::{Dirs, real_path};
use crate::error::{Error, Result};
use crate::state::{self, Record};
use crate::stored::StoredSandbox;
use crate::{json, workspace};

/// The old and the new path of a directory that has been moved.
#[derive(Clone, Debug)]
pub struct Relocation {
    from: PathBuf,
    to: PathBuf,
}

impl Relocation {
    /// Describes the move of the directory `from` to `to`, which must exist.
    pub fn new(from: &Path, to: &Path) -> Result<Self> {
        let from = std::path::absolute(from).map_err(Error::file("resolve", from))?;
        // The old path may now be a symlink to the new one.
        let from = match from.parent().zip(from.file_name()) {
            Some((dir, name)) => real_path(dir).join(name),
            None => from,
        };
        let to = to.canonicalize().map_err(Error::file("open", to))?;
        Ok(Self { from, to })
    }

    /// Returns where the absolute path `old` is after the move.
    pub fn new_path(&self, old: &Path) -> PathBuf {
        match old.strip_prefix(&self.from) {
            Ok(relative) => self.to.iter().chain(relative).collect(),
            Err(_) => old.into(),
        }
    }

    /// Updates the record and the held changes of `sandbox`, and replaces its stored request with
    /// `request`, if that is given. Fails if the sandbox runs, or shared nothing at the old path.
    ///
    /// The record goes last, so the same call finishes one that was interrupted.
    pub fn update(
        &self,
        dirs: &Dirs,
        sandbox: &StoredSandbox,
        request: Option<&impl Serialize>,
    ) -> Result<()> {
        let dir = sandbox.path();
        let Some(_lock) = state::lock_if_stopped(dir)? else {
            return Err(Error::Running(sandbox.name().clone()));
        };
        let mut record = Record::read(dir)?;
        let new_workspace = self.new_path(&record.workspace);
        let has_workspace_moved = record.workspace.starts_with(&self.from);
        if has_workspace_moved {
            dirs.check_shareable(&new_workspace)?;
        }

        let moved = workspace::relocate_held(dir, |old| self.new_path(old))?;
        if moved.is_empty() && !has_workspace_moved && request.is_none() {
            return Err(Error::NotShared {
                name: sandbox.name().clone(),
                path: self.from.clone(),
            });
        }
        // The guest's files have moved along with the directories.
        for path in &moved {
            dirs.record_shared(path)?;
        }
        if let Some(request) = request {
            json::write(&dir.join(state::REQUEST), request)?;
        }
        record.workspace = new_workspace;
        record.write(dir)
    }
}

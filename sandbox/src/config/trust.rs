//! A project's own policy file, and the user's trust in it.
//!
//! A guest or a stranger may have written the file. So its settings that give a sandbox more access
//! apply only after the user has trusted its exact text.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_policy::{Document, Layers, Notice, NoticeKind};
use belljar_supervisor::real_path;
use sha2::{Digest, Sha256};
use tracing::debug;

use super::store::{workspace_state_file, write_atomically};
use super::{Error, PROJECT_FILE, file};
use crate::Dirs;

/// A project's `belljar.toml`, as it was when it was read.
pub struct Project {
    /// The file's path.
    pub path: PathBuf,
    /// Whether the user has trusted exactly this text, in this directory.
    pub is_trusted: bool,
    pub(super) document: Document,
    workspace: PathBuf,
    digest: String,
}

impl Project {
    /// Reads and parses the `belljar.toml` in `workspace`, and looks up whether it is trusted.
    /// Returns `None` if there is no such file.
    pub fn read(dirs: &Dirs, workspace: &Path) -> Result<Option<Self>, Error> {
        let workspace = real_path(workspace);
        let path = workspace.join(PROJECT_FILE);
        let Some(text) = file::read_if_present(&path)? else {
            return Ok(None);
        };
        let digest = format!("{:x}", Sha256::digest(&text));
        let trusted_digest =
            file::read_if_present(&workspace_state_file(dirs, "trust", &workspace)?)?;
        // A repository could make the file a symlink to a file of credentials, so that a parse
        // error prints a line of that in a log.
        let document = file::parse(&path, &text, &dirs.home).map_err(|error| {
            if real_path(&path).starts_with(&workspace) {
                error
            } else {
                Error::LinkedOut(path.clone())
            }
        })?;
        let is_trusted = trusted_digest.as_ref() == Some(&digest);
        debug!(?path, is_trusted, "read the project's policy file");
        Ok(Some(Self {
            is_trusted,
            path,
            document,
            workspace,
            digest,
        }))
    }

    /// Returns a notice for each setting that applies only with trust, then any warnings that those
    /// settings would cause.
    pub fn widenings(&self, dirs: &Dirs) -> Result<Vec<Notice>, Error> {
        let layers = super::implicit_layers(dirs, &self.workspace, Some(self))?;
        let notices = |project_trusted| {
            super::resolve(
                dirs,
                &self.workspace,
                Layers {
                    project_trusted,
                    ..layers.clone()
                },
                &[],
            )
        };
        let (_, untrusted) = notices(false)?;
        let (_, mut trusted) = notices(true)?;

        let (mut widenings, unrelated): (Vec<_>, Vec<_>) = untrusted
            .into_iter()
            .partition(|notice| notice.kind == NoticeKind::Untrusted);
        trusted.retain(|notice| !unrelated.contains(notice));
        widenings.extend(trusted);
        Ok(widenings)
    }

    /// Records in the state directory that the user trusts the text that was read. If the file has
    /// changed since, its new text is not trusted.
    pub fn trust(&self, dirs: &Dirs) -> Result<(), Error> {
        write_atomically(
            &workspace_state_file(dirs, "trust", &self.workspace)?,
            &self.digest,
        )
    }

    /// Revokes any trust in the file of `workspace`.
    pub fn distrust(dirs: &Dirs, workspace: &Path) -> Result<(), Error> {
        let path = workspace_state_file(dirs, "trust", &real_path(workspace))?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::Write(path, error)),
            _ => Ok(()),
        }
    }
}

//! A project's own policy file, and the user's trust in it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_policy::{Document, Layers, Notice, NoticeKind};
use belljar_supervisor::real_path;
use sha2::{Digest, Sha256};

use super::store::{per_workspace, replace};
use super::{Error, PROJECT_FILE, file};
use crate::Dirs;

/// A project's `belljar.toml`, as it was at one reading.
pub struct Project {
    /// Where it is.
    pub path: PathBuf,
    /// Whether the user has trusted this very text, in this directory.
    pub is_trusted: bool,
    pub(super) document: Document,
    workspace: PathBuf,
    digest: String,
}

impl Project {
    /// Reads the file in `workspace`, if there is one.
    pub fn read(dirs: &Dirs, workspace: &Path) -> Result<Option<Self>, Error> {
        let workspace = real_path(workspace);
        let path = workspace.join(PROJECT_FILE);
        let Some(text) = file::read_if_present(&path)? else {
            return Ok(None);
        };
        let digest = format!("{:x}", Sha256::digest(&text));
        let pinned = file::read_if_present(&per_workspace(dirs, "trust", &workspace)?)?;
        // A repository could link it to a file of credentials, to have a line of that printed in a log.
        let document = file::parse(&path, &text, &dirs.home).map_err(|error| {
            if real_path(&path).starts_with(&workspace) {
                error
            } else {
                Error::LinkedOut(path.clone())
            }
        })?;
        Ok(Some(Self {
            is_trusted: pinned.as_ref() == Some(&digest),
            path,
            document,
            workspace,
            digest,
        }))
    }

    /// The settings that count only with trust, then any warnings that they would bring.
    pub fn widenings(&self, dirs: &Dirs) -> Result<Vec<Notice>, Error> {
        let layers = super::standing_layers(dirs, &self.workspace, Some(self))?;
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
        let (without, mut with) = (notices(false)?.1, notices(true)?.1);
        let (mut ignored, standing): (Vec<_>, Vec<_>) = without
            .into_iter()
            .partition(|notice| notice.kind == NoticeKind::Untrusted);
        with.retain(|notice| !standing.contains(notice));
        ignored.extend(with);
        Ok(ignored)
    }

    /// Trusts the text that was read, whatever the file holds by now.
    pub fn trust(&self, dirs: &Dirs) -> Result<(), Error> {
        replace(
            &per_workspace(dirs, "trust", &self.workspace)?,
            &self.digest,
        )
    }

    /// Ends any trust in the file of `workspace`.
    pub fn distrust(dirs: &Dirs, workspace: &Path) -> Result<(), Error> {
        let path = per_workspace(dirs, "trust", &real_path(workspace))?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::Write(path, error)),
            _ => Ok(()),
        }
    }
}

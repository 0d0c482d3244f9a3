//! A project's own policy file, and the user's trust in it.
//!
//! A guest or a stranger may have written the file. So its settings that give a sandbox more access
//! apply only after the user has trusted its exact text.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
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
    text: String,
}

/// What is at the path of a project's file, compared with a proposed text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExistingFile {
    /// Nothing.
    Absent,
    /// A regular file with that text.
    Same,
    /// Anything else.
    Different,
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
        let is_trusted = trusted_digest == Some(digest(&text));
        debug!(?path, is_trusted, "read the project's policy file");
        Ok(Some(Self {
            is_trusted,
            path,
            document,
            workspace,
            text,
        }))
    }

    /// Describes a `belljar.toml` in `workspace` that would have `text`. This reads no file, so it is
    /// this text that [`trust`](Self::trust) trusts, whatever a guest writes meanwhile.
    pub fn proposed(dirs: &Dirs, workspace: &Path, text: &str) -> Result<Self, Error> {
        let workspace = real_path(workspace);
        let path = workspace.join(PROJECT_FILE);
        Ok(Self {
            is_trusted: false,
            document: file::parse(&path, text, &dirs.home)?,
            path,
            workspace,
            text: text.into(),
        })
    }

    /// Compares the text with what is at the file's path now. This follows no symlink.
    pub fn existing_file(&self) -> ExistingFile {
        if file::is_absent(&self.path) {
            return ExistingFile::Absent;
        }
        let is_regular = self.path.symlink_metadata().is_ok_and(|it| it.is_file());
        let has_text =
            || file::read_if_present(&self.path).is_ok_and(|it| it.as_ref() == Some(&self.text));
        if is_regular && has_text() {
            ExistingFile::Same
        } else {
            ExistingFile::Different
        }
    }

    /// Writes the file. Without `replace`, fails if anything is at its path. A symlink is replaced,
    /// and never followed.
    pub fn write(&self, replace: bool) -> Result<(), Error> {
        let write = || {
            let mut file = tempfile::Builder::new()
                .prefix(belljar_policy::paths::SCRATCH_PREFIX)
                .permissions(fs::Permissions::from_mode(0o666))
                .tempfile_in(&self.workspace)?;
            file.write_all(self.text.as_bytes())?;
            file.as_file().sync_data()?;
            if replace {
                file.persist(&self.path)?;
            } else {
                file.persist_noclobber(&self.path)?;
            }
            io::Result::Ok(())
        };
        write().map_err(|error| Error::Write(self.path.clone(), error))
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
            &digest(&self.text),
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

fn digest(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

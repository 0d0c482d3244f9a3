//! The user's trust in a `devcontainer.json`. It covers the exact text of that file and of its
//! Compose files, in one project, and the paths and ports that its variables lead to.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_supervisor::{directory_key, real_path};

use super::DevContainer;
use crate::{Dirs, Error, Result, files};

/// Returns the directory of a project's records, relative to the state directory.
fn records_dir(workspace: &Path) -> PathBuf {
    Path::new("trust-devcontainers").join(directory_key(workspace))
}

impl DevContainer {
    /// Returns whether the user has trusted the text that was read.
    pub fn is_trusted(&self, dirs: &Dirs) -> bool {
        let records = dirs.state.join(records_dir(&self.workspace));
        fs::read(records.join(directory_key(&self.path)))
            .is_ok_and(|digest| digest == self.digest.as_bytes())
    }

    /// Records that the user trusts the text that was read, in place of any earlier text.
    pub fn trust(&self, dirs: &Dirs) -> Result<()> {
        let records = dirs.private_dir(records_dir(&self.workspace))?;
        let path = records.join(directory_key(&self.path));
        files::replace(&path, self.digest.as_bytes()).map_err(Error::file("write", &path))
    }

    /// Revokes the trust in every dev container of `workspace`.
    pub fn distrust(dirs: &Dirs, workspace: &Path) -> Result<()> {
        let records = dirs.state.join(records_dir(&real_path(workspace)));
        match fs::remove_dir_all(&records) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::file("remove", &records)(error))
            }
            _ => Ok(()),
        }
    }
}

//! Gives the working directory the path by which the user reached it, through symlinks on the host.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use belljar_protocol::Alias;
use tracing::debug;

use crate::mounts;

/// The working directory's other path, if it works in this guest.
pub struct LogicalDir(Option<Alias>);

impl LogicalDir {
    /// Makes a symlink for each of `aliases` that the guest has nothing in place of. The last one is
    /// the working directory.
    pub fn create(aliases: &[Alias]) -> Self {
        for alias in aliases {
            if let Err(error) = link(alias.path.as_ref(), alias.real.as_ref()) {
                debug!(%error, path = ?alias.path, "cannot link a path of the working directory");
            }
        }
        let works = |it: &&Alias| fs::canonicalize(&it.path).is_ok_and(|real| real == it.real);
        Self(aliases.last().filter(works).cloned())
    }

    /// Returns the path under which a process is to know its directory `dir`.
    pub fn path_for(&self, dir: OsString) -> OsString {
        match &self.0 {
            Some(alias) if Path::new(&alias.real) == Path::new(&dir) => alias.path.clone(),
            _ => dir,
        }
    }
}

/// Makes `path` a symlink to the directory `real`, unless `path` exists. Writes nothing into a share.
fn link(path: &Path, real: &Path) -> io::Result<()> {
    let can_create = |path: &Path| {
        let existing = path.ancestors().find(|it| it.exists());
        existing.is_some_and(mounts::is_outside_shares)
    };
    if !real.exists() && can_create(real) {
        fs::create_dir_all(real)?;
    }
    if path.symlink_metadata().is_err() && can_create(path) {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        symlink(real, path)?;
    }
    Ok(())
}

//! Temporary files in the user's own directories, which are removed even if belljar is killed.
//!
//! Each has a record under `temporary/` in the state directory. The record has the temporary file's
//! name, holds the path of its directory, and is locked by the process that uses the file. So an
//! unlocked record is stale.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use belljar_protocol::tree;
use rustix::fs::renameat;
use tracing::{debug, warn};

use crate::dirs::Dirs;
use crate::files::open_directory;

const RECORDS: &str = "temporary";

/// A name for a temporary file or tree in a directory. Dropping this removes whatever has the name.
pub struct TempPath {
    dir: OwnedFd,
    name: OsString,
    /// The record and its lock. `None` if it could not be written, as on a full disk.
    record: Option<(PathBuf, File)>,
}

impl TempPath {
    /// Chooses a name in `dir`, which must be a real path. Creates nothing there. Also removes the
    /// temporary files of killed processes.
    pub fn new(dirs: &Dirs, dir: &Path) -> io::Result<Self> {
        Ok(Self::in_open_dir(&dirs.state, open_directory(dir)?))
    }

    /// Like [`new`](Self::new), given the state directory and an open directory.
    pub(crate) fn in_open_dir(state: &Path, dir: OwnedFd) -> Self {
        let records = state.join(RECORDS);
        remove_stale(&records);
        let name = tree::temporary_name();
        let record = write_record(&records, &name, &dir)
            .inspect_err(|error| warn!(%error, "cannot record a temporary file"))
            .ok();
        Self { dir, name, record }
    }

    /// Removes the temporary files of killed processes. A failure leaves them for the next call.
    pub fn remove_stale(dirs: &Dirs) {
        remove_stale(&dirs.state.join(RECORDS));
    }

    /// Returns the name in the directory.
    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// Renames the finished file or tree to `name`, in the same directory.
    pub fn persist(self, name: &OsStr) -> io::Result<()> {
        Ok(renameat(&self.dir, &self.name, &self.dir, name)?)
    }

    /// Removes whatever has the name now. The name can still be used afterwards.
    pub fn remove(&self) -> io::Result<()> {
        tree::remove(self.dir.as_fd(), &self.name)
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        let removed = self.remove().and_then(|()| match &self.record {
            Some((record, _lock)) => fs::remove_file(record),
            None => Ok(()),
        });
        // The record stays, so a later command tries again.
        if let Err(error) = removed {
            warn!(%error, "cannot remove a temporary file");
        }
    }
}

/// Creates and locks the record for the entry `name` of `dir`.
fn write_record(records: &Path, name: &OsStr, dir: &OwnedFd) -> io::Result<(PathBuf, File)> {
    let dir_path = fs::read_link(format!("/proc/self/fd/{}", dir.as_raw_fd()))?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(records)?;
    let path = records.join(name);
    let mut file = File::create_new(&path)?;
    file.lock()?;
    if let Err(error) = file.write_all(dir_path.as_os_str().as_bytes()) {
        fs::remove_file(&path)?;
        return Err(error);
    }
    Ok((path, file))
}

fn remove_stale(records: &Path) {
    // The directory is missing until there has been a temporary file.
    for record in fs::read_dir(records).into_iter().flatten().flatten() {
        if let Err(error) = remove_if_stale(&record.path(), &record.file_name()) {
            debug!(%error, record = ?record.path(), "cannot remove a stale temporary file");
        }
    }
}

/// Removes the temporary file `name` and its `record`, unless the record is locked.
fn remove_if_stale(record: &Path, name: &OsStr) -> io::Result<()> {
    let mut file = File::open(record)?;
    if file.try_lock().is_err() {
        return Ok(());
    }
    let mut dir = Vec::new();
    file.read_to_end(&mut dir)?;
    // An empty record is new, and its process is about to lock it.
    if dir.is_empty() {
        return Ok(());
    }
    match open_directory(OsStr::from_bytes(&dir).as_ref()) {
        Ok(dir) => tree::remove(dir.as_fd(), name)?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    fs::remove_file(record)
}

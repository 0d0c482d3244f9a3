//! Reads and writes belljar's own JSON files. It does not work in the jail.

use std::io;
use std::path::Path;

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{RootDir, TempFile, is_errno};

/// Reads and parses the file `name` in `dir`. Returns `None` if it does not exist.
pub(crate) fn read_json<T: DeserializeOwned>(dir: &RootDir, name: &str) -> io::Result<Option<T>> {
    match dir.open_regular(Path::new(name)) {
        Err(error) if is_errno(&error, Errno::NOENT) => Ok(None),
        opened => Ok(serde_json::from_reader(io::BufReader::new(opened?))?),
    }
}

/// Creates or replaces the file `name` in `dir` atomically. If `durable` is true, also syncs it to
/// disk.
pub(crate) fn write_json(
    dir: &RootDir,
    name: &str,
    value: &impl Serialize,
    durable: bool,
) -> io::Result<()> {
    let temp_file = TempFile::new(dir, Path::new(""));
    let file = temp_file.write(&serde_json::to_vec(value)?, 0o600)?;
    if durable {
        file.sync_all()?;
    }
    temp_file.persist(dir, Path::new(name))?;
    if durable {
        dir.sync_dir(Path::new(""))?;
    }
    Ok(())
}

//! JSON files on the host.

use std::fs;
use std::io;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, files};

/// Reads and parses a JSON file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> io::Result<T> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
    read().map_err(Error::file("read", path))
}

/// Replaces a JSON file atomically, so that it is never partly written, even after a crash.
pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || files::replace(path, &serde_json::to_vec_pretty(value)?);
    write().map_err(Error::file("write", path))
}

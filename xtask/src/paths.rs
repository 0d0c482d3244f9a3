//! The directories that the tasks use.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Returns the root of the repository.
pub fn repo_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

/// Returns `XDG_CACHE_HOME`, or else `~/.cache`.
pub fn cache_home() -> Result<PathBuf> {
    if let Some(directory) = std::env::var_os("XDG_CACHE_HOME") {
        return Ok(directory.into());
    }
    let home = std::env::home_dir().context("cannot find the home directory")?;
    Ok(home.join(".cache"))
}

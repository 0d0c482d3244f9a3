//! Reads the files that make up a policy.

use std::io::Read;
use std::path::{Path, PathBuf};

use belljar_policy::{Document, Layers, MAX_FILE_BYTES, Notice, Policy};

use crate::Dirs;

/// Why there is no policy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be read as text.
    #[error("cannot read {0:?}")]
    Read(PathBuf, #[source] std::io::Error),
    /// A file has a mistake.
    #[error(transparent)]
    Policy(#[from] belljar_policy::Error),
}

/// The policy for a sandbox in `workspace`, and what the user should be told about it.
pub fn load(
    _dirs: &Dirs,
    _workspace: &Path,
    files: &[PathBuf],
    flags: Document,
) -> Result<(Policy, Vec<Notice>), Error> {
    let parse = |path: &PathBuf| Ok(Document::parse(&path.to_string_lossy(), &read(path)?)?);
    let files = files.iter().map(parse).collect::<Result<_, Error>>()?;
    Ok(Policy::resolve(&Layers {
        files,
        flags,
        ..Layers::default()
    })?)
}

/// The variables of an `--env-file`. A name without a value stands for the host's.
pub fn env_file(path: &Path) -> Result<Vec<(String, Option<String>)>, Error> {
    Ok(belljar_policy::env_file::parse(
        &path.to_string_lossy(),
        &read(path)?,
    )?)
}

/// Reads one byte more than the parsers accept, so that they refuse what is too long.
fn read(path: &Path) -> Result<String, Error> {
    let read =
        || std::io::read_to_string(std::fs::File::open(path)?.take(MAX_FILE_BYTES as u64 + 1));
    read().map_err(|error| Error::Read(path.into(), error))
}

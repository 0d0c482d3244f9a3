//! Reads the policy that is embedded in the file of a CI job or of a CI runner.

use std::path::{Path, PathBuf};

use belljar_policy::{Document, Layers, Notice, Policy};
use serde::de::DeserializeOwned;

use super::{Error, file};
use crate::Dirs;

/// Reads a file whose top-level `keys` make a `T`, and whose other keys make a policy. The policy's
/// host paths are made absolute.
pub fn read<T: DeserializeOwned>(
    dirs: &Dirs,
    path: &Path,
    keys: &[&str],
) -> Result<(Document, T), Error> {
    let (mut document, settings) =
        Document::parse_with(&path.to_string_lossy(), &file::read(path)?, keys)?;
    file::make_paths_absolute(&mut document, &file::directory_of(path), &dirs.home);
    Ok((document, settings))
}

/// Returns the policy of the system's file, the user's, `document`, each of `files`, and `flags`.
///
/// The project's file is ignored, since it comes with the code that is to be confined.
pub fn load(
    dirs: &Dirs,
    workspace: &Path,
    document: Document,
    files: &[PathBuf],
    flags: Document,
) -> Result<(Policy, Vec<Notice>), Error> {
    let layers = Layers {
        files: vec![document],
        flags,
        ..super::implicit_layers(dirs, workspace, None)?
    };
    let (mut policy, notices) = super::resolve(dirs, workspace, layers, files)?;
    super::guard::protect_referenced_files(&mut policy, workspace);
    Ok((policy, notices))
}

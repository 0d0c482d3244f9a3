//! Masks the files of a directory that is copied for a guest, and not shared with it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use belljar_policy::paths::{FileRule, Kind};

use super::{MaskedFiles, linked_files};
use crate::common::config::{Role, ViewConfig};
use crate::error::Context;
use crate::supervisor::git;
use crate::supervisor::prepare::{ignores_case, mask_records, paths_beneath};

/// What a guest may have of a file.
#[derive(Debug, PartialEq, Eq)]
pub enum Seen {
    /// The file itself, whose name is not masked.
    Whole,
    /// This content, which has the file's length.
    Masked(Vec<u8>),
    /// Nothing, because the file cannot be parsed.
    Hidden,
}

impl MaskedFiles {
    /// Returns the masked files of the directory `dir`, as a sandbox with that workspace and these
    /// `rules` would have them. `local_dir` is as in [`Spec`](crate::Spec). Stores nothing.
    pub fn of_directory(dir: &Path, rules: &[FileRule], local_dir: &Path) -> crate::Result<Self> {
        let path = fs::canonicalize(dir).context("open", dir)?;
        let (git, _) =
            git::inspect_environment(&path).context("read the git configuration of", &path)?;
        let mut view = ViewConfig {
            role: Role::Workspace,
            path: path.clone(),
            writable: false,
            rules: rules.to_vec(),
            review: false,
            followed: Vec::new(),
            git,
            ignores_case: ignores_case(&path),
        };
        view.followed = paths_beneath(&path, &linked_files(&path, &view.rules()?));
        Self::new([&view], Vec::new(), mask_records(local_dir, &path), false)
    }

    /// Returns what a guest may have of the regular file whose real path is `path`. `open` is called
    /// only if its name is masked.
    pub fn seen(&self, path: &Path, open: impl FnOnce() -> io::Result<File>) -> io::Result<Seen> {
        let name = self.locate(path).and_then(|(view, path)| {
            let format = view.rules.scope(path, Kind::File).mask()?;
            Some(view.masked_name(path, format))
        });
        let Some(name) = name else {
            return Ok(Seen::Whole);
        };
        Ok(match self.render(&name, &open()?)? {
            Ok(masked) => Seen::Masked(masked.text().to_vec()),
            Err(_) => Seen::Hidden,
        })
    }
}

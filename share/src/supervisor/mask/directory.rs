//! Masks the files of a directory that is copied for a guest, and not shared with it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, FileRule, Format, Kind};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{MaskedFile, MaskedFiles, linked_files, lock};
use crate::common::config::{Role, ViewConfig};
use crate::common::disk::{RootDir, kind_of};
use crate::common::git::ReferenceFollower;
use crate::common::view::View;
use crate::error::Context;
use crate::supervisor::git;
use crate::supervisor::local::mask_records;
use crate::supervisor::shared_dir::{ignores_case, paths_beneath};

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

    /// Masks the files in `copy`, a private copy of the directory that [`of_directory`] was given,
    /// and deletes those that cannot be parsed. Returns the first few of either.
    ///
    /// [`of_directory`]: Self::of_directory
    pub fn mask_copy(&self, copy: &Path) -> crate::Result<Vec<MaskedFile>> {
        let root = RootDir::new(copy).context("open", copy)?;
        for view in &self.views {
            for (path, format) in masked_in_copy(view, &root, copy).context("search", copy)? {
                let masked = self.mask_in_place(view, &root, &path, format);
                masked.context("mask", &view.config.path.join(path))?;
            }
        }
        Ok(lock(&self.notices).take_waiting())
    }

    fn mask_in_place(
        &self,
        view: &View,
        root: &RootDir,
        path: &Path,
        format: Format,
    ) -> io::Result<()> {
        let Some(meta) = root.stat(path)?.filter(|meta| meta.is_file()) else {
            return Ok(());
        };
        let name = view.masked_name(path, format);
        let Ok(masked) = self.render(&name, &root.open_regular(path)?)? else {
            return root.remove(path, false);
        };
        if masked.has_secrets() {
            // Keys are often read-only.
            root.set_mode(path, 0o600)?;
            let mut file = root.open(path, OFlags::WRONLY)?;
            file.write_all(masked.text())?;
            file.set_modified(meta.modified()?)?;
            root.set_mode(path, meta.mode() & 0o7777)?;
        }
        Ok(())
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

/// Returns every path that the rules of `view` mask in `root`, which is the directory `copy`, and the
/// targets of the symlinks among them. Fails if any directory cannot be read.
fn masked_in_copy(
    view: &View,
    root: &RootDir,
    copy: &Path,
) -> io::Result<BTreeMap<PathBuf, Format>> {
    let rules = &view.rules;
    let mut found = BTreeMap::new();
    let mut pending = vec![(PathBuf::new(), rules.scope(Path::new(""), Kind::Directory))];
    while let Some((dir, dir_scope)) = pending.pop() {
        for name in root.list(&dir)? {
            let path = dir.join(name);
            let kind = kind_of(&root.stat(&path)?.ok_or(Errno::NOENT)?);
            let scope = rules.step(dir_scope, &path, kind);
            match (kind, scope.mask()) {
                _ if rules.decision(scope).disposition == Disposition::Hide => {}
                (Kind::Directory, _) => pending.push((path, scope)),
                (Kind::File, Some(format)) => drop(found.insert(path, format)),
                (Kind::Symlink, Some(format)) => {
                    // An absolute link leads to the original, whose copy must be masked too.
                    let in_copy = ReferenceFollower::new(root, copy, &view.config.git);
                    for follower in [in_copy, view.follower()] {
                        for target in follower.links_and_target(&path) {
                            found.entry(target).or_insert(format);
                        }
                    }
                }
                _ => {}
            }
        }
    }
    Ok(found)
}

//! Gives back the host's files that the guest moved into a hold, when the held change is dropped.
//!
//! The file server wrote the records of these moves, so each is checked against the rules again.
//! Nothing is overwritten, and nothing is written to a name that the host would run.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind};
use rustix::fs::OFlags;

use super::scan::HeldTree;
use super::{Held, Selection};
use crate::Result;
use crate::common::disk::{
    Moved, MovedFiles, MovedKind, SAFE_MODE, TempFile, Version, kind_of, parent,
};
use crate::error::Context;

/// How many other names are tried for a file whose own is taken.
const MAX_OTHER_NAMES: usize = 1000;
/// The longest name that leaves room for the suffix of another name.
const MAX_STEM_BYTES: usize = 240;

/// A file of the host's that the guest had moved into a hold, and that is back. The paths are
/// relative to the workspace, and absolute elsewhere. The guest may have chosen them, so escape them
/// before printing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Where the file was.
    pub from: PathBuf,
    /// Where it is now. That is the same path, unless the name has been taken since.
    pub path: PathBuf,
}

impl Held {
    /// Gives back the files that were moved to a path in `selection`, or to one that is no longer
    /// held.
    pub(super) fn restore_moved(&mut self, selection: &Selection) -> Result<Vec<Restored>> {
        let mut restored = Vec::new();
        for tree in &mut self.trees {
            let files = tree.restore_moved(selection);
            restored.extend(files.context("give back the moved files in", &tree.view.config.path)?);
        }
        Ok(restored)
    }
}

impl HeldTree {
    fn restore_moved(&mut self, selection: &Selection) -> io::Result<Vec<Restored>> {
        let store = self.store()?;
        let mut due = Vec::new();
        let mut dir_modes = HashMap::new();
        for moved in MovedFiles(store).list()? {
            if moved.kind != MovedKind::File {
                dir_modes.insert(moved.from.clone(), moved.mode);
            }
            if selection.contains(&self.absolute(&moved.to))
                || store.tree.stat(&moved.to)?.is_none()
            {
                due.push(moved);
            }
        }
        if due.is_empty() {
            return Ok(Vec::new());
        }

        // Since the move, the guest may have made a checkout whose hooks are at the old path.
        let dirs = due.iter().flat_map(|moved| parent(&moved.from).ancestors());
        for dir in dirs.collect::<HashSet<_>>() {
            self.view.follow_references(dir)?;
        }

        let mut restored = Vec::new();
        for moved in &due {
            match moved.kind {
                MovedKind::File => restored.extend(self.restore_file(moved, &dir_modes)?),
                MovedKind::EmptyDirectory if self.is_shared(&moved.from, Kind::Directory) => {
                    self.restore_dirs(&moved.from, &dir_modes)?;
                }
                MovedKind::EmptyDirectory | MovedKind::Directory => {}
            }
        }
        self.sync_file_system()?;
        for moved in &due {
            MovedFiles(self.store()?).remove(moved)?;
        }
        Ok(restored)
    }

    /// Drops the originals of the files whose held copies at `applied` have reached the host. Once
    /// nothing is held, drops them all.
    pub(super) fn forget_moved(&self, applied: &HashSet<&Path>) -> io::Result<()> {
        let store = self.store()?;
        let all = MovedFiles(store).list()?;
        let is_all_applied = !all.is_empty() && store.is_empty();
        for moved in all {
            if is_all_applied || applied.contains(&*moved.to) {
                MovedFiles(store).remove(&moved)?;
            }
        }
        Ok(())
    }

    fn is_shared(&self, path: &Path, kind: Kind) -> bool {
        matches!(
            self.view.disposition(path, kind),
            Disposition::Share | Disposition::Mask
        )
    }

    /// Creates `dir` and its parents where they are missing, with their old modes. Returns false if
    /// a file or a symlink is in the way.
    fn restore_dirs(&self, dir: &Path, modes: &HashMap<PathBuf, u32>) -> io::Result<bool> {
        let host = &self.view.host;
        let dirs: Vec<_> = dir.ancestors().collect();
        for dir in dirs.into_iter().rev() {
            match host.stat(dir)? {
                Some(meta) if meta.is_dir() => {}
                Some(_) => return Ok(false),
                None => {
                    host.make_dir(dir, 0o777)?;
                    if let Some(mode) = modes.get(dir) {
                        host.set_mode(dir, (mode & SAFE_MODE) | 0o700)?;
                    }
                }
            }
        }
        Ok(true)
    }

    /// Writes the original of one file to its old path or, failing that, to `NAME.restored` beside
    /// it or at the top of the shared directory. Returns `None` if the host has it already.
    fn restore_file(
        &self,
        moved: &Moved,
        dir_modes: &HashMap<PathBuf, u32>,
    ) -> io::Result<Option<Restored>> {
        let host = &self.view.host;
        let kept = &self.store()?.dir;
        let Some(meta) = kept.stat(&moved.original)? else {
            return Ok(None);
        };
        if !meta.is_file() && !meta.is_symlink() {
            return Ok(None);
        }
        let version = Version::of(kept, &moved.original, &meta)?;
        // A file with a masked name and nothing to mask has landed at once.
        if self.store()?.tree.stat(&moved.to)?.is_none()
            && Version::at(host, &moved.to)?.as_ref() == Some(&version)
        {
            return Ok(None);
        }

        let mut stem = moved.from.file_name().unwrap_or_default();
        if stem.len() > MAX_STEM_BYTES {
            stem = "file".as_ref();
        }
        let other_name = |number: usize| {
            let mut name = stem.to_owned();
            name.push(".restored");
            if number > 1 {
                name.push(format!("-{number}"));
            }
            name
        };
        let other_paths = [parent(&moved.from), Path::new("")]
            .into_iter()
            .flat_map(|dir| (1..=MAX_OTHER_NAMES).map(move |n| dir.join(other_name(n))));

        for path in [moved.from.clone()].into_iter().chain(other_paths) {
            if !self.is_shared(&path, kind_of(&meta))
                || !self.restore_dirs(parent(&path), dir_modes)?
            {
                continue;
            }
            match Version::at(host, &path)? {
                Some(present) if present == version => return Ok(None),
                Some(_) => continue,
                None => {}
            }
            let copy = TempFile::new(host, parent(&path));
            copy.copy(kept, &moved.original, &meta, true)?;
            if meta.is_file() {
                if let Some(time) = moved.modified {
                    host.open(copy.path(), OFlags::RDONLY)?.set_modified(time)?;
                }
                host.set_mode(copy.path(), moved.mode & SAFE_MODE)?;
            }
            copy.persist(host, &path)?;
            return Ok(Some(Restored {
                from: self.display_path(&moved.from),
                path: self.display_path(&path),
            }));
        }
        Err(io::Error::other(format!(
            "there is no free, shared name for {:?}",
            moved.from
        )))
    }
}

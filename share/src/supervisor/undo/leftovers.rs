//! Names an `undo`'s temporary files, and removes those that a failed or killed one has left.
//!
//! Each is beside the entry that it is to become. The journal's `undo.json` lists their directories.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::paths::SCRATCH_PREFIX;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::Result;
use crate::common::disk::{RootDir, TreeId, TreePath, digest, is_errno, raw_path};
use crate::error::Context;
use crate::supervisor::journal::JournalDir;

const LIST_FILE: &str = "undo.json";
const TAG: &str = "undo-";

/// Returns whether `path` is, or is beneath, a temporary name of any `undo`.
pub(super) fn is_temporary(path: &Path) -> bool {
    let names = path.iter().map(|name| name.as_encoded_bytes());
    let mut tags = names.filter_map(|name| name.strip_prefix(SCRATCH_PREFIX.as_bytes()));
    tags.any(|tag| tag.starts_with(TAG.as_bytes()))
}

#[derive(Serialize, Deserialize)]
struct ListedDir(TreeId, #[serde(with = "raw_path")] PathBuf);

/// The temporary names of one `undo`, and those that earlier ones of the same journal have left.
pub(super) struct TemporaryNames<'a> {
    journal: &'a JournalDir,
    /// The start of every such name. Another journal's `undo` may be using the same directory.
    prefix: String,
    own_prefix: String,
    count: u64,
    earlier_dirs: BTreeSet<TreePath>,
    own_dirs: BTreeSet<TreePath>,
}

impl<'a> TemporaryNames<'a> {
    pub(super) fn new(journal: &'a JournalDir) -> Self {
        let listed = journal
            .read::<Vec<ListedDir>>(LIST_FILE)
            .unwrap_or_else(|error| {
                warn!(
                    code = error.code(),
                    "cannot read where an earlier undo left temporary files"
                );
                None
            });
        let prefix = format!(
            "{SCRATCH_PREFIX}{TAG}{:.8}-",
            digest(journal.id().as_bytes())
        );
        Self {
            journal,
            own_prefix: format!("{prefix}{:08x}-", RandomState::new().hash_one(()) >> 32),
            prefix,
            count: 0,
            earlier_dirs: listed
                .into_iter()
                .flatten()
                .map(|ListedDir(tree, path)| TreePath::new(tree, path))
                .collect(),
            own_dirs: BTreeSet::new(),
        }
    }

    pub(super) fn has_leftovers(&self) -> bool {
        !self.earlier_dirs.is_empty()
    }

    /// Returns the directories that may have leftovers.
    pub(super) fn earlier_dirs(&self) -> impl Iterator<Item = &TreePath> {
        self.earlier_dirs.iter()
    }

    /// Returns a new name in `dir`. Call [`save`](Self::save) before using it.
    pub(super) fn next(&mut self, dir: TreePath) -> PathBuf {
        self.count += 1;
        let path = dir.path.join(format!("{}{}", self.own_prefix, self.count));
        self.own_dirs.insert(dir);
        path
    }

    pub(super) fn save(&self) -> Result<()> {
        let dirs = self.earlier_dirs.union(&self.own_dirs);
        let listed: Vec<_> = dirs
            .map(|dir| ListedDir(dir.tree, dir.path.clone()))
            .collect();
        self.journal.write(LIST_FILE, &listed)
    }

    /// Notes that no temporary name is left.
    pub(super) fn finish(&self) -> Result<()> {
        match self.journal.root.remove(Path::new(LIST_FILE), false) {
            Err(error) if is_errno(&error, Errno::NOENT) => Ok(()),
            other => other.context("write to", self.journal.path()),
        }
    }

    /// Calls `remove` for everything that earlier `undo`s left in `dir`, a directory's entries
    /// first. It also gets whether that is a directory.
    pub(super) fn for_each_leftover(
        &self,
        root: &RootDir,
        dir: &Path,
        mut remove: impl FnMut(&Path, bool) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut found = Vec::new();
        for name in root.list(dir)? {
            let text = name.to_string_lossy();
            if text.starts_with(&self.prefix) && !text.starts_with(&self.own_prefix) {
                let path = dir.join(&name);
                found.push((path.clone(), root.has_dir(&path)?));
                root.walk(&path, |child, meta| {
                    found.push((child.to_owned(), meta.is_dir()));
                    Ok(true)
                })?;
            }
        }
        found
            .iter()
            .rev()
            .try_for_each(|(path, is_dir)| remove(path, *is_dir))
    }
}

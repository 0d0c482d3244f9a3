//! Shows the changes that have already reached the host's files, as `diff --all` does.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Kind, PathRules};

use super::Journal;
use super::target::Selection;
use crate::common::disk::TreePath;
use crate::common::journal::Fingerprint;
use crate::supervisor::held::{MAX_SHOWN_BYTES, PatchSide};
use crate::supervisor::journal::{Entry, Reader, is_git_internal, landed_since, last_changed_run};
use crate::{Action, Patch, Result};

/// One of the host's files that a run has changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LandedChange {
    /// The file. A path in the workspace is relative to it.
    pub path: PathBuf,
    /// What was done to it.
    pub action: Action,
    /// What it is, or was if it is deleted.
    pub kind: Kind,
    /// Whether its name is masked, so that its patch leaves the content out.
    pub is_masked: bool,
    at: TreePath,
    entry: Entry,
}

/// What a run has changed among the host's files, outside git directories.
#[derive(Debug)]
pub struct LandedChanges<'a> {
    /// The changed files and symlinks, sorted by path.
    pub changes: Vec<LandedChange>,
    reader: Reader<'a>,
}

impl Journal {
    /// Returns what a default [`undo`](Self::undo) would take back on the host, at and beneath
    /// `paths` if there are any. Fails if nothing is recorded at one of them.
    pub fn landed(&self, paths: &[PathBuf]) -> Result<LandedChanges<'_>> {
        let reader = Reader::new(&self.dir)?;
        let selection = Selection::new(&reader, paths)?;
        let mut rules = PathRules::new(&self.dir.manifest.mask_rules, false)?;
        let mut is_masked = |at: &TreePath| {
            let tree = self.dir.manifest.tree(at.tree);
            rules.set_top(tree.map_or(Path::new(""), |tree| &tree.shared));
            rules.scope(&at.path, Kind::File).mask().is_some()
        };
        let mut changes = Vec::new();
        let start = last_changed_run(&reader);
        for landed in start
            .map(|start| landed_since(&reader, start))
            .unwrap_or_default()
        {
            let is_shown = self
                .dir
                .manifest
                .tree(landed.at.tree)
                .is_some_and(|tree| !is_git_internal(tree, &landed.at.path));
            if let Some(action) = landed
                .action()
                .filter(|_| is_shown && selection.contains(landed.at))
            {
                let file = if landed.has_file() {
                    landed.left
                } else {
                    landed.entry.before.fingerprint
                };
                changes.push(LandedChange {
                    path: reader.describe(landed.at),
                    action,
                    kind: if file.is_symlink() {
                        Kind::Symlink
                    } else {
                        Kind::File
                    },
                    is_masked: is_masked(landed.at),
                    at: landed.at.clone(),
                    entry: landed.entry.clone(),
                });
            }
        }
        Ok(LandedChanges { changes, reader })
    }
}

impl LandedChanges<'_> {
    /// Returns the patch from the user's version of a file to what the host has now.
    pub fn patch(
        &self,
        LandedChange {
            path,
            at,
            entry,
            action,
            is_masked,
            ..
        }: &LandedChange,
    ) -> Patch {
        let side =
            |file: Fingerprint, target: Option<PathBuf>, read: &dyn Fn() -> Option<Vec<u8>>| {
                let (mode, content) = match file.file_type() {
                    0 | libc::S_IFDIR => return None,
                    libc::S_IFLNK => (
                        libc::S_IFLNK,
                        target.map(|it| it.as_os_str().as_bytes().into()),
                    ),
                    libc::S_IFREG if !is_masked => (file.mode, read()),
                    _ => (file.mode, None),
                };
                Some(PatchSide { mode, content })
            };
        let read_old = || self.reader.read_version(at, entry, MAX_SHOWN_BYTES);
        let old = side(
            entry.before.fingerprint,
            Some(entry.target.clone()),
            &read_old,
        );
        let new = self
            .reader
            .root(at.tree)
            .ok()
            .filter(|_| *action != Action::Deleted)
            .and_then(|root| {
                let now = self.reader.stat(at).ok()?.fingerprint;
                side(now, root.read_link(&at.path).ok(), &|| {
                    root.read(&at.path, MAX_SHOWN_BYTES).ok()
                })
            });
        Patch::between(path, old, new, false)
    }
}

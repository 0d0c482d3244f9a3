//! Lists, shows, applies and discards a sandbox's held changes: the guest's writes that were kept
//! in a *store* instead of the host's files, for the user to review. A *tree* is one shared
//! directory with its store.
//!
//! This code runs outside the file server's jail, on files that a guest wrote. So it accesses those
//! files and the workspace only through [`RootDir`], and runs no program that the workspace names.

mod access;
mod apply;
mod branch;
mod commits;
mod databases;
mod dir;
mod discard;
mod fast_forward;
#[cfg(test)]
mod fast_forward_test;
#[cfg(test)]
mod held_test;
#[cfg(test)]
mod limits_test;
mod locking;
mod masked;
mod merge;
#[cfg(test)]
mod merge_test;
#[cfg(test)]
mod modes_test;
mod notable;
mod patch;
mod progress;
mod recording;
mod relocate;
mod restore;
#[cfg(test)]
mod restore_test;
mod scan;
mod shown;
mod staging;
mod summary;
mod transfer;

use std::collections::HashSet;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use tracing::{debug, warn};

pub use self::apply::{Applied, ApplyOptions};
pub use self::commits::HeldRef;
pub(crate) use self::dir::HeldDir;
pub use self::discard::Discarded;
pub use self::fast_forward::{Branch, BranchState};
use self::locking::{LOCK_TIMEOUT, lock};
pub use self::masked::MaskConflict;
pub use self::notable::Notable;
pub use self::patch::{Line, LineKind, Patch};
pub(crate) use self::patch::{MAX_SHOWN_BYTES, PatchSide};
use self::progress::ProgressListener;
pub use self::progress::{Pass, Progress};
pub(crate) use self::recording::LockedHeldDir;
pub use self::restore::Restored;
use self::scan::HeldTree;
pub use self::scan::{Action, Change, Conflict};
use self::shown::SHOWN_FILE;
pub use self::summary::Summary;
pub use self::transfer::Transfer;
use crate::common::config::Role;
use crate::common::disk::{RootDir, Store, is_errno};
use crate::common::view::View;
use crate::error::Context;
use crate::supervisor::git;
use crate::supervisor::journal::JournalSpec;
use crate::{Error, Result};

/// One sandbox's held changes. The sandbox may be running.
#[derive(Debug)]
pub struct Held {
    held_dir: Arc<HeldDir>,
    trees: Vec<HeldTree>,
    journal: Option<JournalSpec>,
    progress: ProgressListener,
}

/// The changes that are waiting for `apply`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Pending {
    /// The changed files, sorted by path. A directory is listed only if none of its entries is.
    pub changes: Vec<Change>,
    /// The branches and tags that the guest has created or moved under `--review`.
    pub refs: Vec<HeldRef>,
    /// Whether an `apply` was interrupted. The next one finishes it.
    pub interrupted: bool,
}

impl Pending {
    /// Returns whether nothing is held, so that removing the sandbox would lose nothing.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.refs.is_empty() && !self.interrupted
    }
}

/// The absolute paths that a command is limited to. An empty list selects everything.
struct Selection(Vec<PathBuf>);

impl Selection {
    fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether the path `absolute` is at or beneath a selected path.
    fn contains(&self, absolute: &Path) -> bool {
        self.is_all() || self.0.iter().any(|selected| absolute.starts_with(selected))
    }
}

impl Held {
    /// Opens the `held_dir` of a sandbox that has been started. Returns `None` if the directory
    /// does not exist. Creates any missing store. Fails if the format is newer, or if changes are
    /// held for a shared directory that is gone.
    pub fn open(dir: &Path) -> Result<Option<Self>> {
        let held_dir = match HeldDir::open(dir) {
            Err(error) if is_errno(&error, Errno::NOENT) => return Ok(None),
            other => Arc::new(other.context("open", dir)?),
        };
        let mut trees = Vec::new();
        for config in held_dir.read_views()? {
            let store = held_dir.open_store(config.role)?;
            let host = match RootDir::new(&config.path) {
                // A missing directory is an error only if changes are held for it.
                Err(error) if store.as_ref().is_some_and(|store| store.is_empty()) => {
                    debug!(%error, path = ?config.path, "skipping a shared directory that is gone");
                    continue;
                }
                Err(error) if is_errno(&error, Errno::NOENT) || is_errno(&error, Errno::NOTDIR) => {
                    return Err(Error::DirectoryMissing { path: config.path });
                }
                other => other.context("open", &config.path)?,
            };
            let host = access::with_lender(host, &held_dir).context("open", &config.path)?;
            let store = store.map(|store| Store::open(access::with_lender(store.dir, &held_dir)?));
            let store = store.transpose().context("open", dir)?;
            let view = View::new(config, host, store, None)?;
            trees.push(HeldTree::new(view, Arc::clone(&held_dir)));
        }
        Ok(Some(Self {
            held_dir,
            trees,
            journal: None,
            progress: ProgressListener::default(),
        }))
    }

    /// Deletes a sandbox's `held_dir` or a workspace's `local_dir` with all its contents, even if a
    /// guest made some of them unreadable. Succeeds if the directory does not exist.
    pub fn remove_dir(dir: &Path) -> Result<()> {
        let root = match RootDir::new(dir) {
            Err(error) if is_errno(&error, Errno::NOENT) => return Ok(()),
            other => other.context("open", dir)?,
        };
        let made_accessible = root.walk(Path::new(""), |path, meta| {
            access::make_dir_accessible(&root, path, meta)?;
            Ok(true)
        });
        // The removal may still succeed. If it does not, it reports its own error.
        if let Err(error) = made_accessible {
            debug!(%error, ?dir, "cannot make every held directory accessible");
        }
        fs::remove_dir_all(dir).context("remove", dir)
    }

    /// Returns the workspace that the changes are held for, if the sandbox has one.
    pub fn workspace(&self) -> Option<&Path> {
        Some(&self.tree(Role::Workspace).ok()?.view.config.path)
    }

    /// Returns whether the sandbox runs with `--review`, which holds every write.
    pub fn is_review(&self) -> bool {
        self.tree(Role::Workspace)
            .is_ok_and(|tree| tree.view.config.review)
    }

    /// Scans the stores, and returns everything that is held. Reads and hashes the held files,
    /// and takes the lock only to open an unreadable one. Fails if too much is held to list.
    pub fn pending(&mut self) -> Result<Pending> {
        self.scan()?;
        self.pending_in(&Selection(Vec::new()))
    }

    /// Returns the tree with this role. Fails if the sandbox has none.
    fn tree(&self, role: Role) -> Result<&HeldTree> {
        let mut trees = self.trees.iter();
        let tree = trees.find(|tree| tree.view.config.role == role);
        tree.ok_or(Errno::NOENT)
            .context("find the directory of the changes in", self.held_dir.path())
    }

    /// Compares each store with the host's files, and keeps the results in the trees.
    fn scan(&mut self) -> Result<()> {
        let path = self.held_dir.path();
        for tree in &mut self.trees {
            tree.scan(&self.progress)
                .context("read the held changes in", path)?;
        }
        Ok(())
    }

    /// Returns the changes in `selection` that the last scan found, and the moved refs. Reads git's
    /// index to mark the tracked files.
    fn pending_in(&self, selection: &Selection) -> Result<Pending> {
        let mut pending = Pending {
            interrupted: self.is_interrupted()?,
            ..Pending::default()
        };
        for tree in &self.trees {
            let mut changes = tree.changes(selection);
            if tree.view.config.role == Role::Workspace && !changes.is_empty() {
                let held: HashSet<_> = changes.iter().map(|change| &*change.path).collect();
                let mut tracked = HashSet::new();
                let read = git::for_each_tracked_path(&tree.view.config.git, |path| {
                    if held.contains(path) {
                        tracked.insert(path.to_owned());
                    }
                });
                // The guest can corrupt the index. That must not keep the user from seeing the
                // list.
                if let Err(error) = read {
                    warn!(%error, "cannot read git's index, so changes may be shown as untracked");
                }
                for change in &mut changes {
                    change.tracked = tracked.contains(&change.path);
                }
            }
            pending.changes.extend(changes);

            let mut refs = self.moved_refs(tree)?;
            refs.retain(|held| selection.contains(&tree.absolute(&held.git_dir)));
            pending.refs.extend(refs);
        }
        Ok(pending)
    }

    /// Converts the user's paths to a selection. If `all` is given, fails for a path at which
    /// nothing is held, because that is probably a typo.
    fn select(&self, paths: &[PathBuf], all: Option<&Pending>) -> Result<Selection> {
        let workspace = self.workspace().unwrap_or(Path::new("/"));
        let mut selected = Vec::new();
        for path in paths {
            let mut absolute = PathBuf::new();
            for component in workspace.join(path).components() {
                match component {
                    Component::ParentDir => drop(absolute.pop()),
                    other => absolute.push(other),
                }
            }

            let is_held = |all: &Pending| {
                let files = all.changes.iter().map(|change| &change.path);
                let mut held = files.chain(all.refs.iter().map(|held| &held.repository));
                held.any(|held| workspace.join(held).starts_with(&absolute))
            };
            if !all.is_none_or(is_held) {
                return Err(Error::NothingHeld { path: path.clone() });
            }
            selected.push(absolute);
        }
        Ok(Selection(selected))
    }
}

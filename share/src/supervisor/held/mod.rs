//! The changes that a sandbox holds back: listing them, showing them, and landing or dropping them.
//!
//! All of this runs in the supervisor, on files that a guest wrote. It reaches them, and the
//! workspace, only through [`Root`], and runs no program that the workspace names.

mod apply;
mod branch;
mod commits;
mod dir;
mod discard;
#[cfg(test)]
mod held_test;
#[cfg(test)]
mod limits_test;
mod patch;
mod scan;
mod staging;
mod summary;
mod transfer;

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub use self::apply::{Applied, ApplyOptions};
pub use self::commits::HeldRef;
pub(crate) use self::dir::Folder;
pub use self::patch::{Line, LineKind, Patch};
use self::scan::Tree;
pub use self::scan::{Action, Change, Conflict};
pub use self::summary::Summary;
pub use self::transfer::Passed;
use crate::common::config::Role;
use crate::common::disk::{Root, digest, is};
use crate::common::view::View;
use crate::error::Context;
use crate::supervisor::git;
use crate::{Error, Result};

/// What `diff` last showed: for each change, the digest of what would land.
const SHOWN: &str = "shown.json";
type Shown = BTreeMap<String, String>;

/// The server holds the lock for one request at a time, so this is only reached if it hangs.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);

/// One sandbox's held changes. The sandbox may be running.
#[derive(Debug)]
pub struct Held {
    folder: Folder,
    trees: Vec<Tree>,
}

/// What waits for `apply`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Pending {
    /// Files, in the order of their paths. A directory is listed only if nothing in it is.
    pub changes: Vec<Change>,
    /// The branches and tags that a guest under review has moved.
    pub refs: Vec<HeldRef>,
    /// Whether an `apply` was cut short, and the next one will finish it.
    pub interrupted: bool,
}

impl Pending {
    /// Whether nothing would be lost with the sandbox.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.refs.is_empty() && !self.interrupted
    }

    fn fingerprints(&self) -> impl Iterator<Item = (&Path, String, String)> {
        let key =
            |kind: &str, path: &Path| format!("{kind}{}", digest(path.as_os_str().as_bytes()));
        let files = self.changes.iter().map(move |change| {
            let held = serde_json::to_vec(&change.record.held).unwrap_or_default();
            (
                change.path.as_path(),
                key("file:", &change.path),
                digest(&held),
            )
        });
        let refs = self.refs.iter().map(move |held| {
            let name = Path::new(&held.name);
            (
                name,
                key("ref:", &held.repository.join(name)),
                held.id.clone(),
            )
        });
        files.chain(refs)
    }
}

/// The paths that a command is limited to. With none, it takes all.
struct Selection(Vec<PathBuf>);

impl Selection {
    fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    fn has(&self, absolute: &Path) -> bool {
        self.is_all() || self.0.iter().any(|chosen| absolute.starts_with(chosen))
    }
}

impl Held {
    /// Opens the `held_dir` of a sandbox that has been started. `None` if there is none.
    pub fn open(dir: &Path) -> Result<Option<Self>> {
        let folder = match Folder::open(dir) {
            Err(error) if is(&error, Errno::NOENT) => return Ok(None),
            other => other.context("open", dir)?,
        };
        let mut trees = Vec::new();
        for config in folder.views()? {
            let store = folder.store(config.role)?;
            let host = match Root::new(&config.path) {
                // A directory that is gone is no obstacle unless something was held for it.
                Err(_) if store.as_ref().is_some_and(|store| store.is_empty()) => continue,
                other => other.context("open", &config.path)?,
            };
            trees.push(Tree::new(View::new(config, host, store, None)?));
        }
        Ok(Some(Self { folder, trees }))
    }

    /// Deletes a directory with held or local files in it, even those that a guest made unreadable.
    pub fn remove_dir(dir: &Path) -> Result<()> {
        let root = match Root::new(dir) {
            Err(error) if is(&error, Errno::NOENT) => return Ok(()),
            other => other.context("open", dir)?,
        };
        let _ = root.walk(Path::new(""), |path, meta| {
            scan::open_up(&root, path, meta).map(|()| true)
        });
        fs::remove_dir_all(dir).context("remove", dir)
    }

    /// The directory that the changes are held for.
    pub fn workspace(&self) -> Option<&Path> {
        Some(&self.tree(Role::Workspace).ok()?.view.config.path)
    }

    /// Whether the sandbox holds everything.
    pub fn is_review(&self) -> bool {
        self.tree(Role::Workspace)
            .is_ok_and(|tree| tree.view.config.review)
    }

    /// All that is held.
    pub fn pending(&mut self) -> Result<Pending> {
        self.scan()?;
        self.listed(&Selection(Vec::new()))
    }

    /// What is held at and beneath `paths`, or anywhere, for the user to look at. From now on
    /// [`apply`](Self::apply) refuses whatever differs from this.
    ///
    /// Here and elsewhere, a relative path starts from the workspace.
    pub fn show(&mut self, paths: &[PathBuf]) -> Result<Pending> {
        let all = self.pending()?;
        let selection = self.select(paths, Some(&all))?;
        let chosen = self.listed(&selection)?;
        let earlier = self
            .folder
            .read::<Shown>(SHOWN)?
            .filter(|_| !selection.is_all());
        let record = |(_, key, value)| (key, value);
        let mut shown = earlier.unwrap_or_else(|| all.fingerprints().map(record).collect());
        shown.extend(chosen.fingerprints().map(record));
        self.folder.write(SHOWN, &shown, false)?;
        Ok(chosen)
    }

    fn check_shown(&self, pending: &Pending) -> Result<()> {
        let Some(shown) = self.folder.read::<Shown>(SHOWN)? else {
            return Ok(());
        };
        let mut all = pending.fingerprints();
        match all.find(|(_, key, value)| shown.get(key) != Some(value)) {
            Some((path, ..)) => Err(Error::ChangedSinceShown { path: path.into() }),
            None => Ok(()),
        }
    }

    fn tree(&self, role: Role) -> Result<&Tree> {
        let mut trees = self.trees.iter();
        let tree = trees.find(|tree| tree.view.config.role == role);
        tree.ok_or(Errno::NOENT)
            .context("find the directory of the changes in", self.folder.path())
    }

    fn scan(&mut self) -> Result<()> {
        let path = self.folder.path();
        let mut trees = self.trees.iter_mut();
        trees.try_for_each(|tree| tree.scan().context("read the held changes in", path))
    }

    /// What the last scan found in `selection`.
    fn listed(&self, selection: &Selection) -> Result<Pending> {
        let mut pending = Pending {
            interrupted: self.is_interrupted()?,
            ..Pending::default()
        };
        for tree in &self.trees {
            let mut changes = tree.changes();
            changes.retain(|change| selection.has(&tree.absolute(&change.record.path)));
            if tree.view.config.role == Role::Workspace && !changes.is_empty() {
                let held: HashSet<_> = changes.iter().map(|change| &*change.path).collect();
                let mut tracked = HashSet::new();
                // The guest can write the index. That must not keep the user from seeing the list.
                let _ = git::tracked_paths(&tree.view.config.git, |path| {
                    tracked.extend(held.contains(path).then(|| path.to_owned()));
                });
                for change in &mut changes {
                    change.tracked = tracked.contains(&change.path);
                }
            }
            pending.changes.extend(changes);
            let mut refs = self.moved_refs(tree)?;
            refs.retain(|held| selection.has(&tree.absolute(&held.git_dir)));
            pending.refs.extend(refs);
        }
        Ok(pending)
    }

    /// Fails for a path at which nothing is held, since that is most likely a slip.
    fn select(&self, paths: &[PathBuf], all: Option<&Pending>) -> Result<Selection> {
        let workspace = self.workspace().unwrap_or(Path::new("/"));
        let mut chosen = Vec::new();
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
            chosen.push(absolute);
        }
        Ok(Selection(chosen))
    }
}

/// Stops the guest's writes, and any other command, until the result is dropped.
fn lock(folder: &Folder, patience: Duration) -> Result<File> {
    let acquire = || {
        let (file, start) = (folder.lock_file()?, Instant::now());
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if start.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(TryLockError::WouldBlock) => return Ok(None),
                other => return other.map(|()| Some(file)).map_err(io::Error::from),
            }
        }
    };
    let dir = folder.path();
    acquire()
        .context("lock", dir)?
        .ok_or_else(|| Error::Busy { dir: dir.into() })
}

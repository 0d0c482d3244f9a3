//! Finds a shared repository's *other checkouts*: those that the guest cannot write, because they
//! are outside the shares, hidden or read-only.
//!
//! Git keeps each checkout's `HEAD`, index and submodules in the repository (see
//! gitrepository-layout(5)), so the guest sees those but not the checkout's files. Its git would
//! conclude that the checkout was deleted. Git's own remedy, for a worktree on a drive that is not
//! mounted, is a file named `locked`. The guest sees one for each other checkout, and the host does
//! not.
//!
//! The answers come from the host's files each time, so they cover a worktree that the host adds
//! during a run. `jailed/view/other_checkouts.rs` refuses the writes that would harm one.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use belljar_policy::paths::{Disposition, Kind, Scope};

use super::config::Role;
use super::disk::{RootDir, Store, parent};
use super::git::{head_branch, path_from_bytes};
use super::view::{Entry, Layer, View};

/// The file in the held store's directory that the guest reads as each `locked` file.
pub(crate) const LOCK_REASON_FILE: &str = "worktree-lock";
/// Git shows this text when it refuses to touch a locked worktree.
const LOCK_REASON: &[u8] = b"it is outside the sandbox, so only the host can change it\n";

/// The entries of a git directory that belong to its main checkout alone, apart from the files with
/// upper-case names such as `HEAD`.
const MAIN_CHECKOUT_PATHS: &[&str] = &[
    "index",
    "info/sparse-checkout",
    "logs/HEAD",
    "modules",
    "rebase-apply",
    "rebase-merge",
    "refs/bisect",
    "refs/rewritten",
    "refs/worktree",
    "sequencer",
];

/// The limit on [`GuestWorktrees`]. A further one is taken for the host's.
const MAX_GUEST_WORKTREES: usize = 1024;

/// The worktrees that the guest has added in this run, where a `share` rule lets their `gitdir`
/// files reach the host, as in a job. Each `worktrees/ID` has the inode number and creation time of
/// that file, because the host may prune the worktree and add one of its own under the same name.
#[derive(Debug, Default)]
pub(crate) struct GuestWorktrees(HashMap<PathBuf, (u64, Option<SystemTime>)>);

impl GuestWorktrees {
    fn identity(meta: &Metadata) -> (u64, Option<SystemTime>) {
        (meta.ino(), meta.created().ok())
    }

    /// Records that the guest has created `entry` at `path`.
    pub(crate) fn note_created(&mut self, path: &Path, entry: &Entry) {
        let dir = parent(path);
        if entry.layer == Layer::Host
            && path.ends_with("gitdir")
            && parent(dir).ends_with("worktrees")
            && (self.0.len() < MAX_GUEST_WORKTREES || self.0.contains_key(dir))
        {
            self.0.insert(dir.into(), Self::identity(&entry.meta));
        }
    }

    fn contains(&self, host: &RootDir, dir: &Path) -> bool {
        self.0.get(dir).is_some_and(|created| {
            matches!(host.stat(&dir.join("gitdir")), Ok(Some(meta)) if Self::identity(&meta) == *created)
        })
    }
}

/// Creates the [`LOCK_REASON_FILE`] in a held store.
pub(crate) fn write_lock_reason(store: &Store) -> io::Result<()> {
    let temp_file = store.temp_file();
    temp_file.write(LOCK_REASON, 0o444)?;
    temp_file.persist(&store.dir, Path::new(LOCK_REASON_FILE))
}

/// Returns whether `entry` came from [`OtherCheckouts::lock_file`].
pub(crate) fn is_lock_file(entry: &Entry) -> bool {
    entry.layer == Layer::Held && entry.disposition == Disposition::Readonly
}

/// Returns whether `path`, in a git directory, is the main checkout's or is a lock for such a file.
fn belongs_to_main_checkout(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    let bytes = bytes.strip_suffix(b".lock").unwrap_or(bytes);
    let is_pseudo_ref =
        !bytes.is_empty() && bytes.iter().all(|&b| b.is_ascii_uppercase() || b == b'_');
    let mut own = MAIN_CHECKOUT_PATHS.iter();
    is_pseudo_ref || own.any(|own| path_from_bytes(bytes).starts_with(own))
}

/// The other checkouts of the repositories in one view. All paths are relative to the view.
pub(crate) struct OtherCheckouts<'a>(pub(crate) &'a View);

impl OtherCheckouts<'_> {
    /// Returns the `locked` file that the guest sees at `path`, where the host has nothing. `dir` is
    /// the scope of the parent directory.
    pub(crate) fn lock_file(&self, dir: Scope, path: &Path) -> io::Result<Option<Entry>> {
        let Some(store) = self.0.held.as_ref().filter(|_| dir.in_git_dir()) else {
            return Ok(None);
        };
        if !path.ends_with("locked") || !self.is_out_of_reach(parent(path)) {
            return Ok(None);
        }
        let meta = store.dir.stat(Path::new(LOCK_REASON_FILE))?;
        Ok(meta.map(|meta| Entry {
            layer: Layer::Held,
            meta,
            disposition: Disposition::Readonly,
            scope: self.0.rules.step(dir, path, Kind::File),
            merged: None,
        }))
    }

    /// If `path` belongs to another checkout alone, returns the directory that has that checkout's
    /// `HEAD`.
    pub(crate) fn owner<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        if self.0.config.role == Role::Git
            && belongs_to_main_checkout(path)
            && self.is_main_checkout_other()
        {
            return Some(Path::new(""));
        }
        path.ancestors().find(|dir| self.is_other_worktree(dir))
    }

    /// Returns the directory that has the `HEAD` of each other checkout of the repository `git_dir`.
    pub(crate) fn list(&self, git_dir: &Path) -> io::Result<Vec<PathBuf>> {
        let worktrees = git_dir.join("worktrees");
        let names = self.0.host.list(&worktrees)?.into_iter();
        let mut dirs: Vec<_> = names.map(|name| worktrees.join(name)).collect();
        dirs.retain(|dir| self.is_other_worktree(dir));
        if git_dir.as_os_str().is_empty() && self.is_main_checkout_other() {
            dirs.push(PathBuf::new());
        }
        Ok(dirs)
    }

    /// Returns the full names of the branches that other checkouts of `git_dir` are on, or are
    /// rebasing. Leaves out the branch that the workspace was on at the start, because the user has
    /// then chosen to check it out twice.
    pub(crate) fn branches(&self, git_dir: &Path) -> io::Result<Vec<PathBuf>> {
        let View { host, config, .. } = self.0;
        let mut branches = Vec::new();
        for dir in self.list(git_dir)? {
            let head = host.read_small_file(&dir.join("HEAD")).unwrap_or_default();
            branches.extend(head_branch(&head).map(Path::to_owned));
            for name in ["rebase-merge/head-name", "rebase-apply/head-name"] {
                let text = host.read_small_file(&dir.join(name));
                branches.extend(text.map(|text| path_from_bytes(text.trim_ascii()).to_owned()));
            }
        }
        let own_git_dir = if config.role == Role::Git { "" } else { ".git" };
        if git_dir == Path::new(own_git_dir) {
            branches.retain(|name| Some(name.as_os_str()) != config.git.branch.as_deref());
        }
        Ok(branches)
    }

    /// Returns the workspace's own `worktrees/ID`, if it is a linked worktree of this view.
    fn own_worktree(&self) -> Option<&Path> {
        let config = &self.0.config;
        let dir = &config.git.outer.as_ref()?.head_dir;
        (config.role == Role::Git && dir.file_name().is_some()).then_some(dir)
    }

    /// Returns whether this view is the git directory of a main checkout other than the workspace.
    /// A bare repository has no index.
    fn is_main_checkout_other(&self) -> bool {
        self.own_worktree().is_some() && !matches!(self.0.host.stat(Path::new("index")), Ok(None))
    }

    fn is_other_worktree(&self, dir: &Path) -> bool {
        self.own_worktree() != Some(dir) && self.is_out_of_reach(dir)
    }

    /// Returns whether `dir` is a git directory's `worktrees/ID`, and the guest cannot write the
    /// checkout at the path that its `gitdir` file gives.
    ///
    /// A worktree that the guest makes outside the shares stays its own. That file is then held, so
    /// the host does not have it, or else it is among the [`GuestWorktrees`].
    fn is_out_of_reach(&self, dir: &Path) -> bool {
        let view = self.0;
        if !parent(dir).ends_with("worktrees")
            || !view.rules.scope(parent(dir), Kind::Directory).in_git_dir()
            || view.guest_worktrees.contains(&view.host, dir)
        {
            return false;
        }
        let Some(text) = view.host.read_small_file(&dir.join("gitdir")) else {
            return false;
        };
        let named = path_from_bytes(text.trim_ascii_end());
        let mut pointer = PathBuf::new();
        for component in view.config.path.join(dir).join(named).components() {
            match component {
                Component::ParentDir => drop(pointer.pop()),
                other => pointer.push(other),
            }
        }

        if let Ok(inside) = pointer.strip_prefix(&view.config.path) {
            let disposition = view.disposition(parent(inside), Kind::Directory);
            if matches!(disposition, Disposition::Hide | Disposition::Readonly) {
                return true;
            }
            // A relative path works wherever the guest has mounted the view.
            if named.is_relative() {
                return false;
            }
        }
        let mut reachable = view.config.git.mounted_in_place.iter();
        !reachable.any(|dir| pointer.starts_with(dir))
    }
}

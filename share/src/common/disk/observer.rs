//! Lets the journal see every change that is made through a [`RootDir`](super::RootDir), before it
//! happens.

use std::fmt::Debug;
use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The number by which a journal knows one directory tree: a shared directory, or a store.
pub(crate) type TreeId = u32;

/// A path in an observed tree.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TreePath {
    pub(crate) tree: TreeId,
    pub(crate) path: PathBuf,
}

impl TreePath {
    pub(crate) fn new(tree: TreeId, path: impl Into<PathBuf>) -> Self {
        Self {
            tree,
            path: path.into(),
        }
    }

    /// Returns whether this is `dir`, or is beneath it.
    pub(crate) fn starts_with(&self, dir: &Self) -> bool {
        self.tree == dir.tree && self.path.starts_with(&dir.path)
    }

    /// Appends `relative`, which may be empty.
    pub(crate) fn join(&self, relative: &Path) -> Self {
        Self::new(
            self.tree,
            self.path.iter().chain(relative).collect::<PathBuf>(),
        )
    }
}

/// A change to the names in a tree.
#[derive(Debug)]
pub(crate) enum NameChange {
    /// A new file, directory or symlink.
    Create(TreePath),
    /// A new name for a file that exists.
    Link(TreePath),
    Remove(TreePath),
    /// A rename that may replace `to`. A side is `None` if it is not in an observed tree.
    Rename {
        from: Option<TreePath>,
        to: Option<TreePath>,
    },
    Exchange(TreePath, TreePath),
}

/// Decides whether a change may happen, and records it.
pub(crate) trait Observer: Debug + Send + Sync {
    /// Calls `make_change` at most once, and returns its result. Fails without calling it if the
    /// change cannot be recorded.
    fn observe(
        &self,
        change: NameChange,
        make_change: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()>;

    /// Records that the mode of the entry at `at`, which has `meta`, is about to change.
    fn before_mode_change(&self, at: TreePath, meta: &Metadata) -> io::Result<()>;
}

/// The observer of a directory, and that directory's place in its tree.
#[derive(Clone, Debug)]
pub(super) struct Observed {
    pub(super) observer: Arc<dyn Observer>,
    pub(super) top: TreePath,
}

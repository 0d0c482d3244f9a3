//! A journal's `manifest.json`: whose journal it is, and which trees its records refer to.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use belljar_policy::paths::{Disposition, FileRule};
use serde::{Deserialize, Serialize};

use crate::common::config::Role;
use crate::common::disk::{RootDir, Store, TreeId, TreePath, parent, raw_path};
use crate::common::journal::ViewTrees;
use crate::common::view::{Layer, View};

/// The version of a journal's layout and records. One with a higher version is refused.
pub(super) const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(super) format: u32,
    pub(crate) sandbox: String,
    /// Where the sandbox's held changes are. This changes when a later run takes them over.
    #[serde(with = "raw_path")]
    pub(crate) held_dir: PathBuf,
    /// A tree's number is its position. Trees are only ever added.
    pub(crate) trees: Vec<Tree>,
    /// The user's `mask` rules. No patch shows the content of a file that they match.
    #[serde(default)]
    pub(crate) mask_rules: Vec<FileRule>,
}

/// A directory whose changes the journal records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tree {
    pub(crate) role: Role,
    pub(crate) layer: Layer,
    /// The shared directory on the host.
    #[serde(with = "raw_path")]
    pub(crate) shared: PathBuf,
    /// The tree itself: `shared`, or a store. A relative path starts at the held directory.
    #[serde(with = "raw_path")]
    pub(crate) dir: PathBuf,
    /// Whether the jail let the file server write there.
    pub(crate) is_writable: bool,
    /// For a single-file volume, the one name that is shared. Otherwise empty.
    #[serde(with = "raw_path")]
    pub(crate) only: PathBuf,
    /// For a store of local files, when it was created. A reset puts another in its place.
    pub(crate) created: Option<SystemTime>,
}

impl Tree {
    fn of_shared(view: &View) -> Self {
        Self {
            role: view.config.role,
            layer: Layer::Host,
            shared: view.config.path.clone(),
            dir: view.config.path.clone(),
            is_writable: view.config.writable,
            only: PathBuf::new(),
            created: None,
        }
    }

    fn of_store(view: &View, layer: Layer, store: &Store, held_dir: &Path) -> io::Result<Self> {
        let path = real_path(&store.dir)?;
        let in_held_dir = path.strip_prefix(held_dir).ok();
        Ok(Self {
            layer,
            is_writable: true,
            created: in_held_dir
                .is_none()
                .then(|| creation_time(&store.dir))
                .flatten(),
            dir: in_held_dir.unwrap_or(&path).into(),
            ..Self::of_shared(view)
        })
    }

    /// `file` is the real path of a single-file volume.
    pub(super) fn of_file(file: &Path) -> Self {
        Self {
            role: Role::Plain,
            layer: Layer::Host,
            shared: parent(file).into(),
            dir: parent(file).into(),
            is_writable: true,
            only: file.file_name().unwrap_or_default().into(),
            created: None,
        }
    }

    pub(crate) fn is_single_file(&self) -> bool {
        !self.only.as_os_str().is_empty()
    }

    /// Returns the path in the shared directory that `path` in this tree stands for. Returns `None`
    /// for a store's whiteouts and other records.
    pub(crate) fn shared_path<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        match self.layer {
            Layer::Host => Some(path),
            Layer::Held | Layer::Local => Store::shared_path(path),
        }
    }
}

/// Returns the absolute path that `dir` has now.
pub(super) fn real_path(dir: &RootDir) -> io::Result<PathBuf> {
    let (_open, link) = dir.open_proc_path(Path::new(""))?;
    std::fs::read_link(link)
}

/// Returns when `dir` was created, if its file system records that.
pub(super) fn creation_time(dir: &RootDir) -> Option<SystemTime> {
    dir.stat(Path::new("")).ok()??.created().ok()
}

impl Manifest {
    pub(crate) fn tree(&self, id: TreeId) -> Option<&Tree> {
        self.trees.get(id as usize)
    }

    pub(crate) fn workspace(&self) -> Option<&Path> {
        let mut trees = self.trees.iter().rev();
        Some(&trees.find(|tree| tree.role == Role::Workspace)?.shared)
    }

    /// Returns the absolute path on the host that `at` stands for, if it stands for one.
    pub(crate) fn absolute(&self, at: &TreePath) -> Option<PathBuf> {
        let tree = self.tree(at.tree)?;
        Some(
            tree.shared
                .iter()
                .chain(tree.shared_path(&at.path)?)
                .collect(),
        )
    }

    /// Returns the path to show the user: relative in the workspace, and absolute elsewhere.
    pub(crate) fn display_path(&self, at: &TreePath) -> Option<PathBuf> {
        let tree = self.tree(at.tree)?;
        match tree.shared_path(&at.path)? {
            path if tree.role != Role::Workspace => Some(tree.shared.iter().chain(path).collect()),
            path if path.as_os_str().is_empty() => Some(".".into()),
            path => Some(path.into()),
        }
    }

    /// Returns the number of `tree`, which is added if it is new.
    pub(super) fn add(&mut self, tree: Tree) -> TreeId {
        let known = self.trees.iter().position(|known| *known == tree);
        let position = known.unwrap_or_else(|| {
            self.trees.push(tree);
            self.trees.len() - 1
        });
        position.try_into().unwrap_or(TreeId::MAX)
    }

    /// Adds the trees of `view`, if it is a directory of the user's that a guest can change.
    /// `held_dir` is the real path of the directory that has its held store.
    pub(super) fn add_view(&mut self, view: &View, held_dir: &Path) -> io::Result<ViewTrees> {
        if !view.config.role.has_held_store() {
            return Ok(ViewTrees::default());
        }
        for rule in &view.config.rules {
            if rule.disposition == Disposition::Mask && !self.mask_rules.contains(rule) {
                self.mask_rules.push(rule.clone());
            }
        }
        let mut trees = ViewTrees {
            host: Some(self.add(Tree::of_shared(view))),
            ..ViewTrees::default()
        };
        for (layer, store) in view.stores() {
            let id = Some(self.add(Tree::of_store(view, layer, store, held_dir)?));
            match layer {
                Layer::Local => trees.local = id,
                Layer::Held | Layer::Host => trees.held = id,
            }
        }
        Ok(trees)
    }
}

//! The merged directory tree of an image's layers, in memory and without file content.
//!
//! Paths and symbolic links are resolved only in this tree, so no layer can name a host path.
//!
//! A layer deletes files of earlier layers with *whiteouts*: an entry `.wh.NAME` deletes `NAME`,
//! and an entry `.wh..wh..opq` makes its directory *opaque*, which deletes all its earlier content.
//! The rules are those of "Applying Changesets" in the OCI image specification's `layer.md`.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use std::collections::BTreeMap;
use std::ops::Index;

use super::tar_stream::Attributes;
use crate::limits::{self, Budget};
use crate::{Error, Result};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";

/// Roughly the bytes of memory that a node takes, not counting its name and attributes.
const NODE_COST: u64 = 128;
/// The same estimate for a directory, which also has a map of its entries.
const DIRECTORY_COST: u64 = 512;

/// An index into [`Tree::nodes`].
pub(super) type NodeId = usize;
pub(super) const ROOT: NodeId = 0;

/// A file or directory. Hard links to a file share one node.
pub(super) struct Node {
    pub attributes: Attributes,
    pub kind: NodeKind,
}

pub(super) enum NodeKind {
    Directory(Directory),
    /// A regular file, whose content starts at this block of the image.
    File {
        block: u32,
        size: u64,
    },
    Symlink(Box<[u8]>),
    CharDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

#[derive(Default)]
pub(super) struct Directory {
    children: BTreeMap<Box<[u8]>, DirEntry>,
    /// The last layer that removed all older entries from this directory. It need not do so twice.
    cleared_by_layer: u32,
}

impl Directory {
    /// Returns the name and node of each entry, sorted by name.
    pub fn children(&self) -> impl Iterator<Item = (&[u8], NodeId)> {
        self.children
            .iter()
            .map(|(name, entry)| (&**name, entry.node))
    }
}

/// An entry in a directory.
#[derive(Clone, Copy)]
struct DirEntry {
    node: NodeId,
    /// The last layer that wrote this entry or anything under it. A whiteout does not delete
    /// entries of its own layer.
    layer: u32,
}

/// A path inside the image, with no empty, `.` or `..` component.
pub(super) struct ImagePath<'a>(Vec<&'a [u8]>);

impl<'a> ImagePath<'a> {
    /// Normalizes a tar entry's path. Fails if it is too long, has a NUL, or leaves the root by
    /// `..`.
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        limits::MAX_PATH_BYTES.check(text.len())?;
        let mut names = Vec::new();
        for name in components(text) {
            if name.contains(&0) {
                return Err(bad_entry(&[text], "its name holds a NUL"));
            } else if name != b".." {
                names.push(name);
            } else if names.pop().is_none() {
                return Err(bad_entry(&[text], "it leads out of the image"));
            }
        }
        Ok(Self(names))
    }

    /// Returns whether any component of the path starts with `.wh.`.
    pub fn is_whiteout(&self) -> bool {
        self.0.iter().any(|name| name.starts_with(WHITEOUT_PREFIX))
    }
}

/// The directory tree. Nodes are never freed: a deleted node is only unreachable from the root.
pub(super) struct Tree {
    nodes: Vec<Node>,
    /// The number of the layer that is being applied, counted from 1.
    current_layer: u32,
    entry_budget: Budget,
    memory_budget: Budget,
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl Tree {
    pub fn new() -> Self {
        Self {
            nodes: vec![implied_directory()],
            current_layer: 0,
            entry_budget: limits::MAX_ENTRIES.budget(),
            memory_budget: limits::MAX_TREE_MEMORY.budget(),
        }
    }

    /// Returns every node, including the unreachable ones.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn find_child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self.child(parent, name).map(|entry| entry.node)
    }

    /// Starts the next layer. Its whiteouts can delete every entry that was added before this call.
    pub fn begin_layer(&mut self) {
        self.current_layer += 1;
    }

    /// Adds `node` at `path`, creating missing parents. A directory that is added over a directory
    /// only updates the attributes. In every other case, the node replaces the existing entry.
    /// Symlinks among the parents are followed, and an entry for the root itself changes nothing.
    /// Fails if the tree exceeds a limit.
    pub fn add(&mut self, path: &ImagePath, node: Node) -> Result<()> {
        let is_directory = matches!(node.kind, NodeKind::Directory(_));
        let Some((name, parents)) = path.0.split_last() else {
            // As in container engines, the root keeps its own owner and mode.
            self.entry_budget.spend(1)?;
            return if is_directory {
                Ok(())
            } else {
                Err(bad_entry(&[b"/"], "it is not a directory"))
            };
        };

        let xattr_bytes: usize = node
            .attributes
            .xattrs
            .iter()
            .map(|xattr @ (name, value)| size_of_val(xattr) + name.len() + value.len())
            .sum();
        let target_bytes = if let NodeKind::Symlink(target) = &node.kind {
            target.len()
        } else {
            0
        };
        self.memory_budget
            .spend((xattr_bytes + target_bytes) as u64)?;

        let parent = self.make_parents(path, parents)?;
        let id = match self.child(parent, name) {
            Some(old) if is_directory && self.is_directory(old.node) => {
                self.nodes[old.node].attributes = node.attributes;
                old.node
            }
            _ => self.allocate(node)?,
        };
        self.add_child(parent, name, id)
    }

    /// Adds `path` as another name for the file at `target`. Fails if that is missing or a
    /// directory.
    pub fn add_hard_link(&mut self, path: &ImagePath, target: &ImagePath) -> Result<()> {
        if let Some((target_name, target_parents)) = target.0.split_last()
            && let Some(target_dir) = self.find_directory(target_parents)?
            && let Some(node) = self.find_child(target_dir, target_name)
            && !self.is_directory(node)
            && let Some((name, parents)) = path.0.split_last()
        {
            let parent = self.make_parents(path, parents)?;
            return self.add_child(parent, name, node);
        }
        Err(bad_entry(
            &path.0,
            "it is a hard link to something that is not a file in the image",
        ))
    }

    /// Deletes the entries of earlier layers that the whiteout at `path` covers, if there are any.
    /// A whiteout whose directory does not exist, or whose `.wh.` is not in the last component, is
    /// ignored.
    pub fn apply_whiteout(&mut self, path: &ImagePath) -> Result<()> {
        self.entry_budget.spend(1)?;
        let Some((&marker, parents)) = path.0.split_last() else {
            return Ok(());
        };
        let Some(parent) = self.find_directory(parents)? else {
            return Ok(());
        };
        let Some(name) = marker.strip_prefix(WHITEOUT_PREFIX) else {
            return Ok(());
        };

        if marker == OPAQUE_MARKER {
            self.remove_older_entries(parent);
        } else if let Some(entry) = self.child(parent, name) {
            if entry.layer == self.current_layer {
                self.remove_older_entries(entry.node);
            } else if let NodeKind::Directory(directory) = &mut self.nodes[parent].kind {
                directory.children.remove(name);
            }
        }
        Ok(())
    }

    /// Recursively removes the entries under `top` that earlier layers wrote.
    fn remove_older_entries(&mut self, top: NodeId) {
        let mut pending = vec![top];
        while let Some(id) = pending.pop() {
            if let NodeKind::Directory(directory) = &mut self.nodes[id].kind
                && directory.cleared_by_layer != self.current_layer
            {
                directory.cleared_by_layer = self.current_layer;
                directory
                    .children
                    .retain(|_, entry| entry.layer == self.current_layer);
                pending.extend(directory.children.values().map(|entry| entry.node));
            }
        }
    }

    /// Returns the directory whose components are `parents`, creating it and its ancestors if
    /// necessary. `path`, the entry that will go into that directory, is used only in the error.
    fn make_parents(&mut self, path: &ImagePath, parents: &[&[u8]]) -> Result<NodeId> {
        self.walk(parents, true)?
            .ok_or_else(|| bad_entry(&path.0, "its parent is not a directory"))
    }

    /// Returns the existing directory with the path `names`, following symlinks.
    fn find_directory(&mut self, names: &[&[u8]]) -> Result<Option<NodeId>> {
        self.walk(names, false)
    }

    /// Resolves the path `names` to a directory, following symlinks as if this tree were `/`.
    /// Returns `None` if the path does not lead to a directory.
    ///
    /// With `create`, missing directories are created, even in place of an earlier layer's files,
    /// and every directory on the way is marked as written by the current layer.
    fn walk(&mut self, names: &[&[u8]], create: bool) -> Result<Option<NodeId>> {
        let mut walk = Walk {
            stack: Vec::new(),
            create,
            symlinks: limits::MAX_SYMLINKS.budget(),
            symlink_target_bytes: limits::MAX_PATH_BYTES.budget(),
        };
        for name in names {
            if !self.walk_component(&mut walk, name)? {
                return Ok(None);
            }
        }
        Ok(Some(walk.stack.pop().unwrap_or(ROOT)))
    }

    /// Advances `walk` by one path component, and creates that directory if `walk.create` is set.
    /// Returns false if `name` does not lead to a directory.
    ///
    /// This recurses only for a symlink, so the limit on symlinks bounds the depth.
    fn walk_component(&mut self, walk: &mut Walk, name: &[u8]) -> Result<bool> {
        if name == b".." {
            walk.stack.pop();
            return Ok(true);
        }

        let current = walk.stack.last().copied().unwrap_or(ROOT);
        if let Some(entry) = self.child(current, name) {
            match &self.nodes[entry.node].kind {
                NodeKind::Directory(_) => {
                    if walk.create && entry.layer != self.current_layer {
                        self.set_child(current, name, entry.node);
                    }
                    walk.stack.push(entry.node);
                    return Ok(true);
                }
                NodeKind::Symlink(target) => {
                    let target = target.clone();
                    return self.follow_symlink(walk, &target);
                }
                // A directory may replace an earlier layer's file, but not one of the current
                // layer.
                _ if entry.layer == self.current_layer => return Ok(false),
                _ => {}
            }
        }

        // Only a symlink's target can bring a `.wh.` name here. If such a directory were copied
        // into a later layer, it would be read as a whiteout.
        if !walk.create || name.starts_with(WHITEOUT_PREFIX) {
            return Ok(false);
        }
        let id = self.allocate(implied_directory())?;
        self.add_child(current, name, id)?;
        walk.stack.push(id);
        Ok(true)
    }

    /// Advances `walk` along a symlink's `target`. Returns false if that does not lead to a
    /// directory.
    fn follow_symlink(&mut self, walk: &mut Walk, target: &[u8]) -> Result<bool> {
        walk.symlinks.spend(1)?;
        walk.symlink_target_bytes.spend(target.len() as u64)?;
        if target.starts_with(b"/") {
            walk.stack.clear();
        }
        for name in components(target) {
            if !self.walk_component(walk, name)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Stores a node that is not in any directory yet, and counts it against the memory limit.
    fn allocate(&mut self, node: Node) -> Result<NodeId> {
        let is_directory = matches!(node.kind, NodeKind::Directory(_));
        let cost = if is_directory {
            DIRECTORY_COST
        } else {
            NODE_COST
        };
        self.memory_budget.spend(cost)?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    /// Like [`set_child`](Self::set_child), but checks the name and counts it against the limits.
    fn add_child(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        limits::MAX_NAME_BYTES.check(name.len())?;
        self.entry_budget.spend(1)?;
        self.memory_budget.spend(name.len() as u64)?;
        self.set_child(parent, name, node);
        Ok(())
    }

    /// Makes `name` in `parent` refer to `node`, and marks the entry as written by the current
    /// layer.
    fn set_child(&mut self, parent: NodeId, name: &[u8], node: NodeId) {
        if let NodeKind::Directory(directory) = &mut self.nodes[parent].kind {
            directory.children.insert(
                name.into(),
                DirEntry {
                    node,
                    layer: self.current_layer,
                },
            );
        }
    }

    /// Returns the entry `name` in `parent`, if `parent` is a directory with such an entry.
    fn child(&self, parent: NodeId, name: &[u8]) -> Option<DirEntry> {
        match &self.nodes[parent].kind {
            NodeKind::Directory(directory) => directory.children.get(name).copied(),
            _ => None,
        }
    }

    fn is_directory(&self, id: NodeId) -> bool {
        matches!(self.nodes[id].kind, NodeKind::Directory(_))
    }
}

/// The state of resolving one path.
struct Walk {
    /// The directories from below the root down to the current one.
    stack: Vec<NodeId>,
    /// Whether missing directories are created.
    create: bool,
    /// These two budgets bound the time that one entry can cost by following symlinks.
    symlinks: Budget,
    symlink_target_bytes: Budget,
}

/// Returns the node for a directory that has no entry of its own in any layer.
fn implied_directory() -> Node {
    Node {
        attributes: Attributes {
            mode: 0o755,
            ..Attributes::default()
        },
        kind: NodeKind::Directory(Directory::default()),
    }
}

/// Splits `path` at slashes, and skips empty and `.` components.
fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
}

/// Returns the error for an invalid entry whose path has the components `names`.
pub(super) fn bad_entry(names: &[&[u8]], reason: &str) -> Error {
    Error::damaged(
        format_args!("the entry \"{}\"", names.join(&b'/').escape_ascii()),
        reason,
    )
}

//! The merged directory tree of an image's layers, in memory and without file content.
//!
//! Paths and symbolic links are resolved in this tree alone, so no layer can name a host path.
//! The rules are those of "Applying Changesets" in the OCI image specification's `layer.md`.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use std::collections::BTreeMap;
use std::ops::Index;

use super::tar_stream::Attributes;
use crate::limits::{self, Budget};
use crate::{Error, Result};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// Roughly the bytes of memory that a node takes, beside its name and attributes.
const NODE_COST: u64 = 128;
const DIRECTORY_COST: u64 = 512;

pub(super) type NodeId = usize;
pub(super) const ROOT: NodeId = 0;

pub(super) struct Node {
    pub attributes: Attributes,
    pub kind: Kind,
}

pub(super) enum Kind {
    Directory(Directory),
    /// The content starts at this block of the image.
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
    children: BTreeMap<Box<[u8]>, Link>,
    /// The layer that last hid everything older in here, which need not be done twice.
    cleared_by: u32,
}

impl Directory {
    pub fn children(&self) -> impl Iterator<Item = (&[u8], NodeId)> {
        self.children
            .iter()
            .map(|(name, link)| (&**name, link.node))
    }
}

#[derive(Clone, Copy)]
struct Link {
    node: NodeId,
    /// The last layer to write this name, or beneath it. Whiteouts spare their own layer.
    layer: u32,
}

/// A path inside the image, with no empty, `.` or `..` component.
pub(super) struct ImagePath<'a>(Vec<&'a [u8]>);

impl<'a> ImagePath<'a> {
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        limits::PATH.check(text.len())?;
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

    pub fn is_whiteout(&self) -> bool {
        self.0.iter().any(|name| name.starts_with(WHITEOUT))
    }
}

/// Nodes are never freed, so one that was deleted is merely out of the root's reach.
pub(super) struct Tree {
    nodes: Vec<Node>,
    layer: u32,
    entries: Budget,
    metadata: Budget,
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
            layer: 0,
            entries: limits::ENTRIES.budget(),
            metadata: limits::METADATA.budget(),
        }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn find(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self.child(parent, name).map(|link| link.node)
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// A directory over a directory keeps its children. Anything else replaces what was there.
    pub fn add(&mut self, path: &ImagePath, node: Node) -> Result<()> {
        let is_directory = matches!(node.kind, Kind::Directory(_));
        let Some((name, parents)) = path.0.split_last() else {
            // As in container engines, the root keeps its own owner and mode.
            self.entries.spend(1)?;
            return if is_directory {
                Ok(())
            } else {
                Err(bad_entry(&[b"/"], "it is not a directory"))
            };
        };
        let xattrs = node
            .attributes
            .xattrs
            .iter()
            .map(|pair| size_of_val(pair) + pair.0.len() + pair.1.len());
        let target = if let Kind::Symlink(target) = &node.kind {
            target.len()
        } else {
            0
        };
        self.metadata
            .spend((xattrs.sum::<usize>() + target) as u64)?;

        let parent = self.make_parents(path, parents)?;
        let id = match self.child(parent, name) {
            Some(old) if is_directory && self.is_directory(old.node) => {
                self.nodes[old.node].attributes = node.attributes;
                old.node
            }
            _ => self.push(node)?,
        };
        self.link(parent, name, id)
    }

    pub fn add_hard_link(&mut self, path: &ImagePath, target: &ImagePath) -> Result<()> {
        let linked = match target.0.split_last() {
            Some((name, parents)) => self
                .walk(parents, false)?
                .and_then(|dir| self.child(dir, name)),
            None => None,
        };
        let linked = linked.filter(|link| !self.is_directory(link.node));
        let (Some(linked), Some((name, parents))) = (linked, path.0.split_last()) else {
            return Err(bad_entry(
                &path.0,
                "it is a hard link to something that is not a file in the image",
            ));
        };
        let parent = self.make_parents(path, parents)?;
        self.link(parent, name, linked.node)
    }

    /// Hides what earlier layers put at the place that `path` marks.
    pub fn white_out(&mut self, path: &ImagePath) -> Result<()> {
        self.entries.spend(1)?;
        let Some((&marker, parents)) = path.0.split_last() else {
            return Ok(());
        };
        let (Some(name), Some(parent)) =
            (marker.strip_prefix(WHITEOUT), self.walk(parents, false)?)
        else {
            return Ok(());
        };
        if marker == OPAQUE {
            self.clear(parent);
        } else if let Some(link) = self.child(parent, name) {
            if link.layer == self.layer {
                self.clear(link.node);
            } else if let Kind::Directory(directory) = &mut self.nodes[parent].kind {
                directory.children.remove(name);
            }
        }
        Ok(())
    }

    /// Removes all that earlier layers left beneath `top`.
    fn clear(&mut self, top: NodeId) {
        let mut pending = vec![top];
        while let Some(id) = pending.pop() {
            if let Kind::Directory(directory) = &mut self.nodes[id].kind
                && directory.cleared_by != self.layer
            {
                directory.cleared_by = self.layer;
                directory
                    .children
                    .retain(|_, link| link.layer == self.layer);
                pending.extend(directory.children.values().map(|link| link.node));
            }
        }
    }

    fn make_parents(&mut self, path: &ImagePath, parents: &[&[u8]]) -> Result<NodeId> {
        self.walk(parents, true)?
            .ok_or_else(|| bad_entry(&path.0, "its parent is not a directory"))
    }

    /// Finds a directory as a kernel would whose root this is. With `create`, missing ones are
    /// made, over the files of earlier layers too, and all on the way become this layer's.
    fn walk(&mut self, names: &[&[u8]], create: bool) -> Result<Option<NodeId>> {
        let mut trail = Vec::new();
        let mut detours = Detours {
            links: limits::SYMLINKS.budget(),
            bytes: limits::PATH.budget(),
        };
        for name in names {
            if !self.step(&mut trail, name, create, &mut detours)? {
                return Ok(None);
            }
        }
        Ok(Some(trail.pop().unwrap_or(ROOT)))
    }

    /// Recurses only for a symbolic link, and so no deeper than their limit.
    fn step(
        &mut self,
        trail: &mut Vec<NodeId>,
        name: &[u8],
        create: bool,
        detours: &mut Detours,
    ) -> Result<bool> {
        if name == b".." {
            trail.pop();
            return Ok(true);
        }
        let here = trail.last().copied().unwrap_or(ROOT);
        let found = self.child(here, name);
        match found.map(|link| (link, &self.nodes[link.node].kind)) {
            Some((link, Kind::Directory(_))) => {
                if create && link.layer != self.layer {
                    self.set_child(here, name, link.node);
                }
                trail.push(link.node);
            }
            Some((_, Kind::Symlink(target))) => {
                detours.links.spend(1)?;
                detours.bytes.spend(target.len() as u64)?;
                let target = target.clone();
                if target.starts_with(b"/") {
                    trail.clear();
                }
                for name in components(&target) {
                    if !self.step(trail, name, create, detours)? {
                        return Ok(false);
                    }
                }
            }
            _ if !create || found.is_some_and(|link| link.layer == self.layer) => return Ok(false),
            // Only a link's target can name this. In a later layer it would read as a deletion.
            _ if name.starts_with(WHITEOUT) => return Ok(false),
            _ => {
                let id = self.push(implied_directory())?;
                self.link(here, name, id)?;
                trail.push(id);
            }
        }
        Ok(true)
    }

    fn push(&mut self, node: Node) -> Result<NodeId> {
        let is_directory = matches!(node.kind, Kind::Directory(_));
        self.metadata.spend(if is_directory {
            DIRECTORY_COST
        } else {
            NODE_COST
        })?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        limits::NAME.check(name.len())?;
        self.entries.spend(1)?;
        self.metadata.spend(name.len() as u64)?;
        self.set_child(parent, name, node);
        Ok(())
    }

    fn set_child(&mut self, parent: NodeId, name: &[u8], node: NodeId) {
        if let Kind::Directory(directory) = &mut self.nodes[parent].kind {
            directory.children.insert(
                name.into(),
                Link {
                    node,
                    layer: self.layer,
                },
            );
        }
    }

    fn child(&self, parent: NodeId, name: &[u8]) -> Option<Link> {
        match &self.nodes[parent].kind {
            Kind::Directory(directory) => directory.children.get(name).copied(),
            _ => None,
        }
    }

    fn is_directory(&self, id: NodeId) -> bool {
        matches!(self.nodes[id].kind, Kind::Directory(_))
    }
}

/// What one path may still spend on symbolic links, which keeps the cost of an entry bounded.
struct Detours {
    links: Budget,
    bytes: Budget,
}

fn implied_directory() -> Node {
    Node {
        attributes: Attributes {
            mode: 0o755,
            ..Attributes::default()
        },
        kind: Kind::Directory(Directory::default()),
    }
}

fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
}

pub(super) fn bad_entry(names: &[&[u8]], reason: &str) -> Error {
    Error::damaged(
        format_args!("the entry \"{}\"", names.join(&b'/').escape_ascii()),
        reason,
    )
}

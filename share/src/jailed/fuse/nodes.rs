//! The files that the guest knows, each under the number that it uses for it.
//!
//! A node is logical: some names, and a backing that can move, as from the host's file to a held
//! copy. It holds no descriptor, and no path beyond its parents' numbers.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use rustix::fs::FileType;
use rustix::io::Errno;

use super::args::FileName;
use super::wire;
use crate::common::disk::fail;
use crate::common::view::{Entry, Layer};

/// A guest forgets what it no longer caches, so only one that cheats gets near this.
const MAX_NAMES: usize = 4_000_000;

pub(super) type NodeId = u64;
/// A directory, and a name in it.
pub(super) type Name = (NodeId, FileName);

/// The inode that has a node's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Backing {
    pub(super) layer: Layer,
    device: u64,
    pub(super) ino: u64,
}

impl Backing {
    pub(super) fn new(layer: Layer, meta: &Metadata) -> Self {
        Self {
            layer,
            device: meta.dev(),
            ino: meta.ino(),
        }
    }

    pub(super) fn of(entry: &Entry) -> Self {
        Self::new(entry.layer, &entry.meta)
    }
}

/// Changes whenever a file does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp(u64, (i64, i64));

impl Stamp {
    /// What the guest's own caches go by.
    pub(super) fn of_content(meta: &Metadata) -> Self {
        Self(meta.len(), (meta.mtime(), meta.mtime_nsec()))
    }

    /// Also changes if a program puts the modification time back.
    pub(super) fn of_inode(meta: &Metadata) -> Self {
        Self(meta.len(), (meta.ctime(), meta.ctime_nsec()))
    }
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) share: usize,
    /// None for the top of a share, and for a file that has lost its last name.
    pub(super) names: Vec<Name>,
    pub(super) format: FileType,
    pub(super) backing: Backing,
    /// The inode number that the guest sees.
    pub(super) ino: u64,
    pub(super) lookups: u64,
    pub(super) opens: u64,
    pub(super) writers: u64,
    /// The attributes that the guest may still believe.
    pub(super) told: Option<Stamp>,
    /// The state of the file that the guest's page cache is known to reflect.
    pub(super) cached: Option<Stamp>,
    /// When the guarded files in this directory were last followed.
    pub(super) followed: Option<Instant>,
    /// Whether the supervisor vouched for this directory, when it had that stamp.
    pub(super) watched: Option<(Stamp, bool)>,
    /// When the guest last read this directory afresh, and its stamp then.
    pub(super) listed: Option<(Stamp, Instant)>,
    /// Whether the supervisor had vouched for this file's directory, when the guest last looked the file up.
    pub(super) is_reported: bool,
}

impl Node {
    pub(super) fn new(share: usize, layer: Layer, meta: &Metadata, ino: u64) -> Self {
        Self {
            share,
            names: Vec::new(),
            format: FileType::from_raw_mode(meta.mode()),
            backing: Backing::new(layer, meta),
            ino,
            lookups: 0,
            opens: 0,
            writers: 0,
            told: None,
            cached: None,
            followed: None,
            watched: None,
            listed: None,
            is_reported: false,
        }
    }

    pub(super) fn has_format(&self, entry: &Entry) -> bool {
        self.format == FileType::from_raw_mode(entry.meta.mode())
    }

    pub(super) fn is(&self, entry: &Entry) -> bool {
        self.backing == Backing::of(entry) && self.has_format(entry)
    }
}

/// The number of the top of a share.
pub(super) fn top_of(share: usize) -> NodeId {
    wire::ROOT + 1 + share as u64
}

/// Numbers are never used twice, so a name in a forgotten directory simply leads nowhere.
#[derive(Debug)]
pub(super) struct Nodes {
    nodes: HashMap<NodeId, Box<Node>>,
    by_name: HashMap<Name, NodeId>,
    /// Only for files with several links, which must be one node to share pages and locks.
    by_backing: HashMap<(usize, Backing), NodeId>,
    first_inner: NodeId,
    next: NodeId,
}

impl Nodes {
    pub(super) fn new(tops: Vec<Node>) -> Self {
        let first_inner = top_of(tops.len());
        let tops = tops.into_iter().map(|top| (top_of(top.share), top.into()));
        Self {
            nodes: tops.collect(),
            by_name: HashMap::new(),
            by_backing: HashMap::new(),
            first_inner,
            next: first_inner,
        }
    }

    pub(super) fn is_top(&self, id: NodeId) -> bool {
        id < self.first_inner
    }

    pub(super) fn get(&self, id: NodeId) -> io::Result<&Node> {
        Ok(self.nodes.get(&id).ok_or(Errno::STALE)?)
    }

    pub(super) fn get_mut(&mut self, id: NodeId) -> io::Result<&mut Node> {
        Ok(self.nodes.get_mut(&id).ok_or(Errno::STALE)?)
    }

    pub(super) fn named(&self, name: &Name) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    pub(super) fn linked(&self, share: usize, backing: Backing) -> Option<NodeId> {
        self.by_backing.get(&(share, backing)).copied()
    }

    /// Fails if no further node or name fits.
    pub(super) fn check_room(&self) -> io::Result<()> {
        if self.nodes.len().max(self.by_name.len()) >= MAX_NAMES {
            return fail(Errno::NOMEM);
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, node: Node) -> NodeId {
        let id = self.next;
        self.next += 1;
        self.nodes.insert(id, node.into());
        id
    }

    /// Gives `name` to a node, taking it from whichever had it.
    pub(super) fn add_name(&mut self, id: NodeId, name: Name) {
        self.take_name(&name);
        if let Some(node) = self.nodes.get_mut(&id) {
            node.names.push(name.clone());
            node.is_reported = false;
            self.by_name.insert(name, id);
        }
    }

    pub(super) fn take_name(&mut self, name: &Name) -> Option<NodeId> {
        let id = self.by_name.remove(name)?;
        self.nodes.get_mut(&id)?.names.retain(|other| other != name);
        Some(id)
    }

    /// Lets further links to the node's inode find it.
    pub(super) fn allow_links(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(&id) {
            self.by_backing.insert((node.share, node.backing), id);
        }
    }

    fn disallow_links(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(&id)
            && self.linked(node.share, node.backing) == Some(id)
        {
            self.by_backing.remove(&(node.share, node.backing));
        }
    }

    pub(super) fn set_backing(&mut self, id: NodeId, backing: Backing) -> io::Result<&mut Node> {
        self.disallow_links(id);
        let node = self.get_mut(id)?;
        node.backing = backing;
        node.cached = None;
        Ok(node)
    }

    /// Takes back some of the guest's references, and says whether the node went with them.
    pub(super) fn forget(&mut self, id: NodeId, lookups: u64) -> bool {
        let is_top = self.is_top(id);
        let Some(node) = self.nodes.get_mut(&id).filter(|_| !is_top) else {
            return false;
        };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        for name in std::mem::take(&mut node.names) {
            self.by_name.remove(&name);
        }
        self.disallow_links(id);
        self.nodes.remove(&id);
        true
    }

    /// Every node but the tops.
    pub(super) fn inner_ids(&self) -> Vec<NodeId> {
        let ids = self.nodes.keys().copied();
        ids.filter(|&id| !self.is_top(id)).collect()
    }
}

#[cfg(test)]
mod slow {
    use super::*;
    use crate::common::disk::is;

    #[test]
    fn a_guest_that_forgets_nothing_runs_out_of_names() {
        let meta = tempfile::tempfile().unwrap().metadata().unwrap();
        let mut nodes = Nodes::new(Vec::new());
        let file = nodes.insert(Node::new(0, Layer::Host, &meta, 1));
        let name = FileName::new("a".as_ref()).unwrap();
        for directory in 0..4_000_000 {
            nodes.check_room().unwrap();
            nodes.add_name(file, (directory, name.clone()));
        }
        assert!(is(&nodes.check_room().unwrap_err(), Errno::NOMEM));
        nodes.take_name(&(0, name));
        nodes.check_room().unwrap();
    }
}

//! The table of nodes: the files that the guest has looked up, by node id.
//!
//! A node has names and a backing inode. The backing can change, for example from the host's file
//! to the guest's own copy, which is in another *layer*. A node stores no descriptor and no full
//! path: each name is a parent's node id and one path component. A *share* is a directory or single
//! file that the guest mounts, and its *top* is the node at the mount point.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Instant, SystemTime};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::args::FileName;
use super::masked::NodeMask;
use super::wire;
use crate::common::disk::fail;
use crate::common::view::{Entry, Layer};

/// The limit on nodes and on names. A guest forgets the nodes that it no longer caches, so only a
/// misbehaving guest gets near this.
const MAX_NAMES: usize = 4_000_000;

pub(super) type NodeId = u64;
/// A directory's node id, and a name in that directory.
pub(super) type Name = (NodeId, FileName);

/// The inode that stores a node's content.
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

/// A file's size and one of its timestamps. Comparing two stamps shows whether the file has
/// changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp(u64, (i64, i64));

impl Stamp {
    /// Uses the modification time, as the guest's own caches do.
    pub(super) fn of_content(meta: &Metadata) -> Self {
        Self(meta.len(), (meta.mtime(), meta.mtime_nsec()))
    }

    /// Uses the ctime, which changes even if a program restores the modification time.
    pub(super) fn of_inode(meta: &Metadata) -> Self {
        Self(meta.len(), (meta.ctime(), meta.ctime_nsec()))
    }
}

/// A file, directory or symlink that the guest has looked up.
#[derive(Debug)]
pub(super) struct Node {
    /// The index of the share that the node is in.
    pub(super) share: usize,
    /// Empty for the top of a share, and for a file that has lost its last name.
    pub(super) names: Vec<Name>,
    pub(super) file_type: FileType,
    pub(super) backing: Backing,
    /// The backing inode that the guest's watchers know. It stays when the host replaces the file.
    pub(super) watched_inode: Backing,
    /// When the first backing inode was made, which tells it from a later one with its number.
    pub(super) created: Option<SystemTime>,
    /// The number of names in this directory that nodes have.
    children: usize,
    /// The inode number that the guest sees.
    pub(super) ino: u64,
    /// The FUSE lookup count. The node is freed when this and `children` are zero.
    pub(super) lookups: u64,
    /// The number of open file handles.
    pub(super) opens: u64,
    /// How many of those handles are open for writing.
    pub(super) writers: u64,
    /// The stamp of the attributes that the guest last received, and may still have cached.
    pub(super) sent_stamp: Option<Stamp>,
    /// The stamp of the file whose data the guest's page cache is known to hold.
    pub(super) page_cache_stamp: Option<Stamp>,
    /// When the server last checked which paths this directory's guarded files (such as a git
    /// config) refer to.
    pub(super) followed_at: Option<Instant>,
    /// This directory's stamp when the supervisor was last asked to confirm its watch, and the
    /// answer.
    pub(super) watch_status: Option<(Stamp, bool)>,
    /// This directory's stamp when the guest last read it from the server, and the time of that
    /// read.
    pub(super) last_listing: Option<(Stamp, Instant)>,
    /// Whether the parent directory had a confirmed watch when the guest last looked this file up.
    pub(super) is_parent_watched: bool,
    pub(super) mask: NodeMask,
    /// Whether the guest made this file with `O_TMPFILE`, and has not linked it yet.
    pub(super) is_unnamed: bool,
    /// Whether the file's writers bypass the guest's page cache. See `direct_io`.
    pub(super) is_direct: bool,
    /// Whether the mode that the guest last got has a set-id bit.
    pub(super) has_set_id: bool,
}

impl Node {
    pub(super) fn new(share: usize, layer: Layer, meta: &Metadata, ino: u64) -> Self {
        Self {
            share,
            names: Vec::new(),
            file_type: FileType::from_raw_mode(meta.mode()),
            backing: Backing::new(layer, meta),
            watched_inode: Backing::new(layer, meta),
            created: meta.created().ok(),
            children: 0,
            ino,
            lookups: 0,
            opens: 0,
            writers: 0,
            sent_stamp: None,
            page_cache_stamp: None,
            followed_at: None,
            watch_status: None,
            last_listing: None,
            is_parent_watched: false,
            mask: NodeMask::default(),
            is_unnamed: false,
            is_direct: false,
            has_set_id: false,
        }
    }

    pub(super) fn has_file_type(&self, entry: &Entry) -> bool {
        self.file_type == FileType::from_raw_mode(entry.meta.mode())
    }

    /// Returns whether `entry` is this node's backing inode.
    pub(super) fn is_backed_by(&self, entry: &Entry) -> bool {
        self.backing == Backing::of(entry) && self.has_file_type(entry)
    }
}

/// Returns the node id of the top of a share: its top directory, or its single file.
pub(super) fn share_top_id(share: usize) -> NodeId {
    wire::ROOT + 1 + share as u64
}

/// The node table. Ids are never reused.
///
/// An inotify watch keeps a file in the guest's cache, but not its parents. So a forgotten directory
/// stays here while a node has a name in it, and a later lookup finds the watched node again.
#[derive(Debug)]
pub(super) struct Nodes {
    nodes: HashMap<NodeId, Box<Node>>,
    by_name: HashMap<Name, NodeId>,
    /// Indexes directories, which the host may move, and files with several hard links. All links to
    /// a file must be one node, so that they share cached pages and locks in the guest.
    by_backing: HashMap<(usize, Backing), NodeId>,
    /// The first id after those of the shares' tops.
    first_dynamic_id: NodeId,
    next_id: NodeId,
}

impl Nodes {
    pub(super) fn new(tops: Vec<Node>) -> Self {
        let first_dynamic_id = share_top_id(tops.len());
        let tops = tops
            .into_iter()
            .map(|top| (share_top_id(top.share), top.into()));
        Self {
            nodes: tops.collect(),
            by_name: HashMap::new(),
            by_backing: HashMap::new(),
            first_dynamic_id,
            next_id: first_dynamic_id,
        }
    }

    /// Returns whether `id` is the root or the top of a share. Those nodes are never freed.
    pub(super) fn is_top(&self, id: NodeId) -> bool {
        id < self.first_dynamic_id
    }

    /// Returns a node. Fails with `ESTALE` if there is none with this id.
    pub(super) fn get(&self, id: NodeId) -> io::Result<&Node> {
        Ok(self.nodes.get(&id).ok_or(Errno::STALE)?)
    }

    pub(super) fn get_mut(&mut self, id: NodeId) -> io::Result<&mut Node> {
        Ok(self.nodes.get_mut(&id).ok_or(Errno::STALE)?)
    }

    /// Returns the node that has `name`.
    pub(super) fn find_by_name(&self, name: &Name) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    /// Returns the node of a file with several hard links, by its inode.
    pub(super) fn find_by_backing(&self, share: usize, backing: Backing) -> Option<NodeId> {
        self.by_backing.get(&(share, backing)).copied()
    }

    /// Fails with `ENOMEM` if the table has no room for another node or name.
    pub(super) fn check_room(&self) -> io::Result<()> {
        if self.nodes.len().max(self.by_name.len()) >= MAX_NAMES {
            return fail(Errno::NOMEM);
        }
        Ok(())
    }

    /// Adds a node, and returns its new id. The caller must call [`check_room`](Self::check_room)
    /// first.
    pub(super) fn insert(&mut self, node: Node) -> NodeId {
        let id = self.next_id;
        self.next_id += 1;
        self.nodes.insert(id, node.into());
        id
    }

    /// Gives `name` to a node, and removes it from any node that had it.
    pub(super) fn add_name(&mut self, id: NodeId, name: Name) {
        if !self.nodes.contains_key(&id) {
            self.remove_name(&name);
            return;
        }
        if let Some(dir) = self.nodes.get_mut(&name.0) {
            dir.children += 1;
        }
        self.remove_name(&name);
        if let Some(node) = self.nodes.get_mut(&id) {
            node.names.push(name.clone());
            node.is_parent_watched = false;
            self.by_name.insert(name, id);
        }
    }

    /// Removes `name` from the node that has it, and returns that node's id. The node stays in the
    /// table, even if it has no name left.
    pub(super) fn remove_name(&mut self, name: &Name) -> Option<NodeId> {
        let id = self.by_name.remove(name)?;
        self.nodes.get_mut(&id)?.names.retain(|other| other != name);
        self.release_dirs(vec![name.0]);
        Some(id)
    }

    /// Records that each of `dirs` has lost a name, and frees those that nothing else keeps.
    fn release_dirs(&mut self, mut dirs: Vec<NodeId>) {
        while let Some(id) = dirs.pop() {
            if let Some(dir) = self.nodes.get_mut(&id) {
                dir.children = dir.children.saturating_sub(1);
                dirs.extend(self.free_if_unused(id));
            }
        }
    }

    /// Removes a node that the guest has forgotten, with its names. Returns their directories.
    fn free_if_unused(&mut self, id: NodeId) -> Vec<NodeId> {
        let is_unused = |node: &Node| node.lookups == 0 && node.children == 0;
        if self.is_top(id) || !self.get(id).is_ok_and(is_unused) {
            return Vec::new();
        }
        self.unindex_by_backing(id);
        let names = self.nodes.remove(&id).map(|node| node.names);
        let names = names.unwrap_or_default();
        for name in &names {
            self.by_name.remove(name);
        }
        names.into_iter().map(|(dir, _)| dir).collect()
    }

    /// Indexes the node by its inode, so that other hard links to the inode find the same node.
    pub(super) fn index_by_backing(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(&id) {
            self.by_backing.insert((node.share, node.backing), id);
        }
    }

    fn unindex_by_backing(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(&id)
            && self.find_by_backing(node.share, node.backing) == Some(id)
        {
            self.by_backing.remove(&(node.share, node.backing));
        }
    }

    /// Changes a node's backing inode, and marks the guest's cached pages as out of date.
    pub(super) fn set_backing(&mut self, id: NodeId, backing: Backing) -> io::Result<&mut Node> {
        self.unindex_by_backing(id);
        let node = self.get_mut(id)?;
        node.backing = backing;
        node.mask = NodeMask::default();
        node.page_cache_stamp = None;
        Ok(node)
    }

    /// Subtracts `lookups` from a node's lookup count. At zero, frees the node if nothing else keeps
    /// it, and returns true. Ignores an unknown id and the top of a share.
    pub(super) fn forget(&mut self, id: NodeId, lookups: u64) -> bool {
        let is_top = self.is_top(id);
        let Some(node) = self.nodes.get_mut(&id).filter(|_| !is_top) else {
            return false;
        };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        // The guest's next inode for this node starts with nothing cached, and with no watcher.
        node.watched_inode = node.backing;
        let dirs = self.free_if_unused(id);
        self.release_dirs(dirs);
        true
    }

    /// Returns the id of every node except the shares' tops.
    pub(super) fn non_top_ids(&self) -> Vec<NodeId> {
        let ids = self.nodes.keys().copied();
        ids.filter(|&id| !self.is_top(id)).collect()
    }
}

#[cfg(test)]
mod slow {
    use super::*;
    use crate::common::disk::is_errno;

    /// A guest that never sends `FORGET` runs out of names.
    #[test]
    fn node_table_is_bounded() {
        let meta = tempfile::tempfile().unwrap().metadata().unwrap();
        let mut nodes = Nodes::new(Vec::new());
        let file = nodes.insert(Node::new(0, Layer::Host, &meta, 1));
        let name = FileName::new("a".as_ref()).unwrap();
        for directory in 0..4_000_000 {
            nodes.check_room().unwrap();
            nodes.add_name(file, (directory, name.clone()));
        }
        assert!(is_errno(&nodes.check_room().unwrap_err(), Errno::NOMEM));
        nodes.remove_name(&(0, name));
        nodes.check_room().unwrap();
    }
}

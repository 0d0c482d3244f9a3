//! The FUSE server's state, and the mapping from a node (a file that the guest has looked up) to
//! its current path and entry.
//!
//! A *view* is a shared directory with its rules, and a *share* is the part of a view, or the
//! single file, that the guest mounts. A *guarded* file is one that the guest's writes must not
//! reach, so it is first *copied up* from the host into a store, which is another *layer*. To
//! *follow references* is to read guarded files, such as git configs, and guard the paths that they
//! name.
//!
//! Requests start by locating their node here, and locating a node applies the rules again.

use std::collections::{HashMap, VecDeque};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belljar_policy::paths::Disposition;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::descriptors::Descriptors;
use super::journal::Journal;
use super::listing::Listings;
use super::locks::Locks;
use super::masked::MaskedCopies;
use super::nodes::{Backing, Name, Node, NodeId, Nodes, share_top_id};
use super::owners::Identity;
use super::replay::Replay;
use super::reporter::ChangeReporter;
use crate::common::config::ShareConfig;
use crate::common::disk::{MAX_PATH_BYTES, Reserve, check_path, fail, is_errno};
use crate::common::messages::Target;
use crate::common::view::{Entry, Layer};
use crate::jailed::broker_client::BrokerClient;
use crate::jailed::view::ServedView;

/// Before a write, the references of the guarded files in the parent directories are followed again
/// if they were last followed longer ago than this.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

/// Where a node is now: its share, its view, its path in that view, and the entry there.
#[derive(Clone, Debug)]
pub(super) struct Location {
    pub(super) share: usize,
    pub(super) view: usize,
    pub(super) path: PathBuf,
    pub(super) entry: Entry,
}

impl Location {
    /// Returns the identifier by which the broker finds the same file.
    pub(super) fn target(&self) -> Target {
        Target::new(
            self.view,
            self.entry.layer,
            &self.path,
            self.entry.meta.ino(),
        )
    }

    /// Returns the path of `name` in this directory. Fails if that path is too long or too deep.
    pub(super) fn child(&self, name: impl AsRef<Path>) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        check_path(&path)?;
        Ok(path)
    }

    /// Returns another location in the same share.
    pub(super) fn with_path(&self, path: PathBuf, entry: Entry) -> Self {
        Self {
            share: self.share,
            view: self.view,
            path,
            entry,
        }
    }
}

/// Everything that the server keeps between requests.
#[derive(Debug)]
pub(super) struct State {
    pub(super) views: Vec<ServedView>,
    pub(super) shares: Vec<ShareConfig>,
    pub(super) nodes: Nodes,
    pub(super) descriptors: Descriptors,
    pub(super) listings: Listings,
    pub(super) locks: Locks,
    pub(super) masked_copies: MaskedCopies,
    pub(super) broker: Arc<BrokerClient>,
    pub(super) reporter: ChangeReporter,
    pub(super) replay: Replay,
    pub(super) journal: Option<Journal>,
    pub(super) reserve: Arc<Reserve>,
    /// The sandbox's user, who owns every file that has no other owner on record.
    pub(super) user: Identity,
    /// Who has sent the current request, if that writes.
    pub(super) caller: Identity,
    /// Whether the guest's kernel can map a file that bypasses its page cache, as from Linux 6.6.
    pub(super) can_map_direct_files: bool,
    /// The guest threads that were told to retry an `open`, and when.
    pub(super) retrying: VecDeque<(u32, Instant)>,
    /// A small number for each host device seen so far. See [`guest_ino`](Self::guest_ino).
    devices: HashMap<u64, u64>,
}

impl State {
    /// Creates the state, with a node for the top of each share. `files` yields the file of each
    /// share that has no view.
    pub(super) fn new(
        views: Vec<ServedView>,
        shares: Vec<ShareConfig>,
        mut files: impl Iterator<Item = OwnedFd>,
        broker: Arc<BrokerClient>,
        reporter: ChangeReporter,
        reserve: Arc<Reserve>,
    ) -> io::Result<Self> {
        let mut state = Self {
            views,
            shares: shares.clone(),
            nodes: Nodes::new(Vec::new()),
            descriptors: Descriptors::new(),
            listings: Listings::default(),
            locks: Locks::new(Arc::clone(&broker)),
            masked_copies: MaskedCopies::new(),
            broker,
            reporter,
            replay: Replay::default(),
            journal: None,
            reserve,
            user: Identity::default(),
            caller: Identity::default(),
            can_map_direct_files: false,
            retrying: VecDeque::new(),
            devices: HashMap::new(),
        };

        let mut tops = Vec::new();
        for (index, share) in shares.iter().enumerate() {
            let meta = if let Some(view) = share.view {
                let host = &state.view(view)?.host;
                host.stat(&share.prefix)?.ok_or(Errno::NOENT)?
            } else {
                let file = File::from(files.next().ok_or(Errno::BADF)?);
                let meta = file.metadata()?;
                state.reserve.register(&file)?;
                let descriptors = &mut state.descriptors;
                descriptors.insert(share_top_id(index), Arc::new(file), !share.readonly);
                descriptors.pin(share_top_id(index));
                meta
            };
            tops.push(Node::new(index, Layer::Host, &meta, state.guest_ino(&meta)));
        }
        state.nodes = Nodes::new(tops);
        Ok(state)
    }

    /// Forgets every listing, and every node except the tops of the shares, for a guest that mounts
    /// the file system again.
    pub(super) fn reset(&mut self) {
        for id in self.nodes.non_top_ids() {
            self.forget(id, u64::MAX);
        }
        self.listings = Listings::default();
    }

    /// Subtracts from a node's lookup count, and closes its descriptor if that frees the node.
    pub(super) fn forget(&mut self, id: NodeId, lookups: u64) {
        if self.nodes.forget(id, lookups) {
            self.locks.forget(id);
            self.descriptors.close(id);
        }
    }

    pub(super) fn view(&self, index: usize) -> io::Result<&ServedView> {
        Ok(self.views.get(index).ok_or(Errno::IO)?)
    }

    pub(super) fn view_mut(&mut self, index: usize) -> io::Result<&mut ServedView> {
        Ok(self.views.get_mut(index).ok_or(Errno::IO)?)
    }

    pub(super) fn share_of(&self, id: NodeId) -> io::Result<&ShareConfig> {
        let share = self.shares.get(self.nodes.get(id)?.share);
        Ok(share.ok_or(Errno::IO)?)
    }

    /// Returns the inode number that the guest sees for a host file.
    ///
    /// Files on the workspace's device keep the host's numbers, because git stores them in its
    /// index. The guest sees a single device, so files on other devices get a device index in their
    /// high bits.
    pub(super) fn guest_ino(&mut self, meta: &Metadata) -> u64 {
        let next = self.devices.len() as u64;
        meta.ino() ^ (*self.devices.entry(meta.dev()).or_insert(next) << 48)
    }

    /// Builds the path of `name` within its view. Returns `None` if a parent is forgotten or has no
    /// name, or if the parents form a loop.
    fn path_of_name(&self, share: &ShareConfig, name: &Name) -> Option<PathBuf> {
        let mut names = vec![&name.1];
        let mut dir = name.0;
        while !self.nodes.is_top(dir) {
            let (parent, name) = self.nodes.get(dir).ok()?.names.first()?;
            if names.len() > MAX_PATH_BYTES {
                return None;
            }
            names.push(name);
            dir = *parent;
        }
        let mut path = share.prefix.clone();
        path.extend(names.into_iter().rev());
        Some(path)
    }

    /// Returns the location that each of a node's names leads to now. Another file may have
    /// replaced the node there.
    pub(super) fn locations(
        &self,
        id: NodeId,
    ) -> io::Result<impl Iterator<Item = io::Result<Location>>> {
        let node = self.nodes.get(id)?;
        let share = self.share_of(id)?;
        let index = share.view.ok_or(Errno::STALE)?;
        let view = self.view(index)?;
        let top = self.nodes.is_top(id).then(|| share.prefix.clone());
        let named = node
            .names
            .iter()
            .filter_map(|name| self.path_of_name(share, name));
        Ok(top.into_iter().chain(named).filter_map(move |path| {
            let entry = view.find(&path).transpose()?;
            Some(entry.map(|entry| Location {
                share: node.share,
                view: index,
                path,
                entry,
            }))
        }))
    }

    /// Returns a node's location, and rebinds the node if its file has moved to another inode.
    /// Fails with `ESTALE` if none of its names leads to it any more.
    pub(super) fn locate(&mut self, id: NodeId) -> io::Result<Location> {
        let node = self.nodes.get(id)?;
        let mut other = None;
        for location in self.locations(id)? {
            let location = location?;
            if node.is_backed_by(&location.entry) {
                return Ok(location);
            }
            other = Some(location);
        }
        let location = other.filter(|location| self.should_rebind(id, node, &location.entry));
        let location = location.ok_or(Errno::STALE)?;
        self.rebind(id, &location.entry)?;
        Ok(location)
    }

    /// Like [`locate`](Self::locate), but returns `None` for a file that is reachable only through
    /// its descriptor.
    pub(super) fn locate_if_named(&mut self, id: NodeId) -> io::Result<Option<Location>> {
        match self.locate(id) {
            Err(error) if is_errno(&error, Errno::STALE) && self.descriptors.has(id) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Returns whether a node should be rebound to `entry`, which now has the node's name.
    fn should_rebind(&self, id: NodeId, node: &Node, entry: &Entry) -> bool {
        if !node.has_file_type(entry) || node.names.len() > 1 {
            return false;
        }
        // A change of layer keeps the file's identity: it was copied up, applied or discarded.
        if node.backing.layer != entry.layer || self.nodes.is_top(id) {
            return true;
        }
        match node.file_type {
            // The host saved the file by renaming over it. Keeping the node keeps the guest's
            // inotify watches, but a file that is open must keep its old content.
            FileType::RegularFile => node.opens == 0 && !self.descriptors.has(id),
            FileType::Directory => entry.layer != Layer::Host,
            _ => false,
        }
    }

    /// Makes `entry` the node's backing inode. Closes the cached descriptor, so the files that the
    /// guest has open then use the new inode. May also change the inode number that the guest sees.
    pub(super) fn rebind(&mut self, id: NodeId, entry: &Entry) -> io::Result<()> {
        let ino = self.guest_ino(&entry.meta);
        let was_on_host = self.nodes.get(id)?.backing.layer == Layer::Host;
        let node = self.nodes.set_backing(id, Backing::of(entry))?;
        // `rm -r` and SQLite treat a changed inode number as an attack, so directories and
        // copied-up files keep theirs. A file can keep its number only while the old inode exists,
        // or another file might get the same one.
        let is_copied_up = was_on_host && entry.layer != Layer::Host;
        if !entry.meta.is_dir() && !is_copied_up {
            node.ino = ino;
        }
        self.descriptors.close(id);
        Ok(())
    }

    /// Returns a directory's location. Fails with `ENOTDIR` for any other node. The first call for
    /// a node also follows the references of the guarded files in the directory and its parents.
    pub(super) fn locate_dir(&mut self, id: NodeId) -> io::Result<Location> {
        let location = self.locate(id)?;
        if !location.entry.meta.is_dir() {
            return fail(Errno::NOTDIR);
        }
        if self.nodes.get(id)?.followed_at.is_some() {
            return Ok(location);
        }
        self.follow_ancestors(id, &location, Duration::MAX)?;
        self.locate(id)
    }

    /// Fails with `EROFS` if a node's share is read-only. Otherwise follows references, so that the
    /// rules are up to date for a write. The first call for the workspace searches all of its
    /// directories.
    pub(super) fn prepare_for_change(&mut self, id: NodeId) -> io::Result<()> {
        if id == super::wire::ROOT || self.share_of(id)?.readonly {
            return fail(Errno::ROFS);
        }
        match self.locate_if_named(id)? {
            Some(location) => {
                self.view_mut(location.view)?.follow_all_references()?;
                self.follow_ancestors(id, &location, FOLLOW_INTERVAL)?;
                // One view can have the index of another.
                self.views.iter_mut().for_each(ServedView::find_tracked);
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Follows the references of the guarded files in each directory from the top of the view down
    /// to a node. Skips the directories where that was done within `interval`.
    fn follow_ancestors(
        &mut self,
        id: NodeId,
        location: &Location,
        interval: Duration,
    ) -> io::Result<()> {
        let mut current = Some(id);
        let mut due_dirs = Vec::new();
        let mut due_nodes = Vec::new();
        let mut is_due = true;
        for path in location.path.ancestors() {
            // The directories above the top of a volume have no nodes. They are due if the top is.
            if let Some(id) = current
                && let Ok(node) = self.nodes.get(id)
            {
                let is_dir = node.file_type == FileType::Directory || node.names.is_empty();
                is_due = is_dir
                    && node
                        .followed_at
                        .is_none_or(|time| time.elapsed() > interval);
                if is_due {
                    due_nodes.push(id);
                }
                current = node.names.first().map(|(parent, _)| *parent);
            }
            if is_due {
                due_dirs.push(path);
            }
        }

        let view = self.view_mut(location.view)?;
        for dir in due_dirs.into_iter().rev() {
            view.follow_references(dir)?;
            view.prepare_to_read(dir)?;
        }
        for id in due_nodes {
            self.nodes.get_mut(id)?.followed_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Returns the node for `name`, creating it if necessary, and adds one to its lookup count.
    /// Hard links to one file get the same node, unless the file is guarded. Fails with `ENOMEM` if
    /// the node table is full.
    pub(super) fn node_for_lookup(
        &mut self,
        name: Name,
        location: &Location,
    ) -> io::Result<NodeId> {
        let entry = &location.entry;
        let has_links =
            entry.meta.nlink() > 1 && !entry.meta.is_dir() && !entry.is_guarded_original();
        let id = match self.nodes.find_by_name(&name) {
            Some(id) if self.nodes.get(id)?.is_backed_by(entry) => id,
            Some(id) if self.should_rebind(id, self.nodes.get(id)?, entry) => {
                self.rebind(id, entry)?;
                id
            }
            _ => {
                self.nodes.check_room()?;
                let known = if has_links {
                    self.node_of_other_link(location)
                } else {
                    self.take_moved_dir(location)
                };
                let id = known.unwrap_or_else(|| self.add_node(location));
                self.nodes.add_name(id, name);
                id
            }
        };
        if has_links || entry.meta.is_dir() {
            self.nodes.index_by_backing(id);
        }
        let node = self.nodes.get_mut(id)?;
        node.lookups = node.lookups.saturating_add(1);
        Ok(id)
    }

    /// Returns the existing node of another hard link to the file at `location`. Checks that the
    /// node's file still exists, because inode numbers are reused.
    fn node_of_other_link(&self, location: &Location) -> Option<NodeId> {
        let id = self
            .nodes
            .find_by_backing(location.share, Backing::of(&location.entry))?;
        let node = self.nodes.get(id).ok()?;
        let mut others = self.locations(id).ok()?.flatten();
        let alive = self.descriptors.has(id) || others.any(|other| node.is_backed_by(&other.entry));
        (alive && node.is_backed_by(&location.entry)).then_some(id)
    }

    /// Creates a node for `location`. For a directory that is not local, also asks the supervisor
    /// to watch it.
    fn add_node(&mut self, location: &Location) -> NodeId {
        let entry = &location.entry;
        let ino = self.guest_ino(entry.merged.as_ref().unwrap_or(&entry.meta));
        if entry.meta.is_dir() && entry.disposition != Disposition::Local {
            self.broker.watch(location.view, &location.path);
        }
        let node = Node::new(location.share, entry.layer, &entry.meta, ino);
        self.nodes.insert(node)
    }

    /// Prepares a node for a write. Copies up a guarded file, and separates a shared file from hard
    /// links that the guest does not know. If `copy_content` is false, such a copy is empty.
    ///
    /// Also reports the change to the supervisor. Returns the node's location, or `None` for a file
    /// without a name. Fails if the share or the rules forbid the write.
    pub(super) fn make_writable(
        &mut self,
        id: NodeId,
        copy_content: bool,
    ) -> io::Result<Option<Location>> {
        self.prepare_for_change(id)?;
        let Some(mut location) = self.locate_if_named(id)? else {
            // A host inode may still have a name that the server does not know, and that name may
            // be guarded.
            let is_in_store = self.nodes.get(id)?.backing.layer != Layer::Host;
            let single_file = self.share_of(id)?.view.is_none();
            let file = &self.descriptors.get(id).ok_or(Errno::STALE)?.file;
            let safe = is_in_store || single_file || file.metadata()?.nlink() == 0;
            return if safe { Ok(None) } else { fail(Errno::STALE) };
        };

        Layer::for_writes(location.entry.disposition)?;
        self.view_mut(location.view)?.begin_writing(
            &location.path,
            &location.entry,
            copy_content,
        )?;
        self.reporter.record(&location);
        let view = self.view(location.view)?;
        if location.entry.is_guarded_original() {
            view.copy_up(&location.path, &location.entry, copy_content)?;
        } else if let Some(names) = self.names_if_linked_elsewhere(id, &location)? {
            // The lock's holder would go on with the old file: its lock would keep nobody out, and
            // what it commits to a database would be lost.
            if self.is_locked_outside(id, &location)? {
                return fail(Errno::BUSY);
            }
            view.break_hard_links(&names, &location.entry, copy_content)?;
        } else {
            return Ok(Some(location));
        }
        location.entry = view.get(&location.path)?;
        self.rebind(id, &location.entry)?;
        Ok(Some(location))
    }

    /// Returns the known names of a shared file, if it also has other hard links. Those may be
    /// guarded or outside the share, so writes must not reach them.
    pub(super) fn names_if_linked_elsewhere(
        &self,
        id: NodeId,
        location: &Location,
    ) -> io::Result<Option<Vec<PathBuf>>> {
        let node = self.nodes.get(id)?;
        let meta = &location.entry.meta;
        if location.entry.layer != Layer::Host || meta.is_dir() || meta.nlink() <= 1 {
            return Ok(None);
        }
        let is_writable_name =
            |link: &Location| node.is_backed_by(&link.entry) && !link.entry.is_guarded_original();
        let locations = self.locations(id)?.flatten().filter(is_writable_name);
        let names: Vec<_> = locations.map(|location| location.path).collect();
        Ok(((names.len() as u64) < meta.nlink()).then_some(names))
    }
}

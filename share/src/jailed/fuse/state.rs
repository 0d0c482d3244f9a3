//! Finds what a node stands for now. Every request starts here, and so meets the rules afresh.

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
use super::listing::Listings;
use super::nodes::{Backing, Name, Node, NodeId, Nodes, top_of};
use super::reporter::Activity;
use crate::common::config::ShareConfig;
use crate::common::disk::{MAX_PATH_BYTES, check_path, fail, is};
use crate::common::messages::Target;
use crate::common::view::{Entry, Layer};
use crate::jailed::broker_client::Broker;
use crate::jailed::view::ServedView;

/// How old our reading of the host's guarded files may be when the guest writes near them.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

/// A node's present place.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub(super) share: usize,
    pub(super) view: usize,
    pub(super) path: PathBuf,
    pub(super) entry: Entry,
}

impl Place {
    /// How the supervisor finds the same file.
    pub(super) fn target(&self) -> Target {
        Target::new(
            self.view,
            self.entry.layer,
            &self.path,
            self.entry.meta.ino(),
        )
    }

    /// The path of `name` in this directory.
    pub(super) fn child(&self, name: impl AsRef<Path>) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        check_path(&path).map(|()| path)
    }
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) views: Vec<ServedView>,
    pub(super) shares: Vec<ShareConfig>,
    pub(super) nodes: Nodes,
    pub(super) descriptors: Descriptors,
    pub(super) listings: Listings,
    pub(super) broker: Arc<Broker>,
    pub(super) activity: Activity,
    /// The user and group that every file appears to belong to.
    pub(super) owner: (u32, u32),
    /// The guest's threads whose `open` was just told to look its file up again.
    pub(super) retrying: VecDeque<(u32, Instant)>,
    devices: HashMap<u64, u64>,
}

impl State {
    pub(super) fn new(
        views: Vec<ServedView>,
        shares: Vec<ShareConfig>,
        mut files: impl Iterator<Item = OwnedFd>,
        broker: Arc<Broker>,
        activity: Activity,
    ) -> io::Result<Self> {
        let mut state = Self {
            views,
            shares: shares.clone(),
            nodes: Nodes::new(Vec::new()),
            descriptors: Descriptors::new(),
            listings: Listings::default(),
            broker,
            activity,
            owner: (0, 0),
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
                let descriptors = &mut state.descriptors;
                descriptors.insert(top_of(index), Arc::new(file), !share.readonly);
                descriptors.pin(top_of(index));
                meta
            };
            tops.push(Node::new(index, Layer::Host, &meta, state.ino(&meta)));
        }
        state.nodes = Nodes::new(tops);
        Ok(state)
    }

    /// Forgets all that a guest knew, for one that mounts anew.
    pub(super) fn reset(&mut self) {
        for id in self.nodes.inner_ids() {
            self.forget(id, u64::MAX);
        }
        self.listings = Listings::default();
    }

    pub(super) fn forget(&mut self, id: NodeId, lookups: u64) {
        if self.nodes.forget(id, lookups) {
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

    /// Files on the workspace's device keep the host's numbers, which git stores in its index.
    /// To the guest all is one device, so the others' get a mark in their high bits.
    pub(super) fn ino(&mut self, meta: &Metadata) -> u64 {
        let next = self.devices.len() as u64;
        meta.ino() ^ (*self.devices.entry(meta.dev()).or_insert(next) << 48)
    }

    fn path_of(&self, share: &ShareConfig, name: &Name) -> Option<PathBuf> {
        let (mut names, mut dir) = (vec![&name.1], name.0);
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

    /// What each of a node's names leads to now, whether or not that is still the node.
    pub(super) fn places(&self, id: NodeId) -> io::Result<impl Iterator<Item = io::Result<Place>>> {
        let (node, share) = (self.nodes.get(id)?, self.share_of(id)?);
        let index = share.view.ok_or(Errno::STALE)?;
        let view = self.view(index)?;
        let top = self.nodes.is_top(id).then(|| share.prefix.clone());
        let named = node
            .names
            .iter()
            .filter_map(|name| self.path_of(share, name));
        Ok(top.into_iter().chain(named).filter_map(move |path| {
            let entry = view.find(&path).transpose()?;
            Some(entry.map(|entry| Place {
                share: node.share,
                view: index,
                path,
                entry,
            }))
        }))
    }

    /// Where a node is, or `ESTALE` if none of its names leads to it any more.
    pub(super) fn locate(&mut self, id: NodeId) -> io::Result<Place> {
        let node = self.nodes.get(id)?;
        let mut other = None;
        for place in self.places(id)? {
            let place = place?;
            if node.is(&place.entry) {
                return Ok(place);
            }
            other = Some(place);
        }
        let place = other.filter(|place| self.may_become(id, node, &place.entry));
        let place = place.ok_or(Errno::STALE)?;
        self.rebind(id, &place.entry)?;
        Ok(place)
    }

    /// Like [`locate`](Self::locate), but `None` for a file that lives on without a name.
    pub(super) fn locate_if_named(&mut self, id: NodeId) -> io::Result<Option<Place>> {
        match self.locate(id) {
            Err(error) if is(&error, Errno::STALE) && self.descriptors.has(id) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Whether a node goes on as `entry`, which has taken its name.
    fn may_become(&self, id: NodeId, node: &Node, entry: &Entry) -> bool {
        if !node.has_format(entry) || node.names.len() > 1 {
            return false;
        }
        // Between layers it is the same file: copied, landed, applied or discarded.
        if node.backing.layer != entry.layer || self.nodes.is_top(id) {
            return true;
        }
        match node.format {
            // The host saved it by renaming. The guest's watches on the file live on this way.
            FileType::RegularFile => node.opens == 0 && !self.descriptors.has(id),
            FileType::Directory => entry.layer != Layer::Host,
            _ => false,
        }
    }

    /// Moves a node to another inode. The guest's descriptors follow.
    pub(super) fn rebind(&mut self, id: NodeId, entry: &Entry) -> io::Result<()> {
        let ino = self.ino(&entry.meta);
        let was_on_host = self.nodes.get(id)?.backing.layer == Layer::Host;
        let node = self.nodes.set_backing(id, Backing::of(entry))?;
        // `rm -r` and SQLite take a change of number for an attack. A file can keep its number
        // only while the inode exists, or another file might get the same.
        if !(entry.meta.is_dir() || (was_on_host && entry.layer != Layer::Host)) {
            node.ino = ino;
        }
        self.descriptors.close(id);
        Ok(())
    }

    /// Where a directory is, with the rules for what is in it brought up to date.
    pub(super) fn enter(&mut self, id: NodeId) -> io::Result<Place> {
        let place = self.locate(id)?;
        if !place.entry.meta.is_dir() {
            return fail(Errno::NOTDIR);
        }
        if self.nodes.get(id)?.followed.is_some() {
            return Ok(place);
        }
        self.follow(id, &place, Duration::MAX)?;
        self.locate(id)
    }

    /// Checks that a node's share can be written at all, and brings its rules up to date.
    pub(super) fn before_change(&mut self, id: NodeId) -> io::Result<()> {
        if id == super::wire::ROOT || self.share_of(id)?.readonly {
            return fail(Errno::ROFS);
        }
        match self.locate_if_named(id)? {
            Some(place) => {
                self.view_mut(place.view)?.follow_everywhere()?;
                self.follow(id, &place, FOLLOW_INTERVAL)
            }
            None => Ok(()),
        }
    }

    /// Follows the guarded files in each directory down to a node, unless that is recent.
    fn follow(&mut self, id: NodeId, place: &Place, interval: Duration) -> io::Result<()> {
        let (mut at, mut due, mut renewed) = (Some(id), Vec::new(), Vec::new());
        let mut is_due = true;
        for path in place.path.ancestors() {
            // Above the top of a volume there are no nodes, and the top's time counts.
            if let Some(node) = at.and_then(|id| self.nodes.get(id).ok()) {
                let is_dir = node.format == FileType::Directory || node.names.is_empty();
                is_due = is_dir && node.followed.is_none_or(|time| time.elapsed() > interval);
                renewed.extend(at.filter(|_| is_due));
                at = node.names.first().map(|(parent, _)| *parent);
            }
            due.extend(is_due.then_some(path));
        }
        let view = self.view_mut(place.view)?;
        due.into_iter().rev().try_for_each(|dir| view.follow(dir))?;
        for id in renewed {
            self.nodes.get_mut(id)?.followed = Some(Instant::now());
        }
        Ok(())
    }

    /// The node for what `name` leads to, with one more reference by the guest.
    pub(super) fn remember(&mut self, name: Name, place: &Place) -> io::Result<NodeId> {
        let entry = &place.entry;
        let linked = entry.meta.nlink() > 1 && !entry.meta.is_dir() && !entry.is_guarded_original();
        let id = match self.nodes.named(&name) {
            Some(id) if self.nodes.get(id)?.is(entry) => id,
            Some(id) if self.may_become(id, self.nodes.get(id)?, entry) => {
                self.rebind(id, entry)?;
                id
            }
            _ => {
                self.nodes.check_room()?;
                let known = linked.then(|| self.other_link(place)).flatten();
                let id = known.unwrap_or_else(|| self.add_node(place));
                self.nodes.add_name(id, name);
                id
            }
        };
        if linked {
            self.nodes.allow_links(id);
        }
        let node = self.nodes.get_mut(id)?;
        node.lookups = node.lookups.saturating_add(1);
        Ok(id)
    }

    /// The node of another link to the same file. An inode's number may have been used again.
    fn other_link(&self, place: &Place) -> Option<NodeId> {
        let id = self.nodes.linked(place.share, Backing::of(&place.entry))?;
        let node = self.nodes.get(id).ok()?;
        let mut others = self.places(id).ok()?.flatten();
        let alive = self.descriptors.has(id) || others.any(|other| node.is(&other.entry));
        (alive && node.is(&place.entry)).then_some(id)
    }

    fn add_node(&mut self, place: &Place) -> NodeId {
        let entry = &place.entry;
        let ino = self.ino(entry.merged.as_ref().unwrap_or(&entry.meta));
        if entry.meta.is_dir() && entry.disposition != Disposition::Local {
            self.broker.watch(place.view, &place.path);
        }
        let node = Node::new(place.share, entry.layer, &entry.meta, ino);
        self.nodes.insert(node)
    }

    /// Readies a node to be changed: afterwards its backing is the guest's to write. Returns its
    /// place, or `None` for a file without a name. Without `data` its content may be lost.
    pub(super) fn make_writable(&mut self, id: NodeId, data: bool) -> io::Result<Option<Place>> {
        self.before_change(id)?;
        let Some(mut place) = self.locate_if_named(id)? else {
            // The inode may have a name that we do not know, and that name may be guarded.
            let own = self.nodes.get(id)?.backing.layer != Layer::Host;
            let single_file = self.share_of(id)?.view.is_none();
            let file = &self.descriptors.get(id).ok_or(Errno::STALE)?.file;
            let safe = own || single_file || file.metadata()?.nlink() == 0;
            return if safe { Ok(None) } else { fail(Errno::STALE) };
        };
        Layer::for_writes(place.entry.disposition)?;
        self.note_change(&place, true)?;
        let view = self.view(place.view)?;
        if place.entry.is_guarded_original() {
            view.copy_up(&place.path, &place.entry, data)?;
        } else if let Some(names) = self.names_if_linked_elsewhere(id, &place)? {
            view.unshare(&names, &place.entry, data)?;
        } else {
            return Ok(Some(place));
        }
        place.entry = view.get(&place.path)?;
        self.rebind(id, &place.entry)?;
        Ok(Some(place))
    }

    /// A shared file's known names, if it has further links. Those may lie outside the share, or
    /// be guarded, so nothing is written through to them.
    fn names_if_linked_elsewhere(
        &self,
        id: NodeId,
        at: &Place,
    ) -> io::Result<Option<Vec<PathBuf>>> {
        let (node, meta) = (self.nodes.get(id)?, &at.entry.meta);
        if at.entry.layer != Layer::Host || meta.is_dir() || meta.nlink() <= 1 {
            return Ok(None);
        }
        let ours = |place: &Place| node.is(&place.entry) && !place.entry.is_guarded_original();
        let places = self.places(id)?.flatten().filter(ours);
        let names: Vec<_> = places.map(|place| place.path).collect();
        Ok(((names.len() as u64) < meta.nlink()).then_some(names))
    }

    /// Records that the guest is about to change a path, which `existed` or is to be created.
    pub(super) fn note_change(&mut self, place: &Place, existed: bool) -> io::Result<()> {
        let view = self.views.get(place.view).ok_or(Errno::IO)?;
        self.activity.record(view, place, existed);
        Ok(())
    }
}

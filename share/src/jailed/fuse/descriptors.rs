//! A bounded cache of open host files, with one for each node (a file that the guest has looked
//! up). Evicting a file is safe while the file has a name, because the server can open it again.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::nodes::NodeId;
use crate::common::disk::fail;

const MAX_DESCRIPTORS: usize = 4096;

#[derive(Debug)]
pub(super) struct Descriptor {
    pub(super) file: Arc<File>,
    pub(super) writable: bool,
    /// Whether `O_APPEND` is set.
    appends: bool,
    /// Whether the descriptor must not be evicted, because the guest has the file open and no name
    /// leads to it.
    pinned: bool,
    last_use: u64,
}

impl Descriptor {
    /// Sets or clears `O_APPEND`. Appending on the host keeps host and guest writers from
    /// overwriting each other's lines.
    pub(super) fn set_appends(&mut self, appends: bool) -> io::Result<()> {
        if self.appends != appends {
            let mut flags = OFlags::NONBLOCK;
            flags.set(OFlags::APPEND, appends);
            rustix::fs::fcntl_setfl(&self.file, flags)?;
            self.appends = appends;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct Descriptors {
    open: HashMap<NodeId, Descriptor>,
    limit: usize,
    pinned: usize,
    /// A counter that orders the uses of descriptors.
    clock: u64,
}

impl Descriptors {
    /// Creates a cache that uses at most half of the process's descriptor limit. The VM's other
    /// devices, which run in this process, need the rest.
    pub(super) fn new() -> Self {
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let half = usize::try_from(allowed / 2).unwrap_or(usize::MAX);
        Self {
            open: HashMap::new(),
            limit: half.clamp(8, MAX_DESCRIPTORS),
            pinned: 0,
            clock: 0,
        }
    }

    pub(super) fn has(&self, id: NodeId) -> bool {
        self.open.contains_key(&id)
    }

    /// Returns the node's descriptor, and marks it as recently used.
    pub(super) fn get(&mut self, id: NodeId) -> Option<&mut Descriptor> {
        self.clock += 1;
        let descriptor = self.open.get_mut(&id)?;
        descriptor.last_use = self.clock;
        Some(descriptor)
    }

    /// Caches `file` for a node, replacing its previous descriptor. If the cache is full, first
    /// evicts a quarter of it: the least recently used descriptors that are not pinned.
    pub(super) fn insert(&mut self, id: NodeId, file: Arc<File>, writable: bool) {
        self.close(id);
        if self.open.len() >= self.limit {
            let unpinned = self.open.iter().filter(|(_, open)| !open.pinned);
            let mut by_age: Vec<_> = unpinned.map(|(&id, open)| (open.last_use, id)).collect();
            by_age.sort_unstable();
            for (_, id) in by_age.into_iter().take(self.limit / 4) {
                self.close(id);
            }
        }
        self.clock += 1;
        let descriptor = Descriptor {
            file,
            writable,
            appends: false,
            pinned: false,
            last_use: self.clock,
        };
        self.open.insert(id, descriptor);
    }

    /// Fails with `ENFILE` if no more descriptors can be pinned. A quarter of the cache is reserved
    /// for unpinned files.
    pub(super) fn check_room_to_pin(&self) -> io::Result<()> {
        if self.pinned >= self.limit - self.limit / 4 {
            return fail(Errno::NFILE);
        }
        Ok(())
    }

    /// Keeps the node's descriptor from being evicted until it is closed.
    pub(super) fn pin(&mut self, id: NodeId) {
        if let Some(open) = self.open.get_mut(&id).filter(|open| !open.pinned) {
            open.pinned = true;
            self.pinned += 1;
        }
    }

    /// Removes the node's descriptor from the cache, even if it is pinned.
    pub(super) fn close(&mut self, id: NodeId) {
        if self.open.remove(&id).is_some_and(|open| open.pinned) {
            self.pinned -= 1;
        }
    }
}

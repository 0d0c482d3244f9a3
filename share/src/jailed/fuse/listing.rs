//! Listing directories.
//!
//! A name's position is its hash. So no name drops out or comes twice, however the directory
//! changes between requests, and a listing that was evicted can be read again and go on.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::OFlags;
use zerocopy::IntoBytes;

use super::args::FileName;
use super::nodes::NodeId;
use super::state::{Place, State};
use super::wire::{Dirent, EntryOut, OpenOut, ROOT, TransferIn};
use crate::Reply;
use crate::common::view::Layer;

const MAX_LISTINGS: usize = 256;
const MAX_LISTED_NAMES: usize = 1_000_000;
const MAX_REPLY_BYTES: usize = 128 << 10;
/// The positions before this are those of the start, `.` and `..`.
const FIRST_POSITION: u64 = 3;

type Listing = Arc<[(u64, FileName)]>;

#[derive(Debug, Default)]
pub(super) struct Listings {
    by_handle: VecDeque<(u64, NodeId, Listing)>,
    hasher: RandomState,
    last_handle: u64,
}

impl Listings {
    pub(super) fn close(&mut self, handle: u64) {
        self.by_handle.retain(|(other, ..)| *other != handle);
    }

    fn get(&self, handle: u64, dir: NodeId) -> Option<Listing> {
        let mut all = self.by_handle.iter();
        let (.., listing) = all.find(|(other, id, _)| (*other, *id) == (handle, dir))?;
        Some(Arc::clone(listing))
    }

    fn insert(&mut self, handle: u64, dir: NodeId, names: &[impl AsRef<OsStr>]) -> Listing {
        let names = names
            .iter()
            .filter_map(|name| FileName::new(name.as_ref()).ok());
        // Offsets are signed, so the top bits stay clear.
        let position = |name: &FileName| (self.hasher.hash_one(name) >> 2) + FIRST_POSITION;
        let mut listing: Vec<_> = names.map(|name| (position(&name), name)).collect();
        listing.sort_unstable_by_key(|(position, _)| *position);
        let listing = Listing::from(listing);

        self.close(handle);
        let mut total: usize = self.by_handle.iter().map(|(.., other)| other.len()).sum();
        while (self.by_handle.len() >= MAX_LISTINGS || total + listing.len() > MAX_LISTED_NAMES)
            && let Some((.., evicted)) = self.by_handle.pop_front()
        {
            total -= evicted.len();
        }
        self.by_handle
            .push_back((handle, dir, Arc::clone(&listing)));
        listing
    }
}

/// The records of one reply.
struct Page {
    bytes: Vec<u8>,
    room: usize,
    plus: bool,
}

impl Page {
    fn fits(&self, name: &Path) -> bool {
        let entry = if self.plus { size_of::<EntryOut>() } else { 0 };
        let record = entry + size_of::<Dirent>() + name.as_os_str().len();
        self.bytes.len() + record.next_multiple_of(8) <= self.room
    }

    fn push(&mut self, position: u64, name: &Path, entry: &EntryOut) {
        let name = name.as_os_str().as_bytes();
        let dirent = Dirent {
            ino: entry.attr.ino,
            offset: position,
            name_len: name.len().try_into().unwrap_or(0),
            kind: (entry.attr.mode & libc::S_IFMT) >> 12,
        };
        if self.plus {
            self.bytes.extend(entry.as_bytes());
        }
        self.bytes.extend(dirent.as_bytes());
        self.bytes.extend(name);
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
    }
}

/// A record that names an entry without giving the guest a node for it.
fn without_node(ino: u64, mode: u32) -> EntryOut {
    let mut entry = EntryOut::default();
    (entry.attr.ino, entry.attr.mode) = (ino, mode);
    entry
}

impl State {
    pub(super) fn open_dir(&mut self, id: NodeId) -> io::Result<OpenOut> {
        let dir = (id != ROOT).then(|| self.enter(id)).transpose()?;
        let flags = dir.map_or(Ok(0), |dir| self.listing_flags(id, &dir))?;
        self.listings.last_handle += 1;
        Ok(OpenOut {
            handle: self.listings.last_handle,
            flags,
            ..Default::default()
        })
    }

    pub(super) fn read_dir(
        &mut self,
        id: NodeId,
        from: &TransferIn,
        plus: bool,
        reply: &mut impl Reply,
    ) -> io::Result<()> {
        let dir = (id != ROOT).then(|| self.enter(id)).transpose()?;
        let is_watched = match &dir {
            Some(dir) if plus => self.is_watched(id, dir)?,
            _ => false,
        };
        let known = self
            .listings
            .get(from.handle, id)
            .filter(|_| from.offset > 0);
        let listing = match (known, &dir) {
            (Some(listing), _) => listing,
            (None, Some(dir)) => {
                let names = self.view(dir.view)?.names(&dir.path, &dir.entry)?;
                self.listings.insert(from.handle, id, &names)
            }
            (None, None) => {
                let names: Vec<_> = self.shares.iter().map(|share| &share.name).collect();
                self.listings.insert(from.handle, id, &names)
            }
        };

        let mut page = Page {
            bytes: Vec::new(),
            room: reply
                .capacity()
                .min(from.size as usize)
                .min(MAX_REPLY_BYTES),
            plus,
        };
        let node = self.nodes.get(id).ok();
        let parent = node.and_then(|node| self.nodes.get(node.names.first()?.0).ok());
        for (position, name, node) in [(1, ".", node), (2, "..", parent)] {
            if position > from.offset && page.fits(Path::new(name)) {
                let ino = node.map_or(u64::MAX, |node| node.ino);
                page.push(position, Path::new(name), &without_node(ino, libc::S_IFDIR));
            }
        }
        let rest = listing.partition_point(|(position, _)| *position <= from.offset);
        for (position, name) in listing.get(rest..).unwrap_or_default() {
            if !page.fits(name.as_ref()) {
                break;
            }
            match self.describe(id, dir.as_ref(), name, plus, is_watched) {
                Ok(Some(entry)) => page.push(*position, name.as_ref(), &entry),
                Ok(None) => {}
                // The guest asks again from here, and then gets the error.
                Err(_) if !page.bytes.is_empty() => break,
                Err(error) => return Err(error),
            }
        }
        reply.write_all(&page.bytes)
    }

    /// The record for one name, unless the guest is not to see it.
    fn describe(
        &mut self,
        id: NodeId,
        dir: Option<&Place>,
        name: &FileName,
        plus: bool,
        is_watched: bool,
    ) -> io::Result<Option<EntryOut>> {
        let Some(dir) = dir else {
            return self.lookup_share(name).map(Some);
        };
        let place = match self.find(dir, name) {
            Ok(Some(place)) => place,
            Ok(None) => return Ok(None),
            // It cannot be examined, as in a directory without search permission, but it is there.
            Err(_) => {
                let rules = &self.view(dir.view)?.rules;
                let hidden = rules.decide(&dir.path.join(name), true).disposition
                    == belljar_policy::paths::Disposition::Hide;
                return Ok((!hidden).then(|| without_node(u64::MAX, 0)));
            }
        };
        if plus && self.nodes.check_room().is_ok() {
            let child = self.remember((id, name.clone()), &place)?;
            self.nodes.get_mut(child)?.is_reported = is_watched;
            return self.entry_out(child, Some(&place)).map(Some);
        }
        let meta = place.entry.merged.as_ref().unwrap_or(&place.entry.meta);
        Ok(Some(without_node(self.ino(meta), meta.mode())))
    }

    /// The directories that hold a node's entries, open so that they can be synced.
    pub(super) fn dirs_to_sync(&mut self, id: NodeId) -> io::Result<Vec<File>> {
        if id == ROOT {
            return Ok(Vec::new());
        }
        let dir = self.enter(id)?;
        let view = self.view(dir.view)?;
        let mut dirs = Vec::new();
        for layer in [Layer::Host, Layer::Held, Layer::Local] {
            if let Ok(root) = view.root(layer)
                && root.has_dir(&dir.path)?
            {
                dirs.push(root.open(&dir.path, OFlags::RDONLY | OFlags::DIRECTORY)?);
            }
        }
        Ok(dirs)
    }
}

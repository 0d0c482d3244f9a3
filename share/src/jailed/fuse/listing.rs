//! The FUSE requests that list directories. A *node* is a file that the guest has looked up, and
//! the root node lists the *shares*, which the guest mounts.
//!
//! The guest reads a directory in pages, and resumes from the position of the last name that it
//! received. Here a name's position is its hash. So no name is skipped or repeated when the
//! directory changes between requests, and a listing that was evicted can be rebuilt and resumed.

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
use tracing::trace;
use zerocopy::IntoBytes;

use super::args::FileName;
use super::nodes::NodeId;
use super::state::{Location, State};
use super::wire::{Dirent, EntryOut, OpenOut, ROOT, TransferIn};
use crate::Reply;
use crate::common::view::Layer;

const MAX_LISTINGS: usize = 256;
const MAX_LISTED_NAMES: usize = 1_000_000;
const MAX_REPLY_BYTES: usize = 128 << 10;
/// Position 0 is the start of a listing, and positions 1 and 2 are `.` and `..`.
const FIRST_POSITION: u64 = 3;

/// A directory's names with their positions, sorted by position.
type Listing = Arc<[(u64, FileName)]>;

/// A bounded cache of the listings of open directories, oldest first.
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

    /// Builds the listing of `names` and caches it for `handle`. Evicts the oldest listings to make
    /// room.
    fn insert(&mut self, handle: u64, dir: NodeId, names: &[impl AsRef<OsStr>]) -> Listing {
        // A name that is not a valid file name could not be looked up, so it is left out.
        let names = names
            .iter()
            .filter_map(|name| FileName::new(name.as_ref()).ok());
        // The guest treats a position as a signed offset. The shift keeps it positive, even after
        // the addition.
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

/// The records of one `READDIR` or `READDIRPLUS` reply.
struct Page {
    bytes: Vec<u8>,
    capacity: usize,
    /// Whether this is `READDIRPLUS`, in which each record also serves as a lookup.
    plus: bool,
}

impl Page {
    /// Returns whether a record for `name` fits in the reply.
    fn fits(&self, name: &Path) -> bool {
        let entry = if self.plus { size_of::<EntryOut>() } else { 0 };
        let record = entry + size_of::<Dirent>() + name.as_os_str().len();
        self.bytes.len() + record.next_multiple_of(8) <= self.capacity
    }

    /// Appends the record for `name`, padded to 8 bytes. The caller must check that it fits.
    fn push(&mut self, position: u64, name: &Path, entry: &EntryOut) {
        let name = name.as_os_str().as_bytes();
        let dirent = Dirent {
            ino: entry.attr.ino,
            offset: position,
            name_len: name.len().try_into().unwrap_or(0),
            // The `d_type` of a directory entry is the mode's file type bits, shifted down.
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

/// Returns a record that lists an entry without giving the guest a node for it.
fn without_node(ino: u64, mode: u32) -> EntryOut {
    let mut entry = EntryOut::default();
    entry.attr.ino = ino;
    entry.attr.mode = mode;
    entry
}

impl State {
    /// Handles `OPENDIR`: returns a new handle, and whether the guest may cache the listing. The
    /// names are read later, by `read_dir`.
    pub(super) fn open_dir(&mut self, id: NodeId) -> io::Result<OpenOut> {
        let mut flags = 0;
        if id != ROOT {
            let dir = self.locate_dir(id)?;
            flags = self.listing_flags(id, &dir)?;
        }
        self.listings.last_handle += 1;
        Ok(OpenOut {
            handle: self.listings.last_handle,
            flags,
            ..Default::default()
        })
    }

    /// Writes the next page of a directory's listing to the reply. `plus` selects `READDIRPLUS`,
    /// which also looks up each name in the page. Leaves out the entries that are hidden from the
    /// guest.
    pub(super) fn read_dir(
        &mut self,
        id: NodeId,
        request: &TransferIn,
        plus: bool,
        reply: &mut impl Reply,
    ) -> io::Result<()> {
        let dir = if id == ROOT {
            None
        } else {
            Some(self.locate_dir(id)?)
        };
        let is_watched = match &dir {
            Some(dir) if plus => self.ensure_watched(id, dir)?,
            _ => false,
        };

        // Offset 0 is a new read or a rewind, which must see the current names.
        let cached = if request.offset > 0 {
            self.listings.get(request.handle, id)
        } else {
            None
        };
        let listing = match (cached, &dir) {
            (Some(listing), _) => listing,
            (None, Some(dir)) => {
                let names = self.view(dir.view)?.names(&dir.path, &dir.entry)?;
                self.listings.insert(request.handle, id, &names)
            }
            (None, None) => {
                let names: Vec<_> = self.shares.iter().map(|share| &share.name).collect();
                self.listings.insert(request.handle, id, &names)
            }
        };

        let mut page = Page {
            bytes: Vec::new(),
            capacity: reply
                .capacity()
                .min(request.size as usize)
                .min(MAX_REPLY_BYTES),
            plus,
        };
        // The root has no node, and the top of a share has no parent node.
        let node = self.nodes.get(id).ok();
        let parent = node.and_then(|node| self.nodes.get(node.names.first()?.0).ok());
        for (position, name, node) in [(1, ".", node), (2, "..", parent)] {
            if position > request.offset && page.fits(Path::new(name)) {
                let ino = node.map_or(u64::MAX, |node| node.ino);
                page.push(position, Path::new(name), &without_node(ino, libc::S_IFDIR));
            }
        }

        let rest = listing.partition_point(|(position, _)| *position <= request.offset);
        for (position, name) in listing.get(rest..).unwrap_or_default() {
            if !page.fits(name.as_ref()) {
                break;
            }
            match self.dir_record(id, dir.as_ref(), name, plus, is_watched) {
                Ok(Some(entry)) => page.push(*position, name.as_ref(), &entry),
                Ok(None) => {}
                // The guest's next request starts at this name, and gets the error then.
                Err(_) if !page.bytes.is_empty() => break,
                Err(error) => return Err(error),
            }
        }
        reply.write_all(&page.bytes)
    }

    /// Returns the record for one name, or `None` if the guest must not see it. `dir` is `None` for
    /// the root. With `plus`, also creates the entry's node if the table has room, and adds one to
    /// its lookup count.
    fn dir_record(
        &mut self,
        id: NodeId,
        dir: Option<&Location>,
        name: &FileName,
        plus: bool,
        is_watched: bool,
    ) -> io::Result<Option<EntryOut>> {
        let Some(dir) = dir else {
            return self.lookup_share(name).map(Some);
        };
        let location = match self.find(dir, name) {
            Ok(Some(location)) => location,
            Ok(None) => return Ok(None),
            // The entry exists but cannot be examined, as in a directory without search permission.
            Err(error) => {
                trace!(%error, dir = ?dir.path, "listing an entry without its attributes");
                let rules = &self.view(dir.view)?.rules;
                let hidden = rules.decide(&dir.path.join(name), true).disposition
                    == belljar_policy::paths::Disposition::Hide;
                return Ok((!hidden).then(|| without_node(u64::MAX, 0)));
            }
        };
        if plus && self.nodes.check_room().is_ok() {
            let child = self.node_for_lookup((id, name.clone()), &location)?;
            self.nodes.get_mut(child)?.is_parent_watched = is_watched;
            return self.entry_out(child, Some(&location)).map(Some);
        }
        let meta = location
            .entry
            .merged
            .as_ref()
            .unwrap_or(&location.entry.meta);
        Ok(Some(without_node(self.guest_ino(meta), meta.mode())))
    }

    /// Opens the node's directory wherever it exists (on the host, and in the stores of the guest's
    /// own copies), so that the caller can sync them.
    pub(super) fn dirs_to_sync(&mut self, id: NodeId) -> io::Result<Vec<File>> {
        if id == ROOT {
            return Ok(Vec::new());
        }
        let dir = self.locate_dir(id)?;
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

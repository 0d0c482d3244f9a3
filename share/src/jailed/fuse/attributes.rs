//! The FUSE requests for file attributes: `GETATTR`, `SETATTR` and `STATFS`.
//!
//! A *node* is a file that the guest has looked up. The root node is a directory that lists the
//! *shares*, which the guest mounts. A *layer* is where a file is stored: among the host's files,
//! or in a store of the guest's own copies.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use belljar_policy::paths::Disposition;
use rustix::fs::{OFlags, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use super::caching::{SHORT_TIMEOUT_SECONDS, name_timeout};
use super::nodes::{NodeId, Stamp};
use super::owners::Identity;
use super::state::{Location, State};
use super::wire::{Attr, AttrOut, EntryOut, ROOT, SetattrIn, StatfsOut, set};
use crate::common::disk::SET_ID_BITS;
use crate::common::journal::Overwritten;
use crate::common::messages::MetadataChange;
use crate::common::view::Layer;

/// The block size that the guest sees. Programs size their buffers by it, and each write is a round
/// trip.
const PREFERRED_IO_BYTES: u32 = 64 << 10;

/// The guest never caches the attributes of a single-file volume up to this size. It cannot be made
/// to look such a file up again, and with an old size it would read only a part of a new version.
/// For a larger file that would cost too much, since each `read` then asks for the attributes.
const MAX_UNCACHED_BYTES: u64 = 1 << 20;

/// Converts `value` to `u32`, or returns `u32::MAX` if it does not fit.
fn saturate_u32(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}

/// Builds a reply that lets the guest cache `attr` for `valid` seconds.
fn attr_out(valid: u64, attr: Attr) -> AttrOut {
    AttrOut {
        valid,
        attr,
        ..Default::default()
    }
}

impl State {
    /// Converts host metadata to the attributes that the guest sees, and records the size and time
    /// in the node, so that `open` can tell whether the guest's cache is out of date. `merged` is
    /// true for a directory that exists in two layers.
    fn attr(&mut self, id: NodeId, meta: &Metadata, merged: bool) -> io::Result<Attr> {
        let owner = self.owner(id, meta)?;
        let Identity { uid, gid } = self.identity(owner);
        let node = self.nodes.get_mut(id)?;
        node.sent_stamp = Some(Stamp::of_content(meta));
        let mode = meta.mode() | (owner.set_id & SET_ID_BITS);
        node.has_set_id = mode & SET_ID_BITS != 0;
        Ok(Attr {
            ino: node.ino,
            size: meta.len(),
            blocks: meta.blocks(),
            atime: meta.atime(),
            mtime: meta.mtime(),
            ctime: meta.ctime(),
            atime_nsec: saturate_u32(meta.atime_nsec()),
            mtime_nsec: saturate_u32(meta.mtime_nsec()),
            ctime_nsec: saturate_u32(meta.ctime_nsec()),
            mode,
            // For a directory, 1 means that the number of subdirectories is unknown.
            nlink: if merged {
                1
            } else {
                saturate_u32(meta.nlink())
            },
            uid,
            gid,
            blksize: PREFERRED_IO_BYTES,
            ..Default::default()
        })
    }

    /// Builds the reply that describes a node. `location` is `None` for an open file without a
    /// name.
    pub(super) fn entry_out(
        &mut self,
        id: NodeId,
        location: Option<&Location>,
    ) -> io::Result<EntryOut> {
        let attr = match location {
            Some(Location { entry, .. }) => self.attr(id, &entry.meta, entry.merged.is_some())?,
            None => {
                let open = self.descriptors.get(id).ok_or(Errno::STALE)?;
                let meta = open.file.metadata()?;
                self.attr(id, &meta, false)?
            }
        };
        let is_file_volume = self.nodes.is_top(id) && self.nodes.get(id)?.file_type.is_file();
        let seconds = if is_file_volume && attr.size <= MAX_UNCACHED_BYTES {
            0
        } else if (attr.uid, attr.gid) != (self.user.uid, self.user.gid) {
            // No watch reports a change of owner by another sandbox or by `undo`.
            SHORT_TIMEOUT_SECONDS
        } else {
            self.cache_timeout(id, location)?
        };
        Ok(EntryOut {
            node: id,
            entry_valid: location.map_or(seconds, |at| name_timeout(&at.path, seconds)),
            attr_valid: seconds,
            attr,
            ..Default::default()
        })
    }

    /// Returns a node's current attributes, and for how long the guest may cache them.
    pub(super) fn getattr(&mut self, id: NodeId) -> io::Result<AttrOut> {
        if id == ROOT {
            return Ok(attr_out(
                SHORT_TIMEOUT_SECONDS,
                Attr {
                    // No file system uses this inode number, so it differs from that of every
                    // share.
                    ino: u64::MAX,
                    mode: libc::S_IFDIR | 0o555,
                    nlink: 1,
                    uid: self.user.uid,
                    gid: self.user.gid,
                    ..Default::default()
                },
            ));
        }
        // A program that is reading the file must not get a part of each version.
        if self.nodes.get(id)?.opens == 0 {
            self.follow_file_volume(id, false)?;
        }
        let location = self.locate_if_named(id)?;
        let entry = self.entry_out(id, location.as_ref())?;
        Ok(attr_out(entry.attr_valid, entry.attr))
    }

    /// Changes a node's size, mode, owner or times. Returns the new attributes. A file that the guest
    /// may not write directly is first copied into a store. The owner of the root is the sandbox's
    /// user.
    pub(super) fn setattr(&mut self, id: NodeId, request: &SetattrIn) -> io::Result<AttrOut> {
        let has = |field| request.valid & field != 0;
        if id == ROOT {
            if has(set::UID) {
                self.user.uid = request.uid;
            }
            if has(set::GID) {
                self.user.gid = request.gid;
            }
            return self.getattr(id);
        }

        if !has(set::MODE | set::SIZE | set::ATIME | set::MTIME) {
            self.change_owner(id, request)?;
            return self.getattr(id);
        }

        if self.nodes.get(id)?.writers == 0 {
            self.follow_file_volume(id, has(set::SIZE))?;
        }
        let truncates_to_zero = has(set::SIZE) && request.size == 0;
        let location = self.make_writable(id, !truncates_to_zero)?;
        let overwritten = if has(set::SIZE) {
            Overwritten::Bytes(request.size..u64::MAX)
        } else if has(set::MTIME) {
            Overwritten::Bytes(0..0)
        } else {
            Overwritten::Mode
        };
        self.record_change(id, location.as_ref(), overwritten)?;
        if has(set::SIZE) {
            let size = i64::try_from(request.size).map_err(|_| Errno::FBIG)?;
            self.file_at(id, location.as_ref(), true)?
                .set_len(size.cast_unsigned())?;
        }
        if has(set::MODE) {
            let mode = match location
                .as_ref()
                .filter(|location| location.entry.meta.is_dir())
            {
                Some(dir) => {
                    let view = self.view(dir.view)?;
                    view.note_directory_mode(&dir.path, &dir.entry)?;
                    view.directory_mode(&dir.path, request.mode)
                }
                None => request.mode,
            };
            self.change_metadata(id, location.as_ref(), MetadataChange::Mode(mode))?;
            // Guarded files in this directory, such as a git config, may have become readable. So
            // the next request must check again which paths they refer to.
            self.nodes.get_mut(id)?.followed_at = None;
        }
        if has(set::ATIME | set::MTIME) {
            let time = |given, now, seconds, nanos: u32| match (has(given), has(now)) {
                (false, _) => (0, UTIME_OMIT),
                (true, true) => (0, UTIME_NOW),
                (true, false) => (seconds, nanos.into()),
            };
            let accessed = time(
                set::ATIME,
                set::ATIME_NOW,
                request.atime,
                request.atime_nsec,
            );
            let modified = time(
                set::MTIME,
                set::MTIME_NOW,
                request.mtime,
                request.mtime_nsec,
            );
            self.change_metadata(
                id,
                location.as_ref(),
                MetadataChange::Times([accessed, modified]),
            )?;
        }
        if has(set::MODE | set::UID | set::GID | set::KILL_SET_ID) {
            self.change_owner(id, request)?;
        }
        self.finish_writing(id);
        self.getattr(id)
    }

    /// Asks the supervisor's broker thread to change a node's mode or times, which the jail forbids
    /// here. Waits for the result.
    fn change_metadata(
        &mut self,
        id: NodeId,
        location: Option<&Location>,
        change: MetadataChange,
    ) -> io::Result<()> {
        match location {
            Some(location) => self.broker.change(location.target(), change),
            None => {
                let open = self.descriptors.get(id).ok_or(Errno::STALE)?;
                self.broker.change_open(&open.file, change)
            }
        }
    }

    /// Returns the statistics of the file system that writes to this node would go to, less the
    /// host's reserve. For the root, returns an empty file system.
    pub(super) fn statfs(&mut self, id: NodeId) -> io::Result<StatfsOut> {
        let mut out = StatfsOut {
            block_size: 4096,
            fragment_size: 4096,
            name_max: 255,
            ..Default::default()
        };
        if id == ROOT {
            return Ok(out);
        }
        let stats = match self.locate_if_named(id)? {
            Some(location) => {
                let layer = match location.entry.disposition {
                    Disposition::Hold => Layer::Held,
                    Disposition::Local => Layer::Local,
                    _ => Layer::Host,
                };
                let root = self.view(location.view)?.root(layer)?;
                if layer == location.entry.layer {
                    // Another file system may be mounted inside the share.
                    let file = root.open(&location.path, OFlags::PATH)?;
                    self.reserve.statistics(file)?
                } else {
                    self.reserve.statistics(root)?
                }
            }
            None => {
                let open = self.descriptors.get(id).ok_or(Errno::STALE)?;
                self.reserve.statistics(&open.file)?
            }
        };

        out.blocks = stats.f_blocks;
        out.free = stats.f_bfree;
        out.available = stats.f_bavail;
        out.files = stats.f_files;
        out.files_free = stats.f_ffree;
        out.block_size = saturate_u32(stats.f_bsize);
        out.fragment_size = saturate_u32(stats.f_frsize);
        Ok(out)
    }
}

//! Attributes: what the guest is shown, and which of its changes reach a file.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use belljar_policy::paths::Disposition;
use rustix::fs::{UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use super::caching::SHORT_SECONDS;
use super::nodes::{NodeId, Stamp};
use super::state::{Place, State};
use super::wire::{Attr, AttrOut, EntryOut, ROOT, SetattrIn, StatfsOut, set};
use crate::common::messages::Change;
use crate::common::view::Layer;

/// Setting a file's modification time, and nothing else, to this changes nothing. It only makes the
/// guest's kernel tell the file's watchers.
pub const TOUCH_MTIME: Duration = Duration::new(1, 424_242_424);

/// Programs size their buffers by this, and each of their writes is a round trip.
const PREFERRED_IO_BYTES: u32 = 64 << 10;

fn narrow(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}

fn valid_for(valid: u64, attr: Attr) -> AttrOut {
    AttrOut {
        valid,
        attr,
        ..Default::default()
    }
}

impl State {
    fn attr(&mut self, id: NodeId, meta: &Metadata, merged: bool) -> io::Result<Attr> {
        let node = self.nodes.get_mut(id)?;
        node.told = Some(Stamp::of_content(meta));
        Ok(Attr {
            ino: node.ino,
            size: meta.len(),
            blocks: meta.blocks(),
            atime: meta.atime(),
            mtime: meta.mtime(),
            ctime: meta.ctime(),
            atime_nsec: narrow(meta.atime_nsec()),
            mtime_nsec: narrow(meta.mtime_nsec()),
            ctime_nsec: narrow(meta.ctime_nsec()),
            mode: meta.mode(),
            // For a directory, 1 means that the number of subdirectories is unknown.
            nlink: if merged { 1 } else { narrow(meta.nlink()) },
            uid: self.owner.0,
            gid: self.owner.1,
            blksize: PREFERRED_IO_BYTES,
            ..Default::default()
        })
    }

    pub(super) fn entry_out(&mut self, id: NodeId, place: Option<&Place>) -> io::Result<EntryOut> {
        let attr = match place {
            Some(Place { entry, .. }) => self.attr(id, &entry.meta, entry.merged.is_some())?,
            None => {
                let open = self.descriptors.get(id).ok_or(Errno::STALE)?;
                let meta = open.file.metadata()?;
                self.attr(id, &meta, false)?
            }
        };
        let seconds = self.lifetime(id, place)?;
        Ok(EntryOut {
            node: id,
            entry_valid: seconds,
            attr_valid: seconds,
            attr,
            ..Default::default()
        })
    }

    pub(super) fn getattr(&mut self, id: NodeId) -> io::Result<AttrOut> {
        if id == ROOT {
            return Ok(valid_for(
                SHORT_SECONDS,
                Attr {
                    // No file system gives a file this number, so no share's top has it.
                    ino: u64::MAX,
                    mode: libc::S_IFDIR | 0o555,
                    nlink: 1,
                    uid: self.owner.0,
                    gid: self.owner.1,
                    ..Default::default()
                },
            ));
        }
        let place = self.locate_if_named(id)?;
        let entry = self.entry_out(id, place.as_ref())?;
        Ok(valid_for(entry.attr_valid, entry.attr))
    }

    pub(super) fn setattr(&mut self, id: NodeId, to: &SetattrIn) -> io::Result<AttrOut> {
        let has = |field| to.valid & field != 0;
        if id == ROOT {
            self.owner.0 = if has(set::UID) { to.uid } else { self.owner.0 };
            self.owner.1 = if has(set::GID) { to.gid } else { self.owner.1 };
            return self.getattr(id);
        }
        let touch = (
            TOUCH_MTIME.as_secs().cast_signed(),
            TOUCH_MTIME.subsec_nanos(),
        );
        if to.valid == set::MTIME && (to.mtime, to.mtime_nsec) == touch {
            // The guest drops its pages when it sees a time change, but not on a SETATTR. So it
            // gets the wrong time for no time, and sees the change when it next asks.
            let mut out = self.getattr(id)?;
            (out.valid, out.attr.mtime, out.attr.mtime_nsec) = (0, touch.0, touch.1);
            return Ok(out);
        }
        // A change of owner succeeds and does nothing, so that `tar` and `cp -a` work for root.
        if !has(set::MODE | set::SIZE | set::ATIME | set::MTIME) {
            return self.getattr(id);
        }

        let place = self.make_writable(id, !(has(set::SIZE) && to.size == 0))?;
        if has(set::SIZE) {
            let size = i64::try_from(to.size).map_err(|_| Errno::FBIG)?;
            self.file_at(id, place.as_ref(), true)?
                .set_len(size.cast_unsigned())?;
        }
        if has(set::MODE) {
            let mode = match place.as_ref().filter(|place| place.entry.meta.is_dir()) {
                Some(dir) => self.view(dir.view)?.directory_mode(&dir.path, to.mode),
                None => to.mode,
            };
            self.change(id, place.as_ref(), Change::Mode(mode))?;
            // Guarded files in it may have become readable.
            self.nodes.get_mut(id)?.followed = None;
        }
        if has(set::ATIME | set::MTIME) {
            let time = |given, now, seconds, nanos: u32| match (has(given), has(now)) {
                (false, _) => (0, UTIME_OMIT),
                (true, true) => (0, UTIME_NOW),
                (true, false) => (seconds, nanos.into()),
            };
            let accessed = time(set::ATIME, set::ATIME_NOW, to.atime, to.atime_nsec);
            let modified = time(set::MTIME, set::MTIME_NOW, to.mtime, to.mtime_nsec);
            self.change(id, place.as_ref(), Change::Times([accessed, modified]))?;
        }
        self.finish_writing(id);
        self.getattr(id)
    }

    fn change(&mut self, id: NodeId, at: Option<&Place>, how: Change) -> io::Result<()> {
        match at {
            Some(place) => self.broker.change(place.target(), how),
            None => {
                let open = self.descriptors.get(id).ok_or(Errno::STALE)?;
                self.broker.change_open(&open.file, how)
            }
        }
    }

    /// Reports the file system that a write here would fill.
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
            Some(place) => {
                let layer = match place.entry.disposition {
                    Disposition::Hold => Layer::Held,
                    Disposition::Local => Layer::Local,
                    _ => Layer::Host,
                };
                rustix::fs::fstatvfs(self.view(place.view)?.root(layer)?)?
            }
            None => rustix::fs::fstatvfs(&self.descriptors.get(id).ok_or(Errno::STALE)?.file)?,
        };
        (out.blocks, out.free, out.available) = (stats.f_blocks, stats.f_bfree, stats.f_bavail);
        (out.files, out.files_free) = (stats.f_files, stats.f_ffree);
        (out.block_size, out.fragment_size) = (narrow(stats.f_bsize), narrow(stats.f_frsize));
        Ok(out)
    }
}

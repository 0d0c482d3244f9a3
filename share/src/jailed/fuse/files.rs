//! Opening, reading and writing files.
//!
//! A handle says only whether it was opened for writing. All I/O goes through the node, so every
//! descriptor in the guest follows a file that moves, and each write meets the rules again.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;

use super::nodes::{Backing, NodeId, Stamp};
use super::state::{Place, State};
use super::wire::{self, CopyIn, FallocateIn, FsyncIn, LseekIn, OpenOut, TransferIn, WriteOut};
use crate::common::disk::{fail, is};
use crate::common::messages::Change;
use crate::common::view::Layer;
use crate::jailed::transport::MAX_DATA_BYTES;
use crate::{Reply, Request};

/// The handle of a file that is open for writing. Any other file's is 0.
pub(super) const WRITER: u64 = 1;

const MAX_RETRYING: usize = 256;
const RETRY_WINDOW: Duration = Duration::from_secs(10);
/// The coarsest clock of any file system. A second change within it may leave the same times.
const CLOCK_TICK_SECONDS: i64 = 2;
/// Other requests wait while the host copies.
const MAX_COPY_BYTES: u64 = 64 << 20;

pub(super) fn has(flags: u32, wanted: OFlags) -> bool {
    OFlags::from_bits_retain(flags).intersects(wanted)
}

/// Whether an `open` with these flags may change the file.
pub(super) fn writes(flags: u32) -> bool {
    has(flags, OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

pub(super) fn read(file: &File, from: &TransferIn, reply: &mut impl Reply) -> io::Result<()> {
    let wanted = reply.capacity().min(from.size.min(MAX_DATA_BYTES) as usize);
    let mut done = 0;
    // The guest takes a short read for the end of the file.
    while done < wanted {
        let offset = from.offset.checked_add(done as u64).ok_or(Errno::INVAL)?;
        match reply.read_from_file(file.as_fd(), offset, wanted - done)? {
            0 => break,
            count => done += count,
        }
    }
    Ok(())
}

pub(super) fn sync(file: &File, how: &FsyncIn) -> io::Result<()> {
    if how.flags & wire::FSYNC_DATA_ONLY == 0 {
        file.sync_all()
    } else {
        file.sync_data()
    }
}

pub(super) fn is_settled(meta: &Metadata) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.as_secs().cast_signed().saturating_sub(meta.ctime()) > CLOCK_TICK_SECONDS
}

impl State {
    pub(super) fn is_retrying(&self, pid: u32) -> bool {
        let mut retrying = self.retrying.iter();
        retrying.any(|(other, since)| *other == pid && since.elapsed() < RETRY_WINDOW)
    }

    /// Says whether this is the thread's second try, and forgets its first.
    pub(super) fn end_retry(&mut self, pid: u32) -> bool {
        let retrying = self.is_retrying(pid);
        self.retrying.retain(|(other, _)| *other != pid);
        retrying
    }

    /// `ESTALE` makes the guest look the file up again and open it once more, and only once.
    pub(super) fn ask_to_retry<T>(&mut self, pid: u32) -> io::Result<T> {
        if self.retrying.len() >= MAX_RETRYING {
            self.retrying.pop_front();
        }
        self.retrying.push_back((pid, Instant::now()));
        fail(Errno::STALE)
    }

    /// An open always sees the host's current content, however recent the guest's last look.
    pub(super) fn open(&mut self, id: NodeId, flags: u32, pid: u32) -> io::Result<OpenOut> {
        let retrying = self.end_retry(pid);
        let (place, current) = match self.locate_if_named(id) {
            Err(error) if is(&error, Errno::STALE) => return self.ask_to_retry(pid),
            Ok(Some(place)) => {
                let now = Stamp::of_content(&place.entry.meta);
                let current = self.nodes.get(id)?.told.is_none_or(|told| told == now);
                (Some(place), current || has(flags, OFlags::TRUNC))
            }
            Ok(None) => {
                let now = Stamp::of_content(&self.file(id, false)?.metadata()?);
                let node = self.nodes.get(id)?;
                // A file that the guest itself unlinked just now is as good as its successor.
                (
                    None,
                    node.names.is_empty() && node.told.is_none_or(|told| told == now),
                )
            }
            Err(error) => return Err(error),
        };
        if !current && !retrying && !self.nodes.is_top(id) {
            return self.ask_to_retry(pid);
        }
        match self.open_at(id, place, flags) {
            Err(error) if is(&error, Errno::STALE) && !retrying => self.ask_to_retry(pid),
            opened => opened,
        }
    }

    pub(super) fn open_at(
        &mut self,
        id: NodeId,
        at: Option<Place>,
        flags: u32,
    ) -> io::Result<OpenOut> {
        let (writer, truncate) = (writes(flags), has(flags, OFlags::TRUNC));
        if !self.nodes.get(id)?.format.is_file() {
            return fail(Errno::INVAL);
        }
        let at = if writer {
            self.make_writable(id, !truncate)?
        } else {
            at
        };
        let file = self.file_at(id, at.as_ref(), writer)?;
        if truncate {
            file.set_len(0)?;
        }
        let meta = file.metadata()?;
        if !self.descriptors.has(id) {
            self.descriptors.insert(id, file, writer);
        }
        if at.is_none() && self.descriptors.check_room_to_pin().is_ok() {
            self.descriptors.pin(id);
        }
        let node = self.nodes.get_mut(id)?;
        node.opens += 1;
        node.writers += u64::from(writer);
        node.told = node.told.filter(|_| !truncate);
        let stamp = Some(Stamp::of_inode(&meta));
        let unchanged = node.cached == stamp;
        node.cached = stamp.filter(|_| is_settled(&meta));
        Ok(OpenOut {
            handle: if writer { WRITER } else { 0 },
            flags: if unchanged { wire::OPEN_KEEP_CACHE } else { 0 },
            padding: 0,
        })
    }

    pub(super) fn release(&mut self, id: NodeId, writer: bool) -> io::Result<()> {
        let single_file = self.share_of(id)?.view.is_none();
        let node = self.nodes.get_mut(id)?;
        node.opens = node.opens.saturating_sub(1);
        node.writers = node.writers.saturating_sub(writer.into());
        // The host cannot run a program that is open for writing.
        if node.opens == 0 && !single_file && (!node.names.is_empty() || self.nodes.is_top(id)) {
            self.descriptors.close(id);
        }
        if writer {
            self.finish_writing(id);
        }
        Ok(())
    }

    /// Lands a held file that turns out to be harmless, once nobody is writing it.
    pub(super) fn finish_writing(&mut self, id: NodeId) {
        let node = self.nodes.get(id);
        if node.is_ok_and(|node| node.writers == 0 && node.backing.layer == Layer::Held)
            && let Ok(place) = self.locate(id)
            && let Ok(view) = self.view_mut(place.view)
        {
            let _ = view.land_if_harmless(&place.path);
        }
    }

    /// The node's file, for reading or, once it has been made writable, for writing.
    pub(super) fn file(&mut self, id: NodeId, write: bool) -> io::Result<Arc<File>> {
        let place = if self.descriptors.has(id) && !write {
            None
        } else {
            self.locate_if_named(id)?
        };
        self.file_at(id, place.as_ref(), write)
    }

    pub(super) fn file_at(
        &mut self,
        id: NodeId,
        at: Option<&Place>,
        write: bool,
    ) -> io::Result<Arc<File>> {
        let node = self.nodes.get(id)?;
        let (backing, is_open) = (node.backing, node.opens > 0);
        if !node.format.is_file() {
            return fail(Errno::INVAL);
        }
        if let Some(open) = self.descriptors.get(id).filter(|o| o.writable || !write) {
            return Ok(Arc::clone(&open.file));
        }
        let file = Arc::new(self.open_backing(at.ok_or(Errno::STALE)?, write)?);
        if Backing::new(backing.layer, &file.metadata()?) != backing {
            return fail(Errno::STALE);
        }
        if is_open || self.descriptors.has(id) {
            self.descriptors.insert(id, Arc::clone(&file), write);
        }
        Ok(file)
    }

    /// The guest's kernel has checked the mode already, and lets root and open descriptors past
    /// it. We have no such power, so as the file's owner we lend ourselves the permission.
    fn open_backing(&self, at: &Place, write: bool) -> io::Result<File> {
        let (entry, view) = (&at.entry, self.view(at.view)?);
        let access = if write { OFlags::RDWR } else { OFlags::RDONLY };
        let open = || view.root(entry.layer)?.open(&at.path, access);
        let refused = match open() {
            Err(error) if is(&error, Errno::ACCESS) => error,
            other => return other,
        };
        let alone = write || entry.layer != Layer::Host || entry.meta.nlink() == 1;
        let readonly = self.shares.get(at.share).is_none_or(|share| share.readonly);
        let set_mode = |mode| self.broker.change(at.target(), Change::Mode(mode));
        let mode = entry.meta.mode();
        if readonly || entry.is_guarded_original() || !alone || set_mode(mode | 0o600).is_err() {
            return Err(refused);
        }
        let file = open();
        set_mode(mode)?;
        file
    }

    /// The node's file, ready for a change to its content.
    fn file_to_write(&mut self, id: NodeId, append: bool) -> io::Result<Arc<File>> {
        let place = self.make_writable(id, true)?;
        let file = self.file_at(id, place.as_ref(), true)?;
        if let Some(open) = self.descriptors.get(id) {
            open.set_appends(append)?;
        }
        // After a write the guest asks for the attributes before it relies on them.
        self.nodes.get_mut(id)?.told = None;
        Ok(file)
    }

    pub(super) fn write(
        &mut self,
        id: NodeId,
        to: &TransferIn,
        data: &mut impl Request,
    ) -> io::Result<WriteOut> {
        let append = has(to.flags, OFlags::APPEND) && to.transfer_flags & wire::WRITE_CACHE == 0;
        let file = self.file_to_write(id, append)?;
        let mut size = 0;
        while size < to.size {
            let offset = to.offset.checked_add(size.into()).ok_or(Errno::INVAL)?;
            match data.write_to_file(file.as_fd(), offset, (to.size - size) as usize) {
                Ok(0) if size == 0 => return fail(Errno::INVAL),
                Err(error) if size == 0 => return Err(error),
                Ok(0) | Err(_) => break,
                Ok(count) => size += u32::try_from(count).map_err(|_| Errno::IO)?,
            }
        }
        Ok(WriteOut { size, padding: 0 })
    }

    pub(super) fn allocate(&mut self, id: NodeId, how: &FallocateIn) -> io::Result<()> {
        let known =
            FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        let mode = FallocateFlags::from_bits_retain(how.mode);
        if !known.contains(mode) {
            return fail(Errno::OPNOTSUPP);
        }
        let file = self.file_to_write(id, false)?;
        Ok(rustix::fs::fallocate(file, mode, how.offset, how.length)?)
    }

    /// Copies on the host, so that the data never crosses to the guest.
    pub(super) fn copy_range(&mut self, id: NodeId, how: &CopyIn) -> io::Result<WriteOut> {
        let to = self.file_to_write(how.to_node, false)?;
        let from = self.file(id, false)?;
        let (mut offset, mut to_offset) = (how.offset, how.to_offset);
        let length = usize::try_from(how.length.min(MAX_COPY_BYTES)).map_err(|_| Errno::INVAL)?;
        let size =
            rustix::fs::copy_file_range(from, Some(&mut offset), to, Some(&mut to_offset), length)?;
        let size = size.try_into().map_err(|_| Errno::IO)?;
        Ok(WriteOut { size, padding: 0 })
    }

    pub(super) fn seek(&mut self, id: NodeId, to: &LseekIn) -> io::Result<u64> {
        let position = match to.whence {
            libc::SEEK_DATA => SeekFrom::Data(to.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(to.offset),
            _ => return fail(Errno::INVAL),
        };
        Ok(rustix::fs::seek(self.file(id, false)?, position)?)
    }

    /// Opens a node's backing before it loses its last name, for whoever still uses it then.
    pub(super) fn keep_reachable(&mut self, id: NodeId) -> io::Result<()> {
        let node = self.nodes.get(id)?;
        let (is_file, writer) = (node.format.is_file(), node.writers > 0);
        if node.opens > 0 {
            self.descriptors.check_room_to_pin()?;
        }
        // A file that cannot be opened can still be removed.
        let Ok(place) = self.locate(id) else {
            return Ok(());
        };
        let writer = writer && !place.entry.is_guarded_original();
        let file = if is_file {
            self.file_at(id, Some(&place), writer)
        } else {
            let root = self.view(place.view)?.root(place.entry.layer)?;
            root.open(&place.path, OFlags::PATH).map(Arc::new)
        };
        if let Some(file) = file.ok().filter(|_| !self.descriptors.has(id)) {
            self.descriptors.insert(id, file, writer);
        }
        Ok(())
    }
}

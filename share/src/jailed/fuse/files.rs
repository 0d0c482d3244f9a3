//! The FUSE requests that open, read and write files.
//!
//! A *node* is a file that the guest has looked up. A *layer* is where that file is stored: among
//! the host's files, or in a store of the guest's own copies. A *guarded* file is copied into a
//! store before its first write, and a *held* copy stays there until `belljar apply`.
//!
//! A file handle says whether the file was opened for writing, and `locks` adds a serial number. All
//! I/O goes through the node. So the guest's descriptors follow a file that moves to another layer,
//! and the rules apply again to each write.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;
use tracing::debug;

use super::journal::WHOLE_FILE;
use super::nodes::{Backing, NodeId, Stamp};
use super::state::{Location, State};
use super::wire::{self, CopyIn, FallocateIn, FsyncIn, LseekIn, OpenOut, TransferIn, WriteOut};
use crate::common::disk::{fail, is_errno};
use crate::common::journal::Overwritten;
use crate::common::messages::MetadataChange;
use crate::common::view::Layer;
use crate::jailed::transport::MAX_DATA_BYTES;
use crate::{Reply, Request};

/// The bit that is set in the handle of a file that is open for writing.
pub(super) const WRITE_HANDLE: u64 = 1;

/// The limit on the guest threads that are remembered as retrying an open.
const MAX_RETRYING: usize = 256;
/// How long after `ESTALE` a thread's next open counts as its retry.
const RETRY_WINDOW: Duration = Duration::from_secs(10);
/// The coarsest timestamp resolution of any file system. Two changes within this time may leave the
/// same timestamps.
const CLOCK_TICK_SECONDS: i64 = 2;
/// The limit for one `COPY_FILE_RANGE`, because other requests wait during the copy.
const MAX_COPY_BYTES: u64 = 64 << 20;
/// Stands for the end of a file where an offset is wanted. No real write can start there.
const APPEND: u64 = u64::MAX;

/// Returns whether the open flags `flags` include any of `wanted`.
pub(super) fn has_flag(flags: u32, wanted: OFlags) -> bool {
    OFlags::from_bits_retain(flags).intersects(wanted)
}

/// Returns whether an `open` with these flags may change the file.
pub(super) fn is_write_open(flags: u32) -> bool {
    has_flag(flags, OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

/// Reads the requested range of `file` into the reply. Reads less at the end of the file, or if the
/// range does not fit.
pub(super) fn read(file: &File, request: &TransferIn, reply: &mut impl Reply) -> io::Result<()> {
    let wanted = reply
        .capacity()
        .min(request.size.min(MAX_DATA_BYTES) as usize);
    let mut done = 0;
    // The guest treats a short read as the end of the file, so read until the range is complete.
    while done < wanted {
        let offset = request
            .offset
            .checked_add(done as u64)
            .ok_or(Errno::INVAL)?;
        match reply.read_from_file(file.as_fd(), offset, wanted - done)? {
            0 => break,
            count => done += count,
        }
    }
    Ok(())
}

/// Handles `FSYNC`: flushes the file to disk, or only its data if the request says so.
pub(super) fn sync(file: &File, request: &FsyncIn) -> io::Result<()> {
    if request.flags & wire::FSYNC_DATA_ONLY == 0 {
        file.sync_all()
    } else {
        file.sync_data()
    }
}

/// Returns whether the file's last change is old enough that another change would get a different
/// ctime.
pub(super) fn is_ctime_stable(meta: &Metadata) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.as_secs().cast_signed().saturating_sub(meta.ctime()) > CLOCK_TICK_SECONDS
}

impl State {
    /// Returns whether the guest thread `pid` was recently told to retry an open.
    pub(super) fn is_retrying(&self, pid: u32) -> bool {
        let mut retrying = self.retrying.iter();
        retrying.any(|(other, since)| *other == pid && since.elapsed() < RETRY_WINDOW)
    }

    /// Returns whether the thread was retrying an open, and clears that state.
    pub(super) fn end_retry(&mut self, pid: u32) -> bool {
        let retrying = self.is_retrying(pid);
        self.retrying.retain(|(other, _)| *other != pid);
        retrying
    }

    /// Fails with `ESTALE`, and records that the thread will retry. On that error the guest's
    /// kernel looks the file up again and repeats the open, but only once.
    pub(super) fn ask_to_retry<T>(&mut self, pid: u32) -> io::Result<T> {
        debug!(
            pid,
            "the file changed on the host, so the guest must retry its open"
        );
        if self.retrying.len() >= MAX_RETRYING {
            self.retrying.pop_front();
        }
        self.retrying.push_back((pid, Instant::now()));
        fail(Errno::STALE)
    }

    /// Opens a file. If the guest's cached attributes are out of date, fails once with `ESTALE`,
    /// which makes the guest thread `pid` retry, so that an open always sees the host's current
    /// content.
    pub(super) fn open(&mut self, id: NodeId, flags: u32, pid: u32) -> io::Result<OpenOut> {
        let retrying = self.end_retry(pid);
        self.follow_file_volume(id, is_write_open(flags))?;
        let location = match self.locate_if_named(id) {
            Err(error) if is_errno(&error, Errno::STALE) => return self.ask_to_retry(pid),
            other => other?,
        };

        let is_current = match &location {
            Some(location) => {
                let now = Stamp::of_content(&location.entry.meta);
                let node = self.nodes.get(id)?;
                node.sent_stamp.is_none_or(|sent| sent == now) || has_flag(flags, OFlags::TRUNC)
            }
            None => {
                let now = Stamp::of_content(&self.file(id, false)?.metadata()?);
                let node = self.nodes.get(id)?;
                // A node without names was just unlinked by the guest itself. The open raced with
                // that, so the old file is as valid a result as its replacement.
                node.names.is_empty() && node.sent_stamp.is_none_or(|sent| sent == now)
            }
        };
        if !is_current && !retrying && !self.nodes.is_top(id) {
            return self.ask_to_retry(pid);
        }

        match self.open_at(id, location, flags) {
            Err(error) if is_errno(&error, Errno::STALE) && !retrying => self.ask_to_retry(pid),
            opened => opened,
        }
    }

    /// Opens a node whose location is known, and counts the open. An open for writing first copies
    /// a guarded file into its store, and `O_TRUNC` empties the file. Fails for anything but a
    /// regular file. `location` is `None` for a file without a name.
    pub(super) fn open_at(
        &mut self,
        id: NodeId,
        location: Option<Location>,
        flags: u32,
    ) -> io::Result<OpenOut> {
        let writer = is_write_open(flags);
        let truncate = has_flag(flags, OFlags::TRUNC);
        if !self.nodes.get(id)?.file_type.is_file() {
            return fail(Errno::INVAL);
        }

        if let Some(at) = &location
            && !has_flag(flags, OFlags::WRONLY | OFlags::TRUNC)
        {
            self.view_mut(at.view)?.note_read(&at.path, &at.entry);
        }
        let location = if writer && !truncate && has_flag(flags, OFlags::APPEND) {
            self.make_appendable(id)?
        } else if writer {
            self.make_writable(id, !truncate)?
        } else {
            location
        };
        let file = self.file_at(id, location.as_ref(), writer)?;
        if truncate {
            self.record_change(id, location.as_ref(), Overwritten::Bytes(WHOLE_FILE))?;
            file.set_len(0)?;
        }

        let meta = file.metadata()?;
        if !self.descriptors.has(id) {
            self.descriptors.insert(id, file, writer);
        }
        if location.is_none() && self.descriptors.check_room_to_pin().is_ok() {
            self.descriptors.pin(id);
        }
        let node = self.nodes.get_mut(id)?;

        node.opens += 1;
        node.writers += u64::from(writer);
        if truncate {
            node.sent_stamp = None;
        }

        // The guest may keep its cached pages if the file is unchanged since the last open.
        let stamp = Some(Stamp::of_inode(&meta));
        let unchanged = node.page_cache_stamp == stamp;
        node.page_cache_stamp = if is_ctime_stable(&meta) { stamp } else { None };
        Ok(OpenOut {
            handle: if writer { WRITE_HANDLE } else { 0 },
            flags: if unchanged { wire::OPEN_KEEP_CACHE } else { 0 },
            padding: 0,
        })
    }

    /// Handles the close of a file handle. `writer` says whether it was open for writing. The last
    /// writer's close also calls [`finish_writing`](Self::finish_writing).
    pub(super) fn release(&mut self, id: NodeId, writer: bool) -> io::Result<()> {
        let single_file = self.share_of(id)?.view.is_none();
        if writer && self.nodes.get(id)?.writers == 1 {
            self.record_close(id);
        }
        let node = self.nodes.get_mut(id)?;
        node.opens = node.opens.saturating_sub(1);
        node.writers = node.writers.saturating_sub(writer.into());
        // Close the descriptor promptly, because the host cannot run a program that is open for
        // writing.
        if node.opens == 0 && !single_file && (!node.names.is_empty() || self.nodes.is_top(id)) {
            self.descriptors.close(id);
        }
        if writer {
            self.finish_writing(id);
        }
        Ok(())
    }

    /// If the node is a held git config or git pointer file that no writer has open any more,
    /// writes its harmless changes to the host's file. A failure is only logged, and the file stays
    /// held.
    pub(super) fn finish_writing(&mut self, id: NodeId) {
        // A node that is forgotten or has lost its name has nothing to apply.
        let node = self.nodes.get(id);
        if node.is_ok_and(|node| node.writers == 0 && node.backing.layer == Layer::Held)
            && let Ok(location) = self.locate(id)
            && let Ok(view) = self.view_mut(location.view)
            && let Err(error) = view.finish_writing(&location.path)
        {
            debug!(%error, path = ?location.path, "cannot auto-apply a git file, so it stays held");
        }
    }

    /// Returns a descriptor for the node's file, and opens one if none is cached. If `write` is
    /// true, the caller must first call [`make_writable`](Self::make_writable).
    pub(super) fn file(&mut self, id: NodeId, write: bool) -> io::Result<Arc<File>> {
        let location = if self.descriptors.has(id) && !write {
            None
        } else {
            self.locate_if_named(id)?
        };
        self.file_at(id, location.as_ref(), write)
    }

    /// Like [`file`](Self::file), for a node whose location is known. Uses the cached descriptor if
    /// it has the needed access, and caches a new one if the guest has the file open. Fails with
    /// `ESTALE` if the host has replaced the file.
    pub(super) fn file_at(
        &mut self,
        id: NodeId,
        location: Option<&Location>,
        write: bool,
    ) -> io::Result<Arc<File>> {
        self.note_mask(id, location, write)?;
        let node = self.nodes.get(id)?;
        let backing = node.backing;
        let is_open = node.opens > 0;
        if !node.file_type.is_file() {
            return fail(Errno::INVAL);
        }
        if let Some(open) = self.descriptors.get(id).filter(|o| o.writable || !write) {
            return Ok(Arc::clone(&open.file));
        }

        let file = Arc::new(self.open_backing(id, location.ok_or(Errno::STALE)?, write)?);
        if Backing::new(backing.layer, &file.metadata()?) != backing {
            return fail(Errno::STALE);
        }
        if is_open || self.descriptors.has(id) {
            self.descriptors.insert(id, Arc::clone(&file), write);
        }
        Ok(file)
    }

    /// Opens the file at `location`. If the file's mode forbids that, changes the mode for a
    /// moment, unless the file is guarded, is in a read-only share, or has hard links that must not
    /// change.
    ///
    /// The guest's kernel has already checked the mode, and it exempts root and files that are
    /// already open. The server has no such privilege. But the user owns the file, so the server
    /// can have the supervisor add the permission for the duration of the open.
    fn open_backing(&self, id: NodeId, location: &Location, write: bool) -> io::Result<File> {
        let entry = &location.entry;
        let view = self.view(location.view)?;
        let access = if write { OFlags::RDWR } else { OFlags::RDONLY };
        let open = || view.open_entry(&location.path, entry, access);
        let refused = match open() {
            Err(error) if is_errno(&error, Errno::ACCESS) => error,
            other => return other,
        };

        // Changing the mode of a host file would also affect any hard links that the guest does not
        // know. A file that is open for writing has already been separated from those.
        let affects_no_other_link =
            write || self.names_if_linked_elsewhere(id, location)?.is_none();
        let readonly = self
            .shares
            .get(location.share)
            .is_none_or(|share| share.readonly);
        let set_mode = |mode| {
            self.broker
                .change(location.target(), MetadataChange::Mode(mode))
        };
        let mode = entry.meta.mode();
        if readonly || entry.is_guarded_original() || !affects_no_other_link {
            return Err(refused);
        }
        if let Err(error) = set_mode(mode | 0o600) {
            debug!(%error, path = ?location.path, "cannot add permission to open a file");
            return Err(refused);
        }
        let file = open();
        set_mode(mode)?;
        file
    }

    /// Calls [`make_writable`](Self::make_writable), which may copy the file, and returns a
    /// descriptor for writing `length` bytes at `start`, which may be [`APPEND`]. Saves what that
    /// write will replace.
    fn file_to_write(&mut self, id: NodeId, start: u64, length: u64) -> io::Result<Arc<File>> {
        // Only an open file has a cached descriptor, on which `O_APPEND` is set.
        let location = if start == APPEND && self.nodes.get(id)?.opens > 0 {
            self.make_appendable(id)?
        } else {
            self.make_writable(id, true)?
        };
        let file = self.file_at(id, location.as_ref(), true)?;
        let overwritten = Overwritten::Bytes(start..start.saturating_add(length));
        self.record_change(id, location.as_ref(), overwritten)?;
        if let Some(open) = self.descriptors.get(id) {
            open.set_appends(start == APPEND)?;
        }
        // After a write, the guest fetches the attributes again before it relies on them.
        self.nodes.get_mut(id)?.sent_stamp = None;
        Ok(file)
    }

    /// Writes the request's data to the file. If an error follows a partial write, returns the
    /// partial size.
    pub(super) fn write(
        &mut self,
        id: NodeId,
        request: &TransferIn,
        data: &mut impl Request,
    ) -> io::Result<WriteOut> {
        let append = has_flag(request.flags, OFlags::APPEND)
            && request.transfer_flags & wire::WRITE_CACHE == 0;
        if append {
            self.follow_file_volume(id, false)?;
        }
        if request.transfer_flags & wire::WRITE_KILL_SET_ID != 0 && self.nodes.get(id)?.has_set_id {
            self.drop_set_id(id);
        }
        let start = if append { APPEND } else { request.offset };
        let file = self.file_to_write(id, start, request.size.into())?;
        self.reserve.take_range(&file, start, request.size.into())?;
        let mut size = 0;
        while size < request.size {
            let offset = request
                .offset
                .checked_add(size.into())
                .ok_or(Errno::INVAL)?;
            match data.write_to_file(file.as_fd(), offset, (request.size - size) as usize) {
                Ok(0) if size == 0 => return fail(Errno::INVAL),
                Err(error) if size == 0 => return Err(error),
                Ok(0) => break,
                Err(error) => {
                    debug!(%error, node = id, written = size, "a write stopped partway");
                    break;
                }
                Ok(count) => size += u32::try_from(count).map_err(|_| Errno::IO)?,
            }
        }
        Ok(WriteOut { size, padding: 0 })
    }

    /// Handles `FALLOCATE`, which reserves, zeroes or frees a range of a file. Fails with
    /// `EOPNOTSUPP` for any other mode.
    pub(super) fn allocate(&mut self, id: NodeId, request: &FallocateIn) -> io::Result<()> {
        let supported =
            FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        let mode = FallocateFlags::from_bits_retain(request.mode);
        if !supported.contains(mode) {
            return fail(Errno::OPNOTSUPP);
        }
        let destroys = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        let destroyed_bytes = if destroys { request.length } else { 0 };
        let file = self.file_to_write(id, request.offset, destroyed_bytes)?;
        if !mode.contains(FallocateFlags::PUNCH_HOLE) {
            self.reserve
                .take_range(&file, request.offset, request.length)?;
        }
        Ok(rustix::fs::fallocate(
            file,
            mode,
            request.offset,
            request.length,
        )?)
    }

    /// Handles `COPY_FILE_RANGE`: copies up to [`MAX_COPY_BYTES`] from the node `id`, and returns
    /// the number copied. The copy happens on the host, so the data never passes through the guest.
    pub(super) fn copy_range(&mut self, id: NodeId, request: &CopyIn) -> io::Result<WriteOut> {
        let from = self.file_to_read(id)?;
        let mut offset = request.offset;
        let mut to_offset = request.to_offset;
        let remaining = from.metadata()?.len().saturating_sub(offset);
        let length = request.length.min(MAX_COPY_BYTES).min(remaining);
        let to = self.file_to_write(request.to_node, to_offset, length)?;
        if length > 0 {
            self.reserve.take_range(&to, to_offset, length)?;
        }
        let length = usize::try_from(length).map_err(|_| Errno::INVAL)?;
        let size =
            rustix::fs::copy_file_range(from, Some(&mut offset), to, Some(&mut to_offset), length)?;
        let size = size.try_into().map_err(|_| Errno::IO)?;
        Ok(WriteOut { size, padding: 0 })
    }

    /// Handles `LSEEK`, which the guest sends only to find data or holes.
    pub(super) fn seek(&mut self, id: NodeId, request: &LseekIn) -> io::Result<u64> {
        let position = match request.whence {
            libc::SEEK_DATA => SeekFrom::Data(request.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(request.offset),
            _ => return fail(Errno::INVAL),
        };
        Ok(rustix::fs::seek(self.file_to_read(id)?, position)?)
    }

    /// Opens a node's file before it loses its last name, so that the guest can go on using it.
    /// Fails with `ENFILE` if the guest already has too many removed files open. A failure to open
    /// is only logged.
    pub(super) fn open_before_unlink(&mut self, id: NodeId) -> io::Result<()> {
        let node = self.nodes.get(id)?;
        let is_file = node.file_type.is_file();
        let writer = node.writers > 0;
        if node.opens > 0 {
            self.descriptors.check_room_to_pin()?;
        }
        // A file that cannot be opened can still be removed.
        let Ok(location) = self.locate(id) else {
            return Ok(());
        };
        let writer = writer && !location.entry.is_guarded_original();
        let file = if is_file {
            self.file_at(id, Some(&location), writer)
        } else {
            let root = self.view(location.view)?.root(location.entry.layer)?;
            root.open(&location.path, OFlags::PATH).map(Arc::new)
        };
        match file {
            Ok(file) if !self.descriptors.has(id) => self.descriptors.insert(id, file, writer),
            Ok(_) => {}
            Err(error) => {
                debug!(%error, path = ?location.path, "cannot open a file before removing it")
            }
        }
        self.save_before_unlink(id, &location)
    }
}

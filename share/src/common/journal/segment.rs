//! One log with its blobs, and what the recorder remembers of it: which paths have an entry, and
//! which files need no more saving.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

use belljar_policy::paths::SCRATCH_PREFIX;
use rustix::fs::{OFlags, fstat};
use rustix::io::Errno;
use tracing::{debug, warn};

use super::blocks::SavedBlocks;
use super::log::Log;
use super::record::{Fingerprint, Record, Slot, Stat};
use crate::common::disk::{RootDir, TreeId, TreePath, copy_data, is_errno};

pub(crate) const LOG_FILE: &str = "log";
/// A segment that remembers more paths, files and ranges than this asks for a new checkpoint.
const MAX_REMEMBERED: usize = 250_000;
/// The limit on the copies that wait for an `fsync`. The kernel writes older ones back by itself.
const MAX_UNSYNCED: usize = 256;

/// Returns the file name of a checkpoint's directory or of a blob.
pub(crate) fn number_name(number: impl Into<u64>) -> PathBuf {
    number.into().to_string().into()
}

/// Returns whether `path` is, or is beneath, one of belljar's own temporary names.
pub(crate) fn is_scratch(path: &Path) -> bool {
    let prefix = SCRATCH_PREFIX.as_bytes();
    path.iter()
        .any(|name| name.as_encoded_bytes().starts_with(prefix))
}

/// A record whose slot is still being updated.
#[derive(Debug)]
pub(super) struct OpenRecord {
    offset: u64,
    pub(super) slot: Slot,
}

impl OpenRecord {
    pub(super) fn is_queued(&self, log: &Log) -> bool {
        log.is_queued(self.offset)
    }

    /// Changes the slot, and writes it unless it is the same as before.
    pub(super) fn update(
        &mut self,
        log: &mut Log,
        change: impl FnOnce(&mut Slot),
    ) -> io::Result<()> {
        let mut slot = self.slot;
        change(&mut slot);
        if slot != self.slot {
            log.set_slot(self.offset, slot)?;
            self.slot = slot;
        }
        Ok(())
    }
}

/// A path that has an entry in this segment.
#[derive(Debug)]
pub(super) struct KnownPath {
    pub(super) record: OpenRecord,
    /// When the file was created, if that was after the checkpoint.
    pub(super) created: Option<Instant>,
    /// How much has been copied to keep the host's versions since the path's first entry.
    pub(super) host_bytes: Option<u64>,
}

/// The saved blocks of a large file.
#[derive(Debug)]
pub(super) struct Partial {
    pub(super) record: OpenRecord,
    blob: u64,
    blocks: SavedBlocks,
}

/// A blob that is a hard link to a file which is about to lose its name.
#[derive(Debug)]
pub(super) struct LinkedBlob {
    offset: u64,
    blob: u64,
}

#[derive(Debug)]
pub(super) struct Segment {
    pub(super) dir: RootDir,
    pub(super) log: Log,
    /// Paths are kept as hashes, with a key that the guest does not know.
    hasher: RandomState,
    paths: HashMap<u64, KnownPath>,
    /// By inode, the files that were created or saved since their last entry. The value is `None`
    /// if nothing more has to be saved.
    saved: HashMap<(TreeId, u64), Option<Box<Partial>>>,
    /// The paths whose entries are only queued.
    queued_paths: Vec<u64>,
    /// The trees that are known to be on another file system than the journal.
    foreign_trees: Vec<TreeId>,
    saved_frames: usize,
    next_blob: u64,
    unsynced: Vec<u64>,
    /// The size of the files and blocks in this segment's blobs.
    saved_bytes: u64,
}

impl Segment {
    /// Starts the log in `dir`, which must not have one.
    pub(super) fn create(dir: RootDir) -> io::Result<Self> {
        Ok(Self {
            log: Log::new(dir.create(Path::new(LOG_FILE), 0o600)?)?,
            dir,
            hasher: RandomState::new(),
            paths: HashMap::new(),
            saved: HashMap::new(),
            queued_paths: Vec::new(),
            foreign_trees: Vec::new(),
            saved_frames: 0,
            next_blob: 0,
            unsynced: Vec::new(),
            saved_bytes: 0,
        })
    }

    /// Returns how much has been written to the log and the blobs.
    pub(super) fn bytes(&self) -> u64 {
        self.saved_bytes.saturating_add(self.log.written_bytes())
    }

    pub(super) fn is_full(&self) -> bool {
        self.paths
            .len()
            .max(self.saved.len())
            .max(self.saved_frames)
            > MAX_REMEMBERED
    }

    /// Returns the log, and what is known of `at`.
    pub(super) fn known(&mut self, at: &TreePath) -> (&mut Log, Option<&mut KnownPath>) {
        (&mut self.log, self.paths.get_mut(&self.hasher.hash_one(at)))
    }

    /// Queues an entry. The file that it names must be saved again before it is destroyed.
    pub(super) fn push_entry(&mut self, at: &TreePath, before: Stat, target: PathBuf, slot: Slot) {
        let record = Record::Entry {
            at: at.clone(),
            before,
            target,
        };
        let offset = self.log.push(&record, slot);
        let key = self.hasher.hash_one(at);
        let known = KnownPath {
            record: OpenRecord { offset, slot },
            created: None,
            host_bytes: self.paths.get(&key).map(|old| old.host_bytes.unwrap_or(0)),
        };
        self.paths.insert(key, known);
        self.queued_paths.push(key);

        let file = before.fingerprint;
        if file.is_file()
            && let Some(Some(partial)) = self.saved.remove(&(at.tree, file.ino))
            && !partial.record.slot.left.has_content_of(&file)
        {
            // The host has written the file, so the blocks no longer fit anything.
            self.remove_blob(partial.blob);
        }
    }

    /// Writes the queued records. If that fails, they stay queued.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.log.flush()?;
        self.queued_paths.clear();
        Ok(())
    }

    /// Forgets the queued records, whose change is not going to happen.
    pub(super) fn drop_queued(&mut self) {
        for key in self.queued_paths.drain(..) {
            self.paths.remove(&key);
        }
        self.log.drop_queued();
    }

    /// Makes the next change to `at` write a new entry.
    pub(super) fn forget_path(&mut self, at: &TreePath) {
        self.paths.remove(&self.hasher.hash_one(at));
    }

    /// Returns whether the file with this inode can be destroyed without saving anything.
    pub(super) fn is_saved(&self, tree: TreeId, ino: u64) -> bool {
        matches!(self.saved.get(&(tree, ino)), Some(None))
    }

    pub(super) fn mark_saved(&mut self, tree: TreeId, ino: u64) {
        self.saved.insert((tree, ino), None);
    }

    /// Forgets an inode that has lost its last name, since its number will be used again.
    pub(super) fn forget(&mut self, tree: TreeId, ino: u64) {
        self.saved.remove(&(tree, ino));
    }

    /// Returns the log, and the saved blocks of the file with this inode.
    pub(super) fn partial(&mut self, tree: TreeId, ino: u64) -> (&mut Log, Option<&mut Partial>) {
        let partial = self
            .saved
            .get_mut(&(tree, ino))
            .and_then(Option::as_deref_mut);
        (&mut self.log, partial)
    }

    fn remove_blob(&self, blob: u64) {
        if let Err(error) = self.dir.remove(&number_name(blob), false)
            && !is_errno(&error, Errno::NOENT)
        {
            warn!(%error, blob, "cannot remove a blob from the journal");
        }
    }

    /// Writes the record of the next blob, which has just been made, and returns the record's
    /// offset. Removes the blob if that fails.
    fn commit_blob(&mut self, record: &Record, slot: Slot) -> io::Result<u64> {
        let offset = self.log.push(record, slot);
        if let Err(error) = self.flush() {
            self.log.unqueue_from(offset);
            self.remove_blob(self.next_blob);
            return Err(error);
        }
        self.next_blob += 1;
        self.saved_bytes = self.saved_bytes.saturating_add(slot.blob_bytes);
        Ok(offset)
    }

    fn commit_content(&mut self, tree: TreeId, file: Stat) -> io::Result<u64> {
        let blob = self.next_blob;
        let mut slot = Slot::default();
        slot.blob_bytes = file.fingerprint.size;
        self.commit_blob(&Record::Content { tree, file, blob }, slot)
    }

    /// Saves the file at `at` as a hard link. Returns `None` if the file could change afterwards,
    /// or cannot be linked, as across file systems.
    pub(super) fn save_link(
        &mut self,
        root: &RootDir,
        at: &TreePath,
        stat: Stat,
    ) -> io::Result<Option<LinkedBlob>> {
        if stat.nlink != 1 || self.foreign_trees.contains(&at.tree) {
            return Ok(None);
        }
        let can_change = match root.open(&at.path, OFlags::RDONLY) {
            Ok(file) => may_have_writer(&file),
            // A file that its owner cannot read could not be copied either.
            Err(error) => !is_errno(&error, Errno::ACCESS),
        };
        if can_change {
            return Ok(None);
        }
        let blob = self.next_blob;
        if let Err(error) = root.link_to(&at.path, &self.dir, &number_name(blob)) {
            debug!(%error, path = ?at.path, "cannot link a file into the journal");
            // Another file system may be mounted within the tree, which says nothing of the rest.
            if is_errno(&error, Errno::XDEV) && fstat(root)?.st_dev != fstat(&self.dir)?.st_dev {
                self.foreign_trees.push(at.tree);
            }
            return Ok(None);
        }
        let offset = self.commit_content(at.tree, stat)?;
        Ok(Some(LinkedBlob { offset, blob }))
    }

    /// Takes back [`save_link`](Self::save_link), because the file has kept its name.
    pub(super) fn withdraw(&mut self, linked: LinkedBlob) {
        if let Err(error) = self.log.set_slot(linked.offset, Slot::withdrawn()) {
            warn!(%error, "cannot withdraw a record from the journal");
        }
        self.remove_blob(linked.blob);
    }

    /// Saves a copy of `file`.
    pub(super) fn save_copy(&mut self, tree: TreeId, file: &File, stat: Stat) -> io::Result<()> {
        let blob = self.next_blob;
        let copy = self.dir.create(&number_name(blob), 0o600)?;
        // If the host writes meanwhile, the copy must still have the size that is recorded.
        let copied = copy_data(file, &copy).and_then(|()| copy.set_len(stat.fingerprint.size));
        if let Err(error) = copied {
            self.remove_blob(blob);
            return Err(error);
        }
        self.commit_content(tree, stat)?;
        self.mark_saved(tree, stat.fingerprint.ino);
        self.note_unsynced(blob);
        Ok(())
    }

    /// Saves the blocks of `file` that a write to `range` would destroy. `check_room` gets the
    /// number of bytes before each is copied.
    pub(super) fn save_blocks(
        &mut self,
        tree: TreeId,
        (file, stat): (&File, Stat),
        range: &Range<u64>,
        check_room: &dyn Fn(&RootDir, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let Fingerprint { ino, size, .. } = stat.fingerprint;
        if self.partial(tree, ino).1.is_none() {
            let blob = self.next_blob;
            self.dir.create(&number_name(blob), 0o600)?;
            let slot = Slot::new(stat.fingerprint);
            let record = Record::Blocks {
                tree,
                file: stat,
                blob,
            };
            let offset = self.commit_blob(&record, slot)?;
            let partial = Partial {
                record: OpenRecord { offset, slot },
                blob,
                blocks: SavedBlocks::new(size),
            };
            self.saved.insert((tree, ino), Some(partial.into()));
        }

        let Some(Some(partial)) = self.saved.get_mut(&(tree, ino)) else {
            return Ok(());
        };
        if partial.blocks.first_unsaved(range).is_none() {
            return Ok(());
        }
        let blob = self.dir.open(&number_name(partial.blob), OFlags::RDWR)?;
        while let Some(unsaved) = partial.blocks.first_unsaved(range) {
            let before = partial.blocks.blob_bytes;
            partial
                .blocks
                .save(file, &blob, unsaved, |bytes| check_room(&self.dir, bytes))?;
            self.saved_bytes += partial.blocks.blob_bytes - before;
            self.saved_frames += 1;
        }
        let blob_bytes = partial.blocks.blob_bytes;
        partial
            .record
            .update(&mut self.log, |slot| slot.blob_bytes = blob_bytes)?;
        let blob = partial.blob;
        self.note_unsynced(blob);
        Ok(())
    }

    fn note_unsynced(&mut self, blob: u64) {
        if !self.unsynced.contains(&blob) {
            if self.unsynced.len() == MAX_UNSYNCED {
                self.unsynced.remove(0);
            }
            self.unsynced.push(blob);
        }
    }

    /// Flushes the recent copies to disk, with their records.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        if self.unsynced.is_empty() {
            return Ok(());
        }
        for blob in std::mem::take(&mut self.unsynced) {
            match self.dir.open(&number_name(blob), OFlags::RDONLY) {
                // The blob has been thinned out, or no longer fitted its file.
                Err(error) if is_errno(&error, Errno::NOENT) => {}
                opened => opened?.sync_data()?,
            }
        }
        self.log.sync()?;
        self.dir.sync_dir(Path::new(""))
    }
}

/// Returns whether any process may have `file` open for writing. The kernel grants a read lease
/// only if none has. The lease ends when `file` is closed.
#[expect(unsafe_code, reason = "rustix has no leases")]
fn may_have_writer(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    let fd = file.as_raw_fd();
    // If someone opens the file meanwhile, the holder of the lease gets a signal. The usual one
    // would end this process, so choose one that is ignored.
    // SAFETY: both commands take a plain number, and `fd` stays open during the calls.
    unsafe {
        libc::fcntl(fd, F_SETSIG, libc::SIGURG) != 0
            || libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK) != 0
    }
}

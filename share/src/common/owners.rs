//! The owners and set-id bits that a guest sees. Neither ever reaches the host's files.
//!
//! A file belongs to the sandbox's user, whoever that is in the current run, unless a table says
//! otherwise. The table knows a file by its inode number and its time of creation. So a record
//! follows renames and hard links on both sides, and a file that the host makes anew has none.
//!
//! A shared directory's table is a log in its local store, in which the last record of a file
//! counts. Every sandbox there appends to it under a lock, and the journal records that like any
//! other write to a local file.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use tracing::{debug, warn};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::disk::{FileId, RootDir, TempFile, fail};
use super::journal::{InPlaceChange, Overwritten, Recorder};

const DIR: &str = "owners";
const LOG: &str = "owners/log";
/// The limit on the files that have a record.
const MAX_FILES: usize = 1_000_000;
/// The records of deleted files are dropped once the log has doubled, and grown by this many.
const MIN_GROWTH: usize = 1 << 16;
const MAX_RECORDS: usize = 2 * MAX_FILES + MIN_GROWTH;
const RECORD_BYTES: usize = size_of::<Record>();
/// For how long a change by another sandbox or by `undo` can go unnoticed.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);

/// Stands for the user or the group of the sandbox's user.
pub(crate) const SANDBOX_USER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Owner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// The set-user-id and set-group-id bits of the mode.
    pub(crate) set_id: u32,
}

impl Default for Owner {
    fn default() -> Self {
        Self {
            uid: SANDBOX_USER,
            gid: SANDBOX_USER,
            set_id: 0,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    file: FileId,
    owner: Owner,
    /// [`APPENDED`] or [`KEPT`]. A record with any other value is damaged.
    kind: u32,
}

const APPENDED: u32 = u32::from_le_bytes(*b"own+");
/// Marks a record that the last compaction kept.
const KEPT: u32 = u32::from_le_bytes(*b"own=");

/// The table of one shared directory.
#[derive(Debug, Default)]
pub(crate) struct Owners {
    /// The local store's directory. Without one, the table lasts for one run.
    store: Option<RootDir>,
    recorder: Option<Arc<Recorder>>,
    by_file: HashMap<FileId, Owner>,
    /// The log that has been read, and its inode number.
    log: Option<(Arc<File>, u64)>,
    records: usize,
    kept_records: usize,
    refreshed_at: Option<Instant>,
    is_unsynced: bool,
}

impl Owners {
    /// Reads nothing yet. If there is a `recorder`, it must observe `store`.
    pub(crate) fn new(store: Option<RootDir>, recorder: Option<Arc<Recorder>>) -> Self {
        Self {
            store,
            recorder,
            ..Self::default()
        }
    }

    /// Returns whether every file belongs to the sandbox's user.
    pub(crate) fn is_empty(&mut self) -> bool {
        self.refresh_if_due();
        self.by_file.is_empty()
    }

    pub(crate) fn get(&mut self, file: FileId) -> Owner {
        self.refresh_if_due();
        self.by_file.get(&file).copied().unwrap_or_default()
    }

    /// Fails with `ENOSPC` if the table is full.
    pub(crate) fn set(&mut self, file: FileId, owner: Owner) -> io::Result<()> {
        if self.get(file) == owner {
            return Ok(());
        }
        let is_new = !self.by_file.contains_key(&file);
        if is_new && self.by_file.len() >= MAX_FILES {
            return fail(Errno::NOSPC);
        }
        // Without a time of creation, a record could be mistaken for that of a later file.
        if self.store.is_some() && file.has_birth_time() {
            self.append(file, owner)?;
        }
        self.remember(file, owner);
        Ok(())
    }

    /// Flushes the new records to disk.
    pub(crate) fn sync(&mut self) -> io::Result<()> {
        if let Some((log, _)) = self.log.as_ref().filter(|_| self.is_unsynced) {
            log.sync_data()?;
        }
        self.is_unsynced = false;
        Ok(())
    }

    /// If the log has grown enough, rewrites it without the files that none of `trees` has.
    pub(crate) fn compact_if_due<'a>(
        &mut self,
        trees: impl IntoIterator<Item = &'a RootDir>,
    ) -> io::Result<()> {
        if self.records < 2 * self.kept_records + MIN_GROWTH {
            return Ok(());
        }
        let _lock = self.lock()?;
        self.refresh()?;
        match self.find_in(trees) {
            Ok(found) => self.by_file.retain(|file, _| found.contains(file)),
            Err(error) => debug!(%error, "keeping the owners of files that may be gone"),
        }
        let mut content = Vec::new();
        for (&file, &owner) in &self.by_file {
            if file.has_birth_time() {
                let kind = KEPT;
                content.extend(Record { file, owner, kind }.as_bytes());
            }
        }
        let store = self.store()?;
        let temp_file = TempFile::new(store, Path::new(DIR));
        temp_file.write(&content, 0o600)?.sync_data()?;
        temp_file.persist(store, Path::new(LOG))?;
        self.refresh()
    }

    /// Returns the files with a record that are in `trees`.
    fn find_in<'a>(
        &self,
        trees: impl IntoIterator<Item = &'a RootDir>,
    ) -> io::Result<HashSet<FileId>> {
        let mut found = HashSet::new();
        let mut note = |meta: &Metadata| {
            let file = FileId::of(meta);
            found.extend(self.by_file.contains_key(&file).then_some(file));
        };
        for tree in trees {
            note(&tree.stat(Path::new(""))?.ok_or(Errno::NOENT)?);
            tree.walk(Path::new(""), |path, meta| {
                note(meta);
                // A guest cannot have been in a directory that cannot be opened.
                Ok(meta.is_dir() && tree.open(path, OFlags::RDONLY).is_ok())
            })?;
        }
        Ok(found)
    }

    fn store(&self) -> io::Result<&RootDir> {
        Ok(self.store.as_ref().ok_or(Errno::ROFS)?)
    }

    /// Keeps other sandboxes from writing the log until the returned file is dropped.
    fn lock(&self) -> io::Result<File> {
        let store = self.store()?;
        store.ensure_dir(Path::new(DIR))?;
        let dir = store.open(Path::new(DIR), OFlags::RDONLY | OFlags::DIRECTORY)?;
        dir.lock()?;
        Ok(dir)
    }

    fn append(&mut self, file: FileId, owner: Owner) -> io::Result<()> {
        let _lock = self.lock()?;
        self.refresh()?;
        if self.log.is_none() {
            self.store()?.create(Path::new(LOG), 0o600)?;
            self.refresh()?;
        }
        if self.records >= MAX_RECORDS {
            return fail(Errno::NOSPC);
        }
        let (log, _) = self.log.as_ref().ok_or(Errno::NOENT)?;
        // This overwrites any part of a record that a full disk has left.
        let offset = (self.records * RECORD_BYTES) as u64;
        let name = self.store()?.tree_path(Path::new(LOG));
        if let Some((recorder, name)) = self.recorder.as_ref().zip(name) {
            recorder.before_write(&InPlaceChange {
                names: &[name],
                before: (&log.metadata()?).into(),
                overwritten: Overwritten::Bytes(offset..offset + RECORD_BYTES as u64),
                file: Some(Arc::clone(log)),
            })?;
        }
        let kind = APPENDED;
        log.write_all_at(Record { file, owner, kind }.as_bytes(), offset)?;
        self.records += 1;
        self.is_unsynced = true;
        Ok(())
    }

    fn remember(&mut self, file: FileId, owner: Owner) {
        if owner == Owner::default() {
            self.by_file.remove(&file);
        } else {
            self.by_file.insert(file, owner);
        }
    }

    fn refresh_if_due(&mut self) {
        let is_due = |time: Instant| time.elapsed() > REFRESH_INTERVAL;
        if self.refreshed_at.is_none_or(is_due)
            && let Err(error) = self.refresh()
        {
            warn!(%error, "cannot read the owners of the guest's files");
        }
    }

    /// Reads the records that others have written. Starts again if the log has been replaced.
    fn refresh(&mut self) -> io::Result<()> {
        self.refreshed_at = Some(Instant::now());
        let Some(store) = &self.store else {
            return Ok(());
        };
        let meta = store.stat(Path::new(LOG))?.filter(Metadata::is_file);
        let length = meta.as_ref().map_or(0, Metadata::len);
        let records = usize::try_from(length).map_or(MAX_RECORDS, |bytes| bytes / RECORD_BYTES);
        let records = records.min(MAX_RECORDS);
        let ino = meta.map(|meta| meta.ino());
        if ino != self.log.as_ref().map(|(_, ino)| *ino) || records < self.records {
            let open = |_| -> io::Result<_> {
                let log = store.open(Path::new(LOG), OFlags::RDWR)?;
                let ino = log.metadata()?.ino();
                Ok((Arc::new(log), ino))
            };
            self.log = ino.map(open).transpose()?;
            self.by_file.retain(|file, _| !file.has_birth_time());
            self.records = 0;
            self.kept_records = 0;
        }

        let Some((log, _)) = &self.log else {
            return Ok(());
        };
        let mut content = vec![0; (records - self.records) * RECORD_BYTES];
        log.read_exact_at(&mut content, (self.records * RECORD_BYTES) as u64)?;
        self.records = records;
        for bytes in content.chunks_exact(RECORD_BYTES) {
            if let Ok(record) = Record::read_from_bytes(bytes)
                && matches!(record.kind, APPENDED | KEPT)
            {
                self.kept_records += usize::from(record.kind == KEPT);
                self.remember(record.file, record.owner);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The log stays small under files that come and go, and another reader follows it.
    #[test]
    fn deleted_files_are_dropped() {
        let [store, tree] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let open = || Owners::new(Some(RootDir::new(store.path()).unwrap()), None);
        let tree = RootDir::new(tree.path()).unwrap();
        let file = tree.create(Path::new("a"), 0o600).unwrap();
        let file = FileId::of(&file.metadata().unwrap());
        let owner = Owner {
            uid: 5,
            gid: 6,
            set_id: 0,
        };
        let mut owners = open();
        owners.set(file, owner).unwrap();

        let log = store.path().join(LOG);
        let mut content = std::fs::read(&log).unwrap();
        for ino in 0..MIN_GROWTH as u64 {
            let file = FileId { ino, born: 1 };
            let kind = APPENDED;
            content.extend(Record { file, owner, kind }.as_bytes());
        }
        content.extend(b"torn");
        std::fs::write(&log, content).unwrap();
        let mut other = open();
        let gone = FileId { ino: 7, born: 1 };
        assert_eq!(other.get(gone), owner);

        other.compact_if_due([&tree]).unwrap();
        assert_eq!(log.metadata().unwrap().len(), RECORD_BYTES as u64);
        owners.refresh().unwrap();
        assert_eq!(
            [file, gone].map(|it| owners.get(it)),
            [owner, Owner::default()]
        );
    }
}

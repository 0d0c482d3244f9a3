//! What the server knows of SQLite's locks, from <https://sqlite.org/fileformat2.html> and
//! <https://sqlite.org/walformat.html>.
//!
//! In rollback mode, SQLite needs only working locks and fresh caches. In WAL mode its connections
//! also share memory, by mapping the `-shm` file, and a guest's mapping is not coherent with any
//! outside it. So the guest *claims* such a database: the read lock that each of its connections
//! holds on the database is a write lock on the host. Whichever side comes second cannot take its
//! own read lock, which SQLite reports as "database is locked".
//!
//! The lock that marks the `-shm` file as in use is claimed in the same way. A killed process gives
//! that one up only after its last mapped pages have reached the host.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tracing::debug;

use super::list::{Kind, Lock, Range};

/// All the bytes of a database that SQLite locks.
const DATABASE_LOCKS: Range = Range::new(0x4000_0000, 0x4000_01ff);
/// The bytes that a reader of a database locks for reading, and a committing writer for writing.
pub(super) const SHARED_LOCK: Range = Range::new(0x4000_0002, 0x4000_01ff);
/// All the bytes of a `-shm` file that SQLite locks.
const SHM_LOCKS: Range = Range::new(120, 128);
/// The byte of a `-shm` file that every connection locks for reading.
const SHM_IN_USE_LOCK: Range = Range::new(128, 128);

const MAGIC: &[u8] = b"SQLite format 3\0";
/// Where the header has the file format's "read version", and its value in WAL mode.
const READ_VERSION_OFFSET: usize = 19;
const WAL_VERSION: u8 = 2;

/// The start of a database. In rollback mode every commit changes a counter in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header([u8; 100]);

impl Header {
    /// Reads the header. What is missing or unreadable is zero.
    pub(super) fn read(file: &File) -> Self {
        let mut bytes = [0; 100];
        if let Err(error) = file.read_at(&mut bytes, 0) {
            debug!(%error, "cannot read a database's header");
        }
        Self(bytes)
    }

    pub(super) fn is_wal(&self) -> bool {
        self.0.starts_with(MAGIC) && self.0.get(READ_VERSION_OFFSET) == Some(&WAL_VERSION)
    }
}

/// Returns whether `name` is that of a journal or another file that SQLite keeps beside a database.
pub(in crate::jailed::fuse) fn is_sqlite_side_file(name: &Path) -> bool {
    let bytes = name.as_os_str().as_bytes();
    bytes.ends_with(b"-journal") || bytes.ends_with(b"-wal") || is_shm_name(name)
}

pub(super) fn is_shm_name(name: &Path) -> bool {
    name.as_os_str().as_bytes().ends_with(b"-shm")
}

/// Returns the path of a database, given that or the path of its `-shm` file.
pub(super) fn database_of(path: &Path) -> PathBuf {
    let bytes = path.as_os_str().as_bytes();
    OsStr::from_bytes(bytes.strip_suffix(b"-shm").unwrap_or(bytes)).into()
}

/// Returns whether a lock on `range` is one of SQLite's. `is_shm` says whether the file's name is
/// that of a `-shm` file.
pub(super) fn is_sqlite_lock(range: Range, is_shm: bool) -> bool {
    DATABASE_LOCKS.contains(range) || (is_shm && SHM_LOCKS.contains(range))
}

/// Returns whether `lock` on `file` must keep out everyone outside the guest, although it is a read
/// lock.
pub(super) fn is_claim(lock: Lock, is_shm: bool, file: &File) -> bool {
    lock.kind == Kind::Read
        && match lock.range {
            SHARED_LOCK => Header::read(file).is_wal(),
            SHM_IN_USE_LOCK => is_shm,
            _ => false,
        }
}

//! What belljar knows of SQLite's files and locks, from <https://sqlite.org/fileformat2.html> and
//! <https://sqlite.org/walformat.html>.
//!
//! A database can have *side files*: `-journal`, `-wal` and `-shm`. SQLite replays a journal or a
//! log onto whatever database has its name. So a database must never be separated from its own, or
//! be put beside those of another version.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tracing::debug;

use crate::common::disk::RootDir;
use crate::common::ofd::{Kind, Range, find_conflict};

/// All the bytes of a database that SQLite locks.
pub(crate) const DATABASE_LOCKS: Range = Range::new(0x4000_0000, 0x4000_01ff);
/// The bytes that a reader of a database locks for reading, and a committing writer for writing.
pub(crate) const SHARED_LOCK: Range = Range::new(0x4000_0002, 0x4000_01ff);
/// All the bytes of a `-shm` file that SQLite locks.
pub(crate) const SHM_LOCKS: Range = Range::new(120, 128);
/// The first two readers' bytes of a `-shm` file. A read lock on the first keeps checkpoints from
/// writing the database, and one on the second keeps the log from being restarted.
pub(crate) const SHM_SNAPSHOT_LOCK: Range = Range::new(123, 124);
/// The byte of a `-shm` file that every connection locks for reading.
pub(crate) const SHM_IN_USE_LOCK: Range = Range::new(128, 128);

const MAGIC: &[u8] = b"SQLite format 3\0";
/// Where the header has the file format's "read version", and its value in WAL mode.
const READ_VERSION_OFFSET: usize = 19;
const WAL_VERSION: u8 = 2;

/// The start of a database. In rollback mode every commit changes a counter in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header([u8; 100]);

impl Header {
    /// Reads the header. What is missing or unreadable is zero.
    pub(crate) fn read(file: &File) -> Self {
        let mut bytes = [0; 100];
        if let Err(error) = file.read_at(&mut bytes, 0) {
            debug!(%error, "cannot read a database's header");
        }
        Self(bytes)
    }

    pub(crate) fn is_database(&self) -> bool {
        self.0.starts_with(MAGIC)
    }

    pub(crate) fn is_wal(&self) -> bool {
        self.is_database() && self.0.get(READ_VERSION_OFFSET) == Some(&WAL_VERSION)
    }
}

/// Opens `path` for reading, if it is a database that can be read.
pub(crate) fn open_database(root: &RootDir, path: &Path) -> Option<File> {
    let file = root.open_regular(path).ok()?;
    Header::read(&file).is_database().then_some(file)
}

/// Returns whether some program is using the database. A connection in WAL mode always has a lock,
/// and goes on committing to its old files if they are replaced. One in rollback mode has a lock
/// only during a transaction, but it refuses to write to a replaced file.
pub(crate) fn is_in_use(database: &File) -> io::Result<bool> {
    Ok(find_conflict(database, Kind::Write, DATABASE_LOCKS)?.is_some())
}

pub(crate) fn side_file(database: &Path, suffix: &str) -> PathBuf {
    let mut path = database.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Returns whether `path` is a journal or a log that SQLite might replay. One that is finished is
/// missing, empty, or starts with a zero.
pub(crate) fn is_unfinished_journal(root: &RootDir, path: &Path) -> bool {
    let file = root.open_regular(path);
    file.is_ok_and(|file| !Header::read(&file).0.starts_with(&[0]))
}

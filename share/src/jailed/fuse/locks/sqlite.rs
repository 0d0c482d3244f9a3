//! How the server treats SQLite's locks.
//!
//! In rollback mode, SQLite needs only working locks and fresh caches. In WAL mode its connections
//! also share memory, by mapping the `-shm` file, and a guest's mapping is not coherent with any
//! outside it. So the guest *claims* such a database: the read lock that each of its connections
//! holds on the database is a write lock on the host. Whichever side comes second cannot take its
//! own read lock, which SQLite reports as "database is locked".
//!
//! The lock that marks the `-shm` file as in use is claimed in the same way. A killed process gives
//! that one up only after its last mapped pages have reached the host.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::list::Lock;
use crate::common::ofd::{Kind, Range};
use crate::common::sqlite::{DATABASE_LOCKS, Header, SHARED_LOCK, SHM_IN_USE_LOCK, SHM_LOCKS};

pub(super) fn is_shm_name(name: &Path) -> bool {
    name.as_os_str().as_bytes().ends_with(b"-shm")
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

//! The names of the *side files* that SQLite keeps beside a database. They hold a part of its
//! content, so they must be treated as the database is.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// What SQLite appends to a database's name for its rollback journal, its write-ahead log, and that
/// log's shared memory.
#[doc(hidden)]
pub const SIDE_FILE_SUFFIXES: [&str; 3] = ["-journal", "-wal", "-shm"];

/// If `path` is named like a side file, returns the path of its database.
#[doc(hidden)]
pub fn database_of(path: &Path) -> Option<&Path> {
    let bytes = path.as_os_str().as_bytes();
    let mut suffixes = SIDE_FILE_SUFFIXES.iter();
    let database = suffixes.find_map(|suffix| bytes.strip_suffix(suffix.as_bytes()))?;
    let name = database.rsplit(|&byte| byte == b'/').next()?;
    (!matches!(name, b"" | b"." | b"..")).then(|| OsStr::from_bytes(database).as_ref())
}

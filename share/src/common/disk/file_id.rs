//! Tells a file from every other, including a later one that has its inode number.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The device is no part of this, because its number can change when the host restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FileId {
    pub(crate) ino: u64,
    /// The time of creation, in nanoseconds since 1970. 0 if the file system keeps none.
    pub(crate) born: u64,
}

impl FileId {
    pub(crate) fn of(meta: &Metadata) -> Self {
        let created = meta.created().unwrap_or(SystemTime::UNIX_EPOCH);
        let since_epoch = created.duration_since(SystemTime::UNIX_EPOCH);
        Self {
            ino: meta.ino(),
            born: since_epoch.map_or(0, |time| time.as_nanos().try_into().unwrap_or(0)),
        }
    }

    pub(crate) fn has_birth_time(self) -> bool {
        self.born != 0
    }
}

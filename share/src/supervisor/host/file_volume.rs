//! A volume that is a single file outside every shared directory.
//!
//! The volume is a name, and not an inode: most editors save by renaming a new file over the old
//! one. The jailed file server has no access to the directory, so the supervisor holds that, and
//! opens this one name for the server.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::common::disk::{RootDir, fail, parent};

/// The supervisor's handle on a single-file volume.
#[derive(Debug)]
pub(crate) struct FileVolume {
    /// The index of the volume's share.
    pub(super) share: usize,
    dir: RootDir,
    name: PathBuf,
    readonly: bool,
}

impl FileVolume {
    /// `source` is the file's canonical path.
    pub(crate) fn new(share: usize, source: &Path, readonly: bool) -> io::Result<Self> {
        Ok(Self {
            share,
            dir: RootDir::new(parent(source))?,
            name: source.file_name().ok_or(Errno::INVAL)?.into(),
            readonly,
        })
    }

    /// Opens the file that has the name now. Fails if that is not a regular file, and with `EROFS`
    /// for writing to a read-only volume.
    pub(crate) fn open(&self, write: bool) -> io::Result<File> {
        if write && self.readonly {
            return fail(Errno::ROFS);
        }
        let access = if write { OFlags::RDWR } else { OFlags::RDONLY };
        let file = self.dir.open(&self.name, access)?;
        if !file.metadata()?.is_file() {
            return fail(Errno::INVAL);
        }
        Ok(file)
    }

    /// Returns whether the file with this device and inode number has the name now.
    pub(super) fn is_file(&self, id: (u64, u64)) -> bool {
        // A name that cannot be examined matches nothing.
        let current = self.dir.stat(&self.name).ok().flatten();
        current.is_some_and(|meta| meta.is_file() && (meta.dev(), meta.ino()) == id)
    }

    /// Returns whether the guest may change the mode and times of this file.
    pub(super) fn allows_change(&self, meta: &Metadata) -> bool {
        !self.readonly && self.is_file((meta.dev(), meta.ino()))
    }
}

//! Measures the space that directory trees take up, and counts each file once.
//!
//! Guests wrote much of these trees, and may still be changing them. So each directory is opened
//! from its parent's descriptor: no symlink is followed, and no path can be too long.

use std::collections::HashSet;
use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, openat, statat};
use rustix::io::{Errno, Result};
use tracing::debug;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

/// A device number and an inode number.
type FileId = (u64, u64);

/// The space that some trees take up.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Size {
    pub bytes: u64,
    /// False if something could not be read.
    pub is_complete: bool,
}

impl Size {
    fn add(&mut self, stat: &Stat) {
        self.bytes += u64::try_from(stat.st_blocks).unwrap_or(0) * BLOCK_BYTES;
    }

    /// Notes that something was left out. What has just been deleted is not missed.
    fn skip(&mut self, error: Errno) {
        if error != Errno::NOENT {
            debug!(%error, "cannot measure a stored file");
            self.is_complete = false;
        }
    }
}

/// Measures trees that may contain each other, and may share files.
pub(super) struct Meter {
    /// What no walk may count: the tops of the trees, and the linked files that are counted already.
    excluded: HashSet<FileId>,
}

impl Meter {
    /// `tops` are all the directories that will be measured.
    pub fn new<'a>(tops: impl Iterator<Item = &'a PathBuf>) -> Self {
        // `measure` reports a top that cannot be read.
        let tops = tops.filter_map(|path| rustix::fs::stat(path).ok());
        Self {
            excluded: tops.map(|stat| (stat.st_dev, stat.st_ino)).collect(),
        }
    }

    /// Measures the trees at `tops`, without the other trees in them, and without the files that an
    /// earlier call has counted.
    pub fn measure(&mut self, tops: &[PathBuf]) -> Size {
        let mut size = Size {
            bytes: 0,
            is_complete: true,
        };
        for top in tops {
            if let Err(error) = self.walk(top, &mut size) {
                size.skip(error);
            }
        }
        size
    }

    fn walk(&mut self, top: &Path, size: &mut Size) -> Result<()> {
        let top = Dir::new(rustix::fs::open(top, DIRECTORY, Mode::empty())?)?;
        size.add(&top.stat()?);
        let mut ancestors = vec![top];
        while let Some(dir) = ancestors.last_mut() {
            // A directory has no more entries after an error.
            let Some(entry) = dir.next() else {
                ancestors.pop();
                continue;
            };
            match entry.and_then(|entry| self.visit(dir.fd()?, entry.file_name(), size)) {
                Ok(subdirectory) => ancestors.extend(subdirectory),
                Err(error) => size.skip(error),
            }
        }
        Ok(())
    }

    /// Counts the entry `name` of `dir`. Opens it if it is a directory that is still to be walked.
    fn visit(&mut self, dir: BorrowedFd<'_>, name: &CStr, size: &mut Size) -> Result<Option<Dir>> {
        if name == c"." || name == c".." {
            return Ok(None);
        }
        let stat = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let id = (stat.st_dev, stat.st_ino);
        if self.excluded.contains(&id) {
            return Ok(None);
        }
        size.add(&stat);
        if FileType::from_raw_mode(stat.st_mode).is_dir() {
            let opened = openat(dir, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
            return Dir::new(opened).map(Some);
        }
        if stat.st_nlink > 1 {
            self.excluded.insert(id);
        }
        Ok(None)
    }
}

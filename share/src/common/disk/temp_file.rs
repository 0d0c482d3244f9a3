//! A file that is written under a temporary name, and renamed into place once it is complete.

use std::fs::{File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::SCRATCH_PREFIX;
use rustix::fs::{RenameFlags, SeekFrom, seek};
use rustix::io::Errno;
use tracing::warn;

use super::{RootDir, SAFE_MODE, is_errno};

/// A file up to this size is copied whole, unless it plainly has holes.
const MAX_SMALL_BYTES: u64 = 64 << 10;

/// A temporary name. The rules hide its prefix from the guest. The file is removed on drop, unless
/// it was persisted.
pub(crate) struct TempFile<'a> {
    root: &'a RootDir,
    path: PathBuf,
}

impl<'a> TempFile<'a> {
    /// Picks a random name in `dir`, without creating the file.
    pub(crate) fn new(root: &'a RootDir, dir: &Path) -> Self {
        let random = RandomState::new().hash_one(());
        let path = dir.join(format!("{SCRATCH_PREFIX}{random:016x}"));
        Self { root, path }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Creates the file with `content`, and returns it open.
    pub(crate) fn write(&self, content: &[u8], mode: u32) -> io::Result<File> {
        let mut file = self.root.create(&self.path, mode & SAFE_MODE)?;
        file.write_all(content)?;
        Ok(file)
    }

    /// Creates the file as a copy of `path` in `from`, which must not be a directory. If
    /// `copy_content` is false, the copy of a regular file is empty.
    pub(crate) fn copy(
        &self,
        from: &RootDir,
        path: &Path,
        meta: &Metadata,
        copy_content: bool,
    ) -> io::Result<()> {
        if meta.is_symlink() {
            return self.root.make_symlink(&self.path, &from.read_link(path)?);
        }
        if !meta.is_file() {
            return self.root.make_node(&self.path, meta.mode());
        }
        let copy = self.write(&[], meta.mode())?;
        if copy_content {
            copy_data(&from.open_regular(path)?, &copy)?;
        }
        Ok(())
    }

    /// Renames the file to `path` in `to`, replacing any file there.
    pub(crate) fn persist(mut self, to: &RootDir, path: &Path) -> io::Result<()> {
        let flags = RenameFlags::empty();
        self.root.rename(&self.path, to, path, flags)?;
        self.path.clear();
        Ok(())
    }
}

impl Drop for TempFile<'_> {
    fn drop(&mut self) {
        let is_persisted = self.path.as_os_str().is_empty();
        if !is_persisted
            && let Err(error) = self.root.remove(&self.path, false)
            && !is_errno(&error, Errno::NOENT)
        {
            warn!(%error, path = ?self.path, "cannot remove a temporary file");
        }
    }
}

/// Copies `source` into the empty file `target`. Holes are preserved, because a guest can create a
/// terabyte of them at no cost.
pub(crate) fn copy_data(mut source: &File, mut target: &File) -> io::Result<()> {
    let meta = source.metadata()?;
    let length = meta.len();
    // Looking for holes would cost a small file more than copying it.
    if length <= MAX_SMALL_BYTES && meta.blocks().saturating_mul(512) >= length {
        source.rewind()?;
        return io::copy(&mut source.take(length), &mut target).map(drop);
    }
    let mut end = 0;
    while end < length {
        let start = match seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = seek(source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.take(end.saturating_sub(start)), &mut target)?;
    }
    target.set_len(length)
}

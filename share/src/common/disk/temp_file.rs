//! A file that is made under a hidden name, and gets its real one only once it is whole.

use std::fs::{File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::SCRATCH_PREFIX;
use rustix::fs::{RenameFlags, SeekFrom, seek};
use rustix::io::Errno;

use super::{Root, SAFE_MODE};

/// Removed when dropped, unless it was published.
pub(crate) struct Draft<'a> {
    root: &'a Root,
    path: PathBuf,
}

impl<'a> Draft<'a> {
    /// Picks a name in `dir`. Nothing is there yet.
    pub(crate) fn new(root: &'a Root, dir: &Path) -> Self {
        let random = RandomState::new().hash_one(());
        let path = dir.join(format!("{SCRATCH_PREFIX}{random:016x}"));
        Self { root, path }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn write(&self, content: &[u8], mode: u32) -> io::Result<File> {
        let mut file = self.root.create(&self.path, mode & SAFE_MODE)?;
        file.write_all(content)?;
        Ok(file)
    }

    /// Becomes a copy of what is at `path`, which is no directory. Without `data` it is empty.
    pub(crate) fn copy(
        &self,
        from: &Root,
        path: &Path,
        meta: &Metadata,
        data: bool,
    ) -> io::Result<()> {
        if meta.is_symlink() {
            return self.root.make_symlink(&self.path, &from.read_link(path)?);
        }
        if !meta.is_file() {
            return self.root.make_node(&self.path, meta.mode());
        }
        let copy = self.write(&[], meta.mode())?;
        if data {
            copy_data(&from.open_regular(path)?, &copy)?;
        }
        Ok(())
    }

    /// Takes the place of whatever file is at `path`.
    pub(crate) fn publish(mut self, to: &Root, path: &Path) -> io::Result<()> {
        let flags = RenameFlags::empty();
        self.root.rename(&self.path, to, path, flags)?;
        self.path.clear();
        Ok(())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if !self.path.as_os_str().is_empty() {
            let _ = self.root.remove(&self.path, false);
        }
    }
}

/// Copies into an empty file. Holes stay holes, since a guest makes a terabyte of them at no cost.
pub(crate) fn copy_data(mut source: &File, mut target: &File) -> io::Result<()> {
    let (length, mut end) = (source.metadata()?.len(), 0);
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

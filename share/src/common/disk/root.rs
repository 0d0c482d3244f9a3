//! The one confined opener: nothing that goes through it follows a symlink or leaves its root.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use belljar_policy::paths::Kind;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::Errno;

use super::{MAX_TEXT_BYTES, fail, is, parent};

/// The most names in one directory.
const MAX_NAMES: usize = 4_000_000;

/// An open directory. The paths that its methods take are relative to it; the empty one is itself.
#[derive(Debug)]
pub(crate) struct Root(OwnedFd);

pub(crate) fn kind_of(meta: &Metadata) -> Kind {
    if meta.is_dir() {
        Kind::Directory
    } else if meta.is_symlink() {
        Kind::Symlink
    } else {
        Kind::File
    }
}

/// A path that leads to the inode that is open and no further, even if that is a symlink.
pub(crate) fn name_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Turns "nothing is there" into `None`. Nothing is ever behind a symlink.
fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let absent = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP];
    match result {
        Err(error) if absent.iter().any(|&errno| is(&error, errno)) => Ok(None),
        other => other.map(Some),
    }
}

impl Root {
    /// Opens a directory that the user named. Only here are symlinks followed.
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(fs::open(path, flags, Mode::empty())?))
    }

    /// The directory at `path`, as a root of its own.
    pub(crate) fn enter(&self, path: &Path) -> io::Result<Self> {
        let dir = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        Ok(Self(dir.into()))
    }

    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        self.open_with(path, flags, 0)
    }

    pub(crate) fn create(&self, path: &Path, mode: u32) -> io::Result<File> {
        self.open_with(path, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode)
    }

    fn open_with(&self, path: &Path, mut flags: OFlags, mode: u32) -> io::Result<File> {
        if path
            .components()
            .any(|c| !matches!(c, Component::Normal(_)))
        {
            return fail(Errno::INVAL);
        }
        let here = path.as_os_str().is_empty();
        let path = if here { Path::new(".") } else { path };
        flags |= OFlags::NOFOLLOW | OFlags::CLOEXEC;
        if !flags.contains(OFlags::PATH) {
            // A FIFO or a terminal may have taken the place of the file that the caller saw.
            flags |= OFlags::NONBLOCK | OFlags::NOCTTY;
        }
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let mode = Mode::from_raw_mode(mode);
        Ok(fs::openat2(&self.0, path, flags, mode, resolve)?.into())
    }

    /// Opens a regular file for reading.
    pub(crate) fn open_regular(&self, path: &Path) -> io::Result<File> {
        let file = self.open(path, OFlags::RDONLY)?;
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            fail(Errno::INVAL)
        }
    }

    pub(crate) fn stat(&self, path: &Path) -> io::Result<Option<Metadata>> {
        let file = optional(self.open(path, OFlags::PATH))?;
        file.map(|file| file.metadata()).transpose()
    }

    pub(crate) fn has_dir(&self, path: &Path) -> io::Result<bool> {
        Ok(self.stat(path)?.is_some_and(|meta| meta.is_dir()))
    }

    /// The content of a regular file of at most `limit` bytes.
    pub(crate) fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        let file = self.open_regular(path)?;
        file.take(limit + 1).read_to_end(&mut content)?;
        if content.len() as u64 > limit {
            return fail(Errno::FBIG);
        }
        Ok(content)
    }

    /// The content of a file that is to be parsed, if it is there, small and readable.
    pub(crate) fn text(&self, path: &Path) -> Option<Vec<u8>> {
        self.read(path, MAX_TEXT_BYTES).ok()
    }

    pub(crate) fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        let (dir, name) = self.split(path)?;
        let target = fs::readlinkat(dir, name, Vec::new())?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    /// The names in a directory, and none if there is no such directory.
    pub(crate) fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        self.list_at_most(path, MAX_NAMES)
    }

    fn list_at_most(&self, path: &Path, most: usize) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        self.each_name(path, |name, _| {
            names.extend((names.len() <= most).then(|| name.into()))
        })?;
        if names.len() > most {
            return fail(Errno::NOMEM);
        }
        Ok(names)
    }

    /// Calls `visit` with each name in a directory, and whether that may be a directory itself.
    pub(crate) fn each_name(
        &self,
        path: &Path,
        mut visit: impl FnMut(&OsStr, bool),
    ) -> io::Result<()> {
        let Some(dir) = optional(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY))? else {
            return Ok(());
        };
        for entry in fs::Dir::new(dir)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                visit(
                    name,
                    matches!(entry.file_type(), FileType::Directory | FileType::Unknown),
                );
            }
        }
        Ok(())
    }

    /// Calls `visit` for all that is beneath `path`, parents first. It enters where `visit` agrees.
    pub(crate) fn walk(
        &self,
        path: &Path,
        mut visit: impl FnMut(&Path, &Metadata) -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut pending = vec![path.to_owned()];
        while let Some(dir) = pending.pop() {
            for name in self.list(&dir)? {
                let child = dir.join(name);
                if let Some(meta) = self.stat(&child)?
                    && visit(&child, &meta)?
                    && meta.is_dir()
                {
                    pending.push(child);
                }
            }
        }
        Ok(())
    }

    /// The open directory that holds `path`, and the name in it.
    fn split<'a>(&self, path: &'a Path) -> io::Result<(Self, &'a OsStr)> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        Ok((self.enter(parent(path))?, name))
    }

    pub(crate) fn make_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        let (dir, name) = self.split(path)?;
        Ok(fs::mkdirat(dir, name, Mode::from_raw_mode(mode))?)
    }

    /// Makes a private directory, unless it is there.
    pub(crate) fn ensure_dir(&self, path: &Path) -> io::Result<()> {
        match self.make_dir(path, 0o700) {
            Err(error) if is(&error, Errno::EXIST) => Ok(()),
            other => other,
        }
    }

    /// Makes an empty file, a FIFO or a socket's name, as the type bits of `mode` say.
    pub(crate) fn make_node(&self, path: &Path, mode: u32) -> io::Result<()> {
        let format = FileType::from_raw_mode(mode);
        if ![FileType::RegularFile, FileType::Fifo, FileType::Socket].contains(&format) {
            return fail(Errno::PERM);
        }
        let (dir, name) = self.split(path)?;
        let mode = Mode::from_raw_mode(mode & super::SAFE_MODE);
        Ok(fs::mknodat(dir, name, format, mode, 0)?)
    }

    pub(crate) fn make_symlink(&self, path: &Path, target: &Path) -> io::Result<()> {
        let (dir, name) = self.split(path)?;
        Ok(fs::symlinkat(target, dir, name)?)
    }

    pub(crate) fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.link_to(from, self, to)
    }

    pub(crate) fn link_to(&self, from: &Path, other: &Self, to: &Path) -> io::Result<()> {
        let ((from_dir, from), (to_dir, to)) = (self.split(from)?, other.split(to)?);
        Ok(fs::linkat(from_dir, from, to_dir, to, AtFlags::empty())?)
    }

    pub(crate) fn rename(
        &self,
        from: &Path,
        other: &Self,
        to: &Path,
        flags: RenameFlags,
    ) -> io::Result<()> {
        let ((from_dir, from), (to_dir, to)) = (self.split(from)?, other.split(to)?);
        Ok(fs::renameat_with(from_dir, from, to_dir, to, flags)?)
    }

    /// Removes a file or an empty directory.
    pub(crate) fn remove(&self, path: &Path, is_dir: bool) -> io::Result<()> {
        let (dir, name) = self.split(path)?;
        let mut flags = AtFlags::empty();
        flags.set(AtFlags::REMOVEDIR, is_dir);
        Ok(fs::unlinkat(dir, name, flags)?)
    }

    /// Removes whatever is at `path`, with all that is beneath it.
    pub(crate) fn remove_all(&self, path: &Path) -> io::Result<()> {
        let Some(meta) = self.stat(path)? else {
            return Ok(());
        };
        let mut doomed = vec![(path.to_owned(), meta.is_dir())];
        self.walk(path, |child, meta| {
            doomed.push((child.to_owned(), meta.is_dir()));
            Ok(true)
        })?;
        let mut children_first = doomed.iter().rev();
        children_first.try_for_each(|(path, is_dir)| self.remove(path, *is_dir))
    }

    /// Removes all that is in this directory.
    pub(crate) fn clear(&self) -> io::Result<()> {
        let names = self.list(Path::new(""))?;
        names
            .iter()
            .try_for_each(|name| self.remove_all(Path::new(name)))
    }

    /// Removes the directories at and beneath `path` that hold nothing but directories.
    pub(crate) fn prune(&self, path: &Path) -> io::Result<()> {
        if !self.has_dir(path)? {
            return Ok(());
        }
        let mut dirs = vec![path.to_owned()];
        self.walk(path, |child, meta| {
            dirs.extend(meta.is_dir().then(|| child.to_owned()));
            Ok(true)
        })?;
        for dir in dirs.iter().rev() {
            // Those that hold something refuse.
            let _ = self.remove(dir, true);
        }
        Ok(())
    }

    pub(crate) fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let dir = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        dir.sync_all()
    }

    /// A name for the very inode at `path`, for calls that take no descriptor. It is good while
    /// the file stays open, and of no use inside the jail.
    pub(crate) fn pin(&self, path: &Path) -> io::Result<(File, PathBuf)> {
        let file = self.open(path, OFlags::PATH)?;
        let name = name_of(&file);
        Ok((file, name))
    }

    /// Sets the mode of a file that need not be readable. Of no use inside the jail.
    pub(crate) fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        let (file, name) = self.pin(path)?;
        if file.metadata()?.is_symlink() {
            return fail(Errno::OPNOTSUPP);
        }
        std::fs::set_permissions(name, Permissions::from_mode(mode))
    }
}

impl From<OwnedFd> for Root {
    fn from(dir: OwnedFd) -> Self {
        Self(dir)
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_with_too_many_names_is_refused_and_not_cut_short() {
        let dir = tempfile::tempdir().unwrap();
        let (root, top) = (Root::new(dir.path()).unwrap(), Path::new(""));
        for name in ["a", "b", "c"] {
            root.create(Path::new(name), 0o600).unwrap();
        }
        assert_eq!(root.list_at_most(top, 3).unwrap().len(), 3);
        assert!(is(&root.list_at_most(top, 2).unwrap_err(), Errno::NOMEM));
    }
}

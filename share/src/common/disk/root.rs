//! Opens files beneath a directory, without following a symlink or leaving the directory.
//!
//! All access to the shared directories, and to the files that a guest wrote, goes through this
//! module. So an [`Observer`] that is attached here sees every change to their names.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use belljar_policy::paths::Kind;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::Errno;
use tracing::debug;

use super::atime::preserve_atime;
use super::lender::{Borrower, Lender};
use super::observer::{NameChange, Observed, Observer, TreeId, TreePath};
use super::witness::{NameEffect, Witness, Witnessed};
use super::{MAX_PATH_BYTES, MAX_TEXT_BYTES, fail, is_errno, parent};

/// The limit on the number of entries in a directory that is listed.
const MAX_DIR_ENTRIES: usize = 4_000_000;

/// An open directory. Its methods take paths relative to it, and the empty path means the directory
/// itself.
#[derive(Debug)]
pub(crate) struct RootDir {
    fd: OwnedFd,
    observed: Option<Observed>,
    borrower: Option<Borrower>,
    witnessed: Option<Witnessed>,
}

/// Returns the kind that path rules see. Anything except a directory or a symlink is a file.
pub(crate) fn kind_of(meta: &Metadata) -> Kind {
    if meta.is_dir() {
        Kind::Directory
    } else if meta.is_symlink() {
        Kind::Symlink
    } else {
        Kind::File
    }
}

/// Returns the `/proc/self/fd` path of `file`. It resolves to the open inode itself, even if that
/// inode is a symlink.
pub(crate) fn proc_fd_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Converts a "not found" error to `None`. A path that passes through a symlink counts as not
/// found.
fn none_if_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let absent = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP];
    match result {
        Err(error) if absent.iter().any(|&errno| is_errno(&error, errno)) => Ok(None),
        other => other.map(Some),
    }
}

impl RootDir {
    /// Opens a directory that the user named. This is the only method that follows symlinks.
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(fs::open(path, flags, Mode::empty())?.into())
    }

    /// Passes every later change to the names beneath this directory to `observer`, which knows the
    /// directory as `tree`. Subdirectories that are opened afterwards are observed too.
    pub(crate) fn observe(&mut self, observer: Arc<dyn Observer>, tree: TreeId) {
        let top = TreePath::new(tree, "");
        self.observed = Some(Observed { observer, top });
    }

    /// Announces every later change to the names beneath this directory to `witness`.
    pub(crate) fn announce_to(&mut self, witness: Arc<dyn Witness>) {
        let top = PathBuf::new();
        self.witnessed = Some(Witnessed { witness, top });
    }

    fn announce(&self, path: &Path, effect: NameEffect) {
        if let Some(Witnessed { witness, top }) = &self.witnessed {
            witness.before_change(&top.join(path), effect);
        }
    }

    /// Returns another handle to this directory, whose changes no observer sees.
    pub(crate) fn unobserved(&self) -> io::Result<Self> {
        let mut dir = Self::from(self.fd.try_clone()?);
        dir.borrower.clone_from(&self.borrower);
        Ok(dir)
    }

    /// Has this directory, and the subdirectories that are opened afterwards, borrow the
    /// permissions that they lack from `lender`.
    pub(crate) fn borrow_from(&mut self, lender: Arc<dyn Lender>) {
        self.borrower = Some(Borrower {
            lender,
            top: PathBuf::new(),
            is_for_journal: false,
        });
    }

    /// Like [`unobserved`](Self::unobserved), for the journal. What that reads never reaches a guest,
    /// so it may also borrow the permission to read a file that has other links.
    pub(crate) fn for_journal(&self) -> io::Result<Self> {
        let mut dir = self.unobserved()?;
        if let Some(borrower) = &mut dir.borrower {
            borrower.is_for_journal = true;
        }
        Ok(dir)
    }

    /// Makes one system call, which needs access to `path`.
    fn with_access<T>(
        &self,
        path: &Path,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        match &self.borrower {
            Some(borrower) => borrower.with_access(path, call),
            None => call(),
        }
    }

    /// Returns the name by which the observer knows `path`, if there is an observer.
    pub(crate) fn tree_path(&self, path: &Path) -> Option<TreePath> {
        Some(self.observed.as_ref()?.top.join(path))
    }

    /// Runs `call`, which changes `path`, under the observer if there is one.
    fn change(
        &self,
        path: &Path,
        describe: fn(TreePath) -> NameChange,
        mut call: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let effect = match describe(TreePath::new(0, "")) {
            NameChange::Remove(_) => NameEffect::Removed,
            _ => NameEffect::Added,
        };
        let mut make_change = || {
            self.announce(path, effect);
            self.with_access(parent(path), &mut call)
        };
        match &self.observed {
            Some(Observed { observer, top }) => {
                observer.observe(describe(top.join(path)), &mut make_change)
            }
            None => make_change(),
        }
    }

    /// Opens the subdirectory at `path` as a new root.
    pub(crate) fn open_subdir(&self, path: &Path) -> io::Result<Self> {
        let mut dir = self.open_unobserved_subdir(path)?;
        dir.observed = self.observed.as_ref().map(|observed| Observed {
            observer: Arc::clone(&observed.observer),
            top: observed.top.join(path),
        });
        dir.witnessed = self.witnessed.as_ref().map(|it| it.subdir(path));
        Ok(dir)
    }

    fn open_unobserved_subdir(&self, path: &Path) -> io::Result<Self> {
        let dir = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        let mut dir = Self::from(OwnedFd::from(dir));
        dir.borrower = self.borrower.as_ref().map(|it| it.beneath(path));
        Ok(dir)
    }

    /// Opens an existing entry. Fails if `path` is absolute, contains `..` or passes through a
    /// symlink. A final symlink can be opened only with `O_PATH`.
    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let needed = if flags.contains(OFlags::PATH) {
            parent(path)
        } else {
            path
        };
        self.with_access(needed, || self.open_with(path, flags, 0))
    }

    /// Creates a file without a name in the directory `dir`, and opens it for reading and writing.
    pub(crate) fn create_unnamed(&self, dir: &Path, mode: u32) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::TMPFILE;
        self.with_access(dir, || self.open_with(dir, flags, mode))
    }

    /// Gives a file from [`create_unnamed`](Self::create_unnamed) its first name.
    pub(crate) fn link_unnamed(&self, file: &File, path: &Path) -> io::Result<()> {
        let (dir, name) = self.open_parent(path)?;
        let from = proc_fd_path(file);
        self.change(path, NameChange::Create, || {
            Ok(fs::linkat(
                fs::CWD,
                &from,
                &dir,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        })
    }

    /// Creates a file and opens it for reading and writing. Fails if `path` exists.
    pub(crate) fn create(&self, path: &Path, mode: u32) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let mut file = None;
        self.change(path, NameChange::Create, || {
            file = Some(self.open_with(path, flags, mode)?);
            Ok(())
        })?;
        Ok(file.ok_or(Errno::IO)?)
    }

    /// Like [`open`](Self::open), with the `mode` for a file that `flags` creates.
    fn open_with(&self, path: &Path, mut flags: OFlags, mode: u32) -> io::Result<File> {
        if path
            .components()
            .any(|c| !matches!(c, Component::Normal(_)))
        {
            return fail(Errno::INVAL);
        }

        // A path of the greatest length no longer fits in one call once a store's or a staging
        // directory's name is put before it.
        let mut names = path.iter();
        if path.as_os_str().len() > MAX_PATH_BYTES
            && let Some(first) = names.next()
            && !names.as_path().as_os_str().is_empty()
        {
            let dir = self.open_unobserved_subdir(Path::new(first))?;
            return dir.open_with(names.as_path(), flags, mode);
        }

        let is_root = path.as_os_str().is_empty();
        let path = if is_root { Path::new(".") } else { path };
        flags |= OFlags::NOFOLLOW | OFlags::CLOEXEC;
        if !flags.contains(OFlags::PATH) {
            // A FIFO or a terminal may have replaced the file that the caller saw.
            flags |= OFlags::NONBLOCK | OFlags::NOCTTY;
        }
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let mode = Mode::from_raw_mode(mode);
        Ok(fs::openat2(&self.fd, path, flags, mode, resolve)?.into())
    }

    /// Opens a regular file for reads that leave its access time alone. Fails with `EINVAL` for any
    /// other type of file.
    pub(crate) fn open_regular(&self, path: &Path) -> io::Result<File> {
        let file = self.open(path, OFlags::RDONLY)?;
        if !file.metadata()?.is_file() {
            return fail(Errno::INVAL);
        }
        preserve_atime(&file)?;
        Ok(file)
    }

    /// Opens a regular file. If its mode forbids that to its owner, changes the mode for a moment,
    /// which does not work in the machine process's jail.
    pub(crate) fn open_as_owner(&self, path: &Path, access: OFlags) -> io::Result<File> {
        let file = match self.open(path, access) {
            Err(refused) if is_errno(&refused, Errno::ACCESS) => {
                let (file, name) = self.open_proc_path(path)?;
                let mode = file.metadata()?.permissions().mode();
                let set_mode = |mode| std::fs::set_permissions(&name, Permissions::from_mode(mode));
                set_mode(mode | 0o600).map_err(|_| refused)?;
                let opened = self.open(path, access);
                set_mode(mode)?;
                opened?
            }
            other => other?,
        };
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            fail(Errno::INVAL)
        }
    }

    /// Returns the metadata of `path` without following a symlink, or `None` if nothing is there.
    pub(crate) fn stat(&self, path: &Path) -> io::Result<Option<Metadata>> {
        let file = none_if_missing(self.open(path, OFlags::PATH))?;
        file.map(|file| file.metadata()).transpose()
    }

    /// Returns whether `path` is a directory that is reached without a symlink.
    pub(crate) fn has_dir(&self, path: &Path) -> io::Result<bool> {
        Ok(self.stat(path)?.is_some_and(|meta| meta.is_dir()))
    }

    /// Reads a regular file. Fails with `EFBIG` if it is longer than `limit` bytes.
    pub(crate) fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        let file = self.open_regular(path)?;
        file.take(limit + 1).read_to_end(&mut content)?;
        if content.len() as u64 > limit {
            return fail(Errno::FBIG);
        }
        Ok(content)
    }

    /// Reads a file that is to be parsed. Returns `None` if the file is missing, unreadable, not a
    /// regular file, or longer than [`MAX_TEXT_BYTES`].
    pub(crate) fn read_small_file(&self, path: &Path) -> Option<Vec<u8>> {
        match none_if_missing(self.read(path, MAX_TEXT_BYTES)) {
            Ok(content) => content,
            // Callers probe names that are often directories, such as `.git`.
            Err(error) if is_errno(&error, Errno::INVAL) => None,
            Err(error) => {
                // The path is left out because it may be the value of a git config key.
                debug!(%error, "skipping a git or package file that cannot be read");
                None
            }
        }
    }

    pub(crate) fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        let (dir, name) = self.open_parent(path)?;
        let read = || Ok(fs::readlinkat(&dir, name, Vec::new())?);
        let target = self.with_access(parent(path), read)?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    /// Returns the names in a directory, or an empty list if there is no such directory. Fails with
    /// `ENOMEM` if there are more than [`MAX_DIR_ENTRIES`].
    pub(crate) fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        self.list_at_most(path, MAX_DIR_ENTRIES)
    }

    /// Like [`list`](Self::list), but fails with `ENOMEM` if there are more than `limit` names.
    fn list_at_most(&self, path: &Path, limit: usize) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        self.for_each_name(path, |name, _| {
            if names.len() <= limit {
                names.push(name.into());
            }
        })?;
        if names.len() > limit {
            return fail(Errno::NOMEM);
        }
        Ok(names)
    }

    /// Calls `visit` with each name in a directory, and with whether that entry may be a directory.
    /// Skips `.` and `..`. Does nothing if there is no such directory.
    pub(crate) fn for_each_name(
        &self,
        path: &Path,
        mut visit: impl FnMut(&OsStr, bool),
    ) -> io::Result<()> {
        let Some(dir) = none_if_missing(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY))?
        else {
            return Ok(());
        };
        for entry in fs::Dir::new(dir)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                let may_be_dir =
                    matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
                visit(name, may_be_dir);
            }
        }
        Ok(())
    }

    /// Calls `visit` for each entry beneath `path`, parents first. Descends into a directory only
    /// if `visit` returns true for it. Does nothing if `path` is not a directory, and stops at the
    /// first error.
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

    /// Opens the directory that contains `path`, and returns it with the path's last component.
    fn open_parent<'a>(&self, path: &'a Path) -> io::Result<(Self, &'a OsStr)> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        Ok((self.open_unobserved_subdir(parent(path))?, name))
    }

    pub(crate) fn make_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        let (dir, name) = self.open_parent(path)?;
        self.change(path, NameChange::Create, || {
            Ok(fs::mkdirat(&dir, name, Mode::from_raw_mode(mode))?)
        })
    }

    /// Creates a directory with mode 0700, unless the name exists.
    pub(crate) fn ensure_dir(&self, path: &Path) -> io::Result<()> {
        // An observer would record even an attempt.
        if self.observed.is_some() && self.has_dir(path)? {
            return Ok(());
        }
        match self.make_dir(path, 0o700) {
            Err(error) if is_errno(&error, Errno::EXIST) => Ok(()),
            other => other,
        }
    }

    /// Creates an empty file, a FIFO or a socket, according to the type bits of `mode`. Fails with
    /// `EPERM` for any other type, such as a device.
    pub(crate) fn make_node(&self, path: &Path, mode: u32) -> io::Result<()> {
        let format = FileType::from_raw_mode(mode);
        if ![FileType::RegularFile, FileType::Fifo, FileType::Socket].contains(&format) {
            return fail(Errno::PERM);
        }
        let (dir, name) = self.open_parent(path)?;
        let mode = Mode::from_raw_mode(mode & super::SAFE_MODE);
        self.change(path, NameChange::Create, || {
            Ok(fs::mknodat(&dir, name, format, mode, 0)?)
        })
    }

    pub(crate) fn make_symlink(&self, path: &Path, target: &Path) -> io::Result<()> {
        let (dir, name) = self.open_parent(path)?;
        self.change(path, NameChange::Create, || {
            Ok(fs::symlinkat(target, &dir, name)?)
        })
    }

    /// Creates `to` as a hard link to `from`.
    pub(crate) fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.link_to(from, self, to)
    }

    /// Creates `to` in `other` as a hard link to `from` in this directory.
    pub(crate) fn link_to(&self, from: &Path, other: &Self, to: &Path) -> io::Result<()> {
        let (from_dir, from_name) = self.open_parent(from)?;
        let (to_dir, to_name) = other.open_parent(to)?;
        let flags = AtFlags::empty();
        let link = || Ok(fs::linkat(&from_dir, from_name, &to_dir, to_name, flags)?);
        other.change(to, NameChange::Link, || {
            self.with_access(parent(from), link)
        })
    }

    /// Renames `from` in this directory to `to` in `other`.
    pub(crate) fn rename(
        &self,
        from: &Path,
        other: &Self,
        to: &Path,
        flags: RenameFlags,
    ) -> io::Result<()> {
        let (from_dir, from_name) = self.open_parent(from)?;
        let (to_dir, to_name) = other.open_parent(to)?;
        let call = || {
            Ok(fs::renameat_with(
                &from_dir, from_name, &to_dir, to_name, flags,
            )?)
        };
        let with_parents =
            || self.with_access(parent(from), || other.with_access(parent(to), call));
        // A directory that gets another parent must itself be writable.
        let mut rename = || {
            self.announce(from, NameEffect::Removed);
            other.announce(to, NameEffect::Added);
            if flags == RenameFlags::EXCHANGE {
                other.announce(to, NameEffect::Removed);
                self.announce(from, NameEffect::Added);
            }
            self.with_access(from, with_parents)
        };
        let Some(observed) = self.observed.as_ref().or(other.observed.as_ref()) else {
            return rename();
        };
        let change = match (self.tree_path(from), other.tree_path(to)) {
            (Some(a), Some(b)) if flags == RenameFlags::EXCHANGE => NameChange::Exchange(a, b),
            _ if flags == RenameFlags::EXCHANGE => return fail(Errno::XDEV),
            (from, to) => NameChange::Rename { from, to },
        };
        observed.observer.observe(change, &mut rename)
    }

    /// Removes an empty directory if `is_dir` is true, and otherwise any other kind of entry.
    pub(crate) fn remove(&self, path: &Path, is_dir: bool) -> io::Result<()> {
        let (dir, name) = self.open_parent(path)?;
        let mut flags = AtFlags::empty();
        flags.set(AtFlags::REMOVEDIR, is_dir);
        self.change(path, NameChange::Remove, || {
            Ok(fs::unlinkat(&dir, name, flags)?)
        })
    }

    /// Removes `path` and everything beneath it. Succeeds if nothing is there.
    pub(crate) fn remove_all(&self, path: &Path) -> io::Result<()> {
        let Some(meta) = self.stat(path)? else {
            return Ok(());
        };
        let mut entries = vec![(path.to_owned(), meta.is_dir())];
        self.walk(path, |child, meta| {
            entries.push((child.to_owned(), meta.is_dir()));
            Ok(true)
        })?;

        for (path, is_dir) in entries.iter().rev() {
            self.remove(path, *is_dir)?;
        }
        Ok(())
    }

    /// Removes everything in this directory.
    pub(crate) fn clear(&self) -> io::Result<()> {
        for name in self.list(Path::new(""))? {
            self.remove_all(Path::new(&name))?;
        }
        Ok(())
    }

    /// Removes each directory at or beneath `path` that contains only directories. A failure to
    /// remove one is only logged.
    pub(crate) fn remove_empty_dirs(&self, path: &Path) -> io::Result<()> {
        if !self.has_dir(path)? {
            return Ok(());
        }
        let mut dirs = vec![path.to_owned()];
        self.walk(path, |child, meta| {
            if meta.is_dir() {
                dirs.push(child.to_owned());
            }
            Ok(true)
        })?;
        for dir in dirs.iter().rev() {
            if let Err(error) = self.remove(dir, true)
                && !is_errno(&error, Errno::NOTEMPTY)
            {
                debug!(%error, ?dir, "cannot remove an empty directory");
            }
        }
        Ok(())
    }

    /// Flushes a directory's entries to disk.
    pub(crate) fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let dir = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        dir.sync_all()
    }

    /// Opens `path` with `O_PATH` and returns the file with its `/proc/self/fd` path, for system
    /// calls that take no descriptor. That path is valid while the file is open. This method does
    /// not work in the machine process's jail.
    pub(crate) fn open_proc_path(&self, path: &Path) -> io::Result<(File, PathBuf)> {
        let file = self.open(path, OFlags::PATH)?;
        let name = proc_fd_path(&file);
        Ok((file, name))
    }

    /// Sets a directory's permissions under the observer, and keeps its set-group-id bit. This method
    /// does not work in the machine process's jail.
    pub(crate) fn set_directory_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        let dir = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        let meta = dir.metadata()?;
        if let Some(Observed { observer, top }) = &self.observed {
            observer.before_mode_change(top.join(path), &meta)?;
        }
        let mode = (mode & super::SAFE_MODE) | (meta.permissions().mode() & libc::S_ISGID);
        std::fs::set_permissions(proc_fd_path(&dir), Permissions::from_mode(mode))
    }

    /// Sets the mode of a file, which need not be readable. Fails for a symlink. This method does
    /// not work in the machine process's jail.
    pub(crate) fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        let (file, name) = self.open_proc_path(path)?;
        if file.metadata()?.is_symlink() {
            return fail(Errno::OPNOTSUPP);
        }
        std::fs::set_permissions(name, Permissions::from_mode(mode))
    }
}

impl From<OwnedFd> for RootDir {
    fn from(fd: OwnedFd) -> Self {
        Self {
            fd,
            observed: None,
            borrower: None,
            witnessed: None,
        }
    }
}

impl AsFd for RootDir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The listing must fail rather than be truncated.
    #[test]
    fn too_many_entries_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        let root = RootDir::new(dir.path()).unwrap();
        let top = Path::new("");
        for name in ["a", "b", "c"] {
            root.create(Path::new(name), 0o600).unwrap();
        }
        assert_eq!(root.list_at_most(top, 3).unwrap().len(), 3);
        assert!(is_errno(
            &root.list_at_most(top, 2).unwrap_err(),
            Errno::NOMEM
        ));
    }
}

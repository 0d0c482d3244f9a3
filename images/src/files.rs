//! An interface for reading a tree of files without mounting it.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::limits;

/// A tree of files. Paths are relative to its root, and only [`resolve`](Self::resolve) follows
/// links.
pub trait Files {
    /// Returns the metadata of the file at `path`, or `None` if there is no such file.
    fn info(&self, path: &Path) -> io::Result<Option<FileInfo>>;

    /// Returns the sorted names in a directory.
    fn list(&self, path: &Path) -> io::Result<Vec<OsString>>;

    /// Opens a regular file for reading.
    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>>;

    /// Resolves symlinks and `..` in `path` as if this tree were `/`, so the result is always
    /// inside the tree. The resulting path need not exist. Fails with `ELOOP` after too many
    /// symlinks.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut resolved = PathBuf::new();
        // A stack, with the next component on top.
        let mut remaining = reversed_components(path);
        let mut symlinks = limits::MAX_SYMLINKS.budget();
        while let Some(name) = remaining.pop() {
            match name.as_bytes() {
                b"/" => resolved.clear(),
                b"." => {}
                b".." => {
                    resolved.pop();
                }
                _ => {
                    resolved.push(name);
                    if let Some(info) = self.info(&resolved)?
                        && let FileKind::Symlink(target) = info.kind
                    {
                        symlinks.spend(1).map_err(|_| rustix::io::Errno::LOOP)?;
                        resolved.pop();
                        remaining.extend(reversed_components(&target));
                    }
                }
            }
        }
        Ok(resolved)
    }
}

fn reversed_components(path: &Path) -> Vec<OsString> {
    let components = path.components().rev();
    components.map(|part| part.as_os_str().into()).collect()
}

/// A file's metadata.
#[derive(Clone, Debug)]
pub struct FileInfo {
    /// The file's type.
    pub kind: FileKind,
    /// Permissions, with the set-id and sticky bits.
    pub mode: u32,
    /// The user id and group id of the owner.
    pub owner: (u32, u32),
    /// The modification time, in seconds since 1970.
    pub mtime: i64,
    /// Extended attributes, as names and values.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// A number that all hard links to this file share, or `None` if the tree has no hard links.
    pub inode: Option<usize>,
}

/// The type of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A directory.
    Directory,
    /// A regular file of this size.
    File(u64),
    /// A symbolic link to this path.
    Symlink(PathBuf),
    /// A hard link to the earlier entry of the layer that has this path.
    HardLink(PathBuf),
    /// A character device with these major and minor numbers.
    CharDevice(u32, u32),
    /// A block device with these major and minor numbers.
    BlockDevice(u32, u32),
    /// A named pipe.
    Fifo,
}

impl FileInfo {
    /// Returns the metadata of a file that root owns and that has no extended attributes.
    pub fn new(kind: FileKind, mode: u32, mtime: i64) -> Self {
        Self {
            kind,
            mode,
            owner: (0, 0),
            mtime,
            xattrs: Vec::new(),
            inode: None,
        }
    }
}

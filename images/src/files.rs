//! Trees of files that can be read without being mounted.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::limits;

/// A tree of files. Paths are relative to its root, and only [`resolve`](Self::resolve) follows links.
pub trait Files {
    /// What is at `path`.
    fn info(&self, path: &Path) -> io::Result<Option<FileInfo>>;

    /// The sorted names in a directory.
    fn list(&self, path: &Path) -> io::Result<Vec<OsString>>;

    /// The content of a regular file.
    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>>;

    /// Where `path` leads if this tree is taken as `/`, so never out of it. That need not exist.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let steps = |path: &Path| -> Vec<OsString> {
            let parts = path.components().rev();
            parts.map(|part| part.as_os_str().into()).collect()
        };
        let (mut reached, mut ahead) = (PathBuf::new(), steps(path));
        let mut links = limits::SYMLINKS.budget();
        while let Some(name) = ahead.pop() {
            match name.as_bytes() {
                b"/" => reached.clear(),
                b"." => {}
                b".." => drop(reached.pop()),
                _ => {
                    reached.push(name);
                    if let Some(FileKind::Symlink(target)) = self.info(&reached)?.map(|it| it.kind)
                    {
                        links.spend(1).map_err(|_| rustix::io::Errno::LOOP)?;
                        reached.pop();
                        ahead.extend(steps(&target));
                    }
                }
            }
        }
        Ok(reached)
    }
}

/// All of a file but its name and content.
#[derive(Clone, Debug)]
pub struct FileInfo {
    /// Its type.
    pub kind: FileKind,
    /// Permissions, with the set-id and sticky bits.
    pub mode: u32,
    /// Its owner and group.
    pub owner: (u32, u32),
    /// Seconds since 1970.
    pub mtime: i64,
    /// Extended attributes, as names and values.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// What its hard links have in common, where the tree has those.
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
    /// A further name for this earlier entry of a layer.
    HardLink(PathBuf),
    /// A character device with these numbers.
    CharDevice(u32, u32),
    /// A block device with these numbers.
    BlockDevice(u32, u32),
    /// A named pipe.
    Fifo,
}

impl FileInfo {
    /// One of root's, with no attributes.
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

//! Reads the files of a root filesystem that is being built, from its tree and its content so far.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Builder;
use super::format::BLOCK;
use super::tree::{Kind, NodeId, ROOT};
use crate::{FileInfo, FileKind, Files};

impl Builder {
    fn find(&self, path: &Path) -> Option<NodeId> {
        let mut names = path.iter();
        names.try_fold(ROOT, |parent, name| self.tree.find(parent, name.as_bytes()))
    }
}

impl Files for Builder {
    fn info(&self, path: &Path) -> io::Result<Option<FileInfo>> {
        Ok(self.find(path).map(|id| {
            let attributes = &self.tree[id].attributes;
            FileInfo {
                kind: match self.tree[id].kind {
                    Kind::Directory(_) => FileKind::Directory,
                    Kind::File { size, .. } => FileKind::File(size),
                    Kind::Symlink(ref to) => FileKind::Symlink(OsStr::from_bytes(to).into()),
                    Kind::CharDevice(major, minor) => FileKind::CharDevice(major, minor),
                    Kind::BlockDevice(major, minor) => FileKind::BlockDevice(major, minor),
                    Kind::Fifo => FileKind::Fifo,
                },
                mode: attributes.mode.into(),
                owner: (attributes.uid, attributes.gid),
                mtime: attributes.mtime,
                xattrs: attributes.xattrs.clone(),
                inode: Some(id),
            }
        }))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        match self.find(path).map(|id| &self.tree[id].kind) {
            Some(Kind::Directory(directory)) => Ok(directory
                .children()
                .map(|(name, _)| OsStr::from_bytes(name).into())
                .collect()),
            _ => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>> {
        let Some(&Kind::File { block, size }) = self.find(path).map(|id| &self.tree[id].kind)
        else {
            return Err(ErrorKind::NotFound.into());
        };
        let mut file = File::open(self.image.path())?;
        file.seek(SeekFrom::Start(u64::from(block) * BLOCK))?;
        // A hole at the end of the content has not been written yet.
        Ok(Box::new(file.chain(io::repeat(0)).take(size)))
    }
}

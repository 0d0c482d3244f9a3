//! Implements [`Files`] for a root filesystem that is still being built. Metadata comes from the
//! in-memory tree, and content from the image file.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::RootfsBuilder;
use super::format::BLOCK_SIZE;
use super::tree::{NodeId, NodeKind, ROOT};
use crate::{FileInfo, FileKind, Files};

impl RootfsBuilder {
    /// Returns the node at `path`, without following symlinks.
    fn find(&self, path: &Path) -> Option<NodeId> {
        let mut names = path.iter();
        names.try_fold(ROOT, |parent, name| {
            self.tree.find_child(parent, name.as_bytes())
        })
    }
}

impl Files for RootfsBuilder {
    fn info(&self, path: &Path) -> io::Result<Option<FileInfo>> {
        let Some(id) = self.find(path) else {
            return Ok(None);
        };
        let node = &self.tree[id];
        let kind = match node.kind {
            NodeKind::Directory(_) => FileKind::Directory,
            NodeKind::File { size, .. } => FileKind::File(size),
            NodeKind::Symlink(ref target) => FileKind::Symlink(OsStr::from_bytes(target).into()),
            NodeKind::CharDevice(major, minor) => FileKind::CharDevice(major, minor),
            NodeKind::BlockDevice(major, minor) => FileKind::BlockDevice(major, minor),
            NodeKind::Fifo => FileKind::Fifo,
        };
        Ok(Some(FileInfo {
            kind,
            mode: node.attributes.mode.into(),
            owner: (node.attributes.uid, node.attributes.gid),
            mtime: node.attributes.mtime,
            xattrs: node.attributes.xattrs.clone(),
            inode: Some(id),
        }))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        match self.find(path).map(|id| &self.tree[id].kind) {
            Some(NodeKind::Directory(directory)) => Ok(directory
                .children()
                .map(|(name, _)| OsStr::from_bytes(name).into())
                .collect()),
            _ => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>> {
        let Some(&NodeKind::File { block, size }) = self.find(path).map(|id| &self.tree[id].kind)
        else {
            return Err(ErrorKind::NotFound.into());
        };
        let mut file = File::open(self.writer.path())?;
        file.seek(SeekFrom::Start(u64::from(block) * BLOCK_SIZE))?;
        // If the last file ends in a hole, the image file is still too short, so supply the zeros.
        Ok(Box::new(file.chain(io::repeat(0)).take(size)))
    }
}

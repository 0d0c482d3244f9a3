//! Reads the files of an EROFS image that [`erofs`](super::erofs) has written. That module explains
//! the format, in which a nid is an inode's number.
//!
//! The structure is our own, but the names, links and contents may be a stranger's.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use super::format::{self, BLOCK_SIZE, Dirent, Inode, SLOT_SIZE, SUPERBLOCK_OFFSET, Superblock};
use crate::error::IoContext;
use crate::{Image, Result};

/// The most names that one path may lead through, those in its links included.
const MAX_LOOKUPS: usize = 128;

impl Image {
    /// Returns whether the root filesystem has an entry at `path`. No symbolic link is followed.
    pub fn has(&self, path: &str) -> Result<bool> {
        let found = self.files()?.find_without_links(path);
        Ok(found.context("read", &self.erofs)?.is_some())
    }

    /// Opens the root filesystem for reading.
    pub fn files(&self) -> Result<ImageFiles> {
        ImageFiles::open(&self.erofs).context("read", &self.erofs)
    }
}

/// The files of a finished image. Symbolic links are followed, and never lead out of the image.
#[derive(Debug)]
pub struct ImageFiles {
    file: File,
    /// The offset of the metadata area, which holds the inodes.
    metadata_start: u64,
}

/// The type of a file, and where its data is.
#[derive(Clone, Copy)]
struct Node {
    file_type: FileType,
    size: u64,
    data_start: u64,
    /// The offset of the last, partial block, if that follows the inode.
    inline_tail: Option<u64>,
}

impl ImageFiles {
    /// Opens the EROFS file at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut files = Self {
            file: File::open(path)?,
            metadata_start: 0,
        };
        let field = offset_of!(Superblock, metadata_block);
        files.metadata_start = files.read_field::<4>(SUPERBLOCK_OFFSET, field)? * BLOCK_SIZE;
        Ok(files)
    }

    /// Returns `path` without links. Fails with `NotFound` if nothing is there.
    pub fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(self.resolve(path)?.0)
    }

    /// Returns the content of a regular file. Fails if it has more than `max_bytes`.
    pub fn read(&self, path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
        let (_, node) = self.resolve(path)?;
        if node.file_type != FileType::RegularFile {
            return Err(io::Error::other("it is not a regular file"));
        }
        if node.size > max_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.read_data(node)
    }

    /// Returns the first `max_names` names in a directory, sorted.
    pub fn list(&self, path: &Path, max_names: usize) -> io::Result<Vec<OsString>> {
        let (_, node) = self.resolve(path)?;
        if node.file_type != FileType::Directory {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let mut names = Vec::new();
        self.visit_entries(node, |name, _| {
            if names.len() == max_names {
                return ControlFlow::Break(());
            }
            if name != b"." && name != b".." {
                names.push(OsStr::from_bytes(name).into());
            }
            ControlFlow::Continue(())
        })?;
        Ok(names)
    }

    /// Returns the real path of `path`, and what is there.
    fn resolve(&self, path: &Path) -> io::Result<(PathBuf, Node)> {
        let root = self.root()?;
        let mut parents: Vec<(OsString, Node)> = Vec::new();
        let mut rest = path.to_owned();
        for _ in 0..MAX_LOOKUPS {
            let node = parents.last().map_or(root, |(_, node)| *node);
            let mut components = rest.components();
            let Some(first) = components.next() else {
                let mut real_path = PathBuf::from("/");
                real_path.extend(parents.iter().map(|(name, _)| name));
                return Ok((real_path, node));
            };
            let mut next = components.as_path().to_owned();
            match first {
                Component::RootDir => parents.clear(),
                Component::ParentDir => drop(parents.pop()),
                Component::Normal(name) => {
                    let child = self.find_child(node, name.as_bytes())?;
                    let child = child.ok_or(io::ErrorKind::NotFound)?;
                    if child.file_type == FileType::Symlink {
                        next = Path::new(OsStr::from_bytes(&self.read_data(child)?)).join(next);
                    } else {
                        parents.push((name.into(), child));
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = next;
        }
        Err(rustix::io::Errno::LOOP.into())
    }

    /// Returns what is at `path`, if anything.
    fn find_without_links(&self, path: &str) -> io::Result<Option<Node>> {
        let mut node = self.root()?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            match self.find_child(node, name.as_bytes())? {
                Some(child) => node = child,
                None => return Ok(None),
            }
        }
        Ok(Some(node))
    }

    /// Returns the entry `name` of `parent`, if that is a directory with such an entry.
    fn find_child(&self, parent: Node, name: &[u8]) -> io::Result<Option<Node>> {
        if parent.file_type != FileType::Directory {
            return Ok(None);
        }
        let nid = self.visit_entries(parent, |entry, nid| {
            if entry == name {
                ControlFlow::Break(nid)
            } else {
                ControlFlow::Continue(())
            }
        })?;
        nid.map(|nid| self.node(nid)).transpose()
    }

    /// Calls `visit` with the name and the nid of each entry in `directory`, until it breaks.
    fn visit_entries<T>(
        &self,
        directory: Node,
        mut visit: impl FnMut(&[u8], u64) -> ControlFlow<T>,
    ) -> io::Result<Option<T>> {
        for number in 0..directory.size.div_ceil(BLOCK_SIZE) {
            let block = self.read_block(directory, number)?;
            for (name, nid) in (0..).map_while(|index| entry_in_block(&block, index)) {
                if let ControlFlow::Break(result) = visit(name, nid) {
                    return Ok(Some(result));
                }
            }
        }
        Ok(None)
    }

    fn root(&self) -> io::Result<Node> {
        self.node(self.read_field::<2>(SUPERBLOCK_OFFSET, offset_of!(Superblock, root_nid))?)
    }

    /// Reads the inode `nid`.
    fn node(&self, nid: u64) -> io::Result<Node> {
        let inode = self.metadata_start + nid * SLOT_SIZE;
        let mode = self.read_field::<2>(inode, offset_of!(Inode, mode))?;
        let format_flags = self.read_field::<2>(inode, offset_of!(Inode, format))?;
        let first_block = self.read_field::<4>(inode, offset_of!(Inode, block_or_device))?;
        let xattr_bytes = match self.read_field::<2>(inode, offset_of!(Inode, xattr_count))? {
            0 => 0,
            count => format::XATTR_HEADER_SIZE as u64 + (count - 1) * 4,
        };
        let has_inline_tail = format_flags & u64::from(format::INLINE_TAIL) != 0;
        Ok(Node {
            file_type: FileType::from_raw_mode(u32::try_from(mode).unwrap_or(0)),
            size: self.read_field::<8>(inode, offset_of!(Inode, size))?,
            data_start: first_block * BLOCK_SIZE,
            inline_tail: has_inline_tail.then_some(inode + size_of::<Inode>() as u64 + xattr_bytes),
        })
    }

    fn read_data(&self, node: Node) -> io::Result<Vec<u8>> {
        let mut data = Vec::new();
        for number in 0..node.size.div_ceil(BLOCK_SIZE) {
            data.extend_from_slice(&self.read_block(node, number)?);
        }
        Ok(data)
    }

    fn read_block(&self, node: Node, number: u64) -> io::Result<Vec<u8>> {
        let offset = number * BLOCK_SIZE;
        let length = (node.size - offset).min(BLOCK_SIZE);
        let start = match node.inline_tail {
            Some(tail) if length < BLOCK_SIZE => tail,
            _ => node.data_start + offset,
        };
        let mut block = vec![0; usize::try_from(length).unwrap_or(0)];
        self.file.read_exact_at(&mut block, start)?;
        Ok(block)
    }

    /// Reads the little-endian field of `N` bytes at `offset` in the structure at `start`.
    fn read_field<const N: usize>(&self, start: u64, offset: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file
            .read_exact_at(&mut bytes[..N], start + offset as u64)?;
        Ok(u64::from_le_bytes(bytes))
    }
}

/// Returns the name and the nid of an entry in one directory block, or `None` after the last.
fn entry_in_block(block: &[u8], index: usize) -> Option<(&[u8], u64)> {
    let dirent = |index: usize| block.get(index * size_of::<Dirent>()..);
    let name_offset = |index: usize| {
        let field = dirent(index)?.get(offset_of!(Dirent, name_offset)..)?;
        Some(usize::from(u16::from_le_bytes(*field.first_chunk()?)))
    };

    // The first name starts directly after the last entry.
    let count = name_offset(0)? / size_of::<Dirent>();
    if index >= count {
        return None;
    }
    let end = if index + 1 < count {
        name_offset(index + 1)?
    } else {
        block.len()
    };
    // The last name in a block may be followed by zeros.
    let padded_name = block.get(name_offset(index)?..end)?;
    let name = padded_name.split(|&byte| byte == 0).next()?;
    Some((name, u64::from_le_bytes(*dirent(index)?.first_chunk()?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ImageConfig;
    use crate::fixtures::Layer;
    use crate::rootfs::RootfsBuilder;

    /// The directory spans several blocks.
    #[test]
    fn finds_entries_without_following_links() {
        let names: Vec<_> = (0..700).map(|n| format!("usr/lib/library-{n}")).collect();
        let layer = Layer::default().symlink("lib", "usr/lib");
        let layer = layer.pax(&[("SCHILY.xattr.user.note", b"x")]).dir("usr");
        let layer = names.iter().fold(layer, |layer, name| layer.file(name, ""));
        let directory = tempfile::tempdir().unwrap();
        let image = Image {
            id: String::new(),
            erofs: directory.path().join("image"),
            config: ImageConfig::default(),
        };
        let mut builder = RootfsBuilder::create(&image.erofs).unwrap();
        builder.add_layer(layer.tar().as_slice(), "it").unwrap();
        builder.finish().unwrap();

        assert!(names.iter().all(|name| image.has(name).unwrap()));
        assert!(image.has("/lib").unwrap());
        for absent in [
            "/lib/library-1",
            "/usr/lib/library-",
            "/usr/lib/library-1/x",
        ] {
            assert!(!image.has(absent).unwrap(), "{absent}");
        }
    }

    #[test]
    fn reads_through_links_that_stay_inside() {
        let directory = tempfile::tempdir().unwrap();
        let canary = directory.path().join("canary");
        std::fs::write(&canary, "host").unwrap();
        let long = "0123456789".repeat(1000);
        let layer = Layer::default()
            .file("usr/lib/tool/main", &long)
            .symlink("bin", "usr/bin")
            .symlink("usr/bin/tool", "../../../../lib/tool/main")
            .symlink("lib", "/usr/lib")
            .symlink("loop", "loop")
            .symlink("out", canary.to_str().unwrap());
        let erofs = directory.path().join("image");
        let mut builder = RootfsBuilder::create(&erofs).unwrap();
        builder.add_layer(layer.tar().as_slice(), "it").unwrap();
        builder.finish().unwrap();

        let files = ImageFiles::open(&erofs).unwrap();
        let tool = Path::new("/bin/tool");
        assert_eq!(
            files.canonicalize(tool).unwrap(),
            Path::new("/usr/lib/tool/main")
        );
        assert_eq!(files.read(tool, 10_000).unwrap(), long.as_bytes());
        assert!(files.read(tool, 9_999).is_err(), "over the limit");
        for unreadable in ["/loop", "/out", "/usr", "/bin/tool/x"] {
            assert!(
                files.read(unreadable.as_ref(), 100).is_err(),
                "{unreadable}"
            );
        }
        assert_eq!(files.list("/usr".as_ref(), 9).unwrap(), ["bin", "lib"]);
        assert_eq!(files.list("/".as_ref(), 1).unwrap(), ["bin"]);
    }
}

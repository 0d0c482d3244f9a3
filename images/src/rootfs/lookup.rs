//! Looks up a path in an EROFS image that [`erofs`](super::erofs) has written. That module explains
//! the format, in which a nid is an inode's number.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;

use super::format::{self, BLOCK_SIZE, Dirent, Inode, SLOT_SIZE, SUPERBLOCK_OFFSET, Superblock};
use crate::error::IoContext;
use crate::{Image, Result};

impl Image {
    /// Returns whether the root filesystem has an entry at `path`. No symbolic link is followed.
    pub fn has(&self, path: &str) -> Result<bool> {
        let find = || Reader::new(File::open(&self.erofs)?)?.find_nid(path);
        Ok(find().context("read", &self.erofs)?.is_some())
    }
}

/// Reads the directories of a finished image.
struct Reader {
    file: File,
    /// The offset of the metadata area, which holds the inodes.
    metadata_start: u64,
}

impl Reader {
    /// Reads the superblock of `file`, to find the metadata area.
    fn new(file: File) -> io::Result<Self> {
        let mut reader = Self {
            file,
            metadata_start: 0,
        };
        let field = offset_of!(Superblock, metadata_block);
        reader.metadata_start = reader.read_field::<4>(SUPERBLOCK_OFFSET, field)? * BLOCK_SIZE;
        Ok(reader)
    }

    /// Reads the little-endian field of `N` bytes at `offset` in the structure at `start`.
    fn read_field<const N: usize>(&self, start: u64, offset: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file
            .read_exact_at(&mut bytes[..N], start + offset as u64)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Returns the nid of the inode at `path`, if there is one.
    fn find_nid(&self, path: &str) -> io::Result<Option<u64>> {
        let mut nid = self.read_field::<2>(SUPERBLOCK_OFFSET, offset_of!(Superblock, root_nid))?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            match self.find_child(nid, name.as_bytes())? {
                Some(child) => nid = child,
                None => return Ok(None),
            }
        }
        Ok(Some(nid))
    }

    /// Returns the nid of the entry `name` in the inode `nid`, if that is a directory with such an
    /// entry.
    fn find_child(&self, nid: u64, name: &[u8]) -> io::Result<Option<u64>> {
        let inode = self.metadata_start + nid * SLOT_SIZE;
        let mode = self.read_field::<2>(inode, offset_of!(Inode, mode))?;
        if FileType::from_raw_mode(u32::try_from(mode).unwrap_or(0)) != FileType::Directory {
            return Ok(None);
        }

        let format_flags = self.read_field::<2>(inode, offset_of!(Inode, format))?;
        let size = self.read_field::<8>(inode, offset_of!(Inode, size))?;
        let data_start =
            self.read_field::<4>(inode, offset_of!(Inode, block_or_device))? * BLOCK_SIZE;
        let xattr_bytes = match self.read_field::<2>(inode, offset_of!(Inode, xattr_count))? {
            0 => 0,
            count => format::XATTR_HEADER_SIZE as u64 + (count - 1) * 4,
        };
        let has_inline_tail = format_flags & u64::from(format::INLINE_TAIL) != 0;

        for block_number in 0..size.div_ceil(BLOCK_SIZE) {
            let offset = block_number * BLOCK_SIZE;
            let length = (size - offset).min(BLOCK_SIZE);
            let start = if length < BLOCK_SIZE && has_inline_tail {
                inode + size_of::<Inode>() as u64 + xattr_bytes
            } else {
                data_start + offset
            };
            let mut block = vec![0; usize::try_from(length).unwrap_or(0)];
            self.file.read_exact_at(&mut block, start)?;
            if let Some(child) = find_in_block(&block, name) {
                return Ok(Some(child));
            }
        }
        Ok(None)
    }
}

/// Returns the nid of the entry `name` in one directory block, if the block has that entry.
fn find_in_block(block: &[u8], name: &[u8]) -> Option<u64> {
    let dirent = |index: usize| block.get(index * size_of::<Dirent>()..);
    let name_offset = |index: usize| {
        let field = dirent(index)?.get(offset_of!(Dirent, name_offset)..)?;
        Some(usize::from(u16::from_le_bytes(*field.first_chunk()?)))
    };

    // The first name starts directly after the last entry.
    let count = name_offset(0)? / size_of::<Dirent>();
    for index in 0..count {
        let end = if index + 1 < count {
            name_offset(index + 1)?
        } else {
            block.len()
        };
        // The last name in a block may be followed by zeros.
        let padded_name = block.get(name_offset(index)?..end)?;
        if padded_name.split(|&byte| byte == 0).next() == Some(name) {
            return Some(u64::from_le_bytes(*dirent(index)?.first_chunk()?));
        }
    }
    None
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
}

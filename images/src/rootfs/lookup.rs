//! Looks a path up in an image that [`erofs`](super::erofs) has written.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;

use super::format::{self, BLOCK, Dirent, Inode, SLOT, SUPERBLOCK_OFFSET, Superblock};
use crate::error::At;
use crate::{Image, Result};

impl Image {
    /// Whether the root filesystem has an entry at `path`. No symbolic link is followed.
    pub fn has(&self, path: &str) -> Result<bool> {
        let find = || Reader::new(File::open(&self.erofs)?)?.find(path);
        Ok(find().at("read", &self.erofs)?.is_some())
    }
}

struct Reader {
    file: File,
    /// Where the inodes start.
    metadata: u64,
}

impl Reader {
    fn new(file: File) -> io::Result<Self> {
        let mut reader = Self { file, metadata: 0 };
        let field = offset_of!(Superblock, metadata_block);
        reader.metadata = reader.number::<4>(SUPERBLOCK_OFFSET, field)? * BLOCK;
        Ok(reader)
    }

    /// The little-endian field of `N` bytes at `offset` in the structure at `start`.
    fn number<const N: usize>(&self, start: u64, offset: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        let at = start + offset as u64;
        self.file.read_exact_at(&mut bytes[..N], at)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn find(&self, path: &str) -> io::Result<Option<u64>> {
        let mut nid = self.number::<2>(SUPERBLOCK_OFFSET, offset_of!(Superblock, root_nid))?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            match self.child(nid, name.as_bytes())? {
                Some(child) => nid = child,
                None => return Ok(None),
            }
        }
        Ok(Some(nid))
    }

    fn child(&self, nid: u64, name: &[u8]) -> io::Result<Option<u64>> {
        let inode = self.metadata + nid * SLOT;
        let mode = self.number::<2>(inode, offset_of!(Inode, mode))?;
        if FileType::from_raw_mode(u32::try_from(mode).unwrap_or(0)) != FileType::Directory {
            return Ok(None);
        }
        let layout = self.number::<2>(inode, offset_of!(Inode, format))?;
        let size = self.number::<8>(inode, offset_of!(Inode, size))?;
        let blocks = self.number::<4>(inode, offset_of!(Inode, block_or_device))? * BLOCK;
        let xattrs = match self.number::<2>(inode, offset_of!(Inode, xattr_count))? {
            0 => 0,
            count => format::XATTR_HEADER as u64 + (count - 1) * 4,
        };
        for done in (0..size.div_ceil(BLOCK)).map(|number| number * BLOCK) {
            let length = (size - done).min(BLOCK);
            let start = match length < BLOCK && layout & u64::from(format::INLINE_TAIL) != 0 {
                true => inode + size_of::<Inode>() as u64 + xattrs,
                false => blocks + done,
            };
            let mut block = vec![0; usize::try_from(length).unwrap_or(0)];
            self.file.read_exact_at(&mut block, start)?;
            if let Some(child) = in_block(&block, name) {
                return Ok(Some(child));
            }
        }
        Ok(None)
    }
}

fn in_block(block: &[u8], name: &[u8]) -> Option<u64> {
    let entry = |index: usize| block.get(index * size_of::<Dirent>()..);
    let name_start = |index: usize| {
        let field = entry(index)?.get(offset_of!(Dirent, name_offset)..)?;
        Some(usize::from(u16::from_le_bytes(*field.first_chunk()?)))
    };
    let count = name_start(0)? / size_of::<Dirent>();
    let index = (0..count).find(|&index| {
        let end = name_start(index + 1).filter(|_| index + 1 < count);
        let found = name_start(index).and_then(|it| block.get(it..end.unwrap_or(block.len())));
        // Zeros follow the last name of a block.
        found.and_then(|it| it.split(|&byte| byte == 0).next()) == Some(name)
    })?;
    Some(u64::from_le_bytes(*entry(index)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ImageConfig;
    use crate::fixtures::Layer;
    use crate::rootfs::Builder;

    #[test]
    fn every_entry_is_found_and_no_link_is_followed() {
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
        let mut builder = Builder::create(&image.erofs).unwrap();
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

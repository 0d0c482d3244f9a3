//! Writes an uncompressed EROFS image in one pass.
//!
//! ```text
//! | superblock | file content, as it streams in | inodes | full blocks of directories |
//! ```
//!
//! Inodes come last, once the tree is final. Those of one directory are neighbours, and a small
//! directory or a link's target sits right behind its inode, so a guest's lookups read few blocks.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, FileType};
use zerocopy::{FromZeros, IntoBytes};

use super::format::{self, BLOCK, Dirent, Inode, SLOT, Superblock, XattrEntry};
use super::tar_stream::Extent;
use super::tree::{Directory, Kind, Node, NodeId, ROOT, Tree};
use crate::compression::CHUNK;
use crate::error::At;
use crate::limits::{self, Budget};
use crate::{Error, Result};

/// Not zero, because C libraries skip directory entries with that number.
const ROOT_NID: u16 = 2;

static ZEROS: [u8; CHUNK] = [0; CHUNK];

pub(super) struct Writer {
    file: File,
    path: PathBuf,
    /// The first byte after the content so far, on a block boundary.
    end: u64,
    content: Budget,
    buffer: Vec<u8>,
}

impl Writer {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            file: File::create_new(path).at("create", path)?,
            path: path.to_owned(),
            end: BLOCK,
            content: limits::CONTENT.budget(),
            buffer: vec![0; CHUNK],
        })
    }

    /// Stores one file's content, which comes from the layer `what`. Long runs of zeros stay holes.
    pub fn append(
        &mut self,
        size: u64,
        extents: &[Extent],
        content: &mut impl Read,
        what: &str,
    ) -> Result<Kind> {
        self.content.spend(size)?;
        let start = self.end;
        self.end += size.next_multiple_of(BLOCK);
        for extent in extents {
            for done in (0..extent.length).step_by(CHUNK) {
                let length =
                    usize::try_from(extent.length - done).map_or(CHUNK, |left| left.min(CHUNK));
                let chunk = &mut self.buffer[..length];
                content
                    .read_exact(chunk)
                    .map_err(|error| Error::reading(what, error))?;
                if *chunk != ZEROS[..length] {
                    self.file
                        .write_all_at(chunk, start + extent.offset + done)
                        .at("write", &self.path)?;
                }
            }
        }
        Ok(Kind::File {
            block: narrow(start / BLOCK).at("write", &self.path)?,
            size,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Cuts off the inodes of an earlier [`finish`](Self::finish), which would show through holes.
    pub fn resume(&self) -> Result<()> {
        self.file.set_len(self.end).at("write", &self.path)
    }

    pub fn finish(&self, tree: &Tree) -> Result<()> {
        let layout = Layout::of(tree).at("write", &self.path)?;
        self.erase_unreachable(tree, &layout)
            .at("write", &self.path)?;
        self.write_metadata(tree, &layout).at("write", &self.path)
    }

    /// Gives back the space of files that a later layer replaced or deleted.
    fn erase_unreachable(&self, tree: &Tree, layout: &Layout) -> io::Result<()> {
        for (node, place) in tree.nodes().iter().zip(&layout.places) {
            if let (
                &Kind::File {
                    block,
                    size: size @ 1..,
                },
                0,
            ) = (&node.kind, place.links)
            {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let (start, length) = (u64::from(block) * BLOCK, size.next_multiple_of(BLOCK));
                match rustix::fs::fallocate(&self.file, flags, start, length) {
                    Err(rustix::io::Errno::OPNOTSUPP) => break,
                    punched => punched?,
                }
            }
        }
        Ok(())
    }

    fn write_metadata(&self, tree: &Tree, layout: &Layout) -> io::Result<()> {
        let mut inodes = BufWriter::with_capacity(CHUNK, &self.file);
        inodes.seek(SeekFrom::Start(self.end))?;
        let mut written = 0;
        let mut free_block = (self.end + layout.bytes).div_ceil(BLOCK);

        for (serial, &id) in layout.order.iter().enumerate() {
            let (node, place) = (&tree[id], &layout.places[id]);
            let xattrs = encode_xattrs(node)?;
            let body = layout.body(tree, id)?;
            let (blocks, tail) =
                body.split_at(body.len() - inline_length(xattrs.len(), body.len()));
            let (size, block_or_device) = match node.kind {
                Kind::File { block, size } => (size, block),
                Kind::CharDevice(major, minor) | Kind::BlockDevice(major, minor) => {
                    (0, format::device_number(major, minor))
                }
                _ => (body.len() as u64, narrow(free_block)?),
            };
            self.file.write_all_at(blocks, free_block * BLOCK)?;
            free_block += (blocks.len() as u64).div_ceil(BLOCK);

            let xattr_count = xattrs
                .len()
                .checked_sub(format::XATTR_HEADER)
                .map_or(0, |bytes| bytes / 4 + 1);
            let inode = Inode {
                format: (format::EXTENDED
                    | if tail.is_empty() {
                        0
                    } else {
                        format::INLINE_TAIL
                    })
                .into(),
                xattr_count: narrow::<u16>(xattr_count)?.into(),
                mode: (narrow::<u16>(file_type(node).0.as_raw_mode())? | node.attributes.mode)
                    .into(),
                reserved: 0.into(),
                size: size.into(),
                block_or_device: block_or_device.into(),
                serial: narrow::<u32>(serial + 1)?.into(),
                uid: node.attributes.uid.into(),
                gid: node.attributes.gid.into(),
                mtime: node.attributes.mtime.into(),
                mtime_nanoseconds: 0.into(),
                links: place.links.into(),
                unused: [0; 16],
            };
            let gap = &ZEROS[..narrow(place.nid * SLOT - written)?];
            for part in [gap, inode.as_bytes(), &xattrs, tail] {
                inodes.write_all(part)?;
                written += part.len() as u64;
            }
        }
        inodes.flush()?;

        let superblock = Superblock {
            magic: format::MAGIC.into(),
            block_bits: format::BLOCK_BITS,
            root_nid: ROOT_NID.into(),
            inodes: (layout.order.len() as u64).into(),
            blocks: narrow::<u32>(free_block)?.into(),
            metadata_block: narrow::<u32>(self.end / BLOCK)?.into(),
            ..Superblock::new_zeroed()
        };
        self.file
            .write_all_at(superblock.as_bytes(), format::SUPERBLOCK_OFFSET)?;
        self.file.set_len(free_block * BLOCK)
    }
}

/// Where each inode goes in the metadata area.
struct Layout {
    /// The nodes that the root reaches, breadth first.
    order: Vec<NodeId>,
    /// By node.
    places: Vec<Place>,
    bytes: u64,
}

#[derive(Clone, Default)]
struct Place {
    nid: u64,
    parent: NodeId,
    links: u32,
}

impl Layout {
    fn of(tree: &Tree) -> io::Result<Self> {
        let mut layout = Self {
            order: vec![ROOT],
            places: vec![Place::default(); tree.nodes().len()],
            bytes: u64::from(ROOT_NID) * SLOT,
        };
        // The root has no name in a parent, but is its own `..`.
        layout.places[ROOT].links = 1;
        let mut next = 0;
        while let Some(&id) = layout.order.get(next) {
            next += 1;
            if let Kind::Directory(directory) = &tree[id].kind {
                layout.adopt(tree, id, directory);
            }
            let (xattrs, body) = (
                encode_xattrs(&tree[id])?.len(),
                layout.body(tree, id)?.len(),
            );
            let length = (size_of::<Inode>() + xattrs + inline_length(xattrs, body)) as u64;
            if layout.bytes % BLOCK + length > BLOCK {
                layout.bytes = layout.bytes.next_multiple_of(BLOCK);
            }
            layout.places[id].nid = layout.bytes / SLOT;
            layout.bytes += length.next_multiple_of(SLOT);
        }
        Ok(layout)
    }

    /// Counts the links that a directory makes, and queues the children seen for the first time.
    fn adopt(&mut self, tree: &Tree, id: NodeId, directory: &Directory) {
        self.places[id].links += 1;
        for (_, child) in directory.children() {
            if self.places[child].links == 0 {
                self.places[child].parent = id;
                self.order.push(child);
            }
            self.places[child].links += 1;
            self.places[id].links += u32::from(matches!(tree[child].kind, Kind::Directory(_)));
        }
    }

    /// The content of a directory or a link. Its length is right even before children are placed.
    fn body(&self, tree: &Tree, id: NodeId) -> io::Result<Vec<u8>> {
        let directory = match &tree[id].kind {
            Kind::Directory(directory) => directory,
            Kind::Symlink(target) => return Ok(target.to_vec()),
            _ => return Ok(Vec::new()),
        };
        let mut entries: Vec<(&[u8], NodeId)> = directory.children().collect();
        entries.extend([(b".".as_slice(), id), (b"..", self.places[id].parent)]);
        entries.sort();

        let mut body = Vec::new();
        let mut rest = entries.as_slice();
        while !rest.is_empty() {
            body.resize(body.len().next_multiple_of(narrow(BLOCK)?), 0);
            let mut used = 0;
            let fits = |(name, _): &&(&[u8], NodeId)| {
                used += size_of::<Dirent>() + name.len();
                used as u64 <= BLOCK
            };
            let block;
            (block, rest) = rest.split_at(rest.iter().take_while(fits).count());
            let mut name_offset = block.len() * size_of::<Dirent>();
            for &(name, child) in block {
                let dirent = Dirent {
                    nid: self.places[child].nid.into(),
                    name_offset: narrow::<u16>(name_offset)?.into(),
                    file_type: file_type(&tree[child]).1,
                    reserved: 0,
                };
                body.extend_from_slice(dirent.as_bytes());
                name_offset += name.len();
            }
            block
                .iter()
                .for_each(|(name, _)| body.extend_from_slice(name));
        }
        Ok(body)
    }
}

/// How much of a body goes behind its inode: the partial block, if all that fits in one block.
fn inline_length(xattrs: usize, body: usize) -> usize {
    let block = 1 << format::BLOCK_BITS;
    let tail = body % block;
    // The root cannot move to the start of a block.
    let room = block - usize::from(ROOT_NID) * (1 << format::SLOT_BITS);
    if size_of::<Inode>() + xattrs + tail <= room {
        tail
    } else {
        0
    }
}

/// Leaves out the attributes that the format has no prefix for, such as macOS's.
fn encode_xattrs(node: &Node) -> io::Result<Vec<u8>> {
    let mut encoded = Vec::new();
    for (name, value) in &node.attributes.xattrs {
        let mut prefixes = format::XATTR_PREFIXES.iter();
        let Some((name, prefix)) =
            prefixes.find_map(|&(start, index)| Some((name.strip_prefix(start)?, index)))
        else {
            continue;
        };
        encoded.resize(encoded.len().max(format::XATTR_HEADER), 0);
        let entry = XattrEntry {
            name_length: narrow(name.len())?,
            prefix,
            value_length: narrow::<u16>(value.len())?.into(),
        };
        encoded.extend([entry.as_bytes(), name, value].concat());
        encoded.resize(encoded.len().next_multiple_of(4), 0);
    }
    Ok(encoded)
}

/// For the inode's mode, and for directory entries (Linux's `FT_*`).
fn file_type(node: &Node) -> (FileType, u8) {
    match node.kind {
        Kind::File { .. } => (FileType::RegularFile, 1),
        Kind::Directory(_) => (FileType::Directory, 2),
        Kind::CharDevice(..) => (FileType::CharacterDevice, 3),
        Kind::BlockDevice(..) => (FileType::BlockDevice, 4),
        Kind::Fifo => (FileType::Fifo, 5),
        Kind::Symlink(_) => (FileType::Symlink, 7),
    }
}

/// The limits keep every value inside its field. Should one not, the write fails rather than wraps.
fn narrow<T: TryFrom<u64>>(value: impl TryInto<u64>) -> io::Result<T> {
    let narrowed = value
        .try_into()
        .ok()
        .and_then(|value| T::try_from(value).ok());
    narrowed.ok_or_else(|| io::Error::other("a value does not fit the EROFS format"))
}

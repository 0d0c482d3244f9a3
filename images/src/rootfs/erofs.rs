//! Writes an uncompressed EROFS image in one pass. EROFS is a read-only filesystem in Linux.
//!
//! # The format
//!
//! - The **superblock**, at byte 1024, gives the block size (4096 here), the first block of the
//!   metadata area, and the number of the root inode.
//! - **Inodes** are in the metadata area. There is no inode table: an inode's number, its *nid*, is
//!   its offset in that area divided by 32. An inode's extended attributes directly follow it.
//! - An inode's **data** is one contiguous run of blocks. The last, partial block may instead be
//!   *inline*: it then follows the attributes, and must not cross a block boundary.
//! - A **directory**'s data is its entries, sorted by name so that Linux can use binary search.
//!   Each block has an array of fixed-size entries and then their names. A symlink's data is its
//!   target.
//!
//! # How we write it
//!
//! ```text
//! | superblock | content of regular files | metadata area | other data of directories and symlinks |
//! ```
//!
//! File content is appended as it streams out of the layers, each file starting on a block
//! boundary. The metadata comes after it, because a later layer may still change the tree.
//! [`Writer::finish`] gives each inode its nid, punches holes where files were deleted, and writes
//! the inodes and the superblock.
//!
//! The inodes of one directory are adjacent, and small directories and symlink targets are inline,
//! so a lookup in the guest reads few blocks.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, FileType};
use tracing::debug;
use zerocopy::{FromZeros, IntoBytes};

use super::format::{self, BLOCK_SIZE, Dirent, Inode, SLOT_SIZE, Superblock, XattrEntry};
use super::tar_stream::Extent;
use super::tree::{Directory, Node, NodeId, NodeKind, ROOT, Tree};
use crate::compression::CHUNK_SIZE;
use crate::error::IoContext;
use crate::limits::{self, Budget};
use crate::{Error, Result};

/// The root's nid is not zero, because C libraries skip directory entries with inode number zero.
const ROOT_NID: u16 = 2;

static ZEROS: [u8; CHUNK_SIZE] = [0; CHUNK_SIZE];

/// Writes one image file.
pub(super) struct Writer {
    file: File,
    path: PathBuf,
    /// The offset after the file content written so far. It is on a block boundary.
    content_end: u64,
    content_budget: Budget,
    buffer: Vec<u8>,
}

impl Writer {
    /// Creates the empty image file. Fails if `path` exists.
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            file: File::create_new(path).context("create", path)?,
            path: path.to_owned(),
            // The first block is reserved for the superblock.
            content_end: BLOCK_SIZE,
            content_budget: limits::MAX_CONTENT_BYTES.budget(),
            buffer: vec![0; CHUNK_SIZE],
        })
    }

    /// Appends a regular file's content, and returns its location. `what` names the layer in
    /// errors.
    ///
    /// `content` has the bytes of the `extents`. Gaps between them, and chunks of zeros, become
    /// holes. An extent is a range of the file that the tar stores. Fails if the image's files
    /// exceed the limit on their total size.
    pub fn append_file(
        &mut self,
        size: u64,
        extents: &[Extent],
        content: &mut impl Read,
        what: &str,
    ) -> Result<NodeKind> {
        self.content_budget.spend(size)?;
        let start = self.content_end;
        self.content_end += size.next_multiple_of(BLOCK_SIZE);

        for extent in extents {
            for copied in (0..extent.length).step_by(CHUNK_SIZE) {
                let remaining = usize::try_from(extent.length - copied).unwrap_or(usize::MAX);
                let length = remaining.min(CHUNK_SIZE);
                let chunk = &mut self.buffer[..length];
                content
                    .read_exact(chunk)
                    .map_err(|error| Error::from_read(what, error))?;
                if *chunk != ZEROS[..length] {
                    self.file
                        .write_all_at(chunk, start + extent.offset + copied)
                        .context("write", &self.path)?;
                }
            }
        }
        Ok(NodeKind::File {
            block: checked_cast(start / BLOCK_SIZE).context("write", &self.path)?,
            size,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Removes the metadata that an earlier [`finish`](Self::finish) wrote. Otherwise its bytes
    /// would appear in the holes of files that are appended next.
    pub fn truncate_metadata(&self) -> Result<()> {
        self.file
            .set_len(self.content_end)
            .context("write", &self.path)
    }

    /// Writes the metadata for `tree`, which makes the image mountable. Also erases the content of
    /// the files that `tree` no longer reaches.
    pub fn finish(&self, tree: &Tree) -> Result<()> {
        let layout = InodeLayout::compute(tree).context("write", &self.path)?;
        self.erase_unreachable_files(tree, &layout)
            .context("write", &self.path)?;
        self.write_metadata(tree, &layout)
            .context("write", &self.path)
    }

    /// Punches holes over the content of files that a later layer replaced or deleted. If the
    /// host's filesystem cannot punch holes, the content stays in the image.
    fn erase_unreachable_files(&self, tree: &Tree, layout: &InodeLayout) -> io::Result<()> {
        for (node, placement) in tree.nodes().iter().zip(&layout.placements) {
            let NodeKind::File { block, size } = node.kind else {
                continue;
            };
            if size == 0 || placement.link_count > 0 {
                continue;
            }

            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let start = u64::from(block) * BLOCK_SIZE;
            let length = size.next_multiple_of(BLOCK_SIZE);
            match rustix::fs::fallocate(&self.file, flags, start, length) {
                Err(rustix::io::Errno::OPNOTSUPP) => {
                    debug!(
                        "the cache's filesystem cannot punch holes; deleted files stay in the image"
                    );
                    break;
                }
                punched => punched?,
            }
        }
        Ok(())
    }

    /// Writes the inodes, the data of directories and symlinks, and the superblock.
    fn write_metadata(&self, tree: &Tree, layout: &InodeLayout) -> io::Result<()> {
        let mut metadata_area = BufWriter::with_capacity(CHUNK_SIZE, &self.file);
        metadata_area.seek(SeekFrom::Start(self.content_end))?;
        let mut metadata_written = 0;
        let mut next_free_block = (self.content_end + layout.total_bytes).div_ceil(BLOCK_SIZE);

        for (position, &id) in layout.order.iter().enumerate() {
            let node = &tree[id];
            let placement = &layout.placements[id];
            let xattrs = encode_xattrs(node)?;
            let data = layout.encode_data(tree, id)?;
            let inline_start = data.len() - inline_length(xattrs.len(), data.len());
            let (block_data, inline_data) = data.split_at(inline_start);

            let (size, block_or_device) = match node.kind {
                NodeKind::File { block, size } => (size, block),
                NodeKind::CharDevice(major, minor) | NodeKind::BlockDevice(major, minor) => {
                    (0, format::device_number(major, minor))
                }
                _ => (data.len() as u64, checked_cast(next_free_block)?),
            };
            self.file
                .write_all_at(block_data, next_free_block * BLOCK_SIZE)?;
            next_free_block += (block_data.len() as u64).div_ceil(BLOCK_SIZE);

            let mut format_flags = format::EXTENDED;
            if !inline_data.is_empty() {
                format_flags |= format::INLINE_TAIL;
            }
            let xattr_count = match xattrs.len() {
                0 => 0,
                bytes => (bytes - format::XATTR_HEADER_SIZE) / 4 + 1,
            };
            let (file_type, _) = file_type(node);
            let inode = Inode {
                format: format_flags.into(),
                xattr_count: checked_cast::<u16>(xattr_count)?.into(),
                mode: (checked_cast::<u16>(file_type.as_raw_mode())? | node.attributes.mode).into(),
                reserved: 0.into(),
                size: size.into(),
                block_or_device: block_or_device.into(),
                serial: checked_cast::<u32>(position + 1)?.into(),
                uid: node.attributes.uid.into(),
                gid: node.attributes.gid.into(),
                mtime: node.attributes.mtime.into(),
                mtime_nanoseconds: 0.into(),
                links: placement.link_count.into(),
                unused: [0; 16],
            };

            let padding = &ZEROS[..checked_cast(placement.nid * SLOT_SIZE - metadata_written)?];
            for part in [padding, inode.as_bytes(), &xattrs, inline_data] {
                metadata_area.write_all(part)?;
                metadata_written += part.len() as u64;
            }
        }
        metadata_area.flush()?;

        let superblock = Superblock {
            magic: format::MAGIC.into(),
            block_bits: format::BLOCK_BITS,
            root_nid: ROOT_NID.into(),
            inode_count: (layout.order.len() as u64).into(),
            block_count: checked_cast::<u32>(next_free_block)?.into(),
            metadata_block: checked_cast::<u32>(self.content_end / BLOCK_SIZE)?.into(),
            ..Superblock::new_zeroed()
        };
        self.file
            .write_all_at(superblock.as_bytes(), format::SUPERBLOCK_OFFSET)?;
        self.file.set_len(next_free_block * BLOCK_SIZE)
    }
}

/// The position of each inode in the metadata area.
struct InodeLayout {
    /// The nodes that are reachable from the root, in breadth-first order.
    order: Vec<NodeId>,
    /// Indexed by [`NodeId`].
    placements: Vec<Placement>,
    /// The size of the metadata area.
    total_bytes: u64,
}

/// What the layout has computed for one node.
#[derive(Clone, Default)]
struct Placement {
    nid: u64,
    parent: NodeId,
    /// Zero if the node is not reachable from the root.
    link_count: u32,
}

impl InodeLayout {
    /// Walks the tree, and gives each reachable node its nid and link count.
    fn compute(tree: &Tree) -> io::Result<Self> {
        let mut layout = Self {
            order: vec![ROOT],
            placements: vec![Placement::default(); tree.nodes().len()],
            total_bytes: u64::from(ROOT_NID) * SLOT_SIZE,
        };
        // The root has no name in a parent, but is its own `..`.
        layout.placements[ROOT].link_count = 1;

        // `order` is also the queue of the walk.
        let mut next = 0;
        while let Some(&id) = layout.order.get(next) {
            next += 1;
            if let NodeKind::Directory(directory) = &tree[id].kind {
                layout.visit_directory(tree, id, directory);
            }

            let xattr_bytes = encode_xattrs(&tree[id])?.len();
            let data_bytes = layout.encode_data(tree, id)?.len();
            let length =
                (size_of::<Inode>() + xattr_bytes + inline_length(xattr_bytes, data_bytes)) as u64;
            // Move to the next block rather than cross a block boundary.
            if layout.total_bytes % BLOCK_SIZE + length > BLOCK_SIZE {
                layout.total_bytes = layout.total_bytes.next_multiple_of(BLOCK_SIZE);
            }
            layout.placements[id].nid = layout.total_bytes / SLOT_SIZE;
            layout.total_bytes += length.next_multiple_of(SLOT_SIZE);
        }
        Ok(layout)
    }

    /// Counts the links that a directory's entries make, and queues the children that are new.
    fn visit_directory(&mut self, tree: &Tree, id: NodeId, directory: &Directory) {
        // The directory's own `.` entry.
        self.placements[id].link_count += 1;
        for (_, child) in directory.children() {
            if self.placements[child].link_count == 0 {
                self.placements[child].parent = id;
                self.order.push(child);
            }
            self.placements[child].link_count += 1;
            if matches!(tree[child].kind, NodeKind::Directory(_)) {
                // The child's `..` entry.
                self.placements[id].link_count += 1;
            }
        }
    }

    /// Returns the data of a directory or a symlink, and no bytes for any other node.
    ///
    /// [`compute`](Self::compute) calls this before a directory's children have their nids. The
    /// bytes are then wrong, but their length is correct.
    fn encode_data(&self, tree: &Tree, id: NodeId) -> io::Result<Vec<u8>> {
        match &tree[id].kind {
            NodeKind::Directory(directory) => self.encode_directory(tree, id, directory),
            NodeKind::Symlink(target) => Ok(target.to_vec()),
            _ => Ok(Vec::new()),
        }
    }

    /// Returns a directory's blocks. The last one is not padded.
    fn encode_directory(
        &self,
        tree: &Tree,
        id: NodeId,
        directory: &Directory,
    ) -> io::Result<Vec<u8>> {
        let mut entries: Vec<(&[u8], NodeId)> = directory.children().collect();
        entries.extend([(b".".as_slice(), id), (b"..", self.placements[id].parent)]);
        entries.sort();

        let mut data = Vec::new();
        let mut remaining = entries.as_slice();
        while !remaining.is_empty() {
            // Pad the previous block.
            data.resize(data.len().next_multiple_of(checked_cast(BLOCK_SIZE)?), 0);
            let (in_block, rest) = remaining.split_at(entries_in_first_block(remaining));
            remaining = rest;

            let mut name_offset = in_block.len() * size_of::<Dirent>();
            for &(name, child) in in_block {
                let (_, file_type) = file_type(&tree[child]);
                let dirent = Dirent {
                    nid: self.placements[child].nid.into(),
                    name_offset: checked_cast::<u16>(name_offset)?.into(),
                    file_type,
                    reserved: 0,
                };
                data.extend_from_slice(dirent.as_bytes());
                name_offset += name.len();
            }
            for (name, _) in in_block {
                data.extend_from_slice(name);
            }
        }
        Ok(data)
    }
}

/// Returns how many of the leading directory `entries` fit in one block, with their names.
fn entries_in_first_block(entries: &[(&[u8], NodeId)]) -> usize {
    let mut bytes = 0;
    for (count, (name, _)) in entries.iter().enumerate() {
        bytes += size_of::<Dirent>() + name.len();
        if bytes as u64 > BLOCK_SIZE {
            return count;
        }
    }
    entries.len()
}

/// Returns how many bytes at the end of an inode's data are stored inline. That is the last,
/// partial block if it fits in one block with the inode and its attributes, and otherwise nothing.
fn inline_length(xattr_bytes: usize, data_bytes: usize) -> usize {
    let block_size = 1 << format::BLOCK_BITS;
    let tail = data_bytes % block_size;
    // The root inode has a fixed offset in its block, so it has less than a whole block available.
    let available = block_size - usize::from(ROOT_NID) * (1 << format::SLOT_BITS);
    if size_of::<Inode>() + xattr_bytes + tail <= available {
        tail
    } else {
        0
    }
}

/// Returns a node's extended attributes with their header, or no bytes if it has none.
///
/// Attributes that EROFS has no name prefix for, such as those of macOS, are left out.
fn encode_xattrs(node: &Node) -> io::Result<Vec<u8>> {
    let mut encoded = Vec::new();
    for (full_name, value) in &node.attributes.xattrs {
        let mut prefixes = format::XATTR_PREFIXES.iter();
        let Some((name, prefix)) =
            prefixes.find_map(|&(prefix, index)| Some((full_name.strip_prefix(prefix)?, index)))
        else {
            continue;
        };

        if encoded.is_empty() {
            encoded.resize(format::XATTR_HEADER_SIZE, 0);
        }
        let entry = XattrEntry {
            name_length: checked_cast(name.len())?,
            prefix,
            value_length: checked_cast::<u16>(value.len())?.into(),
        };
        encoded.extend([entry.as_bytes(), name, value].concat());
        encoded.resize(encoded.len().next_multiple_of(4), 0);
    }
    Ok(encoded)
}

/// Returns a node's type for the inode's mode, and its code for directory entries (Linux's `FT_*`).
fn file_type(node: &Node) -> (FileType, u8) {
    match node.kind {
        NodeKind::File { .. } => (FileType::RegularFile, 1),
        NodeKind::Directory(_) => (FileType::Directory, 2),
        NodeKind::CharDevice(..) => (FileType::CharacterDevice, 3),
        NodeKind::BlockDevice(..) => (FileType::BlockDevice, 4),
        NodeKind::Fifo => (FileType::Fifo, 5),
        NodeKind::Symlink(_) => (FileType::Symlink, 7),
    }
}

/// Converts `value` to the integer type of an on-disk field. The limits should keep every value in
/// range, but if one is not, this fails instead of truncating it.
fn checked_cast<T: TryFrom<u64>>(value: impl TryInto<u64>) -> io::Result<T> {
    if let Ok(value) = value.try_into()
        && let Ok(converted) = T::try_from(value)
    {
        return Ok(converted);
    }
    Err(io::Error::other("a value does not fit the EROFS format"))
}

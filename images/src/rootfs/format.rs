//! The parts of the on-disk format of EROFS (a read-only filesystem) that we write, from Linux's
//! `fs/erofs/erofs_fs.h`. [`erofs`](super::erofs) explains how they fit together.

use zerocopy::little_endian::{I64, U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

pub const BLOCK_BITS: u8 = 12;
pub const BLOCK_SIZE: u64 = 1 << BLOCK_BITS;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
pub const MAGIC: u32 = 0xe0f5_e1e2;

/// An inode's number (its nid) is its offset in the metadata area, divided by this size.
pub const SLOT_SIZE: u64 = 1 << SLOT_BITS;
pub const SLOT_BITS: u8 = 5;

/// In `Inode::format`: the inode has the 64-byte form. The 32-byte form has no modification time.
pub const EXTENDED: u16 = 1;
/// In `Inode::format`: the content's last, partial block follows the inode and its attributes.
pub const INLINE_TAIL: u16 = 2 << 1;

/// The size of `erofs_xattr_ibody_header`. A header of zeros means that no attribute is shared or
/// filtered.
pub const XATTR_HEADER_SIZE: usize = 12;

/// The prefixes of attribute names, each with the index that is stored in place of it.
pub const XATTR_PREFIXES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];

/// `erofs_super_block`, the header of the filesystem.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    pub magic: U32,
    pub checksum: U32,
    pub compatible_features: U32,
    pub block_bits: u8,
    pub extension_slots: u8,
    pub root_nid: U16,
    pub inode_count: U64,
    pub build_time: [u8; 12],
    pub block_count: U32,
    /// The block at which the metadata area starts.
    pub metadata_block: U32,
    pub unused: [u8; 84],
}

/// `erofs_inode_extended`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Inode {
    pub format: U16,
    /// The size of the extended attributes: 1 for their header, plus 1 for every four bytes after
    /// it.
    pub xattr_count: U16,
    pub mode: U16,
    pub reserved: U16,
    pub size: U64,
    /// The first block of content, or a device's number.
    pub block_or_device: U32,
    /// A unique 32-bit inode number, for compatibility with 32-bit `stat`.
    pub serial: U32,
    pub uid: U32,
    pub gid: U32,
    pub mtime: I64,
    pub mtime_nanoseconds: U32,
    pub links: U32,
    pub unused: [u8; 16],
}

/// A directory entry. A directory block holds these, sorted by name, and then the names without
/// terminators.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Dirent {
    pub nid: U64,
    /// Where the name starts in the block.
    pub name_offset: U16,
    pub file_type: u8,
    pub reserved: u8,
}

/// The header of one extended attribute. The name without its prefix and the value follow, padded
/// to a multiple of four bytes.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct XattrEntry {
    pub name_length: u8,
    pub prefix: u8,
    pub value_length: U16,
}

const _: () = assert!(
    size_of::<Superblock>() == 128 && size_of::<Inode>() == 64 && size_of::<Dirent>() == 12
);

/// Encodes a device number as Linux's `new_encode_dev` does.
pub fn device_number(major: u32, minor: u32) -> u32 {
    (minor & 0xff) | (major & 0xfff) << 8 | (minor & 0xf_ff00) << 12
}

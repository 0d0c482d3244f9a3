//! Parses git's index (gitformat-index(5)).

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::path_from_bytes;
use crate::common::disk::{MAX_PATH_BYTES, RootDir};

const SIGNATURE: &[u8; 4] = b"DIRC";
/// The size of the times, device, inode, mode, owner and file size at the start of each entry.
const STAT_BYTES: usize = 40;
/// The bit in an entry's flags which says that two more bytes of flags follow.
const EXTENDED_FLAG: u16 = 0x4000;
/// The bits in an entry's two sets of flags that `--assume-unchanged` and `--skip-worktree` set.
const ASSUME_VALID_FLAG: u16 = 0x8000;
const SKIP_WORKTREE_FLAG: u16 = 0x4000;
/// The bits of an entry's flags that hold the length of its name, or all ones for a longer name.
const NAME_LENGTH_MASK: u16 = 0x0fff;
/// A larger index gets no [`staged_digest`].
const MAX_DIGESTED_BYTES: u64 = 128 << 20;

/// One staged file.
pub(crate) struct IndexEntry<'a> {
    pub(crate) path: &'a Path,
    pub(crate) mode: u32,
    /// The object id.
    pub(crate) id: &'a [u8],
    flags: [u16; 2],
    /// The modification time, in seconds and nanoseconds, of the file that git last saw to match.
    pub(crate) mtime: [u32; 2],
    /// The low 32 bits of that file's size.
    pub(crate) size: u32,
}

impl IndexEntry<'_> {
    /// Returns whether a flag tells git not to look at the file.
    pub(crate) fn is_assumed_unchanged(&self) -> bool {
        let [flags, more_flags] = self.flags;
        flags & ASSUME_VALID_FLAG != 0 || more_flags & SKIP_WORKTREE_FLAG != 0
    }
}

/// Consumes a big-endian 32-bit number.
pub(crate) fn take_u32(input: &mut &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(input.split_off(..4)?.try_into().ok()?))
}

fn take_u16(input: &mut &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(input.split_off(..2)?.try_into().ok()?))
}

/// Consumes a number in git's variable-length encoding.
fn take_varint(input: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *input.split_off_first()?;
        value = value.checked_add((byte & 0x7f).into())?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

/// Calls `visit` with each entry, and returns the extensions that follow the entries. Returns
/// `None` if the index is malformed. `id_bytes` is the size of an object id. In a split index, an
/// entry that replaces a shared one has an empty path.
pub(crate) fn parse_index<'a>(
    index: &'a [u8],
    id_bytes: usize,
    visit: &mut impl FnMut(IndexEntry<'_>),
) -> Option<&'a [u8]> {
    let mut input = index.strip_prefix(SIGNATURE)?;
    let version = take_u32(&mut input).filter(|version| (2..=4).contains(version))?;
    let mut name = Vec::new();
    for _ in 0..take_u32(&mut input)? {
        let before = input.len();
        let mut stat = input.split_off(..STAT_BYTES)?;
        let stat = std::array::from_fn(|_| take_u32(&mut stat).unwrap_or(0));
        let [_, _, seconds, nanos, _, _, mode, _, _, size] = stat;
        let id = input.split_off(..id_bytes)?;
        let flags = take_u16(&mut input)?;
        let more_flags = if flags & EXTENDED_FLAG == 0 {
            0
        } else {
            take_u16(&mut input)?
        };

        // In version 4, an entry gives the number of bytes to drop from the previous name, and a
        // suffix to add.
        let dropped = if version == 4 {
            take_varint(&mut input)?
        } else {
            name.len()
        };
        name.truncate(name.len().checked_sub(dropped)?);
        let length = input
            .iter()
            .take(MAX_PATH_BYTES + 1)
            .position(|&b| b == 0)?;
        name.extend(input.split_off(..length)?);

        // A name ends with a NUL. Before version 4, more NULs pad the entry to a multiple of 8
        // bytes.
        let used = before - input.len();
        input.split_off(..if version == 4 { 1 } else { 8 - used % 8 })?;
        if name.len() != usize::from(flags & NAME_LENGTH_MASK) {
            return None;
        }
        visit(IndexEntry {
            path: path_from_bytes(&name),
            mode,
            id,
            flags: [flags, more_flags],
            mtime: [seconds, nanos],
            size,
        });
    }
    Some(input)
}

/// Returns a digest of what the index at `path` stages. It leaves out the cached file times, which
/// even `git status` rewrites. Returns 0 for anything but an index.
pub(crate) fn staged_digest(root: &RootDir, path: &Path) -> u64 {
    // Any file can have this name, and one that cannot be read is compared by its times instead.
    let mut signature = [0; 4];
    let read_signature = |file: File| file.read_exact_at(&mut signature, 0);
    if !path.ends_with("index")
        || root.open_regular(path).and_then(read_signature).is_err()
        || signature != *SIGNATURE
    {
        return 0;
    }
    let index = root.read(path, MAX_DIGESTED_BYTES).unwrap_or_default();
    let digest_with = |id_bytes| {
        let mut hasher = Sha256::new();
        parse_index(&index, id_bytes, &mut |entry| {
            hasher.update(entry.mode.to_be_bytes());
            hasher.update(entry.id);
            hasher.update(entry.flags.map(u16::to_be_bytes).as_flattened());
            hasher.update(entry.path.as_os_str().as_encoded_bytes());
        })?;
        Some(u64::from_be_bytes(*hasher.finalize().first_chunk()?))
    };
    [20, 32].into_iter().find_map(digest_with).unwrap_or(0)
}

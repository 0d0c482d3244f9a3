//! The records of a journal's log, and their binary format.
//!
//! A record is a [`Header`], a path, and a text: a symlink's target, or a checkpoint's JSON. Each
//! begins with a marker and has a checksum, so a reader can go on after a damaged one. Numbers are
//! little-endian.

use std::fs::Metadata;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::common::disk::{FileId, TreeId, TreePath};
use crate::common::git::path_from_bytes;
use crate::common::xattrs::{XattrChange, check_name};

const _: () = assert!(cfg!(target_endian = "little"));

/// The first bytes of every record. No path can imitate them, because they include a NUL.
pub(super) const MARKER: [u8; 4] = *b"\0bjr";
/// The limit on a record's path and on its text.
const MAX_FIELD_BYTES: usize = 16 << 10;
pub(super) const MAX_RECORD_BYTES: usize = size_of::<Header>() + 2 * MAX_FIELD_BYTES;
/// Where a record's slot begins.
pub(super) const SLOT_OFFSET: u64 = offset_of!(Header, slot) as u64;
/// How long a change can take. A file that changed this soon after an interrupted change began
/// counts as that change's result.
const MAX_CHANGE_SECONDS: i64 = 10;

/// Identifies a version of a file without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Fingerprint {
    /// The type and the permissions. 0 if nothing is there.
    pub(crate) mode: u32,
    pub(crate) mtime_nsec: u32,
    pub(crate) mtime: i64,
    pub(crate) size: u64,
    pub(crate) ino: u64,
    /// For git's index, a digest of what is staged. Otherwise 0.
    pub(crate) staged: u64,
}

impl Fingerprint {
    pub(crate) fn exists(&self) -> bool {
        self.mode != 0
    }

    pub(crate) fn file_type(&self) -> u32 {
        self.mode & libc::S_IFMT
    }

    pub(crate) fn is_file(&self) -> bool {
        self.file_type() == libc::S_IFREG
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.file_type() == libc::S_IFDIR
    }

    pub(crate) fn is_symlink(&self) -> bool {
        self.file_type() == libc::S_IFLNK
    }

    /// Returns whether the two have the same size and modification time.
    pub(crate) fn has_content_of(&self, other: &Self) -> bool {
        (self.size, self.mtime, self.mtime_nsec) == (other.size, other.mtime, other.mtime_nsec)
    }

    /// Returns whether the two are the same version, even if one is a copy that kept its times. A
    /// directory has only its mode, and an index that git has merely refreshed is unchanged.
    pub(crate) fn is_version_of(&self, other: &Self) -> bool {
        let has_content = self.is_file() || self.is_symlink();
        let stages_the_same = self.staged != 0 && self.staged == other.staged;
        stages_the_same || (self.mode == other.mode && (!has_content || self.has_content_of(other)))
    }
}

/// What is at a path. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Stat {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) ctime: i64,
    pub(crate) nlink: u64,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// The time of creation, as in [`FileId`].
    pub(crate) born: u64,
}

impl Stat {
    pub(crate) fn id(&self) -> FileId {
        FileId {
            ino: self.fingerprint.ino,
            born: self.born,
        }
    }
}

impl From<&Metadata> for Stat {
    fn from(meta: &Metadata) -> Self {
        Self {
            fingerprint: Fingerprint {
                mode: meta.mode(),
                mtime_nsec: meta.mtime_nsec().try_into().unwrap_or(0),
                mtime: meta.mtime(),
                size: meta.len(),
                ino: meta.ino(),
                staged: 0,
            },
            ctime: meta.ctime(),
            nlink: meta.nlink(),
            uid: meta.uid(),
            gid: meta.gid(),
            born: FileId::of(meta).born,
        }
    }
}

/// What the latest recorded change left of a record's path or file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Slot {
    pub(crate) left: Fingerprint,
    /// If a further change is under way or was interrupted, the second in which it began. Otherwise
    /// 0.
    pub(crate) changing_since: i64,
    /// The checksum of that file's content, once the guest has closed it. Otherwise 0.
    pub(crate) content_checksum: u64,
    /// The length of the record's blob. 0 for an entry.
    pub(crate) blob_bytes: u64,
    /// Nonzero if the record's blob has been removed again, because the file still exists.
    pub(crate) is_withdrawn: u32,
    checksum: u32,
}

impl Slot {
    pub(crate) fn new(left: Fingerprint) -> Self {
        Self {
            left,
            ..Self::default()
        }
    }

    /// Returns the slot of a record whose blob is gone.
    pub(crate) fn withdrawn() -> Self {
        Self {
            is_withdrawn: 1,
            ..Self::default()
        }
    }

    /// Returns whether `stat` could be the result of a change that was interrupted.
    pub(crate) fn may_have_left(&self, stat: &Stat) -> bool {
        let since = self.changing_since;
        // A file's times come from a coarser clock, which can be behind.
        let window = since.saturating_sub(1)..=since.saturating_add(MAX_CHANGE_SECONDS);
        since != 0 && (!stat.fingerprint.exists() || window.contains(&stat.ctime))
    }

    /// Returns the slot with its checksum, as it is stored.
    pub(crate) fn sealed(self) -> Self {
        let unsealed = Self {
            checksum: 0,
            ..self
        };
        Self {
            checksum: crc32fast::hash(unsealed.as_bytes()),
            ..self
        }
    }
}

/// Why a checkpoint was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckpointKind {
    /// The sandbox started.
    Start,
    /// The user asked for it.
    Manual,
    /// The guest had been working for some minutes.
    Timed,
    /// The guest was about to delete files.
    BeforeDeletion,
    /// An `undo` began.
    BeforeUndo,
    /// An `apply` began.
    BeforeApply,
    /// A `discard` began.
    BeforeDiscard,
}

impl CheckpointKind {
    /// Returns whether the file server makes such checkpoints by itself. Only those are thinned.
    pub fn is_automatic(self) -> bool {
        matches!(self, Self::Timed | Self::BeforeDeletion)
    }
}

/// The first record of a checkpoint's first log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CheckpointRecord {
    pub(crate) kind: CheckpointKind,
    pub(crate) label: Option<String>,
    /// Nanoseconds since 1970.
    pub(crate) time: i64,
}

#[derive(Clone, Debug)]
pub(crate) enum Record {
    Checkpoint(CheckpointRecord),
    /// What a path had before a change. `target` is empty unless that was a symlink.
    Entry {
        at: TreePath,
        before: Stat,
        target: PathBuf,
    },
    /// The blob has the whole content of `file`.
    Content {
        tree: TreeId,
        file: Stat,
        blob: u64,
    },
    /// The blob has the blocks of `file` that later writes replaced.
    Blocks {
        tree: TreeId,
        file: Stat,
        blob: u64,
    },
    /// An extended attribute of `file` is about to change.
    Xattr {
        tree: TreeId,
        file: Stat,
        change: XattrChange,
    },
}

mod kind {
    pub(super) const CHECKPOINT: u32 = 1;
    pub(super) const ENTRY: u32 = 2;
    pub(super) const CONTENT: u32 = 3;
    pub(super) const BLOCKS: u32 = 4;
    /// The path is the name. The text is the two values, and `blob` is the length of the first.
    pub(super) const XATTR: u32 = 5;
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    marker: [u8; 4],
    /// Covers the rest of the record, apart from the slot.
    checksum: u32,
    slot: Slot,
    kind: u32,
    tree: TreeId,
    path_bytes: u32,
    text_bytes: u32,
    blob: u64,
    stat: Stat,
}

/// Returns the checksum of a whole encoded record.
fn checksum(record: &[u8]) -> u32 {
    crc32fast::hash(record.get(offset_of!(Header, kind)..).unwrap_or_default())
}

impl Record {
    /// Appends the record to `buffer`.
    pub(super) fn encode(&self, slot: Slot, buffer: &mut Vec<u8>) {
        let mut header = Header {
            marker: MARKER,
            slot: slot.sealed(),
            ..Header::default()
        };
        let mut path: &[u8] = &[];
        let mut text = Vec::new();
        match self {
            Self::Checkpoint(checkpoint) => {
                header.kind = kind::CHECKPOINT;
                // Strings and numbers always serialise.
                text = serde_json::to_vec(checkpoint).unwrap_or_default();
            }
            Self::Entry { at, before, target } => {
                header.kind = kind::ENTRY;
                header.tree = at.tree;
                header.stat = *before;
                path = at.path.as_os_str().as_bytes();
                text.extend(target.as_os_str().as_bytes());
            }
            Self::Content { tree, file, blob } | Self::Blocks { tree, file, blob } => {
                let is_whole = matches!(self, Self::Content { .. });
                header.kind = if is_whole {
                    kind::CONTENT
                } else {
                    kind::BLOCKS
                };
                header.tree = *tree;
                header.stat = *file;
                header.blob = *blob;
            }
            Self::Xattr { tree, file, change } => {
                header.kind = kind::XATTR;
                header.tree = *tree;
                header.stat = *file;
                path = &change.name;
                text = encode_value(change.before.as_deref());
                header.blob = text.len() as u64;
                text.extend(encode_value(change.after.as_deref()));
            }
        }
        header.path_bytes = path.len().try_into().unwrap_or(u32::MAX);
        header.text_bytes = text.len().try_into().unwrap_or(u32::MAX);

        let mut record = [header.as_bytes(), path, &text].concat();
        header.checksum = checksum(&record);
        record.splice(..size_of::<Header>(), header.as_bytes().iter().copied());
        buffer.extend(record);
    }

    /// Parses the record at the start of `bytes`. Returns it with its slot and its length, or
    /// `None` if it is damaged or incomplete. The slot is `None` if only that is damaged.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, Option<Slot>, usize)> {
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        let path_bytes = header.path_bytes as usize;
        let text_bytes = header.text_bytes as usize;
        if header.marker != MARKER || path_bytes.max(text_bytes) > MAX_FIELD_BYTES {
            return None;
        }
        let length = size_of::<Header>() + path_bytes + text_bytes;
        if checksum(bytes.get(..length)?) != header.checksum {
            return None;
        }
        let (path, rest) = rest.split_at_checked(path_bytes)?;
        let text = rest.get(..text_bytes)?;

        let Header {
            tree,
            blob,
            stat: file,
            ..
        } = header;
        let record = match header.kind {
            kind::CHECKPOINT => Self::Checkpoint(serde_json::from_slice(text).ok()?),
            kind::ENTRY if is_relative_path(path) => Self::Entry {
                at: TreePath::new(tree, path_from_bytes(path)),
                before: header.stat,
                target: path_from_bytes(text).into(),
            },
            kind::CONTENT => Self::Content { tree, file, blob },
            kind::BLOCKS => Self::Blocks { tree, file, blob },
            kind::XATTR if check_name(path).is_ok() => {
                let (before, after) = text.split_at_checked(blob.try_into().ok()?)?;
                let change = XattrChange {
                    name: path.into(),
                    before: decode_value(before),
                    after: decode_value(after),
                };
                Self::Xattr { tree, file, change }
            }
            _ => return None,
        };
        let slot = Some(header.slot).filter(|slot| slot.sealed() == *slot);
        Some((record, slot, length))
    }
}

/// Returns no bytes for a missing attribute, and otherwise `=` and the value.
fn encode_value(value: Option<&[u8]>) -> Vec<u8> {
    value.map_or_else(Vec::new, |value| [b"=", value].concat())
}

fn decode_value(bytes: &[u8]) -> Option<Vec<u8>> {
    bytes.strip_prefix(b"=").map(Vec::from)
}

/// Returns whether `path` stays beneath its tree, and has only one spelling.
fn is_relative_path(path: &[u8]) -> bool {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    path.is_empty() || path.split(|&byte| byte == b'/').all(is_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Journals outlive releases, so a change here needs a new format version and a migration.
    #[test]
    fn format_is_stable() {
        let fingerprint = Fingerprint {
            mode: libc::S_IFLNK,
            mtime_nsec: 1,
            mtime: 2,
            size: 3,
            ino: 4,
            staged: 5,
        };
        let record = Record::Entry {
            at: TreePath::new(6, "dir/link"),
            before: Stat {
                fingerprint,
                ctime: 7,
                nlink: 8,
                uid: 9,
                gid: 10,
                born: 11,
            },
            target: "to".into(),
        };
        let mut bytes = Vec::new();
        record.encode(Slot::new(fingerprint), &mut bytes);
        assert_eq!(
            crate::common::disk::digest(&bytes),
            "90f6fbb2ea479b5854b10eeb9027e70a5e02cbd4626d6cd3e651f7677da2d90d"
        );
        assert!((0..bytes.len()).all(|length| Record::decode(&bytes[..length]).is_none()));
        assert!(Record::decode(&bytes).is_some());
    }

    /// A file server that a guest has taken over writes these records.
    #[test]
    fn path_stays_in_its_tree() {
        for path in ["../a", "/a", "a/../../b", "a//b", "./a"] {
            let record = Record::Entry {
                at: TreePath::new(0, path),
                before: Stat::default(),
                target: PathBuf::new(),
            };
            let mut bytes = Vec::new();
            record.encode(Slot::default(), &mut bytes);
            assert!(Record::decode(&bytes).is_none(), "{path}");
        }
    }
}

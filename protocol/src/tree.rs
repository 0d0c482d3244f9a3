//! Sends a file or a directory tree over a stream, for copying between the host and a guest.
//!
//! Each entry is a `Node` message. A file's node is followed by its bytes, and a directory's node
//! by its entries. Files, directories and symbolic links are copied. Permissions are copied too,
//! except for the set-id and sticky bits and write access for the group and others.
//!
//! The source or the destination may be in a directory that the host shares with the guest, where
//! the guest can replace a directory with a symlink during the copy. So every operation uses one
//! name relative to an open directory, no symlink is followed, and the receiver builds the tree
//! only from names that do not exist yet.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, Uid};
use rustix::fs::{chownat, mkdirat, openat, readlinkat, renameat, symlinkat};
use serde::{Deserialize, Serialize};

use crate::frame::{self, MAX_GUEST_MESSAGE};

/// The maximum nesting of directories.
const MAX_DEPTH: usize = 128;
/// The maximum size of one tree, so that an endless stream cannot silently fill a disk.
const MAX_TREE: Quota = Quota {
    bytes: 128 << 30,
    entries: 4_000_000,
};
/// The permission bits that the receiver keeps.
const PERMISSION_MASK: u32 = 0o755;
/// The flags of every `openat`. It never follows a symlink, and never blocks on a FIFO.
const OPEN_FLAGS: OFlags = OFlags::NOFOLLOW
    .union(OFlags::CLOEXEC)
    .union(OFlags::NONBLOCK);

/// How much more the receiver accepts.
struct Quota {
    bytes: u64,
    entries: u64,
}

impl Quota {
    /// Subtracts `node` from the quota. Fails if the node does not fit.
    fn charge(&mut self, node: &Node) -> io::Result<()> {
        let bytes = match node {
            Node::File { length, .. } => *length,
            Node::Directory { .. } | Node::Link { .. } => 0,
        };
        if bytes > self.bytes || self.entries == 0 {
            return Err(io::Error::other(format!(
                "it has more than {} GiB or {} entries. Copy it in parts",
                MAX_TREE.bytes >> 30,
                MAX_TREE.entries
            )));
        }
        self.bytes -= bytes;
        self.entries -= 1;
        Ok(())
    }
}

/// The message that begins each entry of a tree.
#[derive(Serialize, Deserialize)]
enum Node {
    /// A regular file. Its `length` bytes follow, without frames.
    File { mode: u32, length: u64 },
    /// A directory. Its entries follow, each as `Some(name)` and a node, and then `None`.
    Directory { mode: u32 },
    /// A symbolic link.
    Link { target: OsString },
}

/// Writes the entry `name` of `dir` to `stream`, recursively.
///
/// Sockets, FIFOs and devices inside a directory are skipped. Fails if `name` itself is one of
/// those, if a file shrinks while it is read, or if directories nest too deeply.
pub fn send(dir: BorrowedFd<'_>, name: &OsStr, stream: &mut impl Write) -> io::Result<()> {
    send_entry(MAX_DEPTH, dir, name, stream)
}

/// Does the work of [`send`], for an entry below which `depth_left` more levels are allowed.
fn send_entry(
    depth_left: usize,
    dir: BorrowedFd<'_>,
    name: &OsStr,
    stream: &mut impl Write,
) -> io::Result<()> {
    // This fails if the entry is not a symlink. `openat` reports any other problem.
    if let Ok(target) = readlinkat(dir, name, []) {
        let target = OsString::from_vec(target.into_bytes());
        return write_message(stream, &Node::Link { target });
    }

    let file = File::from(openat(dir, name, OPEN_FLAGS, Mode::empty())?);
    let metadata = file.metadata()?;
    let mode = metadata.mode();
    if metadata.is_file() {
        let length = metadata.len();
        write_message(stream, &Node::File { mode, length })?;
        return copy_exactly(file, stream, length);
    }

    let entries = Dir::read_from(&file)?;
    write_message(stream, &Node::Directory { mode })?;
    for entry in entries {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let is_supported = matches!(
            entry.file_type(),
            FileType::RegularFile | FileType::Directory | FileType::Symlink | FileType::Unknown
        );
        if is_supported && is_file_name(name) {
            write_message(stream, &Some(name))?;
            send_entry(descend(depth_left)?, file.as_fd(), name, stream)?;
        }
    }
    write_message(stream, &None::<OsString>)
}

/// Reads a tree from `stream`, and creates it as `name` in `dir`, completely or not at all. Fails
/// if the tree is too large or too deep.
///
/// `owner` is the user id and the group id for every new entry. The tree is built under a temporary
/// name and then renamed. So a directory replaces an empty directory at `name`, and a file or a
/// symlink replaces a file or a symlink.
pub fn receive(
    stream: &mut impl Read,
    dir: BorrowedFd<'_>,
    name: &OsStr,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let temporary = temporary_name();
    let result = receive_in_place(stream, dir, &temporary, owner)
        .and_then(|()| Ok(renameat(dir, &temporary, dir, name)?));
    if result.is_err() {
        // The caller needs the first error.
        _ = remove(dir, &temporary);
    }
    result
}

/// Like [`receive`], but builds the tree as `name`, which must not exist. A failure leaves a part of
/// the tree there.
pub fn receive_in_place(
    stream: &mut impl Read,
    dir: BorrowedFd<'_>,
    name: &OsStr,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let mut quota = MAX_TREE;
    receive_entry(MAX_DEPTH, &mut quota, stream, dir, name, owner)
}

/// Returns a random name for a file or a tree that is not complete yet.
pub fn temporary_name() -> OsString {
    format!(".belljar-partial-{:016x}", RandomState::new().hash_one(0)).into()
}

/// Removes the entry `name` of `dir`, recursively, if it exists. Follows no symlink.
pub fn remove(dir: BorrowedFd<'_>, name: &OsStr) -> io::Result<()> {
    let path = Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name);
    match fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Reads one node from `stream` and creates it as `name` in `dir`, recursively.
fn receive_entry(
    depth_left: usize,
    quota: &mut Quota,
    stream: &mut impl Read,
    dir: BorrowedFd<'_>,
    name: &OsStr,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let node = frame::read(&mut *stream, MAX_GUEST_MESSAGE)?;
    quota.charge(&node)?;

    match node {
        Node::Link { target } => symlinkat(target, dir, name)?,
        Node::File { mode, length } => {
            let flags = OPEN_FLAGS | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
            let mode = Mode::from(mode & PERMISSION_MASK);
            let mut file = File::from(openat(dir, name, flags, mode)?);
            copy_exactly(stream, &mut file, length)?;
        }
        Node::Directory { mode } => {
            mkdirat(dir, name, Mode::from(mode & PERMISSION_MASK) | Mode::RWXU)?;
            let created = openat(dir, name, OPEN_FLAGS | OFlags::DIRECTORY, Mode::empty())?;
            while let Some(name) = frame::read::<Option<OsString>>(&mut *stream, MAX_GUEST_MESSAGE)?
            {
                if !is_file_name(&name) {
                    return Err(io::Error::other(format!("{name:?} is not a file name")));
                }
                let depth_left = descend(depth_left)?;
                receive_entry(depth_left, quota, stream, created.as_fd(), &name, owner)?;
            }
        }
    }

    if let Some((uid, gid)) = owner {
        let uid = Some(Uid::from_raw(uid));
        let gid = Some(Gid::from_raw(gid));
        chownat(dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

/// Returns whether `name` is a single path component, other than `.` and `..`.
fn is_file_name(name: &OsStr) -> bool {
    Path::new(name).file_name() == Some(name)
}

/// Returns the depth that is left inside a subdirectory. Fails if the nesting is too deep.
fn descend(depth_left: usize) -> io::Result<usize> {
    depth_left
        .checked_sub(1)
        .ok_or_else(|| io::Error::other(format!("directories nest more than {MAX_DEPTH} deep")))
}

fn write_message(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&frame::encode(message)?)
}

/// Copies `length` bytes. Fails if `source` ends before that.
fn copy_exactly(source: impl Read, sink: &mut impl Write, length: u64) -> io::Result<()> {
    if io::copy(&mut source.take(length), sink)? == length {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(test)]
#[path = "tree_test.rs"]
mod tests;

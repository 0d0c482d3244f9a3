//! A file or a directory tree as a stream, for copying between the host and a guest.
//!
//! Either end may lie in a share, where the guest can swap names meanwhile. So every step is one
//! name in an open directory, no link is followed, and the receiver only creates new names. Files,
//! directories and symbolic links are carried, with their permissions but no set-id bit.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{self as at, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use serde::{Deserialize, Serialize};

use crate::frame;

/// How deep directories may nest.
const DEEPEST: usize = 128;
/// The most that one tree may have, so that a sender who never ends cannot fill a disk unseen.
const MOST: Room = Room {
    bytes: 128 << 30,
    entries: 4_000_000,
};
const PERMISSIONS: u32 = 0o755;
const PLAIN: OFlags = OFlags::NOFOLLOW
    .union(OFlags::CLOEXEC)
    .union(OFlags::NONBLOCK);

/// What a receiver will still take.
struct Room {
    bytes: u64,
    entries: u64,
}

impl Room {
    fn take(&mut self, node: &Node) -> io::Result<()> {
        let bytes = match node {
            Node::File { length, .. } => *length,
            Node::Directory { .. } | Node::Link { .. } => 0,
        };
        let left = self
            .bytes
            .checked_sub(bytes)
            .zip(self.entries.checked_sub(1));
        (self.bytes, self.entries) = left.ok_or_else(|| {
            io::Error::other(format!(
                "it has more than {} GiB or {} entries. Copy it in parts",
                MOST.bytes >> 30,
                MOST.entries
            ))
        })?;
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
enum Node {
    /// Its contents follow.
    File {
        mode: u32,
        length: u64,
    },
    /// Its entries follow, each as `Some(name)` and a node, and then `None`.
    Directory {
        mode: u32,
    },
    Link {
        target: OsString,
    },
}

/// Writes `name` in `dir`. Sockets and devices inside a directory are left out.
pub fn send(dir: BorrowedFd<'_>, name: &OsStr, stream: &mut impl Write) -> io::Result<()> {
    send_within(DEEPEST, dir, name, stream)
}

fn send_within(
    depth: usize,
    dir: BorrowedFd<'_>,
    name: &OsStr,
    stream: &mut impl Write,
) -> io::Result<()> {
    if let Ok(target) = at::readlinkat(dir, name, []) {
        return put(
            stream,
            &Node::Link {
                target: OsString::from_vec(target.into_bytes()),
            },
        );
    }
    let file = File::from(at::openat(dir, name, PLAIN, Mode::empty())?);
    let (metadata, mode) = (file.metadata()?, at::fstat(&file)?.st_mode);
    if metadata.is_file() {
        put(
            stream,
            &Node::File {
                mode,
                length: metadata.len(),
            },
        )?;
        return copy_exactly(file, stream, metadata.len());
    }
    let entries = at::Dir::read_from(&file)?;
    put(stream, &Node::Directory { mode })?;
    for entry in entries {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let is_carried = matches!(
            entry.file_type(),
            FileType::RegularFile | FileType::Directory | FileType::Symlink | FileType::Unknown
        );
        if is_carried && is_name(name) {
            put(stream, &Some(name))?;
            send_within(deeper(depth)?, file.as_fd(), name, stream)?;
        }
    }
    put(stream, &None::<OsString>)
}

/// Receives `name` in `dir`, whole or not at all, and gives it to `owner`.
///
/// It may replace what a rename would: a file, a link, or an empty directory.
pub fn receive(
    stream: &mut impl Read,
    dir: BorrowedFd<'_>,
    name: &OsStr,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let unique = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), name);
    let staged = format!(".belljar-copy-{unique:x}");
    let mut room = MOST;
    let received = receive_within(DEEPEST, &mut room, stream, dir, staged.as_ref(), owner)
        .and_then(|()| Ok(at::renameat(dir, &staged, dir, name)?));
    if received.is_err() {
        // It may not have been created at all. Neither call follows a link.
        let path = format!("/proc/self/fd/{}/{staged}", dir.as_raw_fd());
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
    received
}

fn receive_within(
    depth: usize,
    room: &mut Room,
    stream: &mut impl Read,
    dir: BorrowedFd<'_>,
    name: &OsStr,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    let node = frame::read(&mut *stream, frame::MAX_GUEST_MESSAGE)?;
    room.take(&node)?;
    match node {
        Node::Link { target } => at::symlinkat(target, dir, name)?,
        Node::File { mode, length } => {
            let flags = PLAIN | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
            let mut file = File::from(at::openat(
                dir,
                name,
                flags,
                Mode::from(mode & PERMISSIONS),
            )?);
            copy_exactly(stream, &mut file, length)?;
        }
        Node::Directory { mode } => {
            at::mkdirat(dir, name, Mode::from(mode & PERMISSIONS) | Mode::RWXU)?;
            let inner = at::openat(dir, name, PLAIN | OFlags::DIRECTORY, Mode::empty())?;
            while let Some(name) =
                frame::read::<Option<OsString>>(&mut *stream, frame::MAX_GUEST_MESSAGE)?
            {
                if !is_name(&name) {
                    return Err(io::Error::other(format!("{name:?} is not a file name")));
                }
                receive_within(deeper(depth)?, room, stream, inner.as_fd(), &name, owner)?;
            }
        }
    }
    if let Some((uid, gid)) = owner {
        at::chownat(
            dir,
            name,
            Some(Uid::from_raw(uid)),
            Some(Gid::from_raw(gid)),
            AtFlags::SYMLINK_NOFOLLOW,
        )?;
    }
    Ok(())
}

fn is_name(name: &OsStr) -> bool {
    Path::new(name).file_name() == Some(name)
}

fn deeper(depth: usize) -> io::Result<usize> {
    depth
        .checked_sub(1)
        .ok_or_else(|| io::Error::other(format!("directories nest more than {DEEPEST} deep")))
}

fn put(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&frame::encode(message)?)
}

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

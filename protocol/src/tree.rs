//! A file or a directory tree as a stream, for copying between the host and a guest.
//!
//! The receiver only ever creates new names, each inside a directory that it has just made, so no
//! stream can make it follow a link or replace a file. Only files, directories and symbolic links
//! are carried, with their permissions but no set-id bit.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::frame;

/// How deep directories may nest.
const DEEPEST: usize = 256;
const PERMISSIONS: u32 = 0o755;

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

/// Writes what is at `path`. Sockets and devices inside a directory are left out.
pub fn send(path: &Path, stream: &mut impl Write) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    let mode = metadata.mode();
    if metadata.is_symlink() {
        return put(
            stream,
            &Node::Link {
                target: fs::read_link(path)?.into(),
            },
        );
    }
    if metadata.is_file() {
        let (file, length) = (File::open(path)?, metadata.len());
        put(stream, &Node::File { mode, length })?;
        return copy_exactly(file, stream, length);
    }
    let entries = fs::read_dir(path)?;
    put(stream, &Node::Directory { mode })?;
    for entry in entries {
        let entry = entry?;
        let kind = entry.file_type()?;
        if kind.is_file() || kind.is_dir() || kind.is_symlink() {
            put(stream, &Some(entry.file_name()))?;
            send(&entry.path(), stream)?;
        }
    }
    put(stream, &None::<OsString>)
}

/// Creates `path`, which must not exist, and calls `created` for it and all that is in it.
pub fn receive(
    stream: &mut impl Read,
    path: &Path,
    created: &impl Fn(&Path) -> io::Result<()>,
) -> io::Result<()> {
    receive_within(DEEPEST, stream, path, created)
}

fn receive_within(
    depth: usize,
    stream: &mut impl Read,
    path: &Path,
    created: &impl Fn(&Path) -> io::Result<()>,
) -> io::Result<()> {
    match frame::read(&mut *stream, frame::MAX_GUEST_MESSAGE)? {
        Node::Link { target } => symlink(target, path)?,
        Node::File { mode, length } => {
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(mode & PERMISSIONS)
                .open(path)?;
            copy_exactly(stream, &mut file, length)?;
        }
        Node::Directory { mode } => {
            let depth = depth.checked_sub(1).ok_or_else(|| {
                io::Error::other(format!("directories nest more than {DEEPEST} deep"))
            })?;
            fs::create_dir(path)?;
            while let Some(name) =
                frame::read::<Option<OsString>>(&mut *stream, frame::MAX_GUEST_MESSAGE)?
            {
                if Path::new(&name).file_name() != Some(&name) {
                    return Err(io::Error::other(format!("{name:?} is not a file name")));
                }
                receive_within(depth, stream, &path.join(name), created)?;
            }
            // Its owner can always remove it again.
            fs::set_permissions(path, Permissions::from_mode(mode & PERMISSIONS | 0o700))?;
        }
    }
    created(path)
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

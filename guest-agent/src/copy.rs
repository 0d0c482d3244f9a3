//! The guest's side of `belljar cp`.
//!
//! [`tree`] reads and writes plain bytes, and a stream to the host is framed. A pipe and a thread
//! convert between the two.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use belljar_protocol::{Id, Open, tree};
use tracing::warn;

use crate::host;
use crate::users::User;

/// The temporary paths of the copies that are being received.
static PARTIAL: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Sends the file or directory at `source` to the host, on the stream `stream`. A background thread
/// may still be sending the last bytes when this returns.
pub fn to_host(source: &Path, stream: Id) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    host::send_in_background(stream, reader)?;

    let mut writer = BufWriter::new(writer);
    let mut send = || {
        let (dir, name) = open_parent(source)?;
        tree::send(dir.as_fd(), name, &mut writer)?;
        writer.flush()
    };
    send().with_context(|| format!("cannot copy {} in the guest", source.display()))
}

/// Receives a file or directory from the host, and makes `user` its owner.
///
/// Creates `target`, or `target/name` if `target` is an existing directory.
pub fn from_host(target: &Path, name: &Path, user: &User, stream: Id) -> Result<()> {
    let target = if target.is_dir() {
        target.join(name)
    } else {
        target.to_owned()
    };
    let (reader, writer) = io::pipe()?;
    host::receive_in_background(stream, writer)?;

    let mut reader = BufReader::new(reader);
    let owner = Some((user.uid, user.gid));
    create_whole(&target, |temporary| {
        let (dir, name) = open_parent(temporary)?;
        tree::receive_in_place(&mut reader, dir.as_fd(), name, owner)
    })
}

/// Sends the content of the file at `source` to the host, on the stream `stream`.
pub fn content_to_host(source: &Path, stream: Id) -> Result<()> {
    let stream = host::open(&Open::Stream(stream))?;
    // Under `fs.protected_symlinks`, root cannot open a path through the user's link in `/tmp`.
    fs::canonicalize(source)
        .and_then(File::open)
        .and_then(|file| host::send(file, &stream))
        .with_context(|| format!("cannot read {} in the guest", source.display()))
}

/// Creates or replaces the file `target` with the content of the stream `stream`, and makes `user`
/// its owner. A file that is replaced passes on its permissions.
pub fn content_from_host(target: &Path, user: &User, stream: Id) -> Result<()> {
    let stream = host::open(&Open::Stream(stream))?;
    create_whole(target, |temporary| {
        let old = fs::metadata(target).ok();
        if old.as_ref().is_some_and(|old| old.is_dir()) {
            return Err(io::Error::other("it is a directory. Name a file in it"));
        }
        let file = File::create_new(temporary)?;
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        host::receive(&stream, &file)?;
        fchown(&file, Some(user.uid), Some(user.gid))
    })
}

/// Removes what has arrived of the copies that are still being received. Call it before the guest
/// ends.
pub fn remove_partial_copies() {
    lock_partial().drain(..).for_each(|path| remove(&path));
}

/// Has `create` build `target` under a temporary path beside it, and renames that. Nothing stays at
/// the temporary path, even if the guest is shut down meanwhile.
fn create_whole(target: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let temporary = target.with_file_name(tree::temporary_name());
    lock_partial().push(temporary.clone());
    let created = create(&temporary);

    let mut partial = lock_partial();
    let created = created.and_then(|()| {
        if !partial.contains(&temporary) {
            return Err(io::Error::other("the guest is shutting down"));
        }
        fs::rename(&temporary, target)
    });
    if created.is_err() {
        remove(&temporary);
    }
    partial.retain(|path| *path != temporary);
    created.with_context(|| format!("cannot create {} in the guest", target.display()))
}

fn remove(temporary: &Path) {
    if let Ok((dir, name)) = open_parent(temporary)
        && let Err(error) = tree::remove(dir.as_fd(), name)
    {
        warn!(%error, "cannot remove a partial copy");
    }
}

fn lock_partial() -> MutexGuard<'static, Vec<PathBuf>> {
    PARTIAL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens the directory that contains `path`, and returns it with the last component of `path`.
fn open_parent(path: &Path) -> io::Result<(File, &OsStr)> {
    let dir = path.parent().ok_or(io::ErrorKind::InvalidFilename)?;
    let name = path.file_name().ok_or(io::ErrorKind::InvalidFilename)?;
    Ok((File::open(dir)?, name))
}

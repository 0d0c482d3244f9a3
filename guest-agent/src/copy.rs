//! The guest's side of `belljar cp`.
//!
//! [`tree`] reads and writes plain bytes, and a stream to the host is framed. A pipe and a thread
//! convert between the two.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use belljar_protocol::{Id, tree};

use crate::host;
use crate::users::User;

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
    open_parent(&target)
        .and_then(|(dir, name)| tree::receive(&mut reader, dir.as_fd(), name, owner))
        .with_context(|| format!("cannot create {} in the guest", target.display()))
}

/// Opens the directory that contains `path`, and returns it with the last component of `path`.
fn open_parent(path: &Path) -> io::Result<(File, &OsStr)> {
    let dir = path.parent().ok_or(io::ErrorKind::InvalidFilename)?;
    let name = path.file_name().ok_or(io::ErrorKind::InvalidFilename)?;
    Ok((File::open(dir)?, name))
}

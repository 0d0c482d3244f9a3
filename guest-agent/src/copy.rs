//! The guest's side of `belljar cp`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use belljar_protocol::{Id, Open, tree};

use crate::host;
use crate::users::User;

/// Sends what is at `source`.
pub fn to_host(source: &Path, stream: Id) -> Result<()> {
    let stream = host::open(&Open::Stream(stream))?;
    let (reader, writer) = io::pipe()?;
    crate::spawn(move || drop(host::send(reader, &stream)))?;
    let mut writer = BufWriter::new(writer);
    let sent = split(source).and_then(|(dir, name)| tree::send(dir.as_fd(), name, &mut writer));
    sent.and_then(|()| writer.flush())
        .with_context(|| format!("cannot copy {} in the guest", source.display()))
}

/// Receives `target`, or `name` inside it if it is a directory.
pub fn from_host(target: &Path, name: &Path, user: &User, stream: Id) -> Result<()> {
    let target = if target.is_dir() {
        target.join(name)
    } else {
        target.to_owned()
    };
    let stream = host::open(&Open::Stream(stream))?;
    let (reader, writer) = io::pipe()?;
    crate::spawn(move || drop(host::receive(&stream, writer)))?;
    let (mut reader, owner) = (BufReader::new(reader), Some((user.uid, user.gid)));
    let received =
        split(&target).and_then(|(dir, name)| tree::receive(&mut reader, dir.as_fd(), name, owner));
    received.with_context(|| format!("cannot create {} in the guest", target.display()))
}

fn split(path: &Path) -> io::Result<(File, &OsStr)> {
    let (dir, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidFilename)?;
    Ok((File::open(dir)?, name))
}

//! The guest's side of `belljar cp`.

use std::fs;
use std::io::{BufReader, BufWriter, Write};
use std::os::unix::fs::lchown;
use std::path::Path;

use anyhow::{Context, Result};
use belljar_protocol::{Id, Open, tree};

use crate::host;
use crate::users::User;

/// Sends what is at `source`.
pub fn to_host(source: &Path, stream: Id) -> Result<()> {
    let stream = host::open(&Open::Stream(stream))?;
    let (reader, writer) = std::io::pipe()?;
    crate::spawn(move || drop(host::send(reader, &stream)))?;
    let mut writer = BufWriter::new(writer);
    tree::send(source, &mut writer)
        .and_then(|()| writer.flush())
        .with_context(|| format!("cannot copy {} in the guest", source.display()))
}

/// Receives `target`, or `name` inside it if it is a directory. It may replace a file.
pub fn from_host(target: &Path, name: &Path, user: &User, stream: Id) -> Result<()> {
    let target = if target.is_dir() {
        target.join(name)
    } else {
        target.to_owned()
    };
    let staged = target.with_file_name(format!(".belljar-copy-{}", stream.0));
    let stream = host::open(&Open::Stream(stream))?;
    let (reader, writer) = std::io::pipe()?;
    crate::spawn(move || drop(host::receive(&stream, writer)))?;
    let give_to_user = |path: &Path| lchown(path, Some(user.uid), Some(user.gid));
    let copied = tree::receive(&mut BufReader::new(reader), &staged, &give_to_user)
        .and_then(|()| fs::rename(&staged, &target));
    if copied.is_err() {
        // It may not have been created at all.
        let _ = fs::remove_file(&staged).or_else(|_| fs::remove_dir_all(&staged));
    }
    copied.with_context(|| format!("cannot create {} in the guest", target.display()))
}

//! Gives a user who is only a number a name and a home, which git, ssh and package managers need.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use tracing::warn;

use crate::mounts::is_outside_shares;
use crate::users::{GROUPS, PASSWD, User, read_table, rows};

/// Like [`User::find`], for a user who is to run programs. A user or a group that is only
/// a number gets a name, and such a user gets a writable home. A build step gets neither, so
/// that it behaves as in Docker and its layer has only its own changes.
pub fn log_in(spec: &str, is_build_step: bool) -> Result<User> {
    static EDITING: Mutex<()> = Mutex::new(());
    let _editing = EDITING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut user = User::find(spec)?;
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    if is_build_step || !spec.split(':').any(is_number) {
        return Ok(user);
    }
    let mut provide = || {
        add_row(GROUPS, user.gid, &format!("group{0}:x:{0}:", user.gid))?;
        if spec.split(':').next().is_some_and(is_number) {
            provide_name_and_home(&mut user)?;
        }
        io::Result::Ok(())
    };
    // A full disk must not keep the user from logging in to free some space.
    if let Err(error) = provide() {
        warn!(%error, "cannot give a numeric user a name and a home");
    }
    Ok(user)
}

fn provide_name_and_home(user: &mut User) -> io::Result<()> {
    if user.name.parse::<u32>().is_ok() {
        user.name = format!("user{}", user.uid);
    }
    if user.uid != 0 && !fs::metadata(&user.home).is_ok_and(|home| can_write(user, &home)) {
        let home = format!("/home/{}", user.name);
        check_outside_shares(Path::new(&home))?;
        fs::create_dir_all(&home)?;
        lchown(&home, Some(user.uid), Some(user.gid))?;
        user.home = home;
    }
    let User {
        name,
        uid,
        gid,
        home,
        ..
    } = &*user;
    // With `*` for a password, the account needs no entry in `/etc/shadow`.
    add_row(
        PASSWD,
        *uid,
        &format!("{name}:*:{uid}:{gid}::{home}:/bin/sh"),
    )
}

fn can_write(user: &User, dir: &Metadata) -> bool {
    let bit = if dir.uid() == user.uid {
        0o200
    } else if user.groups.contains(&dir.gid()) {
        0o020
    } else {
        0o002
    };
    dir.is_dir() && dir.mode() & bit != 0
}

/// Appends `row` to the table at `path`, unless that has a row for `id`.
fn add_row(path: &str, id: u32, row: &str) -> io::Result<()> {
    let table = read_table(path);
    if rows(&table).any(|row| row.get(2).is_some_and(|field| field.parse() == Ok(id))) {
        return Ok(());
    }
    check_outside_shares(Path::new(path))?;
    let is_line_open = !table.is_empty() && !table.ends_with('\n');
    let text = format!("{}{row}\n", if is_line_open { "\n" } else { "" });
    fs::create_dir_all("/etc")?;
    let mut file = File::options().append(true).create(true).open(path)?;
    file.write_all(text.as_bytes())
}

/// Fails if a write at `path` would reach the host.
fn check_outside_shares(path: &Path) -> io::Result<()> {
    let existing = path.ancestors().find(|it| it.symlink_metadata().is_ok());
    if existing.is_some_and(is_outside_shares) {
        Ok(())
    } else {
        Err(io::Error::other(format!("{path:?} is in a share")))
    }
}

//! Puts the user's git configuration, which the host has written into [`DIR`], where git looks.

pub mod signer;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use belljar_protocol::git::{
    DIR, GLOBAL_ATTRIBUTES, GLOBAL_CONFIG, GLOBAL_IGNORE, SIGNERS, SYSTEM_CONFIG,
};
use tracing::debug;

use crate::users::User;
use crate::{desktop, files, mounts};

const IMAGE_CONFIG: &str = "/etc/gitconfig";

/// Installs the host's files, if it has sent any. `env` is the environment of `user`'s processes.
/// Writes nothing into a share.
pub fn install(user: &User, env: &[(OsString, OsString)]) -> Result<()> {
    let from = Path::new(DIR);
    let Ok(mut system) = fs::read(from.join(SYSTEM_CONFIG)) else {
        return Ok(());
    };
    for (_, name) in SIGNERS {
        symlink(desktop::PUBLIC_BINARY, from.join(name)).context("link a signing program")?;
    }

    if let Err(error) = install_global(&global_dir(user, env), user) {
        debug!(%error, "the user's git configuration becomes part of the system's");
        let mut text = format!(
            "[core]\n\texcludesFile = {DIR}/{GLOBAL_IGNORE}\n\tattributesFile = {DIR}/{GLOBAL_ATTRIBUTES}\n"
        )
        .into_bytes();
        text.append(&mut system);
        text.extend(include(GLOBAL_CONFIG).bytes());
        system = text;
        files::replace(from.join(SYSTEM_CONFIG), &system)?;
    }

    let config = files::read_optional(IMAGE_CONFIG).unwrap_or_default();
    let line = include(SYSTEM_CONFIG);
    let is_included = String::from_utf8_lossy(&config).contains(&line);
    if system.is_empty() || is_included || !is_private_to_guest(Path::new(IMAGE_CONFIG)) {
        return Ok(());
    }
    files::replace(IMAGE_CONFIG, [&config, line.as_bytes()].concat())
}

/// Returns the lines that include the file `name` in [`DIR`].
fn include(name: &str) -> String {
    format!("\n[include]\n\tpath = {DIR}/{name}\n")
}

/// Returns the directory of the per-user files that git reads before `~/.gitconfig`.
fn global_dir(user: &User, env: &[(OsString, OsString)]) -> PathBuf {
    let variable = |wanted: &str| {
        let (_, value) = env.iter().rfind(|(name, _)| name == wanted)?;
        Some(PathBuf::from(value)).filter(|path| path.is_absolute())
    };
    let home = variable("HOME").unwrap_or_else(|| user.home.clone().into());
    let config = variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config"));
    config.join("git")
}

/// Returns whether a write to `path`, which need not exist, stays out of the shares.
fn is_private_to_guest(path: &Path) -> bool {
    let existing = path.ancestors().find(|path| path.exists());
    existing.is_some_and(mounts::is_outside_shares)
}

/// Copies the per-user files into `dir`. Fails if that is in a share.
///
/// A kept disk has the files of its last start, and a record of what they were. Lines that the
/// guest or the image has added stay, and a file that the guest has edited is left as it is.
fn install_global(dir: &Path, user: &User) -> Result<()> {
    for name in [GLOBAL_CONFIG, GLOBAL_IGNORE, GLOBAL_ATTRIBUTES] {
        let path = dir.join(name);
        let record = dir.join(format!(".{name}.from-host"));
        let new = fs::read(Path::new(DIR).join(name)).unwrap_or_default();
        let old = fs::read(&record).unwrap_or_default();
        if new == old {
            continue;
        }
        anyhow::ensure!(is_private_to_guest(&path), "{dir:?} is in a share");
        let current = fs::read(&path).unwrap_or_else(|_| old.clone());
        let Some(added) = current.strip_prefix(old.as_slice()) else {
            debug!(name, "keeping a git file that the guest has edited");
            continue;
        };

        let missing: Vec<&Path> = dir.ancestors().take_while(|it| !it.exists()).collect();
        files::replace(&path, [&new, added].concat())?;
        files::replace(&record, &new)?;
        for created in missing.into_iter().chain([&*path, &*record]) {
            chown(created, Some(user.uid), Some(user.gid))?;
        }
    }
    Ok(())
}

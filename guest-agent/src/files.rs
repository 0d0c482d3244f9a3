//! Files that the agent writes into the root.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use belljar_protocol::GuestFile;

use crate::users::User;
use crate::{mounts, net};

/// Makes `path` a new file, even where the image has a symbolic link of that name.
pub fn replace(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => fs::write(path, contents),
        }
    };
    write().with_context(|| format!("write {}", path.display()))
}

/// Names the guest, and points its resolver at the agent.
pub fn name_host(hostname: &str) -> Result<()> {
    rustix::system::sethostname(hostname.as_bytes()).context("set the host name")?;
    replace("/etc/hostname", format!("{hostname}\n"))?;
    replace(
        "/etc/hosts",
        format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {hostname}\n"),
    )?;
    replace("/etc/resolv.conf", format!("nameserver {}\n", net::AGENT))
}

/// Writes one of the host's files.
pub fn place(file: &GuestFile, user: &User) -> Result<()> {
    let in_home = file.path.strip_prefix("~/");
    let path = in_home.map_or_else(
        || file.path.clone().into(),
        |rest| Path::new(&user.home).join(rest),
    );
    let missing: Vec<&Path> = path
        .ancestors()
        .skip(1)
        .take_while(|directory| !directory.exists())
        .collect();
    let nearest = path.ancestors().nth(missing.len() + 1).unwrap_or(&path);
    ensure!(
        mounts::is_guests_own(nearest),
        "{} would be written into a share. Choose another path",
        file.path
    );
    replace(&path, &file.contents)?;
    let runnable = if file.contents.starts_with(b"#!") {
        0o755
    } else {
        0o644
    };
    let visible = if in_home.is_some() { 0o700 } else { 0o777 };
    fs::set_permissions(&path, fs::Permissions::from_mode(runnable & visible))?;
    if in_home.is_some() {
        for created in missing.into_iter().chain([path.as_path()]) {
            chown(created, Some(user.uid), Some(user.gid))?;
        }
    }
    Ok(())
}

/// Lets `C.UTF-8` stand in for the user's locales where the image has no others.
///
/// Programs would otherwise warn at every start, and fall back to ASCII.
pub fn stand_in_for_locales(env: &[(OsString, OsString)]) {
    let locales = Path::new("/usr/lib/locale");
    if locales.join("locale-archive").exists() || !locales.join("C.utf8").exists() {
        return;
    }
    for (name, value) in env {
        let names_locale = name == "LANG" || name.as_encoded_bytes().starts_with(b"LC_");
        if names_locale
            && value.as_encoded_bytes().contains(&b'_')
            && !value.as_encoded_bytes().contains(&b'/')
        {
            // It may exist already, and without it the user only sees that warning.
            let _ = symlink("C.utf8", locales.join(value));
        }
    }
}

/// Tells git to ignore owners and inode numbers, which differ between the host and the guest.
///
/// Otherwise each side would hash the whole tree again after the other had refreshed the index.
pub fn configure_git() -> Result<()> {
    const PATH: &str = "/etc/gitconfig";
    const SETTINGS: &str = "[core]\n\tcheckStat = minimal\n";
    let config = fs::read_to_string(PATH).unwrap_or_default();
    if config.contains(SETTINGS) {
        Ok(())
    } else {
        replace(PATH, format!("{SETTINGS}{config}"))
    }
}

//! Configuration files that the guest agent writes into the guest's root file system.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use belljar_protocol::GuestFile;
use tracing::warn;

use crate::users::User;
use crate::{mounts, net};

/// Deletes any file or symlink at `path`, and writes a new file there with the default mode and
/// owner. Creates the missing parent directories.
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

/// Reads a file that the image may lack. Returns `None` if it is missing or cannot be read.
pub fn read_optional(path: &str) -> Option<Vec<u8>> {
    fs::read(path)
        .inspect_err(|error: &io::Error| {
            if error.kind() != ErrorKind::NotFound {
                warn!(%error, path, "ignoring a file that cannot be read");
            }
        })
        .ok()
}

/// The file that maps host names to addresses.
pub const HOSTS: &str = "/etc/hosts";

/// Returns the line of [`HOSTS`] for the guest's own name.
pub fn own_hosts_line(hostname: &str) -> String {
    format!("127.0.1.1 {hostname}\n")
}

/// Returns `text` without the lines that are among `lines`. Each of those ends with a newline.
pub fn without_lines(text: &[u8], lines: &[&str]) -> Vec<u8> {
    let is_kept = |line: &&[u8]| !lines.iter().any(|other| other.as_bytes() == *line);
    let kept = text.split_inclusive(|byte| *byte == b'\n').filter(is_kept);
    kept.flatten().copied().collect()
}

/// Sets the guest's host name, overwrites `/etc/hostname` and `/etc/resolv.conf`, and puts the
/// loopback's names before the other entries of [`HOSTS`]. The name server is the guest agent's own.
pub fn configure_hostname_and_dns(hostname: &str) -> Result<()> {
    rustix::system::sethostname(hostname.as_bytes()).context("set the host name")?;
    replace("/etc/hostname", format!("{hostname}\n"))?;
    let loopback = [
        "127.0.0.1 localhost\n",
        "::1 localhost ip6-localhost\n",
        &own_hosts_line(hostname),
    ];
    let others = without_lines(&read_optional(HOSTS).unwrap_or_default(), &loopback);
    replace(HOSTS, [loopback.concat().into_bytes(), others].concat())?;
    replace(
        "/etc/resolv.conf",
        format!("nameserver {}\n", net::GUEST_ADDRESS),
    )
}

/// Gives the guest a random machine id, unless the image or an earlier start has given it one. See
/// machine-id(5).
pub fn write_machine_id() -> Result<()> {
    const PATH: &str = "/etc/machine-id";
    const DIGITS: usize = 32;
    if read_optional(PATH).is_some_and(|id| id.trim_ascii().len() == DIGITS) {
        return Ok(());
    }
    let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid").context("draw a machine id")?;
    replace(PATH, uuid.replace('-', ""))
}

/// Writes a file that the host sent, in place of any existing one, and creates its directories. A
/// file that begins with `#!` is made executable. Under `~/`, `user` owns the file and the new
/// directories, and nobody else can read the file.
///
/// Fails if the path is inside a share (a mounted directory of the host), where the write would
/// reach the host.
pub fn write_guest_file(file: &GuestFile, user: &User) -> Result<()> {
    let (path, is_private) = match file.path.strip_prefix("~/") {
        Some(relative) => (Path::new(&user.home).join(relative), true),
        None => (PathBuf::from(&file.path), false),
    };
    let missing_directories: Vec<&Path> = path
        .ancestors()
        .skip(1)
        .take_while(|directory| !directory.exists())
        .collect();
    let existing_ancestor = path.ancestors().nth(missing_directories.len() + 1);
    ensure!(
        mounts::is_outside_shares(existing_ancestor.unwrap_or(&path)),
        "{} would be written into a share. Choose another path",
        file.path
    );

    replace(&path, &file.contents)?;
    let is_script = file.contents.starts_with(b"#!");
    let mut mode = if is_script { 0o755 } else { 0o644 };
    if is_private {
        mode &= 0o700;
    }
    fs::set_permissions(&path, fs::Permissions::from_mode(mode))?;

    if is_private {
        for created in missing_directories.into_iter().chain([path.as_path()]) {
            chown(created, Some(user.uid), Some(user.gid))?;
        }
    }
    Ok(())
}

/// Writes a file under `~/` as [`write_guest_file`] does, unless something is at its path. The guest
/// can do without the file, so a failure is only logged, as when the home is a share.
pub fn write_default_file(file: &GuestFile, user: &User) {
    let path = Path::new(&user.home).join(file.path.trim_start_matches("~/"));
    if path.symlink_metadata().is_err()
        && let Err(error) = write_guest_file(file, user)
    {
        warn!(%error, "cannot write a default file");
    }
}

/// Makes each locale that `env` names an alias of `C.UTF-8`, if the image has no other locales.
///
/// Programs would otherwise print a warning at every start, and fall back to ASCII.
pub fn alias_missing_locales(env: &[(OsString, OsString)]) {
    let locales = Path::new("/usr/lib/locale");
    if locales.join("locale-archive").exists() || !locales.join("C.utf8").exists() {
        return;
    }
    for (name, value) in env {
        let is_locale_variable = name == "LANG" || name.as_encoded_bytes().starts_with(b"LC_");
        let bytes = value.as_encoded_bytes();
        let is_locale_name = bytes.contains(&b'_') && !bytes.contains(&b'/');
        if !is_locale_variable || !is_locale_name {
            continue;
        }
        if let Err(error) = symlink("C.utf8", locales.join(value))
            && error.kind() != ErrorKind::AlreadyExists
        {
            warn!(%error, variable = ?name, "cannot create a locale alias");
        }
    }
}

/// Adds a setting to `/etc/gitconfig` that tells git to ignore owners and inode numbers, which
/// differ between the host and the guest.
///
/// Otherwise git on each side would hash the whole working tree again after git on the other side
/// had refreshed the index.
pub fn configure_git() -> Result<()> {
    const PATH: &str = "/etc/gitconfig";
    const SETTINGS: &str = "[core]\n\tcheckStat = minimal\n";
    let config = read_optional(PATH).unwrap_or_default();
    if String::from_utf8_lossy(&config).contains(SETTINGS) {
        Ok(())
    } else {
        replace(PATH, [SETTINGS.as_bytes(), &config].concat())
    }
}

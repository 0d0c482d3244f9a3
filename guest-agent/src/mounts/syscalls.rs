//! Wrappers around `mount(2)` that log each failure with its source, target, type and errno.

use std::ffi::CStr;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount_bind, mount_move, mount_remount};
use tracing::error;

/// The flags for a file system that needs neither set-id programs nor device files.
pub const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Creates the directory `target`, and mounts a file system of type `fs_type` on it.
pub fn mount(
    source: impl AsRef<Path>,
    target: &str,
    fs_type: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    let source = source.as_ref();
    let log = |error: &io::Error| log_failure(source, target.as_ref(), fs_type, error);
    fs::create_dir_all(target)
        .inspect_err(log)
        .with_context(|| format!("create {target}"))?;
    rustix::mount::mount(source, target, fs_type, flags, options)
        .map_err(io::Error::from)
        .inspect_err(log)
        .with_context(|| format!("mount {fs_type} on {target}"))
}

/// Bind-mounts `source` on `target`, which must exist.
pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    mount_bind(source, target)
        .map_err(io::Error::from)
        .inspect_err(|error| log_failure(source, target, "bind", error))
}

/// Moves the mount at `source` to `target`.
pub fn move_mount(source: &str, target: &str) -> io::Result<()> {
    mount_move(source, target)
        .map_err(io::Error::from)
        .inspect_err(|error| log_failure(source.as_ref(), target.as_ref(), "move", error))
}

/// Makes the bind mount at `target` read-only.
pub fn remount_read_only(target: &Path) -> io::Result<()> {
    let flags = MountFlags::BIND | MountFlags::RDONLY | NOSUID_NODEV;
    mount_remount(target, flags, "")
        .map_err(io::Error::from)
        .inspect_err(|error| log_failure(target, target, "remount", error))
}

/// Logs a failed mount. `fs_type` is a file system type, or an operation such as `bind`.
pub fn log_failure(source: &Path, target: &Path, fs_type: &str, error: &io::Error) {
    let errno = error.raw_os_error();
    error!(?source, ?target, fs_type, errno, %error, "cannot mount");
}

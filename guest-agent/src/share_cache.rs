//! Updates the guest kernel's caches after the host has changed files in a share (a directory of the
//! host that is mounted in the guest).
//!
//! virtio-fs gives the host no way to invalidate the guest's cache. So the host sends the changed
//! paths, and the guest agent makes system calls that have that side effect.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fspick};

/// Refreshes the cache for `path`, which is relative to `dir`. Triggers no inotify watcher.
pub fn refresh(dir: &OwnedFd, path: &Path) {
    refresh_attributes(dir, path, AtFlags::SYMLINK_NOFOLLOW);
    refresh_directory_entry_at(dir, path);
}

/// Refetches the attributes of the inode that is cached for `path`. A process may still have that
/// inode open, even if the host has since moved or replaced the file.
fn refresh_attributes(dir: impl AsFd, path: &Path, flags: AtFlags) {
    let flags = flags | AtFlags::STATX_FORCE_SYNC;
    // Only the side effect matters, and the file may be gone.
    _ = statx(dir, path, flags, StatxFlags::BASIC_STATS);
}

/// Makes the kernel look `path` up on the host again. Creates nothing.
///
/// FUSE never trusts its cache for a name that is about to be created, so this attempts a hard link
/// at `path` that is certain to fail.
fn refresh_directory_entry(path: &Path) {
    refresh_directory_entry_at(CWD, path);
}

/// Like [`refresh_directory_entry`], for a path that is relative to `dir`.
pub fn refresh_directory_entry_at(dir: impl AsFd, path: &Path) {
    // The link always fails, because it would cross file systems.
    _ = rustix::fs::linkat(CWD, "/proc/version", dir, path, AtFlags::empty());
}

/// Drops the cached directory entries that are not in use, in the file system whose root is `root`.
pub fn drop_unused_entries(root: &OwnedFd) -> rustix::io::Result<()> {
    // Reconfiguring a file system has that effect, even with no change.
    let flags = FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC;
    fspick(root, "", flags).and_then(fsconfig_reconfigure)
}

/// Drops the unused cached directory entries of the file system whose root is `root`. Entries in
/// use cannot be dropped, so this also refreshes every file that any process has open or mapped.
/// Triggers no inotify watcher.
pub fn invalidate_all(root: &OwnedFd) -> Result<()> {
    drop_unused_entries(root).context("invalidate the cached directory entries")?;

    for process in fs::read_dir("/proc")?.flatten() {
        refresh_files_in_use(&process.path());
    }
    Ok(())
}

/// Refreshes every file that a process has open or mapped. `process` is a directory in `/proc`.
///
/// Errors are skipped: not every entry of `/proc` is a process, and a process may exit at any time.
fn refresh_files_in_use(process: &Path) {
    for directory in ["fd", "map_files"] {
        let Ok(links) = fs::read_dir(process.join(directory)) else {
            continue;
        };
        for link in links.flatten() {
            if let Ok(path) = fs::read_link(link.path())
                && let Ok(relative) = path.strip_prefix("/")
            {
                refresh_attributes(CWD, &link.path(), AtFlags::empty());
                refresh_directory_entry(&process.join("root").join(relative));
            }
        }
    }
}

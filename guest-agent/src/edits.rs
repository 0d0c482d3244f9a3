//! Brings the kernel's caches and watchers up to date with the host's edits to the shares.

use std::ffi::OsString;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use belljar_protocol::TOUCH_MTIME;
use rustix::fs::{AtFlags, CWD, StatxFlags, Timespec, Timestamps, UTIME_OMIT, statx};
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fspick};

/// Looks each path up again, and fires its watchers by setting a time that the file server swallows.
pub fn touch(paths: &[OsString]) {
    let (tv_sec, tv_nsec) = TOUCH_MTIME;
    let times = Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: Timespec { tv_sec, tv_nsec },
    };
    for path in paths {
        ask_again(path.as_ref(), AtFlags::SYMLINK_NOFOLLOW);
        look_up_again(path.as_ref());
        // It may be gone.
        let _ = rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW);
    }
}

/// Renews the attributes of the file that the kernel has there, which may be open and have moved.
fn ask_again(path: &Path, flags: AtFlags) {
    let _ = statx(
        CWD,
        path,
        flags | AtFlags::STATX_FORCE_SYNC,
        StatxFlags::BASIC_STATS,
    );
}

/// FUSE never trusts its cache for a name that is about to be created. This link then always fails,
/// since it would cross file systems.
fn look_up_again(path: &Path) {
    let _ = fs::hard_link("/proc/version", path);
}

/// Forgets every name in the file system whose `root` this is.
pub fn forget_names(root: &OwnedFd) -> Result<()> {
    // Reconfiguring a file system, even with no change, drops the names that are not in use.
    fspick(
        root,
        "",
        FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC,
    )
    .and_then(fsconfig_reconfigure)
    .context("drop the cached names")?;
    for process in fs::read_dir("/proc")?.flatten().map(|entry| entry.path()) {
        let in_use = ["fd", "map_files"].map(|name| fs::read_dir(process.join(name)));
        for link in in_use.into_iter().flatten().flatten().flatten() {
            if let Ok(path) = fs::read_link(link.path())
                && let Ok(inner) = path.strip_prefix("/")
            {
                ask_again(&link.path(), AtFlags::empty());
                look_up_again(&process.join("root").join(inner));
            }
        }
    }
    Ok(())
}

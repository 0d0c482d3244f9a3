//! The namespaces around Firecracker.
//!
//! Firecracker connects to Unix sockets by path, so seccomp must allow `connect`, and Landlock
//! restricts that call only on the newest kernels. So Firecracker gets a private root directory, in
//! which no other program's socket has a path.

#![expect(unsafe_code, reason = "leaves the host's namespaces")]

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, fstat};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind_recursive, mount_change,
    unmount,
};
use rustix::process::{getegid, geteuid, pivot_root};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tracing::{debug, warn};

use super::{KVM, LIBRARY_CACHE, SYSTEM_LIBRARIES};
use crate::error::{Context, Error};

/// Where the new root is mounted while it is built. Any directory that always exists would work.
const STAGING_DIR: &str = "/dev";
/// The working directory in the new root. It is empty.
const SOCKET_DIR: &str = "sockets";

/// Which root directory a process has.
#[derive(Default)]
pub enum Root {
    /// The host's root.
    #[default]
    Host,
    /// The host's root, because creating a namespace failed with this error.
    Unavailable(io::Error),
    /// A private root, which disappears when the process exits.
    Private,
}

impl Root {
    /// Moves this process to a root with only the files that Firecracker needs, and to a network
    /// namespace with no interface. If the host allows no namespaces, the process keeps the host's
    /// root. The process must have one thread.
    pub fn for_firecracker(program: &Path) -> Result<Self, Error> {
        debug!("creating the jail's mount and network namespaces");
        if let Err(error) = unshare_namespaces() {
            warn!(%error, "cannot create namespaces, so Firecracker keeps the host's root");
            return Ok(Self::Unavailable(error));
        }

        // Firecracker opens its other files through the descriptors that it inherits.
        let files = [KVM, LIBRARY_CACHE, "/dev/null", "/proc/self/fd"];
        let paths = SYSTEM_LIBRARIES.iter().chain(&files).map(Path::new);
        change_root(paths.chain([program])).context("create Firecracker's root directory")?;
        Ok(Self::Private)
    }
}

/// Moves this process to new mount and network namespaces, and to a new user namespace if that is
/// required. Makes every mount private, so that later mounts do not reach the host.
fn unshare_namespaces() -> io::Result<()> {
    let namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWNET;
    // SAFETY: without `FILES`, this process's descriptors stay as they are.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    let user = geteuid().as_raw();
    let group = getegid().as_raw();
    // Root needs no user namespace, and some hosts have none.
    if let Err(error) = unshare(namespaces) {
        debug!(%error, "cannot create namespaces directly, retrying in a user namespace");
        unshare(namespaces | UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    Ok(mount_change("/", private)?)
}

/// Changes to a new root on a tmpfs, which has a bind mount of each of `paths` that exists on the
/// host. Detaches the old root, and makes [`SOCKET_DIR`] the working directory.
fn change_root<'a>(paths: impl Iterator<Item = &'a Path>) -> io::Result<()> {
    // The paths are opened first, because the new root will hide those under `STAGING_DIR`.
    let mut sources = Vec::new();
    for path in paths {
        match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => {}
            opened => sources.push((path, opened?)),
        }
    }

    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let options = c"size=64k,nr_inodes=256,mode=700";
    mount("firecracker", STAGING_DIR, "tmpfs", flags, options)?;
    std::env::set_current_dir(STAGING_DIR)?;
    fs::create_dir(SOCKET_DIR)?;
    for (path, source) in sources {
        debug!(?path, "mounting into the jail's root");
        bind_mount(&source, path.strip_prefix("/").unwrap_or(path))?;
    }

    debug!("changing to the jail's root");
    // This mounts the old root on top of the new one, where it can then be unmounted.
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir(Path::new("/").join(SOCKET_DIR))
}

/// Mounts `source` at `target`, and creates `target` if it is missing.
fn bind_mount(source: &OwnedFd, target: &Path) -> io::Result<()> {
    if FileType::from_raw_mode(fstat(source)?.st_mode).is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        // The target already exists if the program is inside a library directory.
        fs::create_dir_all(target.parent().unwrap_or(target))?;
        File::create_new(target)?;
    }
    let source = format!("/proc/self/fd/{}", source.as_raw_fd());
    Ok(mount_bind_recursive(source, target)?)
}

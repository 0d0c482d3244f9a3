//! The namespaces round Firecracker. It connects to Unix sockets by path, so seccomp cannot refuse
//! that call, and Landlock covers it only on the newest kernels. In a root of its own, no other
//! socket has a path.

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

use super::{KVM, LIBRARY_CACHE, SYSTEM_LIBRARIES};
use crate::error::{Context, Error};

/// Where the new root is put together. Any directory would do that is sure to exist.
const WORKSHOP: &str = "/dev";
/// The working directory in the new root. It is empty.
const SOCKETS: &str = "sockets";

/// The root directory that a process has.
#[derive(Default)]
pub enum Root {
    /// The host's.
    #[default]
    Host,
    /// The host's, which refused it a namespace with this error.
    Refused(io::Error),
    /// One that no other process has, and that goes when this one does.
    Own,
}

impl Root {
    /// Moves this process, which must have one thread, to a root with what Firecracker needs, and
    /// to a network with no interface. Where the host allows no namespace, it stays as it is.
    pub fn for_firecracker(program: &Path) -> Result<Self, Error> {
        if let Err(error) = leave_namespaces() {
            return Ok(Self::Refused(error));
        }
        // Firecracker opens its other files through the descriptors that it inherits.
        let files = [KVM, LIBRARY_CACHE, "/dev/null", "/proc/self/fd"];
        let paths = SYSTEM_LIBRARIES.iter().chain(&files).map(Path::new);
        change_root(paths.chain([program])).context("give Firecracker a root of its own")?;
        Ok(Self::Own)
    }
}

fn leave_namespaces() -> io::Result<()> {
    let namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWNET;
    // SAFETY: without `FILES`, this process's descriptors stay as they are.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // Root needs no user namespace, and some hosts have none.
    if unshare(namespaces).is_err() {
        unshare(namespaces | UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    Ok(mount_change("/", private)?)
}

/// Makes a new root that has those of `paths` that exist.
fn change_root<'a>(paths: impl Iterator<Item = &'a Path>) -> io::Result<()> {
    let mut sources = Vec::new();
    for path in paths {
        match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => {}
            opened => sources.push((path, opened?)),
        }
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let options = c"size=64k,nr_inodes=256,mode=700";
    mount("firecracker", WORKSHOP, "tmpfs", flags, options)?;
    std::env::set_current_dir(WORKSHOP)?;
    fs::create_dir(SOCKETS)?;
    for (path, source) in sources {
        bind(&source, path.strip_prefix("/").unwrap_or(path))?;
    }
    // This puts the old root on top of the new one, from where it can be taken off.
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir(Path::new("/").join(SOCKETS))
}

fn bind(source: &OwnedFd, target: &Path) -> io::Result<()> {
    if FileType::from_raw_mode(fstat(source)?.st_mode).is_dir() {
        fs::create_dir_all(target)?;
    // A program among the system's libraries is there already.
    } else if !target.exists() {
        fs::create_dir_all(target.parent().unwrap_or(target))?;
        File::create_new(target)?;
    }
    let source = format!("/proc/self/fd/{}", source.as_raw_fd());
    Ok(mount_bind_recursive(source, target)?)
}

//! Replays the host's changes to shared files, so that the guest's file watchers get their events.
//! `belljar_protocol::replay` describes how.
//!
//! Paths are resolved in the detached root of the shares, which has no other file system beneath
//! it. So no call here can reach a file that the server does not answer for.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use belljar_protocol::replay::{ChangeKind, HostChange, OUTSIDE, Role};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, Timespec, Timestamps, UTIME_NOW,
    UTIME_OMIT, mkdirat, mknodat, openat, openat2, renameat, statat, statx, unlinkat, utimensat,
};
use rustix::io::{Errno, Result};
use rustix::process::Gid;
use tracing::{debug, warn};

use crate::share_cache::{refresh, refresh_directory_entry_at};

/// Replaying this many changes costs about as much as finding out whether any program watches.
const MAX_UNCHECKED_CHANGES: usize = 32;
/// The time that a program gets to start watching a new directory, before the events in it follow.
const NEW_DIRECTORY_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSES: usize = 10;
/// A call fails if another thread has just looked the name up, and so has cached the truth.
const ATTEMPTS: usize = 3;

/// Brings the cache up to date with `changes`, and raises their events. `root` is the root of the
/// shares. The calling thread must end afterwards, because its group changes.
pub fn replay(root: &OwnedFd, changes: &[HostChange]) {
    if (changes.len() > MAX_UNCHECKED_CHANGES && !has_watchers()) || !server_knows_roles(root) {
        let mut paths: Vec<_> = changes.iter().flat_map(paths_of).collect();
        paths.dedup();
        return paths.into_iter().for_each(|path| refresh(root, path));
    }

    let mut new_dirs = Vec::new();
    let mut pauses = 0;
    for change in changes {
        let path = Path::new(&change.path);
        if pauses < MAX_PAUSES && path.parent().is_some_and(|dir| new_dirs.contains(&dir)) {
            std::thread::sleep(NEW_DIRECTORY_PAUSE);
            pauses += 1;
            new_dirs.clear();
        }
        if change.is_dir && matches!(change.kind, ChangeKind::Created | ChangeKind::MovedIn) {
            new_dirs.push(path);
        }

        if let Err(error) = replay_one(root, path, change.is_dir, &change.kind) {
            // The server keeps some names from a replay, such as that of a running program.
            debug!(%error, "cannot replay a change, so it counts as a modification");
            for path in paths_of(change) {
                // If this fails too, the guest has nothing at that path, and so nothing cached.
                _ = replay_one(root, path, change.is_dir, &ChangeKind::Modified);
            }
        }
    }
}

fn paths_of(change: &HostChange) -> impl Iterator<Item = &Path> {
    let from = match &change.kind {
        ChangeKind::RenamedFrom(from) => Some(from),
        _ => None,
    };
    from.into_iter().chain([&change.path]).map(Path::new)
}

/// Returns whether any process has an inotify or fanotify descriptor.
fn has_watchers() -> bool {
    // Not every entry of `/proc` is a process, and a process may exit at any time.
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    entries(Path::new("/proc"))
        .flat_map(|process| entries(&process.path().join("fd")))
        .filter_map(|link| fs::read_link(link.path()).ok())
        .any(|target| {
            target == Path::new("anon_inode:inotify")
                || target == Path::new("anon_inode:[fanotify]")
        })
}

/// Returns whether the server is told this thread's group. Otherwise a replay would be real.
fn server_knows_roles(root: &OwnedFd) -> bool {
    let found = assume(Role::Touch { is_dir: false })
        .and_then(|()| statat(root, OUTSIDE, AtFlags::SYMLINK_NOFOLLOW));
    found
        .inspect_err(|error| warn!(%error, "cannot replay the host's changes"))
        .is_ok()
}

fn assume(role: Role) -> Result<()> {
    rustix::thread::set_thread_gid(Gid::from_raw(role.group()))
}

fn replay_one(root: &OwnedFd, path: &Path, is_dir: bool, kind: &ChangeKind) -> Result<()> {
    let at = Name::open(root, path)?;
    let outside = || Name::open(root, Path::new(OUTSIDE));
    match kind {
        ChangeKind::Created => change_names(Role::Create, &[&at], || {
            if is_dir {
                mkdirat(&at.dir, at.name, Mode::empty())
            } else {
                mknodat(&at.dir, at.name, FileType::RegularFile, Mode::empty(), 0)
            }
        }),
        ChangeKind::Deleted => {
            let mut flags = AtFlags::empty();
            flags.set(AtFlags::REMOVEDIR, is_dir);
            change_names(Role::Remove { is_dir }, &[&at], || {
                unlinkat(&at.dir, at.name, flags)
            })
        }
        ChangeKind::RenamedFrom(from) => Name::open(root, from.as_ref())?.rename(&at, is_dir),
        ChangeKind::MovedIn => outside()?.rename(&at, is_dir),
        ChangeKind::MovedOut => at.rename(&outside()?, is_dir),
        // Setting only the modification time raises `IN_MODIFY`, and both times `IN_ATTRIB`.
        ChangeKind::Modified => at.touch(is_dir, UTIME_OMIT),
        ChangeKind::AttributesChanged => at.touch(is_dir, UTIME_NOW),
        ChangeKind::Closed => at.open_and_close(),
        ChangeKind::Outdated => at.refresh(is_dir).map(drop),
    }
}

/// Makes `call` in `role`. If that fails, drops `names` from the cache and tries again.
fn change_names(role: Role, names: &[&Name<'_>], call: impl Fn() -> Result<()>) -> Result<()> {
    for _ in 1..ATTEMPTS {
        assume(role)?;
        if call().is_ok() {
            return Ok(());
        }
        names.iter().try_for_each(|name| name.forget())?;
    }
    assume(role)?;
    call()
}

/// A name in an open directory, which the host may have moved or deleted since.
struct Name<'a> {
    dir: OwnedFd,
    name: &'a OsStr,
}

impl<'a> Name<'a> {
    fn open(root: &OwnedFd, path: &'a Path) -> Result<Self> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        let dir = Path::new(".").join(path.parent().ok_or(Errno::INVAL)?);
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        assume(Role::Touch { is_dir: true })?;
        let dir = openat2(root, dir, flags, Mode::empty(), resolve)?;
        Ok(Self { dir, name })
    }

    /// Drops the name from the cache.
    fn forget(&self) -> Result<()> {
        assume(Role::Create)?;
        refresh_directory_entry_at(&self.dir, self.name.as_ref());
        Ok(())
    }

    /// Looks the name up again, and fetches its attributes. Returns its mode.
    fn refresh(&self, is_dir: bool) -> Result<u32> {
        assume(Role::Touch { is_dir })?;
        refresh_directory_entry_at(&self.dir, self.name.as_ref());
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
        let attributes = statx(&self.dir, self.name, flags, StatxFlags::BASIC_STATS)?;
        Ok(attributes.stx_mode.into())
    }

    fn rename(&self, to: &Self, is_dir: bool) -> Result<()> {
        change_names(Role::Remove { is_dir }, &[self, to], || {
            renameat(&self.dir, self.name, &to.dir, to.name)
        })
    }

    /// Sets the modification time, and the access time unless `access` is `UTIME_OMIT`.
    fn touch(&self, is_dir: bool, access: i64) -> Result<()> {
        self.refresh(is_dir)?;
        let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
        let times = Timestamps {
            last_access: time(access),
            last_modification: time(UTIME_NOW),
        };
        utimensat(&self.dir, self.name, &times, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn open_and_close(&self) -> Result<()> {
        let mode = self.refresh(false)?;
        if !FileType::from_raw_mode(mode).is_file() {
            return Ok(());
        }
        // A program cannot be started while it is open for writing, so open a stand-in.
        if mode & 0o111 != 0 {
            self.forget()?;
            assume(Role::Remove { is_dir: false })?;
        }
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        openat(&self.dir, self.name, flags, Mode::empty()).map(drop)
    }
}

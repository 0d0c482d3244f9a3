//! The inotify watches on the shared directories, each with its directory's path. A *view* is one
//! shared directory with its rules.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::FsWord;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tracing::{debug, warn};

use crate::common::disk::fail;
use crate::common::git::path_from_bytes;
use crate::common::messages::Target;
use crate::common::view::View;

/// The kernel's limit on watches is shared by all of the user's programs. So a sandbox takes half
/// of it, or this many if that is more.
const MIN_WATCH_LIMIT: usize = 32_768;

/// The `f_type` of the file systems that only this kernel changes: ext2 to ext4, XFS, Btrfs, tmpfs,
/// overlayfs, F2FS, ZFS and bcachefs. On a network file system, inotify misses the changes that
/// other computers make.
const LOCAL_FILE_SYSTEMS: [FsWord; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x794c_7630,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
];

/// A watched directory, and its last known path.
#[derive(Clone)]
pub(super) struct WatchedDir {
    pub(super) view: usize,
    pub(super) path: PathBuf,
    ino: u64,
    /// Set once the directory has left `path`, until it is found again.
    pub(super) departure: Option<Departure>,
}

/// The first half of a rename of a directory, or of one of its parents.
#[derive(Clone, Copy)]
pub(super) struct Departure {
    /// The number that inotify gives both halves.
    cookie: u32,
    /// The number of components in the renamed directory's old path.
    depth: usize,
}

impl WatchedDir {
    /// Returns whether this directory is at `path` now. Returns false if `path` cannot be examined.
    pub(super) fn is_at(&self, views: &[View], path: &Path) -> bool {
        let meta = views
            .get(self.view)
            .and_then(|view| view.host.stat(path).ok()?);
        meta.is_some_and(|meta| meta.ino() == self.ino)
    }
}

/// An event as the kernel reports it.
pub(super) struct RawEvent {
    pub(super) watch: i32,
    pub(super) flags: ReadFlags,
    pub(super) cookie: u32,
    pub(super) name: Option<PathBuf>,
}

pub(super) struct Watches {
    /// `None` if the user has no inotify instance left. The guest's watchers then see no host
    /// edits.
    pub(super) inotify: Option<OwnedFd>,
    /// The watched directories, by watch descriptor.
    pub(super) dirs: HashMap<i32, WatchedDir>,
    limit: usize,
}

impl Watches {
    pub(super) fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        if let Err(error) = &inotify {
            warn!(%error, "cannot start inotify, so the guest's watchers will miss host edits");
        }
        let users_limit = fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok();
        let users_limit: Option<usize> = users_limit.and_then(|text| text.trim().parse().ok());
        Self {
            inotify: inotify.ok(),
            dirs: HashMap::new(),
            limit: MIN_WATCH_LIMIT.max(users_limit.unwrap_or(0) / 2),
        }
    }

    /// Starts watching `dir`, or updates the path of its existing watch. Returns the watch and the
    /// open directory. Fails if a limit on watches is reached, or if the directory is already
    /// watched under another path that is still valid.
    pub(super) fn add(
        &mut self,
        views: &[View],
        view: usize,
        dir: &Path,
    ) -> io::Result<(i32, File)> {
        let inotify = self.inotify.as_ref().ok_or(Errno::MFILE)?;
        let host = &views.get(view).ok_or(Errno::INVAL)?.host;
        let events = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ONLYDIR
            | WatchFlags::EXCL_UNLINK;
        let (open, name) = host.open_proc_path(dir)?;
        let watch = inotify::add_watch(inotify, name, events)?;

        match self.dirs.get(&watch).cloned() {
            None if self.dirs.len() >= self.limit => {
                inotify::remove_watch(inotify, watch)?;
                return fail(Errno::NOSPC);
            }
            None => {
                let watched = WatchedDir {
                    view,
                    path: dir.into(),
                    ino: open.metadata()?.ino(),
                    departure: None,
                };
                self.dirs.insert(watch, watched);
            }
            Some(known) if known.view != view => return fail(Errno::EXIST),
            Some(known) if known.path == dir && known.departure.is_none() => {}
            // A watch records one path, but a bind mount can give a directory two.
            Some(known) if known.path != dir && known.is_at(views, &known.path) => {
                return fail(Errno::EXIST);
            }
            Some(known) => self.update_moved_paths(views, &known, dir),
        }
        Ok((watch, open))
    }

    /// Updates the paths of a moved directory and of the watched directories beneath it. Each is
    /// checked at its new path first, because another directory may have taken the old path.
    fn update_moved_paths(&mut self, views: &[View], moved: &WatchedDir, to: &Path) {
        for dir in self.dirs.values_mut().filter(|dir| dir.view == moved.view) {
            if let Ok(relative) = dir.path.strip_prefix(&moved.path) {
                let path: PathBuf = to.iter().chain(relative).collect();
                if dir.is_at(views, &path) {
                    dir.path = path;
                    dir.departure = None;
                }
            }
        }
    }

    /// Watches `dir`. Succeeds only if it has the expected inode, and is on a file system where
    /// inotify sees every change.
    pub(super) fn confirm(&mut self, views: &[View], dir: &Target) -> io::Result<()> {
        let (_, open) = self.add(views, dir.view, &dir.path)?;
        let fs_type = rustix::fs::fstatfs(&open)?.f_type;
        if open.metadata()?.ino() == dir.ino && LOCAL_FILE_SYSTEMS.contains(&fs_type) {
            Ok(())
        } else {
            fail(Errno::NOTSUP)
        }
    }

    /// Records that the directory at `path` has been moved away, by the rename `cookie`.
    pub(super) fn depart(&mut self, view: usize, path: &Path, cookie: u32) {
        let depth = path.iter().count();
        for dir in self.dirs.values_mut() {
            if dir.view == view && dir.departure.is_none() && dir.path.starts_with(path) {
                dir.departure = Some(Departure { cookie, depth });
            }
        }
    }

    /// Records that the rename `cookie` has moved its directory to `path`.
    pub(super) fn arrive(&mut self, view: usize, path: &Path, cookie: u32) {
        for dir in self.dirs.values_mut().filter(|dir| dir.view == view) {
            if let Some(departure) = dir.departure.take_if(|it| it.cookie == cookie) {
                let relative = dir.path.iter().skip(departure.depth);
                dir.path = path.iter().chain(relative).collect();
            }
        }
    }

    /// Reads the events that have arrived, but stops at about `limit`.
    pub(super) fn read(&self, limit: usize) -> Vec<RawEvent> {
        let mut events = Vec::new();
        let Some(inotify) = &self.inotify else {
            return events;
        };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        // Every event in the buffer must be consumed, or it is lost.
        while events.len() < limit || !reader.is_buffer_empty() {
            match reader.next() {
                Ok(event) => events.push(RawEvent {
                    watch: event.wd(),
                    flags: event.events(),
                    cookie: event.cookie(),
                    name: event
                        .file_name()
                        .map(|name| path_from_bytes(name.to_bytes()).into()),
                }),
                Err(Errno::AGAIN) => break,
                Err(error) => {
                    debug!(%error, "cannot read inotify events");
                    break;
                }
            }
        }
        events
    }
}

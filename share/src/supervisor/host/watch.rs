//! Watches the directories that the guest has looked up, and reports the host's edits in them. A
//! *view* is one shared directory with its rules, and a *share* is the part of a view that the
//! guest mounts.
//!
//! inotify also reports the writes that the server makes for the guest, and programs in the guest
//! have already had events for those. So the file server sends a *write notice*, with a path's hash
//! and the time, for each path that it changes. The watcher drops the matching events.
//!
//! A write through a mapping raises no event, so the watcher also reports a file when a writer
//! closes and unmaps it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use belljar_policy::paths::{Disposition, Kind};
use rustix::fs::FsWord;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tracing::{debug, trace, warn};

use super::wal::{WalClaims, WalListener};
use crate::common::config::ShareConfig;
use crate::common::disk::{fail, is_errno, kind_of, parent};
use crate::common::git::path_from_bytes;
use crate::common::messages::{Target, WalClaim, WriteNotice, now_nanos, path_key};
use crate::common::view::View;

/// The delay before events are reported. It groups the several events of an editor's save, and lets
/// write notices arrive.
const DEBOUNCE_TIME: Duration = Duration::from_millis(40);
/// The kernel's limit on inotify watches is shared by all of the user's programs, so use only a
/// part.
const MAX_WATCHES: usize = 32_768;
/// With this many changed paths, the report is sent without waiting for the delay.
const MAX_PENDING: usize = 16_384;
/// Old write notices are dropped once there are more than this.
const MAX_NOTICES: usize = 65_536;
/// A removed file has no ctime to compare with a write notice. So the removal counts as the guest's
/// own if the path has a notice that is at most this old.
const NOTICE_LIFETIME_NANOS: i64 = 2_000_000_000;
/// For how long after a write notice the guest is likely to write the same file again.
const BURST_NANOS: i64 = 100_000_000;
/// A write through a mapping sets the file's ctime, unless the page is already dirty. Linux cleans
/// a page well within this time.
const DIRTY_PAGE_NANOS: i64 = 60_000_000_000;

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

/// A report of the paths that the host has changed.
#[derive(Debug, Default)]
pub struct HostEdits {
    /// The paths, as the guest sees them. The guest must look each one up again, and then set its
    /// modification time to [`TOUCH_MTIME`](crate::TOUCH_MTIME).
    pub paths: Vec<PathBuf>,
    /// Whether other paths may have changed too. If so, the guest must drop every name that it has
    /// cached.
    pub is_partial: bool,
}

pub(super) type Listener = Box<dyn Fn(HostEdits) + Send + Sync>;

/// A watched directory, and its last known path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct WatchedDir {
    view: usize,
    path: PathBuf,
    ino: u64,
}

impl WatchedDir {
    /// Returns whether this directory is at `path` now. Returns false if `path` cannot be examined.
    fn is_at(&self, views: &[View], path: &Path) -> bool {
        let meta = views
            .get(self.view)
            .and_then(|view| view.host.stat(path).ok()?);
        meta.is_some_and(|meta| meta.ino() == self.ino)
    }
}

/// What has happened at a path since the last report.
#[derive(Clone, Copy, Default)]
struct Events {
    /// Whether there was any event but a writer's close.
    is_changed: bool,
    /// Whether a directory was moved to or from the path.
    is_moved_dir: bool,
}

/// Collects inotify events, and reports them to the listener in batches.
pub(super) struct Watcher {
    /// Each share, with its mount point in the guest.
    shares: Vec<(ShareConfig, PathBuf)>,
    listener: Arc<OnceLock<Listener>>,
    /// `None` if the user has no inotify instance left. The guest's watchers then see no host
    /// edits.
    inotify: Option<OwnedFd>,
    /// The watched directories, by watch descriptor.
    watched: HashMap<i32, WatchedDir>,
    notice_pipe: File,
    /// The time of the latest write notice for each [`path_key`].
    notices: HashMap<u64, i64>,
    /// The directory and path of each unreported event.
    pending: BTreeMap<(WatchedDir, PathBuf), Events>,
    /// Whether the kernel has dropped events since the last report.
    overflowed: bool,
    /// When the next report is due.
    due: Option<Instant>,
    started_nanos: i64,
    wal_claims: WalClaims,
}

impl Watcher {
    pub(super) fn new(
        shares: Vec<(ShareConfig, PathBuf)>,
        notice_pipe: File,
        listener: Arc<OnceLock<Listener>>,
    ) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        if let Err(error) = &inotify {
            warn!(%error, "cannot start inotify, so the guest's watchers will miss host edits");
        }
        Self {
            shares,
            listener,
            inotify: inotify.ok(),
            watched: HashMap::new(),
            notice_pipe,
            notices: HashMap::new(),
            pending: BTreeMap::new(),
            overflowed: false,
            due: None,
            started_nanos: now_nanos(),
            wal_claims: WalClaims::default(),
        }
    }

    pub(super) fn wal_listener(&self) -> Arc<OnceLock<WalListener>> {
        self.wal_claims.listener()
    }

    /// Records a step in the guest's use of the SQLite database at `path`.
    pub(super) fn record_wal_claim(&mut self, view: usize, path: &Path, claim: WalClaim) {
        let guest_path = self.guest_paths(view, path).next();
        if let Some(guest_path) = guest_path {
            self.wal_claims
                .record(path_key(view, path), guest_path, claim);
        }
    }

    /// Returns the descriptor that becomes readable when [`read_events`](Self::read_events) has
    /// work to do.
    pub(super) fn inotify_fd(&self) -> Option<&OwnedFd> {
        self.inotify.as_ref()
    }

    /// Returns the time until the next report is due, or `None` if nothing is waiting.
    pub(super) fn time_until_report(&self) -> Option<Duration> {
        let due = self.due?;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Starts watching `dir`, or updates the path of its existing watch. Returns the open
    /// directory. Fails if a limit on watches is reached, or if the directory is already watched
    /// under another path that is still valid.
    pub(super) fn add_watch(
        &mut self,
        views: &[View],
        view: usize,
        dir: PathBuf,
    ) -> io::Result<File> {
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
        let (open, name) = host.open_proc_path(&dir)?;
        let watch = inotify::add_watch(inotify, name, events)?;

        let is_full = self.watched.len() >= MAX_WATCHES;
        match self.watched.get(&watch).cloned() {
            None if is_full => {
                inotify::remove_watch(inotify, watch)?;
                return fail(Errno::NOSPC);
            }
            None => {
                let ino = open.metadata()?.ino();
                self.watched.insert(
                    watch,
                    WatchedDir {
                        view,
                        path: dir,
                        ino,
                    },
                );
            }
            Some(known) if known.view == view && known.path == dir => {}
            // A watch records one path, but a bind mount can give a directory two.
            Some(known) if known.view != view || known.is_at(views, &known.path) => {
                return fail(Errno::EXIST);
            }
            Some(known) => self.update_moved_paths(views, &known, &dir),
        }
        Ok(open)
    }

    /// Updates the paths of a moved directory and of the watched directories beneath it. Each is
    /// checked at its new path first, because another directory may have taken the old path.
    fn update_moved_paths(&mut self, views: &[View], moved: &WatchedDir, to: &Path) {
        for dir in self
            .watched
            .values_mut()
            .filter(|dir| dir.view == moved.view)
        {
            if let Ok(relative) = dir.path.strip_prefix(&moved.path) {
                let path: PathBuf = to.iter().chain(relative).collect();
                if dir.is_at(views, &path) {
                    dir.path = path;
                }
            }
        }
    }

    /// Watches `dir`. Succeeds only if it has the expected inode, and is on a file system where
    /// inotify sees every change.
    pub(super) fn confirm_watch(&mut self, views: &[View], dir: &Target) -> io::Result<()> {
        let open = self.add_watch(views, dir.view, dir.path.clone())?;
        let fs_type = rustix::fs::fstatfs(&open)?.f_type;
        if open.metadata()?.ino() == dir.ino && LOCAL_FILE_SYSTEMS.contains(&fs_type) {
            Ok(())
        } else {
            fail(Errno::NOTSUP)
        }
    }

    /// Reads one buffer of inotify events into `pending`, and schedules a report. Also reads the
    /// write notices. If the kernel has dropped events, marks every watched directory as changed.
    pub(super) fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        // Every event in the buffer must be consumed, or it is lost.
        loop {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => break,
                Err(error) => {
                    debug!(%error, "cannot read inotify events");
                    break;
                }
            };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                warn!("the inotify queue overflowed, so the guest must drop its cached names");
                self.overflowed = true;
                for dir in self.watched.values() {
                    self.pending
                        .entry((dir.clone(), dir.path.clone()))
                        .or_default()
                        .is_changed = true;
                }
            } else if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            } else if let (Some(dir), Some(name)) =
                (self.watched.get(&event.wd()), event.file_name())
            {
                let path = dir.path.join(path_from_bytes(name.to_bytes()));
                let moves = ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO;
                let is_close = event.events().contains(ReadFlags::CLOSE_WRITE);
                if is_close {
                    self.wal_claims.record_close(path_key(dir.view, &path));
                }
                let events = self.pending.entry((dir.clone(), path)).or_default();
                events.is_changed |= !is_close;
                events.is_moved_dir |=
                    event.events().contains(ReadFlags::ISDIR) && event.events().intersects(moves);
            }
            // Stop after one buffer, so that a busy directory cannot keep broker calls waiting.
            if reader.is_buffer_empty() {
                break;
            }
        }
        self.due
            .get_or_insert_with(|| Instant::now() + DEBOUNCE_TIME);
        self.read_notices();
    }

    /// Reads the write notices that have arrived, without waiting. If too many are stored, first
    /// drops the old ones, or all of them if that is not enough.
    fn read_notices(&mut self) {
        let mut records = [[[0; 8]; 2]; 4096];
        let buffer = records.as_flattened_mut().as_flattened_mut();
        let bytes = match self.notice_pipe.read(buffer) {
            Ok(bytes) => bytes,
            Err(error) if is_errno(&error, Errno::AGAIN) => 0,
            Err(error) => {
                debug!(%error, "cannot read write notices");
                0
            }
        };
        let count = bytes / size_of::<WriteNotice>();
        if self.notices.len() > MAX_NOTICES {
            let oldest = now_nanos().saturating_sub(NOTICE_LIFETIME_NANOS);
            self.notices.retain(|_, time| *time > oldest);
            if self.notices.len() > MAX_NOTICES / 2 {
                self.notices.clear();
            }
        }

        for [key, time] in records.into_iter().take(count) {
            self.notices
                .insert(u64::from_ne_bytes(key), i64::from_ne_bytes(time));
        }
    }

    /// Sends the pending changes to the listener, if the delay has passed or too many are waiting.
    /// Leaves out hidden paths and the guest's own writes, and postpones a path that the guest may
    /// still be writing. If no listener is registered, the changes are dropped.
    pub(super) fn report_if_due(&mut self, views: &[View]) {
        if self.time_until_report() != Some(Duration::ZERO) && self.pending.len() < MAX_PENDING {
            return;
        }
        self.due = None;
        self.read_notices();
        self.wal_claims.report_closes();

        let mut changed = BTreeSet::new();
        let mut is_partial = std::mem::take(&mut self.overflowed);
        for ((dir, path), events) in std::mem::take(&mut self.pending) {
            let index = dir.view;
            let Some(view) = views.get(index) else {
                continue;
            };
            let meta = match view.host.stat(&path) {
                Ok(meta) => meta,
                Err(error) => {
                    debug!(%error, ?path, "cannot examine a path that the host changed");
                    is_partial = true;
                    continue;
                }
            };

            // A writer that closes a file with such an old ctime has written nothing.
            let is_recent =
                |meta: &Metadata| ctime_nanos(meta) > self.started_nanos - DIRTY_PAGE_NANOS;
            if !events.is_changed && !meta.as_ref().is_some_and(is_recent) {
                continue;
            }

            // The guest must not learn a hidden name. A removed entry may have been of either kind.
            let is_hidden = |kind_if_removed| {
                let kind = meta.as_ref().map_or(kind_if_removed, kind_of);
                view.disposition(&path, kind) == Disposition::Hide
            };
            if is_hidden(Kind::File) || self.is_guest_write(index, &path, meta.as_ref()) {
                continue;
            }

            // The guest may be in the middle of another write, whose notice has not been sent yet.
            // Check this path again in the next report.
            let notice_time = self.notices.get(&path_key(index, &path));
            if notice_time
                .is_some_and(|&time| (0..BURST_NANOS).contains(&now_nanos().saturating_sub(time)))
            {
                self.pending.insert((dir, path), events);
                self.due = Some(Instant::now() + DEBOUNCE_TIME);
                continue;
            }

            // The contents of a moved directory and a file's other hard links change without an
            // event.
            is_partial |=
                events.is_moved_dir || meta.as_ref().is_some_and(|m| !m.is_dir() && m.nlink() > 1);

            // The guest may have cached this name, as a file or before its directory moved. The
            // name may be hidden now, so make the report partial instead of naming it.
            if is_hidden(Kind::Directory) || !dir.is_at(views, &dir.path) {
                is_partial = true;
                continue;
            }
            changed.extend(self.guest_paths(index, &path));
            if meta.is_none() {
                changed.extend(self.guest_paths(index, parent(&path)));
            }
        }

        if let Some(listener) = self.listener.get()
            && (is_partial || !changed.is_empty())
        {
            trace!(paths = changed.len(), is_partial, "reporting host edits");
            let paths = changed.into_iter().collect();
            listener(HostEdits { paths, is_partial });
        }
    }

    /// Returns each path at which the guest sees `path`: one for each share that contains it.
    fn guest_paths(&self, view: usize, path: &Path) -> impl Iterator<Item = PathBuf> {
        let shares = self
            .shares
            .iter()
            .filter(move |(s, _)| s.view == Some(view));
        shares.filter_map(move |(share, target)| {
            let relative = path.strip_prefix(&share.prefix).ok()?;
            Some(target.iter().chain(relative).collect())
        })
    }

    /// Returns whether the guest itself made the last change at `path`. `meta` is the entry there
    /// now, if any.
    fn is_guest_write(&self, view: usize, path: &Path, meta: Option<&Metadata>) -> bool {
        let changed = meta.map_or(
            now_nanos().saturating_sub(NOTICE_LIFETIME_NANOS),
            ctime_nanos,
        );
        self.notices
            .get(&path_key(view, path))
            .is_some_and(|&time| time >= changed)
    }
}

fn ctime_nanos(meta: &Metadata) -> i64 {
    let seconds = meta.ctime().saturating_mul(1_000_000_000);
    seconds.saturating_add(meta.ctime_nsec())
}

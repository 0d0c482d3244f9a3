//! Notices the host's own edits, in the directories that the guest has looked at.
//!
//! inotify also reports what the server writes for the guest, whose watchers have fired already.
//! So the server sends an echo of each path that it changes, and those events are dropped.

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

use crate::common::config::ShareConfig;
use crate::common::disk::{fail, kind_of, parent};
use crate::common::git::path_of;
use crate::common::messages::{Target, WriteNotice, now_nanos, path_key};
use crate::common::view::View;

/// An editor's save is several events. This gathers them, and lets the echoes arrive.
const SETTLE_TIME: Duration = Duration::from_millis(40);
/// Watches come out of an allowance that all of the user's programs share.
const MAX_WATCHES: usize = 32_768;
const MAX_PENDING: usize = 16_384;
const MAX_ECHOES: usize = 65_536;
/// How long a removal by the guest explains an event.
const ECHO_NANOS: i64 = 2_000_000_000;
/// How soon after one of the guest's writes to a file another may well follow.
const BURST_NANOS: i64 = 100_000_000;

/// File systems that only this kernel changes, by their `f_type`: ext2 to ext4, XFS, Btrfs, tmpfs,
/// overlayfs, F2FS, ZFS and bcachefs. Nothing reports another machine's change to a network's.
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

/// What the host has changed.
#[derive(Debug, Default)]
pub struct Edits {
    /// The guest's paths. It is to look each up again, and then to set its modification time to
    /// [`TOUCH_MTIME`](crate::TOUCH_MTIME).
    pub paths: Vec<PathBuf>,
    /// Whether more may have changed, so that the guest must forget every name that it has cached.
    pub is_partial: bool,
}

pub(super) type Listener = Box<dyn Fn(Edits) + Send + Sync>;

/// A directory, and where it was last known to be.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Watched {
    view: usize,
    path: PathBuf,
    ino: u64,
}

impl Watched {
    fn is_at(&self, views: &[View], path: &Path) -> bool {
        let meta = views
            .get(self.view)
            .and_then(|view| view.host.stat(path).ok()?);
        meta.is_some_and(|meta| meta.ino() == self.ino)
    }
}

pub(super) struct Watcher {
    /// Each share, with its path in the guest.
    places: Vec<(ShareConfig, PathBuf)>,
    listener: Arc<OnceLock<Listener>>,
    /// None if the user has no inotify instance left. Then the guest's watchers see no host edits.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, Watched>,
    echo_pipe: File,
    echoes: HashMap<u64, i64>,
    /// Each path that had an event, after its directory, and whether a directory moved to or from it.
    pending: BTreeMap<(Watched, PathBuf), bool>,
    overflowed: bool,
    due: Option<Instant>,
}

impl Watcher {
    pub(super) fn new(
        places: Vec<(ShareConfig, PathBuf)>,
        echo_pipe: File,
        listener: Arc<OnceLock<Listener>>,
    ) -> Self {
        Self {
            places,
            listener,
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            watched: HashMap::new(),
            echo_pipe,
            echoes: HashMap::new(),
            pending: BTreeMap::new(),
            overflowed: false,
            due: None,
        }
    }

    /// Becomes readable when there is something to [`collect`](Self::collect).
    pub(super) fn events(&self) -> Option<&OwnedFd> {
        self.inotify.as_ref()
    }

    /// How long it is until a report is due.
    pub(super) fn patience(&self) -> Option<Duration> {
        let due = self.due?;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Reports the changes in a directory under this path from now on, and returns it, open.
    pub(super) fn add(&mut self, views: &[View], view: usize, dir: PathBuf) -> io::Result<File> {
        let inotify = self.inotify.as_ref().ok_or(Errno::MFILE)?;
        let host = &views.get(view).ok_or(Errno::INVAL)?.host;
        let events = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ONLYDIR
            | WatchFlags::EXCL_UNLINK;
        let (open, name) = host.pin(&dir)?;
        let watch = inotify::add_watch(inotify, name, events)?;
        let is_full = self.watched.len() >= MAX_WATCHES;
        match self.watched.get(&watch).cloned() {
            None if is_full => {
                inotify::remove_watch(inotify, watch)?;
                return fail(Errno::NOSPC);
            }
            None => {
                let (path, ino) = (dir, open.metadata()?.ino());
                self.watched.insert(watch, Watched { view, path, ino });
            }
            Some(known) if known.view == view && known.path == dir => {}
            // One watch has one path, and a mount can give a directory two.
            Some(known) if known.view != view || known.is_at(views, &known.path) => {
                return fail(Errno::EXIST);
            }
            Some(known) => self.follow_move(views, &known, &dir),
        }
        Ok(open)
    }

    /// Another directory may have taken the old path, so each is looked for at its new one.
    fn follow_move(&mut self, views: &[View], moved: &Watched, to: &Path) {
        for dir in self
            .watched
            .values_mut()
            .filter(|dir| dir.view == moved.view)
        {
            if let Ok(inner) = dir.path.strip_prefix(&moved.path) {
                let path: PathBuf = to.iter().chain(inner).collect();
                if dir.is_at(views, &path) {
                    dir.path = path;
                }
            }
        }
    }

    /// Succeeds if this very directory is watched, and no change to it can pass inotify by.
    pub(super) fn vouch(&mut self, views: &[View], dir: Target) -> io::Result<()> {
        let open = self.add(views, dir.view, dir.path)?;
        let kind = rustix::fs::fstatfs(&open)?.f_type;
        match open.metadata()?.ino() == dir.ino && LOCAL_FILE_SYSTEMS.contains(&kind) {
            true => Ok(()),
            false => fail(Errno::NOTSUP),
        }
    }

    pub(super) fn collect(&mut self) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        // Whatever has been read into the buffer must be taken from it, or it is lost.
        while let Ok(event) = reader.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.overflowed = true;
                for dir in self.watched.values() {
                    self.pending
                        .entry((dir.clone(), dir.path.clone()))
                        .or_default();
                }
            } else if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            } else if let (Some(dir), Some(name)) =
                (self.watched.get(&event.wd()), event.file_name())
            {
                let path = dir.path.join(path_of(name.to_bytes()));
                let moves = ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO;
                *self.pending.entry((dir.clone(), path)).or_default() |=
                    event.events().contains(ReadFlags::ISDIR) && event.events().intersects(moves);
            }
            // One buffer at a time, so that a busy directory cannot keep the broker waiting.
            if reader.is_buffer_empty() {
                break;
            }
        }
        self.due.get_or_insert_with(|| Instant::now() + SETTLE_TIME);
        self.read_echoes();
    }

    fn read_echoes(&mut self) {
        let mut records = [[[0; 8]; 2]; 4096];
        let buffer = records.as_flattened_mut().as_flattened_mut();
        let count = self.echo_pipe.read(buffer).unwrap_or(0) / size_of::<WriteNotice>();
        if self.echoes.len() > MAX_ECHOES {
            let oldest = now_nanos().saturating_sub(ECHO_NANOS);
            self.echoes.retain(|_, time| *time > oldest);
            if self.echoes.len() > MAX_ECHOES / 2 {
                self.echoes.clear();
            }
        }
        let records = records.into_iter().take(count);
        self.echoes
            .extend(records.map(|[key, time]| (u64::from_ne_bytes(key), i64::from_ne_bytes(time))));
    }

    pub(super) fn report_if_due(&mut self, views: &[View]) {
        if self.patience() != Some(Duration::ZERO) && self.pending.len() < MAX_PENDING {
            return;
        }
        self.due = None;
        self.read_echoes();
        let (mut touched, mut is_partial) = (BTreeSet::new(), std::mem::take(&mut self.overflowed));
        for ((dir, path), is_moved_dir) in std::mem::take(&mut self.pending) {
            let index = dir.view;
            let Some(view) = views.get(index) else {
                continue;
            };
            let Ok(meta) = view.host.stat(&path) else {
                is_partial = true;
                continue;
            };
            // The guest must not even learn a hidden name. One that is gone may have been either kind.
            let kinds = meta
                .as_ref()
                .map_or([Kind::Directory, Kind::File], |meta| [kind_of(meta); 2]);
            let [as_dir, as_file] =
                kinds.map(|kind| view.disposition(&path, kind) == Disposition::Hide);
            if as_file || self.is_echo(index, &path, meta.as_ref()) {
                continue;
            }
            // The echo of a write that is under way has not been sent yet, so this can wait for it.
            let echoed = self.echoes.get(&path_key(index, &path));
            if echoed
                .is_some_and(|&time| (0..BURST_NANOS).contains(&now_nanos().saturating_sub(time)))
            {
                self.pending.insert((dir, path), is_moved_dir);
                self.due = Some(Instant::now() + SETTLE_TIME);
                continue;
            }
            // What is in a moved directory, and a file's other links, have changed without an event.
            is_partial |=
                is_moved_dir || meta.as_ref().is_some_and(|m| !m.is_dir() && m.nlink() > 1);
            // The guest may have known it, as a file or before its directory moved, but may not now.
            if as_dir || !dir.is_at(views, &dir.path) {
                is_partial = true;
                continue;
            }
            touched.extend(self.in_guest(index, &path));
            if meta.is_none() {
                touched.extend(self.in_guest(index, parent(&path)));
            }
        }
        if let Some(listener) = self
            .listener
            .get()
            .filter(|_| is_partial || !touched.is_empty())
        {
            let paths = touched.into_iter().collect();
            listener(Edits { paths, is_partial });
        }
    }

    fn in_guest(&self, view: usize, path: &Path) -> impl Iterator<Item = PathBuf> {
        let places = self
            .places
            .iter()
            .filter(move |(s, _)| s.view == Some(view));
        places.filter_map(move |(share, target)| {
            let inner = path.strip_prefix(&share.prefix).ok()?;
            Some(target.iter().chain(inner).collect())
        })
    }

    /// Whether the guest itself made the last change at `path`, where `meta` is now.
    fn is_echo(&self, view: usize, path: &Path, meta: Option<&Metadata>) -> bool {
        let changed = meta.map_or(now_nanos().saturating_sub(ECHO_NANOS), |meta| {
            let seconds = meta.ctime().saturating_mul(1_000_000_000);
            seconds.saturating_add(meta.ctime_nsec())
        });
        self.echoes
            .get(&path_key(view, path))
            .is_some_and(|&time| time >= changed)
    }
}

//! Notices the host's own edits, in the directories that the guest has looked at.
//!
//! inotify also reports what the server writes for the guest, whose watchers have fired already.
//! So the server sends an echo of each path that it changes, and those events are dropped.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use belljar_policy::paths::{Disposition, Kind};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::config::ShareConfig;
use crate::disk::{kind_of, parent};
use crate::git::path_of;
use crate::view::View;

/// An editor's save is several events. This gathers them, and lets the echoes arrive.
const SETTLE_TIME: Duration = Duration::from_millis(40);
/// Watches come out of an allowance that all of the user's programs share.
const MAX_WATCHES: usize = 32_768;
const MAX_PENDING: usize = 16_384;
const MAX_ECHOES: usize = 65_536;
/// How long a removal by the guest explains an event.
const ECHO_NANOS: i64 = 2_000_000_000;

pub(super) type Listener = Box<dyn Fn(Vec<PathBuf>) + Send + Sync>;

fn key(view: usize, path: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    (view, path).hash(&mut hasher);
    hasher.finish()
}

fn now() -> i64 {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// The message that says: the guest has just changed this path.
pub(crate) fn echo(view: usize, path: &Path) -> [[u8; 8]; 2] {
    [key(view, path).to_ne_bytes(), now().to_ne_bytes()]
}

pub(super) struct Watcher {
    /// Each share, with its path in the guest.
    places: Vec<(ShareConfig, PathBuf)>,
    listener: Arc<OnceLock<Listener>>,
    /// None if the user has no inotify instance left. Then the guest's watchers see no host edits.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, (usize, PathBuf)>,
    echo_pipe: File,
    echoes: HashMap<u64, i64>,
    pending: BTreeSet<(usize, PathBuf)>,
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
            pending: BTreeSet::new(),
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

    pub(super) fn add(&mut self, views: &[View], view: usize, dir: PathBuf) {
        let (Some(inotify), Some(opened)) = (&self.inotify, views.get(view)) else {
            return;
        };
        let events = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ONLYDIR
            | WatchFlags::EXCL_UNLINK;
        if self.watched.len() < MAX_WATCHES
            && let Ok((_open, name)) = opened.host.pin(&dir)
            && let Ok(watch) = inotify::add_watch(inotify, name, events)
        {
            self.watched.insert(watch, (view, dir));
        }
    }

    pub(super) fn collect(&mut self) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while self.pending.len() < MAX_PENDING
            && let Ok(event) = reader.next()
        {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.pending.extend(self.watched.values().cloned());
            } else if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            } else if let (Some((view, dir)), Some(name)) =
                (self.watched.get(&event.wd()), event.file_name())
            {
                let path = dir.join(path_of(name.to_bytes()));
                self.pending.insert((*view, path));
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
        let count = self.echo_pipe.read(buffer).unwrap_or(0) / size_of::<[[u8; 8]; 2]>();
        if self.echoes.len() > MAX_ECHOES {
            let oldest = now().saturating_sub(ECHO_NANOS);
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
        let mut touched = BTreeSet::new();
        for (index, path) in std::mem::take(&mut self.pending) {
            let Some(path) = views
                .get(index)
                .and_then(|v| self.to_touch(index, v, &path))
            else {
                continue;
            };
            let places = self.places.iter().filter(|(s, _)| s.view == Some(index));
            touched.extend(places.filter_map(|(share, target)| {
                let inner = path.strip_prefix(&share.prefix).ok()?;
                Some(target.iter().chain(inner).collect::<PathBuf>())
            }));
        }
        if let Some(listener) = self.listener.get().filter(|_| !touched.is_empty()) {
            listener(touched.into_iter().collect());
        }
    }

    /// What the guest should touch for an event at `path`: that, or its directory if it is gone.
    fn to_touch<'a>(&self, index: usize, view: &View, path: &'a Path) -> Option<&'a Path> {
        let meta = view.host.stat(path).ok()?;
        // The guest must not even learn a hidden name.
        let kind = meta.as_ref().map_or(Kind::Directory, kind_of);
        if view.disposition(path, kind) == Disposition::Hide {
            return None;
        }
        let changed = meta
            .as_ref()
            .map_or(now().saturating_sub(ECHO_NANOS), |meta| {
                let seconds = meta.ctime().saturating_mul(1_000_000_000);
                seconds.saturating_add(meta.ctime_nsec())
            });
        let echoed = self.echoes.get(&key(index, path));
        if echoed.is_some_and(|&time| time >= changed) {
            return None;
        }
        Some(if meta.is_some() { path } else { parent(path) })
    }
}

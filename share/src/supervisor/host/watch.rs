//! Reports the host's changes in the directories that the guest has looked up, in their order. A
//! *view* is one shared directory with its rules, and a *share* is the part of a view that the
//! guest mounts.
//!
//! The guest's own writes are left out (`own_writes`), and so are hidden names. A write through a
//! mapping raises no event, but its writer's close does.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use belljar_policy::paths::{Disposition, Kind};
use belljar_protocol::replay::{ChangeKind, HostChange};
use rustix::fs::inotify::ReadFlags;
use tracing::{debug, trace, warn};

use super::own_writes::{OwnWrites, ctime_nanos};
use super::wal::{WalClaims, WalListener};
use super::watches::{RawEvent, Watches};
use crate::common::config::ShareConfig;
use crate::common::disk::{NameEffect, check_path, kind_of};
use crate::common::messages::{Target, WalClaim, now_nanos, path_key};
use crate::common::view::View;

/// The delay before events are reported. It groups the several events of an editor's save, and lets
/// write notices arrive.
const DEBOUNCE_TIME: Duration = Duration::from_millis(40);
/// With this many events, the report is sent without waiting for the delay.
const MAX_PENDING: usize = 16_384;
/// How many events can come between the two halves of a rename.
const MAX_RENAME_GAP: usize = 64;
/// A write through a mapping sets the file's ctime, unless the page is already dirty. Linux cleans
/// a page well within this time.
const DIRTY_PAGE_NANOS: i64 = 60_000_000_000;

/// A report of what the host has changed.
#[derive(Debug, Default)]
pub struct HostEdits {
    /// The changes, oldest first, for the guest to [replay](belljar_protocol::replay).
    pub changes: Vec<HostChange>,
    /// Whether other paths may have changed too. If so, the guest must drop every name that it has
    /// cached.
    pub is_partial: bool,
}

pub(super) type Listener = Box<dyn Fn(HostEdits) + Send + Sync>;

/// An unreported event. Its paths are those in the view when it happened.
struct Event {
    watch: i32,
    view: usize,
    path: PathBuf,
    is_dir: bool,
    kind: ChangeKind,
    /// The number that inotify gives both halves of a rename.
    cookie: u32,
}

impl Event {
    /// Returns whether the event leaves the directory's names as they are.
    fn keeps_names(&self) -> bool {
        use ChangeKind::{AttributesChanged, Closed, Modified, Outdated};
        matches!(self.kind, Modified | AttributesChanged | Closed | Outdated)
    }
}

/// Collects inotify events, and reports them to the listener in batches.
pub(super) struct Watcher {
    /// Each share, with its mount point in the guest.
    shares: Vec<(ShareConfig, PathBuf)>,
    listener: Arc<OnceLock<Listener>>,
    watches: Watches,
    own_writes: OwnWrites,
    pending: Vec<Event>,
    /// The kinds of `pending` for each [`path_key`], since its name last changed.
    pending_kinds: HashMap<u64, Vec<ChangeKind>>,
    /// The keys of the entries that were found in new directories, and whose events may follow.
    found: HashSet<u64>,
    /// Whether a change since the last report cannot be named.
    is_partial: bool,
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
        Self {
            shares,
            listener,
            watches: Watches::new(),
            own_writes: OwnWrites::new(notice_pipe),
            pending: Vec::new(),
            pending_kinds: HashMap::new(),
            found: HashSet::new(),
            is_partial: false,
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
        let mut shares = self.shares.iter().filter(|(it, _)| it.view == Some(view));
        if let Some(guest_path) = shares.find_map(|(it, target)| rebase(path, it, target)) {
            self.wal_claims
                .record(path_key(view, path), guest_path, claim);
        }
    }

    /// Returns the descriptor that becomes readable when [`read_events`](Self::read_events) has
    /// work to do.
    pub(super) fn inotify_fd(&self) -> Option<&OwnedFd> {
        self.watches.inotify.as_ref()
    }

    /// Returns the time until the next report is due, or `None` if nothing is waiting.
    pub(super) fn time_until_report(&self) -> Option<Duration> {
        let due = self.due?;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// See [`Watches::add`].
    pub(super) fn add_watch(
        &mut self,
        views: &[View],
        view: usize,
        dir: PathBuf,
    ) -> io::Result<()> {
        self.watches.add(views, view, &dir).map(drop)
    }

    /// See [`Watches::confirm`].
    pub(super) fn confirm_watch(&mut self, views: &[View], dir: &Target) -> io::Result<()> {
        self.watches.confirm(views, dir)
    }

    /// Reads the events and the write notices that have arrived, and schedules a report.
    pub(super) fn read_events(&mut self, views: &[View]) {
        let events = self.watches.read(MAX_PENDING);
        self.own_writes.read();
        for event in events {
            self.due
                .get_or_insert_with(|| Instant::now() + DEBOUNCE_TIME);
            self.handle(views, event);
        }
    }

    fn handle(&mut self, views: &[View], raw: RawEvent) {
        if raw.flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return self.handle_overflow();
        }
        if raw.flags.contains(ReadFlags::IGNORED) {
            self.watches.dirs.remove(&raw.watch);
        }
        let (Some(dir), Some(name)) = (self.watches.dirs.get(&raw.watch), raw.name) else {
            return;
        };
        if dir.departure.is_some() {
            // The directory may be in a hidden place now.
            self.is_partial = true;
            return;
        }
        let kinds = [
            (ReadFlags::CREATE, ChangeKind::Created),
            (ReadFlags::DELETE, ChangeKind::Deleted),
            (ReadFlags::MOVED_FROM, ChangeKind::MovedOut),
            (ReadFlags::MOVED_TO, ChangeKind::MovedIn),
            (ReadFlags::MODIFY, ChangeKind::Modified),
            (ReadFlags::ATTRIB, ChangeKind::AttributesChanged),
            (ReadFlags::CLOSE_WRITE, ChangeKind::Closed),
        ];
        let Some((_, kind)) = kinds.into_iter().find(|(it, _)| raw.flags.contains(*it)) else {
            return;
        };
        let event = Event {
            watch: raw.watch,
            view: dir.view,
            path: dir.path.join(name),
            is_dir: raw.flags.contains(ReadFlags::ISDIR),
            kind,
            cookie: raw.cookie,
        };

        let key = path_key(event.view, &event.path);
        if event.kind == ChangeKind::Closed {
            self.wal_claims.record_close(key);
        }
        if event.keeps_names() {
            self.push_once(event);
        } else if !(self.found.remove(&key) && event.kind == ChangeKind::Created) {
            self.handle_name_change(views, event);
        }
    }

    /// Marks every watched directory as modified, because the kernel has dropped events.
    fn handle_overflow(&mut self) {
        warn!("the inotify queue overflowed, so the guest must drop its cached names");
        self.is_partial = true;
        let dirs = self.watches.dirs.iter();
        self.pending.extend(dirs.map(|(watch, dir)| Event {
            watch: *watch,
            view: dir.view,
            path: dir.path.clone(),
            is_dir: true,
            kind: ChangeKind::Modified,
            cookie: 0,
        }));
    }

    /// Adds an event that keeps the names, unless it repeats one.
    fn push_once(&mut self, event: Event) {
        let key = path_key(event.view, &event.path);
        let kinds = self.pending_kinds.entry(key).or_default();
        if !kinds.contains(&event.kind) {
            kinds.push(event.kind.clone());
            self.pending.push(event);
        }
    }

    fn handle_name_change(&mut self, views: &[View], mut event: Event) {
        let view = event.view;
        let cookie = event.cookie;
        let effect = match event.kind {
            ChangeKind::Created | ChangeKind::MovedIn => NameEffect::Added,
            _ => NameEffect::Removed,
        };
        match event.kind {
            ChangeKind::MovedOut if event.is_dir => self.watches.depart(view, &event.path, cookie),
            ChangeKind::MovedIn if event.is_dir => self.watches.arrive(view, &event.path, cookie),
            _ => {}
        }
        if self.own_writes.take_name_change(view, &event.path, effect) {
            // The server also replaces files by itself, and a notice can outlast a failed change.
            if effect == NameEffect::Added && !event.is_dir {
                event.kind = ChangeKind::Outdated;
                self.push_once(event);
            }
            return;
        }

        self.pending_kinds.remove(&path_key(view, &event.path));
        if event.kind == ChangeKind::MovedIn {
            let is_first_half = |it: &Event| {
                it.kind == ChangeKind::MovedOut && it.cookie == cookie && it.view == view
            };
            let mut recent = self.pending.iter().enumerate().rev().take(MAX_RENAME_GAP);
            if let Some((index, _)) = recent.find(|(_, it)| is_first_half(it)) {
                event.kind = ChangeKind::RenamedFrom(self.pending.remove(index).path.into());
            }
        }
        let new_dir = (event.is_dir && effect == NameEffect::Added).then(|| event.path.clone());
        let is_created = event.kind == ChangeKind::Created;
        self.pending.push(event);
        if let Some(dir) = new_dir
            && let Err(error) = self.watch_new_dir(views, view, &dir, is_created)
        {
            trace!(%error, ?dir, "cannot watch a new directory");
        }
    }

    /// Watches a directory that the host has just put at `dir`. If it `is_created`, also adds the
    /// events for the entries that came before the watch.
    fn watch_new_dir(
        &mut self,
        views: &[View],
        index: usize,
        dir: &Path,
        is_created: bool,
    ) -> io::Result<()> {
        check_path(dir)?;
        let is_watchable = |view: &&View| {
            let disposition = view.disposition(dir, Kind::Directory);
            !matches!(disposition, Disposition::Hide | Disposition::Local)
        };
        let Some(view) = views.get(index).filter(is_watchable) else {
            return Ok(());
        };
        let (watch, _) = self.watches.add(views, index, dir)?;
        if !is_created {
            return Ok(());
        }
        for name in view.host.list(dir)? {
            let path = dir.join(name);
            let meta = view.host.stat(&path)?;
            let Some(meta) = meta.filter(|_| self.pending.len() < MAX_PENDING) else {
                continue;
            };
            if !self.found.insert(path_key(index, &path)) {
                continue;
            }
            let event = |kind| Event {
                watch,
                view: index,
                path: path.clone(),
                is_dir: meta.is_dir(),
                kind,
                cookie: 0,
            };
            self.handle_name_change(views, event(ChangeKind::Created));
            if meta.is_file() {
                if meta.len() > 0 {
                    self.push_once(event(ChangeKind::Modified));
                }
                self.push_once(event(ChangeKind::Closed));
            }
        }
        Ok(())
    }

    /// Sends the pending changes to the listener, if the delay has passed or too many are waiting.
    /// If no listener is registered, the changes are dropped.
    pub(super) fn report_if_due(&mut self, views: &[View]) {
        if self.time_until_report() != Some(Duration::ZERO) && self.pending.len() < MAX_PENDING {
            return;
        }
        let found = self.found.clone();
        self.read_events(views);
        self.found.retain(|key| !found.contains(key));
        self.due = None;
        self.pending_kinds.clear();
        self.wal_claims.report_closes();
        let events = std::mem::take(&mut self.pending);
        let misplaced = self.misplaced_watches(views, &events);

        let mut changes = Vec::new();
        for event in events {
            if misplaced.contains(&event.watch) {
                self.is_partial = true;
            } else if let Some(view) = views.get(event.view)
                && let Err(error) = self.describe(view, event, &mut changes)
            {
                debug!(%error, "cannot examine a path that the host changed");
                self.is_partial = true;
            }
        }

        let is_partial = std::mem::take(&mut self.is_partial);
        if let Some(listener) = self.listener.get()
            && (is_partial || !changes.is_empty())
        {
            trace!(changes = changes.len(), is_partial, "reporting host edits");
            listener(HostEdits {
                changes,
                is_partial,
            });
        }
    }

    /// Returns the watches of `events` whose directories have moved without an event. They may be
    /// in a hidden place.
    fn misplaced_watches(&mut self, views: &[View], events: &[Event]) -> HashSet<i32> {
        let keep_misplaced = |watches: &Watches, suspects: &mut HashSet<i32>| {
            suspects.retain(|watch| {
                let dir = watches.dirs.get(watch);
                dir.is_some_and(|dir| dir.departure.is_none() && !dir.is_at(views, &dir.path))
            });
        };
        let mut suspects = events.iter().map(|event| event.watch).collect();
        keep_misplaced(&self.watches, &mut suspects);
        if !suspects.is_empty() {
            // The event that explains it may have just arrived.
            self.read_events(views);
            keep_misplaced(&self.watches, &mut suspects);
        }
        suspects
    }

    /// Adds `event` to `changes` for each share that shows it, unless it is the guest's own or is
    /// hidden. Postpones it if the guest may still be writing the file.
    fn describe(
        &mut self,
        view: &View,
        event: Event,
        changes: &mut Vec<HostChange>,
    ) -> io::Result<()> {
        let meta = view.host.stat(&event.path)?;
        let meta = meta.as_ref();
        if event.keeps_names() {
            // A writer that closes a file with such an old ctime has written nothing.
            let is_old = |it: &Metadata| ctime_nanos(it) < self.started_nanos - DIRTY_PAGE_NANOS;
            if (event.kind == ChangeKind::Closed && meta.is_some_and(is_old))
                || (event.kind == ChangeKind::Outdated && meta.is_none())
                || self.own_writes.is_last_write(event.view, &event.path, meta)
            {
                return Ok(());
            }
            if self
                .own_writes
                .may_be_writing(event.view, &event.path, meta)
            {
                self.due = Some(Instant::now() + DEBOUNCE_TIME);
                self.push_once(event);
                return Ok(());
            }
        }

        let kind = meta.map(kind_of).filter(|kind| *kind != Kind::Directory);
        let kind = event.is_dir.then_some(Kind::Directory).or(kind);
        let path = self.if_visible(view, &event.path, kind);
        let from = match &event.kind {
            ChangeKind::RenamedFrom(from) => self.if_visible(view, from.as_ref(), kind),
            _ => None,
        };
        // The contents of a moved directory and a file's other hard links change without an event.
        let is_moved_dir = event.is_dir && event.cookie != 0;
        let has_links = meta.is_some_and(|it| !it.is_dir() && it.nlink() > 1);
        self.is_partial |= (is_moved_dir || has_links) && path.or(from).is_some();

        let shares = self.shares.iter().map(|(share, _)| share);
        for share in shares.filter(|share| share.view == Some(event.view)) {
            let top = Path::new(&share.name);
            let in_share = |path: Option<&Path>| rebase(path?, share, top);
            let (path, kind) = match (in_share(from), in_share(path), &event.kind) {
                // A share's top is a mount point in the guest, and so keeps its name.
                (_, Some(path), _) if path == top && !event.keeps_names() => {
                    (path, ChangeKind::Modified)
                }
                (Some(from), _, _) if from == top => (from, ChangeKind::Modified),
                (Some(from), Some(path), _) => (path, ChangeKind::RenamedFrom(from.into())),
                (Some(from), None, _) => (from, ChangeKind::MovedOut),
                (None, Some(path), ChangeKind::RenamedFrom(_)) => (path, ChangeKind::MovedIn),
                (None, Some(path), kind) => (path, kind.clone()),
                (None, None, _) => continue,
            };
            changes.push(HostChange {
                path: path.into(),
                is_dir: event.is_dir,
                kind,
            });
        }
        Ok(())
    }

    /// Returns `path`, unless the guest must not learn that name. `kind` is `None` for a file or a
    /// symlink that is gone.
    fn if_visible<'a>(
        &mut self,
        view: &View,
        path: &'a Path,
        kind: Option<Kind>,
    ) -> Option<&'a Path> {
        let is_hidden = |kind| view.disposition(path, kind) == Disposition::Hide;
        if is_hidden(kind.unwrap_or(Kind::File)) {
            return None;
        }
        if kind.is_none() && is_hidden(Kind::Symlink) {
            // The guest may have cached it as a file.
            self.is_partial = true;
            return None;
        }
        Some(path)
    }
}

/// Returns the path beneath `top` of `path`, which is in the view of `share`, if the share has it.
fn rebase(path: &Path, share: &ShareConfig, top: &Path) -> Option<PathBuf> {
    let relative = path.strip_prefix(&share.prefix).ok()?;
    Some(top.iter().chain(relative).collect())
}

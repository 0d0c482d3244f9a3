//! Remembers which version of each held file the guest knows.
//!
//! A program reads a file, and later writes all of it back. If the host edits the file in between,
//! the guest's copy lacks that edit. So the *whiteout*, which records the version that a held change
//! started from, must name the version that the guest read. `apply` then merges the two edits.
//!
//! The memory for this is bounded. Without a record, a file that the host changed during the run
//! has no known base, and conflicts.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::Disposition;
use tracing::debug;

use super::ServedView;
use crate::common::disk::{PendingWhiteout, Version};
use crate::common::messages::now_nanos;
use crate::common::view::{Entry, Layer};

/// The size at which the newer of the two generations of records replaces the older.
const GENERATION_BYTES: usize = 8 << 20;
/// The coarsest timestamp resolution of any file system.
const CLOCK_TICK_NANOS: i64 = 2_000_000_000;

/// Identifies one state of a host file, without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    ino: u64,
    len: u64,
    changed_at: i64,
}

impl Stamp {
    fn of(meta: &Metadata) -> Self {
        let seconds = meta.ctime().saturating_mul(1_000_000_000);
        Self {
            ino: meta.ino(),
            len: meta.len(),
            changed_at: seconds.saturating_add(meta.ctime_nsec()),
        }
    }
}

/// How the guest came to know a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    /// It read the host's file.
    Read,
    /// It wrote the held copy, which `apply` may since have moved to the host.
    Written,
    /// It has since got a copy of a newer version, as by `touch`, and has not read that copy.
    Outdated,
}

/// The last version of a file that the guest read or wrote.
#[derive(Debug)]
struct Known {
    source: Source,
    /// The content, if the file is text that can be merged.
    text: Option<Vec<u8>>,
    mode: u32,
    /// The host's file at that time.
    host: Option<Stamp>,
    recorded_at: i64,
}

impl Known {
    /// Returns whether the host's file, with the metadata `meta`, is certain to be unchanged.
    fn is_current(&self, meta: &Metadata) -> bool {
        let stamp = Stamp::of(meta);
        self.host == Some(stamp)
            && self.recorded_at.saturating_sub(stamp.changed_at) > CLOCK_TICK_NANOS
    }

    fn version(&self) -> Version {
        match &self.text {
            Some(text) => Version::of_text(text, self.mode),
            None => Version::unknown(),
        }
    }
}

/// The most recent records, by path.
#[derive(Debug)]
pub(super) struct KnownVersions {
    newer: HashMap<PathBuf, Known>,
    older: HashMap<PathBuf, Known>,
    newer_bytes: usize,
    started_at: i64,
}

impl Default for KnownVersions {
    fn default() -> Self {
        Self {
            newer: HashMap::new(),
            older: HashMap::new(),
            newer_bytes: 0,
            started_at: now_nanos(),
        }
    }
}

impl KnownVersions {
    fn size(path: &Path, known: &Known) -> usize {
        let text = known.text.as_ref().map_or(0, Vec::capacity);
        size_of::<(PathBuf, Known)>() + path.as_os_str().len() + text
    }

    fn get(&self, path: &Path) -> Option<&Known> {
        self.newer.get(path).or_else(|| self.older.get(path))
    }

    fn remove(&mut self, path: &Path) -> Option<Known> {
        let Some(known) = self.newer.remove(path) else {
            return self.older.remove(path);
        };
        self.newer_bytes -= Self::size(path, &known);
        Some(known)
    }

    fn insert(&mut self, path: &Path, known: Known) {
        self.remove(path);
        if self.newer_bytes > GENERATION_BYTES {
            self.older = std::mem::take(&mut self.newer);
            self.newer_bytes = 0;
        }
        self.newer_bytes += Self::size(path, &known);
        self.newer.insert(path.into(), known);
    }

    /// Returns the version that the guest knows, with its text, if that may differ from the host's
    /// file, which has the metadata `meta`.
    fn stale_base(&self, path: &Path, meta: &Metadata) -> Option<(Version, &[u8])> {
        let stamp = Stamp::of(meta);
        let Some(known) = self.get(path) else {
            return (stamp.changed_at > self.started_at).then(|| (Version::unknown(), &[][..]));
        };
        let has_changed = known.host != Some(stamp);
        let is_stale = match (known.source, &known.text) {
            // If the host's file has not changed, the guest's version was discarded.
            (Source::Written, text) => has_changed && text.is_some(),
            (_, Some(_)) => !known.is_current(meta),
            (_, None) => has_changed,
        };
        is_stale.then(|| (known.version(), known.text.as_deref().unwrap_or_default()))
    }
}

/// Returns whether `entry` is a held file that `apply` compares with the host's. Git's objects,
/// refs and index are not.
fn is_compared(entry: &Entry) -> bool {
    matches!(entry.disposition, Disposition::Hold | Disposition::Mask)
        && entry.meta.is_file()
        && (!entry.scope.in_git_dir() || entry.scope.guard().is_some())
}

impl ServedView {
    /// Records that the guest is opening `path` in order to read it.
    pub(crate) fn note_read(&mut self, path: &Path, entry: &Entry) {
        self.check_local_copy(path, entry);
        if !is_compared(entry) {
            return;
        }
        let known = self.known.get(path);
        if entry.layer != Layer::Host {
            if known.is_none_or(|known| known.source != Source::Written) {
                self.remember(path, entry, Source::Written);
            }
        } else if !known.is_some_and(|it| it.source == Source::Read && it.is_current(&entry.meta)) {
            self.remember(path, entry, Source::Read);
        }
    }

    /// Records that the guest has finished writing the held copy at `path`.
    pub(super) fn note_written(&mut self, path: &Path, entry: &Entry) {
        let known = self.known.get(path);
        if is_compared(entry) && known.is_none_or(|known| known.source != Source::Outdated) {
            self.remember(path, entry, Source::Written);
        }
    }

    fn remember(&mut self, path: &Path, entry: &Entry, source: Source) {
        let host = if entry.layer == Layer::Host {
            Some(Stamp::of(&entry.meta))
        } else {
            // A file that cannot be examined cannot be replaced by `apply` either.
            let meta = self.host.stat(path).ok().flatten();
            meta.as_ref().map(Stamp::of)
        };
        let known = Known {
            source,
            text: self.text_as_seen(path, entry),
            mode: entry.meta.mode(),
            host,
            recorded_at: now_nanos(),
        };
        self.known.insert(path, known);
    }

    /// Records that the guest is about to change the file at `path`, and to keep its content. A
    /// host file is then copied as it is now, even if the guest knows an older version.
    pub(super) fn note_edit(&mut self, path: &Path, entry: &Entry) {
        if entry.layer != Layer::Host || !is_compared(entry) {
            return;
        }
        let Some((base, _)) = self.known.stale_base(path, &entry.meta) else {
            return;
        };
        if self
            .text_as_seen(path, entry)
            .is_some_and(|text| base.has_content(&text))
        {
            return;
        }
        let earlier = self.known.remove(path);
        let known = Known {
            source: Source::Outdated,
            mode: base.mode,
            text: earlier.and_then(|known| known.text),
            host: None,
            recorded_at: 0,
        };
        self.known.insert(path, known);
    }

    /// Call this before the guest empties, replaces or removes the file at `path`. If that is a
    /// copy which the guest never read, what comes next is based on the version that it did read.
    pub(super) fn note_replacement(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        if entry.layer != Layer::Held {
            return Ok(());
        }
        let Some(known) = self.known.get(path) else {
            return Ok(());
        };
        let store = self.store(Layer::Held)?;
        if known.source == Source::Outdated && store.has_whiteout(path)? {
            let text = known.text.as_deref().unwrap_or_default();
            let whiteout = store.prepare_whiteout(path, known.version(), text)?;
            whiteout.commit()?;
        }
        self.known.remove(path);
        Ok(())
    }

    /// Prepares the whiteout for a host file whose content the guest is replacing, if the host may
    /// have changed the file since the guest saw it.
    pub(super) fn prepare_stale_whiteout(
        &self,
        path: &Path,
        entry: &Entry,
    ) -> io::Result<Option<PendingWhiteout<'_>>> {
        // Git reads each of its files just before it replaces the file.
        let is_unread_git_file = entry.scope.in_git_dir() && self.known.get(path).is_none();
        if !is_compared(entry) || is_unread_git_file {
            return Ok(None);
        }
        let Some((base, text)) = self.known.stale_base(path, &entry.meta) else {
            return Ok(None);
        };
        debug!(
            ?path,
            "the guest may be replacing a version that it has not read"
        );
        let store = self.store(Layer::Held)?;
        store.prepare_whiteout(path, base, text).map(Some)
    }
}

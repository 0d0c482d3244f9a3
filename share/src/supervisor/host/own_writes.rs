//! Tells the guest's writes from the host's. inotify reports both, but programs in the guest have
//! already had events for their own.
//!
//! The file server sends a *write notice*, with a hash and the time, for each change that it makes.
//! One for a name comes before the change, and stands for one event. One for a file's content or
//! attributes comes after it, and is compared with the file's ctime.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::io::Errno;
use tracing::debug;

use crate::common::disk::{NameEffect, is_errno};
use crate::common::messages::{WriteNotice, name_key, now_nanos, path_key};

/// Old notices are dropped once there are more than this.
const MAX_NOTICES: usize = 65_536;
/// With this many reads, a full pipe is emptied.
const MAX_READS: usize = 4;
/// A notice that is older than this explains no event, unless a ctime confirms it.
const LIFETIME_NANOS: i64 = 2_000_000_000;
/// For how long after a notice the guest is likely to write the same file again.
const BURST_NANOS: i64 = 100_000_000;

#[derive(Clone, Copy, Default)]
struct Notices {
    latest: i64,
    /// How many of them no event has been matched with.
    unmatched: u32,
}

impl Notices {
    fn is_within(self, nanos: i64) -> bool {
        now_nanos().saturating_sub(self.latest) < nanos
    }
}

/// The write notices that have arrived.
pub(super) struct OwnWrites {
    pipe: File,
    by_key: HashMap<u64, Notices>,
}

impl OwnWrites {
    pub(super) fn new(pipe: File) -> Self {
        Self {
            pipe,
            by_key: HashMap::new(),
        }
    }

    /// Reads the notices that have arrived, without waiting. If too many are stored, first drops
    /// the old ones, or all of them if that is not enough.
    pub(super) fn read(&mut self) {
        if self.by_key.len() > MAX_NOTICES {
            self.by_key.retain(|_, it| it.is_within(LIFETIME_NANOS));
            if self.by_key.len() > MAX_NOTICES / 2 {
                self.by_key.clear();
            }
        }
        let mut records = [[[0; 8]; 2]; 4096];
        for _ in 0..MAX_READS {
            let buffer = records.as_flattened_mut().as_flattened_mut();
            let count = match self.pipe.read(buffer) {
                Ok(bytes) => bytes / size_of::<WriteNotice>(),
                Err(error) if is_errno(&error, Errno::AGAIN) => return,
                Err(error) => return debug!(%error, "cannot read write notices"),
            };
            for [key, time] in records.iter().take(count) {
                let time = i64::from_ne_bytes(*time);
                let notices = self.by_key.entry(u64::from_ne_bytes(*key)).or_default();
                if time.saturating_sub(notices.latest) > LIFETIME_NANOS {
                    notices.unmatched = 0;
                }
                notices.unmatched = notices.unmatched.saturating_add(1);
                notices.latest = time;
            }
            if count < records.len() {
                return;
            }
        }
    }

    /// Returns whether the server caused an event with `effect` at `path`, and uses its notice up.
    pub(super) fn take_name_change(
        &mut self,
        view: usize,
        path: &Path,
        effect: NameEffect,
    ) -> bool {
        match self.by_key.get_mut(&name_key(view, path, effect)) {
            Some(notices) if notices.unmatched > 0 && notices.is_within(LIFETIME_NANOS) => {
                notices.unmatched -= 1;
                true
            }
            _ => false,
        }
    }

    /// Returns whether the guest made the last change to the content or the attributes at `path`.
    /// `meta` is the entry there now, if any.
    pub(super) fn is_last_write(&self, view: usize, path: &Path, meta: Option<&Metadata>) -> bool {
        let is_recent = |key| self.has_notice_within(key, LIFETIME_NANOS);
        let key = path_key(view, path);
        match meta {
            None => is_recent(key) || is_recent(name_key(view, path, NameEffect::Removed)),
            // A directory's ctime also follows its entries.
            Some(meta) if meta.is_dir() && is_recent(key) => true,
            Some(meta) => {
                let notices = self.by_key.get(&key);
                notices.is_some_and(|it| it.latest >= ctime_nanos(meta))
            }
        }
    }

    /// Returns whether the guest may be in the middle of a write to `path`, whose notice has not
    /// been sent yet. `meta` is the entry there now, if any.
    pub(super) fn may_be_writing(&self, view: usize, path: &Path, meta: Option<&Metadata>) -> bool {
        // An older notice is about another file that had this name.
        let created = meta.and_then(|it| it.created().ok()?.duration_since(UNIX_EPOCH).ok());
        let created = created.map_or(0, |it| i64::try_from(it.as_nanos()).unwrap_or(0));
        let notices = self.by_key.get(&path_key(view, path));
        notices.is_some_and(|it| {
            (created..=now_nanos()).contains(&it.latest) && it.is_within(BURST_NANOS)
        })
    }

    fn has_notice_within(&self, key: u64, nanos: i64) -> bool {
        self.by_key.get(&key).is_some_and(|it| it.is_within(nanos))
    }
}

pub(super) fn ctime_nanos(meta: &Metadata) -> i64 {
    let seconds = meta.ctime().saturating_mul(1_000_000_000);
    seconds.saturating_add(meta.ctime_nsec())
}

//! Decides how long the guest may cache names, attributes and directory listings.
//!
//! virtio-fs cannot invalidate the guest's cache, so entries normally expire after 1 s. A file gets
//! the long timeout only if the supervisor is certain to see any change to the file, through an
//! inotify watch on its directory. The supervisor then tells the guest agent to look the file up
//! again. Directories and missing names always get the short timeout, so they never depend on such
//! a report.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use belljar_policy::paths::{Disposition, database_of};

use super::files::is_ctime_stable;
use super::nodes::{NodeId, Stamp};
use super::state::{Location, State};
use super::wire::{OPEN_CACHE_DIR, OPEN_KEEP_CACHE};
use crate::common::config::Role;
use crate::common::view::{Entry, Layer};

pub(super) const SHORT_TIMEOUT_SECONDS: u64 = 1;
/// The timeout of a watched file. It limits how long `stat` in the guest can miss a change that
/// inotify does not report, such as a write to a file that is still mapped.
pub(super) const LONG_TIMEOUT_SECONDS: u64 = 5 * 60;

/// Returns for how long the guest may remember whether `name` exists, which is normally `usual`.
///
/// SQLite looks for a journal each time that it has locked a database. If it missed one that a
/// crashed writer on the host has just left, it would build on half a transaction.
pub(super) fn name_timeout(name: impl AsRef<Path>, usual: u64) -> u64 {
    if database_of(name.as_ref()).is_some() {
        0
    } else {
        usual
    }
}

/// Returns whether a watch on its directory would report every change to `entry`.
///
/// A write through another hard link raises no event in this directory. A host edit just after the
/// guest's own write can be mistaken for that write. So a file with several links or a recent
/// change does not qualify. Nor does a directory, a copy in a store, or a `local` file (such as an
/// installed package).
fn are_changes_observable(entry: &Entry) -> bool {
    entry.layer == Layer::Host
        && entry.disposition != Disposition::Local
        && !entry.meta.is_dir()
        && entry.meta.nlink() == 1
        && is_ctime_stable(&entry.meta)
}

impl State {
    /// Asks the supervisor to watch a directory, and returns whether the supervisor reports every
    /// change in it from now on. Waits for the answer, and reuses it until the directory changes.
    /// Returns false without asking for a directory that cannot qualify, such as one outside the
    /// workspace. Call this before reading the directory, so that no change is missed in between.
    pub(super) fn ensure_watched(&mut self, id: NodeId, dir: &Location) -> io::Result<bool> {
        // If the guest mounts the same files twice, a write through one mount is not reported to
        // the other.
        let shares_of_view = self.shares.iter().filter(|s| s.view == Some(dir.view));
        if shares_of_view.count() > 1
            || self.view(dir.view)?.config.role != Role::Workspace
            || dir.entry.layer != Layer::Host
            || dir.entry.disposition == Disposition::Local
            || !is_ctime_stable(&dir.entry.meta)
        {
            return Ok(false);
        }

        // A recreated directory can have its old inode number, but not its old ctime.
        let stamp = Stamp::of_inode(&dir.entry.meta);
        if let Some((checked_stamp, is_watched)) = self.nodes.get(id)?.watch_status
            && checked_stamp == stamp
        {
            return Ok(is_watched);
        }
        // The supervisor logs the reason if it refuses.
        let is_watched = self.broker.confirm_watch(dir.target()).is_ok();
        self.nodes.get_mut(id)?.watch_status = Some((stamp, is_watched));
        Ok(is_watched)
    }

    /// Returns the cache flags for `OPENDIR`. Also starts watching the directory, and records when
    /// the guest has to read the listing afresh.
    ///
    /// The guest may cache the listing of a watched directory that has only host entries. It may
    /// keep the listing until the directory changes or the timeouts of its entries expire.
    pub(super) fn listing_flags(&mut self, id: NodeId, dir: &Location) -> io::Result<u32> {
        let mut is_cacheable = self.ensure_watched(id, dir)?;
        for (_, store) in self.view(dir.view)?.stores() {
            is_cacheable = is_cacheable && !store.has_any_in(&dir.path)?;
        }
        let node = self.nodes.get_mut(id)?;
        if !is_cacheable {
            node.last_listing = None;
            return Ok(0);
        }

        let stamp = Stamp::of_inode(&dir.entry.meta);
        if let Some((listed_stamp, listed_at)) = node.last_listing
            && listed_stamp == stamp
            && listed_at.elapsed().as_secs() < LONG_TIMEOUT_SECONDS
        {
            return Ok(OPEN_CACHE_DIR | OPEN_KEEP_CACHE);
        }
        node.last_listing = Some((stamp, Instant::now()));
        Ok(OPEN_CACHE_DIR)
    }

    /// Returns for how many seconds the guest may cache a node's name and attributes.
    pub(super) fn cache_timeout(&self, id: NodeId, location: Option<&Location>) -> io::Result<u64> {
        let is_parent_watched = self.nodes.get(id)?.is_parent_watched;
        if is_parent_watched
            && location.is_some_and(|location| are_changes_observable(&location.entry))
        {
            Ok(LONG_TIMEOUT_SECONDS)
        } else {
            Ok(SHORT_TIMEOUT_SECONDS)
        }
    }
}

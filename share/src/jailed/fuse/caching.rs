//! How long the guest may trust what it is told of a name.
//!
//! virtio-fs cannot take anything back, so the usual time is short. A file gets a long one only
//! where the supervisor is sure to hear of a change, and then has the agent look it up again.
//! Directories and absent names never do, so nothing depends on news of those.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use belljar_policy::paths::Disposition;

use super::files::is_settled;
use super::nodes::{NodeId, Stamp};
use super::state::{Place, State};
use super::wire::{OPEN_CACHE_DIR, OPEN_KEEP_CACHE};
use crate::common::config::Role;
use crate::common::view::{Entry, Layer};

pub(super) const SHORT_SECONDS: u64 = 1;
/// This bounds how long a change that inotify does not report, such as a write to a mapping, can
/// go unseen by `stat`.
pub(super) const LONG_SECONDS: u64 = 5 * 60;

/// A write through another link raises no event here. And a change just after one of the guest's
/// own can be taken for its echo.
fn may_be_leased(entry: &Entry) -> bool {
    entry.layer == Layer::Host
        && entry.disposition != Disposition::Local
        && !entry.meta.is_dir()
        && entry.meta.nlink() == 1
        && is_settled(&entry.meta)
}

impl State {
    /// Whether every change in a directory is reported from now on. Ask before looking into it.
    pub(super) fn is_watched(&mut self, id: NodeId, dir: &Place) -> io::Result<bool> {
        // The guest's write through one share is not reported to another of the same files.
        let sharers = self.shares.iter().filter(|s| s.view == Some(dir.view));
        if sharers.count() > 1
            || self.view(dir.view)?.config.role != Role::Workspace
            || dir.entry.layer != Layer::Host
            || dir.entry.disposition == Disposition::Local
            || !is_settled(&dir.entry.meta)
        {
            return Ok(false);
        }
        // A directory that was made again can have its old number, but not its old time.
        let stamp = Stamp::of_inode(&dir.entry.meta);
        if let Some((_, is_watched)) = self.nodes.get(id)?.watched.filter(|(at, _)| *at == stamp) {
            return Ok(is_watched);
        }
        let is_watched = self.broker.vouch(dir.target()).is_ok();
        self.nodes.get_mut(id)?.watched = Some((stamp, is_watched));
        Ok(is_watched)
    }

    /// The flags for opening a directory. The guest may keep a listing that is the host's alone, for
    /// as long as that is unchanged and the lifetimes which came with it last.
    pub(super) fn listing_flags(&mut self, id: NodeId, dir: &Place) -> io::Result<u32> {
        let mut is_plain = self.is_watched(id, dir)?;
        for (_, store) in self.view(dir.view)?.stores() {
            is_plain = is_plain && !store.has_any_in(&dir.path)?;
        }
        let (stamp, listed) = (
            Stamp::of_inode(&dir.entry.meta),
            &mut self.nodes.get_mut(id)?.listed,
        );
        if is_plain
            && listed
                .is_some_and(|(then, at)| then == stamp && at.elapsed().as_secs() < LONG_SECONDS)
        {
            return Ok(OPEN_CACHE_DIR | OPEN_KEEP_CACHE);
        }
        *listed = is_plain.then(|| (stamp, Instant::now()));
        Ok(if is_plain { OPEN_CACHE_DIR } else { 0 })
    }

    pub(super) fn lifetime(&self, id: NodeId, place: Option<&Place>) -> io::Result<u64> {
        let is_reported = self.nodes.get(id)?.is_reported;
        match is_reported && place.is_some_and(|place| may_be_leased(&place.entry)) {
            true => Ok(LONG_SECONDS),
            false => Ok(SHORT_SECONDS),
        }
    }
}

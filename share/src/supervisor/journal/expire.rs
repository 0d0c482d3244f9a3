//! Expires journals by age and by their total size.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tracing::{info, warn};

use super::dir::{JournalDir, REMOVED_PREFIX, SegmentId};
use super::thin::{Pressure, thin};
use crate::error::Context;
use crate::{Error, Result};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// When journals expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expiry {
    /// What was recorded longer ago than this is dropped. The default is 30 days.
    pub max_age: Duration,
    /// While the journals together take more, the oldest records are dropped, and then the
    /// automatic checkpoints. The default is 10 GiB.
    pub max_bytes: u64,
    /// Size never drops the user's versions that are younger than this. The default is 7 days.
    pub min_age: Duration,
}

impl Default for Expiry {
    fn default() -> Self {
        Self {
            max_age: 30 * DAY,
            max_bytes: 10 << 30,
            min_age: 7 * DAY,
        }
    }
}

/// What was dropped from one journal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Expired {
    /// The name of the journal's sandbox.
    pub sandbox: String,
    /// Whether the whole journal is gone, and not only some of its checkpoints.
    pub is_whole: bool,
    /// The space that was freed.
    pub bytes: u64,
}

fn ago(age: Duration) -> SystemTime {
    SystemTime::now()
        .checked_sub(age)
        .unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Drops what `expiry` says from the journals in `journals_dir`. A journal that a command is using
/// is left for the next time.
pub(crate) fn expire(journals_dir: &Path, expiry: &Expiry) -> Result<Vec<Expired>> {
    remove_remains(journals_dir, expiry)?;
    let mut expired = Vec::new();
    let mut kept = Vec::new();
    let mut total = 0;
    for path in JournalDir::list(journals_dir)? {
        let journal = match JournalDir::open(&path) {
            Ok(Some(journal)) => journal,
            Ok(None) | Err(Error::JournalDamaged { .. } | Error::NewerJournal { .. }) => continue,
            Err(error) => return Err(error),
        };
        let dropped = drop_older_than(&journal, ago(expiry.max_age))?;
        if !dropped.as_ref().is_some_and(|dropped| dropped.is_whole) {
            total += journal.size()?;
            let latest = journal.checkpoints()?.pop();
            kept.push((
                latest.and_then(|latest| journal.last_written(latest)),
                journal,
            ));
        }
        expired.extend(dropped);
    }

    kept.sort_by_key(|(last_written, _)| *last_written);
    for (_, journal) in &kept {
        if total > expiry.max_bytes
            && let Some(dropped) = drop_older_than(journal, ago(expiry.min_age))?
        {
            total = total.saturating_sub(dropped.bytes);
            expired.push(dropped);
        }
    }
    // The latest journal is the one that the user is most likely to need, checkpoints and all.
    kept.pop();
    for (_, journal) in &kept {
        if total > expiry.max_bytes && journal.path().exists() && !journal.is_running()? {
            let bytes = thin(journal, Pressure::Expiry)?;
            total = total.saturating_sub(bytes);
            expired.extend((bytes > 0).then(|| Expired {
                sandbox: journal.manifest.sandbox.clone(),
                is_whole: false,
                bytes,
            }));
        }
    }
    Ok(expired)
}

/// Drops the checkpoints whose changes were all recorded before `cutoff`, and the journal itself if
/// that leaves none. A running sandbox keeps the checkpoint that it is writing to.
pub(crate) fn drop_older_than(journal: &JournalDir, cutoff: SystemTime) -> Result<Option<Expired>> {
    let Some(_lock) = journal.try_lock()? else {
        return Ok(None);
    };
    let numbers = journal.checkpoints()?;
    let is_old = |number: &u32| {
        journal
            .last_written(*number)
            .is_none_or(|time| time < cutoff)
    };
    let expired = |is_whole, bytes| Expired {
        sandbox: journal.manifest.sandbox.clone(),
        is_whole,
        bytes,
    };
    if numbers.iter().all(is_old) && !journal.is_running()? {
        let bytes = journal.size()?;
        journal.remove()?;
        info!(path = ?journal.path(), bytes, "dropped a journal");
        return Ok(Some(expired(true, bytes)));
    }

    // What remains must begin with a checkpoint that can be returned to.
    let thinned = journal.thinned().checkpoints;
    let old = numbers.iter().take_while(|number| is_old(number)).count();
    let candidates = numbers.iter().take(old + 1);
    let Some(&first_kept) = candidates.rev().find(|number| !thinned.contains(number)) else {
        return Ok(None);
    };
    let mut bytes = 0;
    for &number in numbers.iter().take_while(|&&number| number < first_kept) {
        for dir in SegmentId::both(number).map(SegmentId::dir) {
            bytes += journal.size_of(&dir)?;
            journal
                .root
                .remove_all(&dir)
                .context("expire", journal.path())?;
        }
    }
    Ok((bytes > 0).then(|| expired(false, bytes)))
}

/// Deletes what a killed removal or creation left, and journals that have long been too damaged to
/// open.
fn remove_remains(journals_dir: &Path, expiry: &Expiry) -> Result<()> {
    for entry in fs::read_dir(journals_dir)
        .context("list", journals_dir)?
        .flatten()
    {
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        let modified = entry.metadata().and_then(|meta| meta.modified());
        let is_unusable = || {
            name.starts_with('.')
                || matches!(JournalDir::open(&path), Err(Error::JournalDamaged { .. }))
        };
        let is_old = modified.is_ok_and(|time| time < ago(expiry.max_age));
        if (name.starts_with(REMOVED_PREFIX) || (is_old && is_unusable()))
            && path.is_dir()
            && let Err(error) = fs::remove_dir_all(&path)
        {
            warn!(%error, ?path, "cannot remove the remains of a journal");
        }
    }
    Ok(())
}

//! The locks on one file: the guest's own list, and the locks on the host that stand for it.
//!
//! One open file on the host holds the union of the guest's locks of a family. So conflicts within
//! the guest are found in the list, and conflicts with anyone else by the host's kernel.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::io::Errno;

use super::host_file::{Family, HostFile};
use super::list::{Holder, Lock, LockList};
use super::sqlite;
use crate::common::disk::fail;
use crate::common::ofd::{Kind, Range, find_conflict};
use crate::common::sqlite::{Header, SHARED_LOCK};
use crate::jailed::fuse::files::is_ctime_stable;
use crate::jailed::fuse::nodes::{Backing, Stamp};

/// A write through a mapping sets the file's ctime, unless the page is already dirty. Linux cleans
/// a page well within this time.
const DIRTY_PAGE_SECONDS: i64 = 60;

/// The file that a node is stored in now.
#[derive(Debug)]
pub(super) struct Source {
    pub(super) file: Arc<File>,
    pub(super) is_writable: bool,
    pub(super) backing: Backing,
}

/// Identifies a file's content and attributes. Two equal versions have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    backing: Backing,
    stamp: Stamp,
    links: u64,
    header: Option<Header>,
}

/// The locks of one family on one file.
#[derive(Debug, Default)]
pub(super) struct LockSet {
    pub(super) list: LockList,
    /// Present while the list has a lock, or a request is in progress.
    pub(super) host: Option<HostFile>,
}

impl LockSet {
    /// Prepares to take locks on `source`. Moves the existing locks there if the file has been
    /// copied to another layer, or if only `source` can take write locks. Fails with `EAGAIN`, and
    /// changes nothing, if someone else has locked the copy.
    pub(super) fn attach(&mut self, source: Source, family: Family) -> io::Result<()> {
        let needs_writable = source.is_writable && family == Family::Fcntl;
        if let Some(host) = &self.host
            && host.backing == source.backing
            && (host.is_writable || !needs_writable)
        {
            return Ok(());
        }
        let host = HostFile::new(source.file, source.is_writable, source.backing, family);
        for lock in self.list.all() {
            host.set(lock.kind, lock.range)?;
        }
        self.host = Some(host);
        Ok(())
    }

    fn host(&self) -> io::Result<&HostFile> {
        Ok(self.host.as_ref().ok_or(Errno::NOLCK)?)
    }

    /// Takes a read or write lock that conflicts with none in the list. Fails with `EAGAIN` if one
    /// on the host is in the way. Returns whether the lock claims a database (see [`sqlite`]) and keeps
    /// others out of it.
    pub(super) fn lock(&mut self, lock: Lock, is_shm: bool) -> io::Result<bool> {
        let host = self.host()?;
        let mut is_claim = sqlite::is_claim(lock, is_shm, &host.file);
        if !is_claim {
            host.set(lock.kind, lock.range)?;
            // A database's mode can change until it is locked.
            is_claim = sqlite::is_claim(lock, is_shm, &host.file);
        }
        if is_claim && let Err(error) = claim(host, lock.range) {
            self.unlock_gaps(lock.range);
            return Err(error);
        }
        let keeps_others_out = is_claim && host.is_writable && !is_shm;
        self.list.apply(lock);
        Ok(keeps_others_out)
    }

    /// Releases what the owner of `lock` holds in its range.
    pub(super) fn unlock(&mut self, lock: Lock) {
        let kind = Kind::Unlock;
        self.list.apply(Lock { kind, ..lock });
        self.unlock_gaps(lock.range);
    }

    /// Releases the locks of the holders that match.
    pub(super) fn unlock_all(&mut self, matches: impl Fn(&Holder) -> bool) {
        if let Some(range) = self.list.remove(matches) {
            self.unlock_gaps(range);
        }
    }

    /// Unlocks the parts of `range` on the host that nobody in the guest holds.
    fn unlock_gaps(&self, range: Range) {
        if let Some(host) = &self.host {
            for gap in self.list.gaps(range) {
                host.unlock(gap);
            }
        }
    }

    /// Returns the file's version, or `None` if the file could change without getting another.
    /// `is_database` says that it is only written by SQLite, which does not write to mappings.
    pub(super) fn version(&self, is_database: bool) -> Option<Version> {
        let host = self.host.as_ref()?;
        // Without a version the guest only refreshes its cache once more.
        let meta = host.file.metadata().ok()?;
        let header = is_database.then(|| Header::read(&host.file));
        let is_reliable = match header {
            Some(header) => !header.is_wal() || is_ctime_stable(&meta),
            None => {
                let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs();
                let age = now.cast_signed().saturating_sub(meta.ctime());
                meta.len() == 0 || age > DIRTY_PAGE_SECONDS
            }
        };
        is_reliable.then(|| Version {
            backing: host.backing,
            stamp: Stamp::of_inode(&meta),
            links: meta.nlink(),
            header,
        })
    }

    /// Returns whether `request` gives up a write lock under which the guest may have written to a
    /// mapping of the file.
    pub(super) fn ends_mapped_writes(&self, request: Lock, is_shm: bool) -> bool {
        let mut replaced = self.list.replaced_by(request);
        let is_empty = |host: &HostFile| host.file.metadata().is_ok_and(|meta| meta.len() == 0);
        request.kind != Kind::Write
            && replaced
                .any(|lock| lock.kind == Kind::Write && !sqlite::is_sqlite_lock(lock.range, is_shm))
            && !self.host.as_ref().is_some_and(is_empty)
    }

    /// Returns whether `request` gives up the lock under which SQLite writes to a database.
    pub(super) fn ends_database_writes(&self, request: Lock) -> bool {
        let mut replaced = self.list.replaced_by(request);
        request.kind != Kind::Write
            && request.range.contains(SHARED_LOCK)
            && replaced.any(|lock| lock.kind == Kind::Write && lock.range.contains(SHARED_LOCK))
    }
}

/// Locks `range` against everyone outside the guest. A file that is not open for writing can take
/// only a read lock, so that is refused while anyone else has one.
fn claim(host: &HostFile, range: Range) -> io::Result<()> {
    if host.is_writable {
        return host.set(Kind::Write, range);
    }
    host.set(Kind::Read, range)?;
    match find_conflict(&host.file, Kind::Write, range)? {
        Some(_) => fail(Errno::AGAIN),
        None => Ok(()),
    }
}

/// What the server knows about the locks on one node.
#[derive(Debug, Default)]
pub(super) struct LockedFile {
    flock: LockSet,
    pub(super) fcntl: LockSet,
    /// The version that the guest's cache is known to agree with.
    pub(super) cached_version: Option<Version>,
    /// Whether a lock outside the guest has been in the way since the last one was granted.
    pub(super) is_contended: bool,
    /// The view and path of the database, while the guest has claimed it.
    pub(super) claimed: Option<(usize, PathBuf)>,
}

impl LockedFile {
    pub(super) fn set(&self, family: Family) -> &LockSet {
        match family {
            Family::Flock => &self.flock,
            Family::Fcntl => &self.fcntl,
        }
    }

    pub(super) fn set_mut(&mut self, family: Family) -> &mut LockSet {
        match family {
            Family::Flock => &mut self.flock,
            Family::Fcntl => &mut self.fcntl,
        }
    }

    pub(super) fn lock_count(&self) -> usize {
        self.flock.list.all().len() + self.fcntl.list.all().len()
    }

    pub(super) fn descriptor_count(&self) -> usize {
        usize::from(self.flock.host.is_some()) + usize::from(self.fcntl.host.is_some())
    }
}

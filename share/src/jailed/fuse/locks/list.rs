//! The locks that the guest holds on one file, with POSIX's rules for ranges. This does no I/O.

use crate::common::ofd::{Kind, Range};

/// Who holds a lock, and through which open file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Holder {
    /// The guest kernel's number for a process (POSIX locks) or an open file (OFD locks, `flock`).
    /// Locks of one owner never conflict.
    pub(super) owner: u64,
    pub(super) handle: u64,
    pub(super) process: u32,
    /// The process's descriptor, if closing it ends the lock and sends no `FLUSH`.
    pub(super) unflushed_fd: Option<u32>,
}

/// A lock, or a request to change one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lock {
    pub(super) holder: Holder,
    pub(super) range: Range,
    pub(super) kind: Kind,
}

/// Read and write locks. Those of one owner never overlap.
#[derive(Debug, Default)]
pub(super) struct LockList(Vec<Lock>);

impl LockList {
    pub(super) fn all(&self) -> &[Lock] {
        &self.0
    }

    /// Returns the locks that `request` would replace, wholly or in part.
    pub(super) fn replaced_by(&self, request: Lock) -> impl Iterator<Item = &Lock> {
        self.0.iter().filter(move |lock| {
            lock.holder.owner == request.holder.owner && lock.range.overlaps(request.range)
        })
    }

    /// Returns another owner's lock that is in the way of the read or write lock `request`.
    pub(super) fn conflict(&self, request: Lock) -> Option<Lock> {
        self.0.iter().copied().find(|lock| {
            lock.holder.owner != request.holder.owner
                && lock.range.overlaps(request.range)
                && (lock.kind == Kind::Write || request.kind == Kind::Write)
        })
    }

    /// Returns whether `request` could make the list longer.
    pub(super) fn may_grow(&self, request: Lock) -> bool {
        let Range { start, end } = request.range;
        let is_split = |lock: &Lock| lock.range.start < start && end < lock.range.end;
        request.kind != Kind::Unlock || self.replaced_by(request).any(is_split)
    }

    /// Makes the change, whatever other owners hold.
    pub(super) fn apply(&mut self, request: Lock) {
        let cut = request.range;
        let mut added = request;
        for lock in std::mem::take(&mut self.0) {
            let Range { start, end } = lock.range;
            let touches = start <= cut.end + 1 && cut.start <= end + 1;
            if touches && lock.holder == request.holder && lock.kind == request.kind {
                added.range = added.range.span(lock.range);
            } else if lock.holder.owner != request.holder.owner || !lock.range.overlaps(cut) {
                self.0.push(lock);
            } else {
                if start < cut.start {
                    let range = Range::new(start, cut.start - 1);
                    self.0.push(Lock { range, ..lock });
                }
                if cut.end < end {
                    let range = Range::new(cut.end + 1, end);
                    self.0.push(Lock { range, ..lock });
                }
            }
        }
        if added.kind != Kind::Unlock {
            self.0.push(added);
        }
    }

    /// Removes the locks of the holders that match. Returns a range that contains them, if any.
    pub(super) fn remove(&mut self, matches: impl Fn(&Holder) -> bool) -> Option<Range> {
        let removed = self.0.extract_if(.., |lock| matches(&lock.holder));
        removed.map(|lock| lock.range).reduce(Range::span)
    }

    /// Returns the parts of `range` that nobody has locked.
    pub(super) fn gaps(&self, range: Range) -> Vec<Range> {
        let locked = self.0.iter().map(|lock| lock.range);
        let mut locked: Vec<_> = locked.filter(|other| other.overlaps(range)).collect();
        locked.sort_unstable_by_key(|other| other.start);

        let mut gaps = Vec::new();
        let mut next = range.start;
        for other in locked {
            if next < other.start {
                gaps.push(Range::new(next, other.start - 1));
            }
            next = next.max(other.end + 1);
        }
        if next <= range.end {
            gaps.push(Range::new(next, range.end));
        }
        gaps
    }
}

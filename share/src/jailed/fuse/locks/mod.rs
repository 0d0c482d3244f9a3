//! File locks. A guest's `flock`, POSIX or OFD lock is a real lock on the host's file, so it also
//! holds against other sandboxes, and the host's kernel releases it if this process dies.
//!
//! The guest's kernel keeps no record of these locks, and leaves four things to the server. For
//! each, the server gives a task to the guest agent (`agent`), because FUSE over virtio-fs has no
//! other way.
//!
//! - **Caches.** A lock is granted only after the guest has dropped what it has cached of a file
//!   that may have changed. If the guest had to wait for someone outside it, it also drops its
//!   cached names. A write lock is released only after the guest has written its dirty mapped
//!   pages.
//! - **Signals.** A request that waits for a lock has its reply deferred, so it occupies no thread.
//!   virtio-fs never sends `INTERRUPT`, and not even `SIGKILL` ends the wait. So the guest agent
//!   looks at the waiting threads.
//! - **Closes.** A POSIX lock ends when its process closes the file, which `FLUSH` reports. That
//!   costs a round trip, so most opens turn it off. A lock on such a file ends with `RELEASE`, the
//!   close of the last copy of the descriptor. In case a child has inherited a copy, the guest agent
//!   also looks whether the process still has its own.
//! - **Deadlocks**, which fail a request for a POSIX lock but not one for an OFD lock. The two
//!   requests look alike.
//!
//! Locks on directories never reach the server, so they hold only within the guest.

mod agent;
mod file;
mod host_file;
mod list;
#[cfg(test)]
mod locks_test;
mod reply;
mod sqlite;
mod table;
mod timer;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use belljar_policy::paths::database_of;
use belljar_protocol::frame;
use belljar_protocol::locks::{BUFFER_BYTES, IOCTL};
use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use self::file::Source;
use self::host_file::Family;
use self::list::{Holder, Lock};
pub(super) use self::reply::Replied;
use self::reply::Responder;
use self::table::{Request, Table, ToDo};
use self::timer::TimedTable;
use super::args::Args;
use super::files::has_flag;
use super::nodes::NodeId;
use super::state::{Location, State};
use super::wire::{self, FileLock, InHeader, LockIn, OpenOut, op};
use crate::Reply;
use crate::common::disk::fail;
use crate::common::ofd::{Kind, Range, find_conflict, kind_from_type, type_from_kind};
use crate::jailed::broker_client::BrokerClient;

/// The requests that [`State::dispatch_lock`] handles.
pub(super) const OPCODES: [u32; 5] = [op::FLUSH, op::GETLK, op::SETLK, op::SETLKW, op::IOCTL];

/// The bit that is set in the handle of a file whose close sends no `FLUSH`. The bit below it is
/// [`WRITE_HANDLE`](super::files::WRITE_HANDLE), and the bits above it are a serial number.
const UNFLUSHED_HANDLE: u64 = 1 << 1;
const HANDLE_STEP: u64 = 1 << 2;
/// The handle of a file that the guest agent opens to refresh its cache. No other has the serial
/// number 0.
pub(super) const AGENT_HANDLE: u64 = UNFLUSHED_HANDLE;

/// The guest's file locks.
#[derive(Debug)]
pub(super) struct Locks {
    table: TimedTable,
    last_handle: u64,
}

impl Locks {
    pub(super) fn new(broker: Arc<BrokerClient>) -> Self {
        Self {
            table: TimedTable::new(Table::new(broker)),
            last_handle: 0,
        }
    }

    /// Completes the reply to an open with `flags`: makes its handle unique, and decides whether a
    /// close sends `FLUSH`.
    ///
    /// It does for a file that has been locked before, and for one that is open for reading and
    /// writing. Most locks are taken on those, and only those can have dirty mapped pages, for
    /// which a close without `FLUSH` would not wait.
    pub(super) fn number_handle(&mut self, node: NodeId, flags: u32, opened: OpenOut) -> OpenOut {
        self.last_handle = self.last_handle.wrapping_add(HANDLE_STEP);
        let mut opened = OpenOut {
            handle: opened.handle | self.last_handle,
            ..opened
        };
        if !has_flag(flags, OFlags::RDWR) && self.table.lock().file(node).is_none() {
            opened.handle |= UNFLUSHED_HANDLE;
            opened.flags |= wire::OPEN_NO_FLUSH;
        }
        opened
    }

    /// If `thread` is the guest agent's, returns the reply to its open. The reply makes the guest
    /// drop the file's cached pages. It opens nothing on the host, so it cannot fail.
    pub(super) fn open_for_agent(&self, thread: u32) -> Option<OpenOut> {
        self.table.lock().agent.is_agent(thread).then(|| OpenOut {
            handle: AGENT_HANDLE,
            ..OpenOut::default()
        })
    }

    /// Releases the locks that were taken through a handle, which the guest has closed for good.
    pub(super) fn release(&self, node: NodeId, handle: u64) {
        let mut table = self.table.lock();
        table.release(node, |holder| holder.handle == handle);
    }

    pub(super) fn forget(&self, node: NodeId) {
        self.table.lock().forget(node);
    }

    /// Handles the guest agent's call for tasks. Fails with `ENOTTY` for any other `ioctl`.
    fn ioctl(
        &mut self,
        header: &InHeader,
        mut args: Args<'_, impl crate::Request>,
        reply: &mut impl Reply,
    ) -> io::Result<Replied> {
        if header.node != wire::ROOT || args.get::<wire::IoctlIn>()?.command != IOCTL {
            return fail(Errno::NOTTY);
        }
        let buffer: [u8; BUFFER_BYTES] = args.get()?;
        let answers = frame::read(buffer.as_slice(), BUFFER_BYTES)?;
        self.table.change(|table| {
            let call = Responder::defer(header.unique, reply).ok_or(Errno::NOBUFS)?;
            table.handle_answers(header.pid, call, answers);
            Ok(Replied::Later)
        })
    }
}

/// Checks a lock request, and returns the lock that it describes.
fn parse(request: &LockIn) -> io::Result<Lock> {
    let range = Range::new(request.lock.start, request.lock.end);
    let is_flock = request.flags & wire::LOCK_FLOCK != 0;
    if range.start > range.end || !Range::WHOLE_FILE.contains(range) {
        return fail(Errno::INVAL);
    }
    Ok(Lock {
        holder: Holder {
            owner: request.owner,
            handle: request.handle,
            process: request.lock.pid,
            unflushed_fd: None,
        },
        range: if is_flock { Range::WHOLE_FILE } else { range },
        kind: kind_from_type(request.lock.kind)?,
    })
}

impl State {
    /// Handles a request whose opcode is in [`OPCODES`].
    pub(super) fn dispatch_lock(
        &mut self,
        header: &InHeader,
        mut args: Args<'_, impl crate::Request>,
        reply: &mut impl Reply,
    ) -> io::Result<Replied> {
        match header.opcode {
            op::FLUSH => {
                let owner = args.get::<wire::FlushIn>()?.lock_owner;
                let mut table = self.locks.table.lock();
                table.release(header.node, |holder| holder.owner == owner);
            }
            op::GETLK => {
                let found = self.test_lock(header.node, parse(&args.get()?)?)?;
                reply.write_all(found.as_bytes())?;
            }
            op::IOCTL => return self.locks.ioctl(header, args, reply),
            _ => return self.set_lock(header, &args.get()?, reply),
        }
        Ok(Replied::Now)
    }

    /// Handles `GETLK`: returns a lock that is in the way of `wanted`. A lock from outside the guest
    /// has the process id 0, as one from another PID namespace does.
    fn test_lock(&mut self, node: NodeId, wanted: Lock) -> io::Result<FileLock> {
        let describe = |kind, range: Range, pid| FileLock {
            start: range.start,
            end: range.end,
            kind: type_from_kind(kind),
            pid,
        };
        let own_file = self.file(node, false)?;
        let table = self.locks.table.lock();
        let set = table.file(node).map(|file| &file.fcntl);
        if let Some(lock) = set.and_then(|set| set.list.conflict(wanted)) {
            return Ok(describe(lock.kind, lock.range, lock.holder.process));
        }
        // Asking through the file that holds the guest's locks leaves those out.
        let host = set.and_then(|set| set.host.as_ref());
        let file = host.map_or(&own_file, |host| &host.file);
        let found = find_conflict(file, wanted.kind, wanted.range)?;
        let (kind, range) = found.unwrap_or((Kind::Unlock, wanted.range));
        Ok(describe(kind, range, 0))
    }

    /// Returns whether a program outside the guest has a lock on the host's file at `at`. A file that
    /// cannot be opened or locked has none.
    pub(super) fn is_locked_outside(&self, id: NodeId, at: &Location) -> io::Result<bool> {
        let Ok(file) = self.view(at.view)?.host.open_regular(&at.path) else {
            return Ok(false);
        };
        let table = self.locks.table.lock();
        let guests = |family| table.file(id)?.set(family).host.as_ref();
        // Asking through the file that holds the guest's locks leaves those out.
        let asked = guests(Family::Fcntl).map_or(&file, |host| &host.file);
        if matches!(
            find_conflict(asked, Kind::Write, Range::WHOLE_FILE),
            Ok(Some(_))
        ) {
            return Ok(true);
        }
        // `flock` can be tested only by taking it. Closing the file releases it again.
        Ok(guests(Family::Flock).is_none()
            && flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN))
    }

    /// Handles `SETLK` and `SETLKW`.
    fn set_lock(
        &mut self,
        header: &InHeader,
        arguments: &LockIn,
        reply: &mut impl Reply,
    ) -> io::Result<Replied> {
        let lock = parse(arguments)?;
        let is_fcntl = arguments.flags & wire::LOCK_FLOCK == 0;
        let waits = header.opcode == op::SETLKW;
        let node = self.nodes.get(header.node)?;
        let mut names = node.names.iter();
        let mut request = Request {
            node: header.node,
            family: if is_fcntl {
                Family::Fcntl
            } else {
                Family::Flock
            },
            lock,
            thread: header.pid,
            waits,
            is_shm: names.any(|(_, name)| sqlite::is_shm_name(name.as_ref())),
            database: None,
            to_do: ToDo {
                write_back: node.writers > 0,
                find_descriptor: is_fcntl && lock.holder.handle & UNFLUSHED_HANDLE != 0,
                check_blocker: true,
                check_deadlock: is_fcntl && waits,
            },
        };
        let source = match lock.kind {
            Kind::Unlock => None,
            Kind::Read | Kind::Write => Some(self.lock_source(&mut request)?),
        };
        let defer = || Responder::defer(header.unique, reply);
        self.locks
            .table
            .change(|table| table.start(request, source, defer))
    }

    /// Returns the open file on which to take the request's lock. Also fills in the path of a
    /// database that the request claims.
    fn lock_source(&mut self, request: &mut Request) -> io::Result<Source> {
        let id = request.node;
        let mut file = self.file(id, false)?;
        let mut is_writable = self.descriptors.get(id).is_some_and(|open| open.writable);
        let is_claim = sqlite::is_claim(request.lock, request.is_shm, &file);
        let is_write_lock = request.family == Family::Fcntl && request.lock.kind == Kind::Write;

        if (is_claim || (is_write_lock && !is_writable))
            && let Some(location) = self.locate_if_named(id)?
        {
            // Locating the node may have moved it to another file.
            is_writable = self.may_open_to_lock(id, &location)?;
            file = self.file_at(id, Some(&location), is_writable)?;
            is_writable |= self.descriptors.get(id).is_some_and(|open| open.writable);
            if is_claim {
                let database = database_of(&location.path).filter(|_| request.is_shm);
                request.database = Some((location.view, database.unwrap_or(&location.path).into()));
            }
        }
        Ok(Source {
            file,
            is_writable,
            backing: self.nodes.get(id)?.backing,
        })
    }

    /// Returns whether the server may open a file for writing, in order to take a write lock on it.
    /// That needs the right to write. Unless the guest has the file open for writing, it also needs
    /// a mode that allows it.
    fn may_open_to_lock(&self, id: NodeId, at: &Location) -> io::Result<bool> {
        let is_writer = self.nodes.get(id)?.writers > 0;
        let is_allowed = !self.share_of(id)?.readonly && !at.entry.is_guarded_original();
        Ok(is_allowed && (is_writer || at.entry.meta.mode() & 0o200 != 0))
    }
}

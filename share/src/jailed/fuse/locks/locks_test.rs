//! Tests of locks against the host's kernel, with a fake guest and a fake guest agent.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use belljar_policy::paths::Disposition;
use belljar_protocol::frame;
use belljar_protocol::locks::{Answer, BUFFER_BYTES, IOCTL, Task};
use rustix::fs::OFlags;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::host_file::{Family, HostFile};
use super::table::{MAX_LOCKS, MAX_WAITERS};
use crate::WalConflict;
use crate::common::ofd::Kind::{self, Read, Unlock, Write};
use crate::common::ofd::{Range, find_conflict, kind_from_type, type_from_kind};
use crate::common::sqlite::SHARED_LOCK;
use crate::common::view::Layer;
use crate::jailed::fuse::nodes::Backing;
use crate::jailed::fuse::wire::{self, FileLock, LockIn, op};
use crate::testing::{Fixture, FuseResult, Guest, OpenFile, TOP};

const ALL: Range = Range::WHOLE_FILE;
const AGENT_THREAD: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(60);
const WAL_HEADER: &str = "SQLite format 3\0\x10\0\x02\x02";
const ROLLBACK_HEADER: &str = "SQLite format 3\0\x10\0\x01\x01";

type Pending = Receiver<FuseResult<Vec<u8>>>;

/// A guest whose agent answers the server's tasks while the test waits for a reply.
struct Locker {
    guest: Guest,
    call: RefCell<Pending>,
    tasks: RefCell<Vec<Task>>,
    answer: fn(Task) -> Answer,
}

/// Answers as if nothing had happened in the guest, and every lock were a POSIX lock.
fn usual_answer(task: Task) -> Answer {
    match task {
        Task::Refresh { .. } => Answer::Yes,
        Task::FindPosixDescriptor { .. } => Answer::Descriptor(3),
        Task::IsInterrupted { .. } | Task::IsClosed { .. } => Answer::No,
    }
}

fn ask_for_tasks(guest: &Guest, answers: &[Answer]) -> Pending {
    let mut buffer = frame::encode(&answers).unwrap();
    buffer.resize(BUFFER_BYTES, 0);
    let ioctl = wire::IoctlIn {
        command: IOCTL,
        ..Default::default()
    };
    let parts = [ioctl.as_bytes(), &buffer];
    guest.send(AGENT_THREAD, op::IOCTL, wire::ROOT, &parts)
}

impl Locker {
    fn new(fixture: &Fixture) -> Self {
        let guest = fixture.start();
        Self {
            call: ask_for_tasks(&guest, &[]).into(),
            guest,
            tasks: RefCell::default(),
            answer: usual_answer,
        }
    }

    fn open(&self, path: &str) -> OpenFile {
        self.guest.open(path, OFlags::RDWR).unwrap()
    }

    /// Does the tasks that arrive within `timeout`.
    fn do_tasks(&self, timeout: Duration) {
        let Ok(body) = self.call.borrow().recv_timeout(timeout) else {
            return;
        };
        let body = body.unwrap();
        let tasks: Vec<Task> = frame::read(&body[16..], BUFFER_BYTES).unwrap();
        let answers: Vec<_> = tasks.iter().copied().map(self.answer).collect();
        self.tasks.borrow_mut().extend(tasks);
        self.call.replace(ask_for_tasks(&self.guest, &answers));
    }

    fn wait(&self, pending: &Pending) -> FuseResult<()> {
        let start = Instant::now();
        loop {
            if let Ok(reply) = pending.try_recv() {
                return reply.map(drop);
            }
            assert!(start.elapsed() < TIMEOUT, "no reply");
            self.do_tasks(Duration::from_millis(5));
        }
    }

    /// Sends a request. The owner's number is also that of its process and its thread.
    fn send(&self, opcode: u32, file: OpenFile, owner: u32, kind: Kind, range: Range) -> Pending {
        self.send_with(opcode, 0, file, owner, kind, range)
    }

    fn send_with(
        &self,
        opcode: u32,
        flags: u32,
        file: OpenFile,
        owner: u32,
        kind: Kind,
        range: Range,
    ) -> Pending {
        let request = LockIn {
            handle: file.handle,
            owner: owner.into(),
            lock: FileLock {
                start: range.start,
                end: range.end,
                kind: type_from_kind(kind),
                pid: owner,
            },
            flags,
            padding: 0,
        };
        self.guest
            .send(owner, opcode, file.node, &[request.as_bytes()])
    }

    fn set(&self, file: OpenFile, owner: u32, kind: Kind, range: Range) -> FuseResult<()> {
        self.wait(&self.send(op::SETLK, file, owner, kind, range))
    }

    fn flock(&self, file: OpenFile, owner: u32, kind: Kind) -> FuseResult<()> {
        self.wait(&self.send_with(op::SETLK, wire::LOCK_FLOCK, file, owner, kind, ALL))
    }

    fn test(&self, file: OpenFile, owner: u32, kind: Kind, range: Range) -> FileLock {
        let reply = self.send(op::GETLK, file, owner, kind, range);
        FileLock::read_from_bytes(&reply.recv().unwrap().unwrap()).unwrap()
    }

    fn flush(&self, file: OpenFile, owner: u64) {
        let flush = [file.handle, 0, owner];
        let parts = [flush.as_bytes()];
        self.guest.call(op::FLUSH, file.node, &parts).unwrap();
    }

    /// Returns the number of refreshes since the last call.
    fn refreshes(&self) -> usize {
        let tasks = self.tasks.take().into_iter();
        tasks
            .filter(|task| matches!(task, Task::Refresh { .. }))
            .count()
    }
}

/// Opens a file as a program on the host would.
fn on_host(fixture: &Fixture, path: &str, family: Family) -> HostFile {
    let mut options = File::options();
    let file = options.read(true).write(true).open(fixture.path(path));
    let file = file.unwrap();
    let backing = Backing::new(Layer::Host, &file.metadata().unwrap());
    HostFile::new(Arc::new(file), true, backing, family)
}

fn is_free(fixture: &Fixture, path: &str, kind: Kind, range: Range) -> bool {
    let host = on_host(fixture, path, Family::Fcntl);
    host.set(kind, range).is_ok()
}

/// Three owners in the guest and one on the host lock at random. Every result, and what the host
/// sees afterwards, is the same as when all four lock a twin file on the host.
#[test]
fn same_results_as_the_kernel() {
    for family in [Family::Fcntl, Family::Flock] {
        let fixture = Fixture::new(&[("file", "x"), ("twin", "x")]);
        let locker = Locker::new(&fixture);
        let file = locker.open("file");
        let host = on_host(&fixture, "file", family);
        let twins = [(); 4].map(|()| on_host(&fixture, "twin", family));
        let probes = ["file", "twin"].map(|path| on_host(&fixture, path, family));
        let mut random = fastrand::Rng::with_seed(16);
        for step in 0..3000 {
            let kind = [Read, Write, Unlock, Unlock][random.usize(..4)];
            let start = random.u64(..8);
            let end = [random.u64(start..8), start, ALL.end][random.usize(..3)];
            let range = Range::new(start, end);
            let index = random.u32(..4);
            let owner = index + 10;
            let twin = &twins[index as usize];
            if family == Family::Fcntl && index > 0 && kind != Unlock {
                let found = kind_from_type(locker.test(file, owner, kind, range).kind).unwrap();
                let expected = find_conflict(&twin.file, kind, range).unwrap();
                assert_eq!(found != Unlock, expected.is_some(), "step {step}");
            }
            let is_done = match (index, family) {
                (0, _) => host.set(kind, range).is_ok(),
                (_, Family::Fcntl) => locker.set(file, owner, kind, range).is_ok(),
                (_, Family::Flock) => locker.flock(file, owner, kind).is_ok(),
            };
            assert_eq!(is_done, twin.set(kind, range).is_ok(), "step {step}");

            for (byte, kind) in (0..9).flat_map(|byte| [(byte, Read), (byte, Write)]) {
                let [real, expected] = probes.each_ref().map(|probe| {
                    let is_free = probe.set(kind, Range::new(byte, byte)).is_ok();
                    probe.unlock(ALL);
                    is_free
                });
                assert_eq!(real, expected, "step {step}, byte {byte}");
            }
        }
    }
}

#[test]
fn each_way_to_lose_a_lock() {
    let fixture = Fixture::new(&[("file", "")]);
    let locker = Locker::new(&fixture);
    let is_unlocked = || is_free(&fixture, "file", Write, ALL);
    let file = locker.open("file");
    let other = locker.open("file");

    locker.set(file, 10, Write, ALL).unwrap();
    locker.flush(file, 11);
    assert!(!is_unlocked(), "another process's close");
    locker.flush(other, 10);
    assert!(is_unlocked(), "the owner's close of any descriptor");

    locker.set(file, 10, Write, ALL).unwrap();
    locker.guest.close(other);
    assert!(!is_unlocked(), "the last close of another open file");
    locker.guest.close(file);
    assert!(is_unlocked(), "the last close of its own");

    locker.set(locker.open("file"), 10, Write, ALL).unwrap();
    drop(locker);
    let start = Instant::now();
    while !is_unlocked() {
        assert!(start.elapsed() < TIMEOUT, "the server's end");
    }
}

/// A process that closes a descriptor without `FLUSH` loses its lock, although a child has a copy.
#[test]
fn unflushed_close() {
    let fixture = Fixture::new(&[("file", "")]);
    let mut locker = Locker::new(&fixture);
    let file = locker.guest.open("file", OFlags::WRONLY).unwrap();
    locker.set(file, 10, Write, ALL).unwrap();
    assert_eq!(locker.set(file, 11, Write, ALL), Err(Errno::AGAIN));

    locker.answer = |task| match task {
        Task::IsClosed { fd: 3, .. } => Answer::Yes,
        _ => usual_answer(task),
    };
    locker.set(file, 11, Write, ALL).unwrap();
    let start = Instant::now();
    while !is_free(&fixture, "file", Write, ALL) {
        assert!(start.elapsed() < TIMEOUT, "released with nobody asking");
        locker.do_tasks(Duration::from_millis(50));
    }
}

#[test]
fn waiting_and_interrupts() {
    let fixture = Fixture::new(&[("file", "")]);
    let mut locker = Locker::new(&fixture);
    let file = locker.open("file");
    let host = on_host(&fixture, "file", Family::Fcntl);
    host.set(Write, ALL).unwrap();
    let [first, interrupted, last] =
        [10, 11, 12].map(|owner| locker.send(op::SETLKW, file, owner, Write, ALL));
    locker.answer = |task| match task {
        Task::IsInterrupted { thread: 11 } => Answer::Yes,
        _ => usual_answer(task),
    };
    assert_eq!(locker.wait(&interrupted), Err(Errno::INTR));
    assert!(first.try_recv().is_err());

    drop(host);
    locker.wait(&first).unwrap();
    assert!(last.try_recv().is_err());
    locker.set(file, 10, Unlock, ALL).unwrap();
    locker.wait(&last).unwrap();
    assert_eq!(locker.test(file, 10, Read, ALL).pid, 12);
}

#[test]
fn waiters_and_locks_are_bounded() {
    let fixture = Fixture::new(&[("file", "")]);
    let locker = Locker::new(&fixture);
    let file = locker.open("file");
    locker.set(file, 2, Write, ALL).unwrap();
    let refused = (10..1000).position(|owner| {
        let pending = locker.send(op::SETLKW, file, owner, Read, ALL);
        pending.try_recv() == Ok(Err(Errno::NOLCK))
    });
    assert_eq!(refused, Some(MAX_WAITERS));
    drop(locker);

    // Spread the locks over files, because the cost of each grows with its file's locks.
    let locker = Locker::new(&fixture);
    let mut count = 0;
    for name in 0.. {
        let file = locker.guest.create(name.to_string(), OFlags::RDWR, 0o644);
        let file = file.unwrap();
        let lock = |byte: &u64| locker.set(file, 2, Write, Range::new(2 * byte, 2 * byte));
        let taken = (0..100).take_while(|byte| lock(byte).is_ok()).count();
        count += taken;
        if taken < 100 {
            assert_eq!(lock(&99), Err(Errno::NOLCK));
            break;
        }
    }
    assert_eq!(count, MAX_LOCKS);
}

/// The cache is refreshed before a lock is granted, unless the file is known to be unchanged.
#[test]
fn refresh_before_grant() {
    let fixture = Fixture::new(&[("db", ROLLBACK_HEADER), ("file", "x")]);
    let mut locker = Locker::new(&fixture);
    let db = locker.open("db");
    let transaction = |write: bool| {
        locker.set(db, 10, Read, SHARED_LOCK).unwrap();
        if write {
            locker.set(db, 10, Write, SHARED_LOCK).unwrap();
            locker.guest.write_at(db, 24, "guest").unwrap();
        }
        locker.set(db, 10, Unlock, ALL).unwrap();
        locker.refreshes()
    };
    assert_eq!([true, true, false].map(transaction), [1, 0, 0]);
    fixture.put("db", &format!("{ROLLBACK_HEADER}\0\0\0\0host!"));
    assert_eq!([false, false].map(transaction), [1, 0]);

    let file = locker.open("file");
    locker.flock(file, 10, Write).unwrap();
    assert_eq!(locker.refreshes(), 1);
    let unlock = locker.send_with(op::SETLK, wire::LOCK_FLOCK, file, 10, Unlock, ALL);
    let host = on_host(&fixture, "file", Family::Flock);
    assert!(host.set(Read, ALL).is_err(), "before the write-back");
    locker.wait(&unlock).unwrap();
    host.set(Read, ALL).unwrap();

    locker.answer = |_| Answer::Failed;
    assert_eq!(locker.set(file, 10, Write, ALL), Err(Errno::NOLCK));
    assert!(is_free(&fixture, "file", Write, ALL));
}

/// Only a lock that was held outside the guest makes the guest drop its cached names.
#[test]
fn names_are_dropped_after_contention() {
    let fixture = Fixture::new(&[("file", "")]);
    let locker = Locker::new(&fixture);
    let file = locker.open("file");
    let drops_names = || {
        locker.flock(file, 10, Write).unwrap();
        assert_eq!(locker.flock(file, 11, Write), Err(Errno::AGAIN));
        locker.flock(file, 10, Unlock).unwrap();
        let node = file.node;
        let drop_names = true;
        locker
            .tasks
            .take()
            .contains(&Task::Refresh { node, drop_names })
    };
    assert!(!drops_names());
    let host = on_host(&fixture, "file", Family::Flock);
    host.set(Read, ALL).unwrap();
    assert_eq!(locker.flock(file, 10, Write), Err(Errno::AGAIN));
    drop(host);
    assert!(drops_names());
    assert!(!drops_names());
}

#[test]
fn wal_database_has_one_side() {
    let fixture = Fixture::new(&[("db", WAL_HEADER), ("db-shm", "")]);
    let locker = Locker::new(&fixture);
    let (sender, conflicts) = mpsc::channel();
    let listener = move |conflict| drop(sender.send(conflict));
    locker.guest.host.on_wal_conflict(listener);
    let db = locker.guest.open("db", OFlags::RDONLY).unwrap();

    let host = on_host(&fixture, "db", Family::Fcntl);
    host.set(Read, SHARED_LOCK).unwrap();
    assert_eq!(locker.set(db, 10, Read, SHARED_LOCK), Err(Errno::AGAIN));
    let conflict = conflicts.recv_timeout(TIMEOUT).unwrap();
    assert_eq!(conflict, WalConflict::OpenElsewhere(fixture.path("db")));
    drop(host);

    for owner in [10, 11] {
        locker.set(db, owner, Read, SHARED_LOCK).unwrap();
    }
    locker.set(db, 10, Unlock, ALL).unwrap();
    let start = Instant::now();
    let conflict = loop {
        assert!(!is_free(&fixture, "db", Read, SHARED_LOCK));
        assert!(start.elapsed() < TIMEOUT);
        if let Ok(conflict) = conflicts.recv_timeout(Duration::from_millis(200)) {
            break conflict;
        }
    };
    assert_eq!(conflict, WalConflict::OpenInGuest(fixture.path("db")));
    locker.set(db, 11, Unlock, ALL).unwrap();
    assert!(is_free(&fixture, "db", Write, ALL));

    let in_use = Range::new(128, 128);
    locker.set(locker.open("db-shm"), 10, Read, in_use).unwrap();
    assert!(!is_free(&fixture, "db-shm", Read, in_use));
    for name in ["db-journal", "db-wal", "db-shm"] {
        assert_eq!(
            locker
                .guest
                .call(op::LOOKUP, TOP, &[name.as_bytes(), b"\0"])
                .unwrap()[16..24],
            [0; 8]
        );
    }
}

/// A guarded file is never opened for writing, so the guest can only share its lock. The locks
/// follow the file when it is copied into a store.
#[test]
fn guarded_files() {
    let files = [("ro", WAL_HEADER), ("held", "x")];
    let fixture = Fixture::new(&files).rule(Disposition::Readonly, "ro");
    let fixture = fixture.rule(Disposition::Hold, "held");
    let locker = Locker::new(&fixture);

    let readonly = locker.guest.open("ro", OFlags::RDONLY).unwrap();
    assert_eq!(locker.set(readonly, 10, Write, ALL), Err(Errno::BADF));
    let host = on_host(&fixture, "ro", Family::Fcntl);
    host.set(Read, SHARED_LOCK).unwrap();
    let refused = locker.set(readonly, 10, Read, SHARED_LOCK);
    assert_eq!(refused, Err(Errno::AGAIN));
    host.set(Write, ALL).unwrap();

    let reader = locker.guest.open("held", OFlags::RDONLY).unwrap();
    locker.set(reader, 10, Read, ALL).unwrap();
    assert!(!is_free(&fixture, "held", Write, ALL));
    let writer = locker.open("held");
    assert_eq!(locker.set(writer, 11, Write, ALL), Err(Errno::AGAIN));
    assert!(is_free(&fixture, "held", Write, ALL));
    locker.guest.close(reader);
    locker.set(writer, 11, Write, ALL).unwrap();
}

/// A write would give a file with an unseen hard link a copy of its own, which the host's lock would
/// not cover. The guest's own lock is no obstacle.
#[test]
fn locked_file_keeps_its_links() {
    for family in [Family::Fcntl, Family::Flock] {
        let fixture = Fixture::new(&[("db", "rows")]);
        fs::hard_link(fixture.path("db"), fixture.path("backup")).unwrap();
        let locker = Locker::new(&fixture);
        let links = || fs::metadata(fixture.path("db")).unwrap().nlink();

        let host = on_host(&fixture, "db", family);
        host.set(Read, SHARED_LOCK).unwrap();
        let refused = locker.guest.open("db", OFlags::RDWR).err();
        assert_eq!(refused, Some(Errno::BUSY), "{family:?}");
        assert_eq!(links(), 2);
        drop(host);

        let reader = locker.guest.open("db", OFlags::RDONLY).unwrap();
        locker.set(reader, 10, Read, ALL).unwrap();
        locker.flock(reader, 10, Read).unwrap();
        locker.open("db");
        assert_eq!(links(), 1);
    }
}

/// A lock outlives the eviction of its file's descriptor from the cache.
#[test]
fn lock_survives_eviction() {
    let fixture = Fixture::new(&[("file", "")]);
    let locker = Locker::new(&fixture);
    let file = locker.open("file");
    locker.set(file, 10, Write, Range::new(0, 0)).unwrap();
    let mut state = locker.guest.server.state.lock().unwrap();
    state.descriptors.close(file.node);
    drop(state);

    assert!(!is_free(&fixture, "file", Read, ALL));
    locker.set(file, 10, Write, ALL).unwrap();
    fs::remove_file(fixture.path("file")).unwrap();
    locker.set(file, 10, Unlock, ALL).unwrap();
}

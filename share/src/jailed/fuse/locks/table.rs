//! Carries out lock requests. A request goes through [`Table::step`] until it is done. Between two
//! steps it is *parked*: it waits for a lock, or for an answer from the guest agent.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belljar_protocol::locks::{Answer, Task};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::agent::{AgentQueue, Purpose};
use super::file::{LockedFile, Source, Version};
use super::host_file::Family;
use super::list::{Holder, Lock};
use super::reply::{Replied, Responder};
use super::sqlite;
use crate::common::disk::{fail, is_errno};
use crate::common::messages::WalClaim;
use crate::common::ofd::Kind;
use crate::common::sqlite::SHARED_LOCK;
use crate::jailed::broker_client::BrokerClient;
use crate::jailed::fuse::nodes::NodeId;

/// The limit on locks, which also take memory in the host's kernel.
pub(super) const MAX_LOCKS: usize = 16_384;
/// The limit on the descriptors that locks keep open. A quarter of the process's limit applies too.
const MAX_DESCRIPTORS: usize = 4096;
/// The limit on the requests that wait for a lock.
pub(super) const MAX_WAITERS: usize = 384;
/// The limit on parked requests. The transport has room for these and the guest agent's call.
const MAX_PARKED: usize = 448;
/// Linux follows a chain of waiting processes this far to find a deadlock.
const MAX_DEADLOCK_STEPS: usize = 10;

/// How often a waiting request tries again. The host's kernel has no wait that could be cancelled
/// without a signal.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How often waiting threads are checked for signals, and how much longer for each such thread.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
const SIGNAL_CHECK_TIME: Duration = Duration::from_millis(3);
/// How often descriptors that close without a `FLUSH` are checked, and for how long the guest
/// agent's call waits.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);

/// A request to take, change or release a lock.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) node: NodeId,
    pub(super) family: Family,
    pub(super) lock: Lock,
    /// The guest's thread that made the request.
    pub(super) thread: u32,
    /// Whether the request waits for a lock that is in its way.
    pub(super) waits: bool,
    /// Whether the file is named like SQLite's shared memory.
    pub(super) is_shm: bool,
    /// The view and path of the database, if the request claims one.
    pub(super) database: Option<(usize, PathBuf)>,
    pub(super) to_do: ToDo,
}

/// The questions that a request may still have to ask the guest agent.
#[derive(Debug)]
pub(super) struct ToDo {
    pub(super) write_back: bool,
    pub(super) find_descriptor: bool,
    pub(super) check_blocker: bool,
    pub(super) check_deadlock: bool,
}

/// What a parked request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    /// The release of a lock, in the guest or outside it.
    Lock,
    /// The writing of dirty pages, before a write lock is given up.
    WriteBack,
    /// The number of the descriptor, whose close will send no `FLUSH`.
    Descriptor,
    /// Whether the holder of the lock that is in the way still has this descriptor.
    Blocker(Holder, u32),
    /// Whether the request is for a POSIX lock. Only those fail if they would deadlock.
    Deadlock,
    /// The refresh of the guest's cache. The request has its lock, and the file has `version`.
    Refresh {
        version: Option<Version>,
        drop_names: bool,
    },
}

/// The result of a step: the request has succeeded (`None`), must pause, or has failed.
type Step = io::Result<Option<Pause>>;

#[derive(Debug)]
struct Parked {
    request: Request,
    pause: Pause,
    responder: Responder,
}

/// All of a guest's locks, and its unfinished requests.
#[derive(Debug)]
pub(super) struct Table {
    /// Every node that the guest has tried to lock, until the guest forgets it.
    files: HashMap<NodeId, LockedFile>,
    lock_count: usize,
    descriptor_count: usize,
    descriptor_limit: usize,
    /// The parked requests, in the order of their arrival.
    parked: BTreeMap<u64, Parked>,
    next_id: u64,
    pub(super) agent: AgentQueue,
    broker: Arc<BrokerClient>,
    last_signal_check: Instant,
    last_close_check: Instant,
}

impl Table {
    pub(super) fn new(broker: Arc<BrokerClient>) -> Self {
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let quarter = usize::try_from(allowed / 4).unwrap_or(usize::MAX);
        Self {
            files: HashMap::new(),
            lock_count: 0,
            descriptor_count: 0,
            descriptor_limit: quarter.min(MAX_DESCRIPTORS),
            parked: BTreeMap::new(),
            next_id: 0,
            agent: AgentQueue::default(),
            broker,
            last_signal_check: Instant::now(),
            last_close_check: Instant::now(),
        }
    }

    /// Returns the node's locks, if the guest has ever tried to take one.
    pub(super) fn file(&self, node: NodeId) -> Option<&LockedFile> {
        self.files.get(&node)
    }

    /// Runs `change` on a node's locks, and keeps the counts right. Returns `None` for a node that
    /// the guest has never tried to lock.
    fn change<T>(&mut self, node: NodeId, change: impl FnOnce(&mut LockedFile) -> T) -> Option<T> {
        let file = self.files.get_mut(&node)?;
        self.lock_count -= file.lock_count();
        self.descriptor_count -= file.descriptor_count();
        let result = change(file);
        self.lock_count += file.lock_count();
        self.descriptor_count += file.descriptor_count();
        Some(result)
    }

    /// Starts a request, and calls `defer` if it cannot finish at once. `source` is the node's
    /// file, which only a request to unlock may lack.
    pub(super) fn start(
        &mut self,
        request: Request,
        source: Option<Source>,
        defer: impl FnOnce() -> Option<Responder>,
    ) -> io::Result<Replied> {
        let node = request.node;
        let result = self
            .attach(&request, source)
            .and_then(|()| self.run_or_park(request, defer));
        self.after_change(node);
        result
    }

    /// Makes `source` the file on which the request takes its lock.
    fn attach(&mut self, request: &Request, source: Option<Source>) -> io::Result<()> {
        let Some(source) = source else {
            return Ok(());
        };
        let family = request.family;
        let file = self.files.entry(request.node).or_default();
        if file.set(family).host.is_none() && self.descriptor_count >= self.descriptor_limit {
            return fail(Errno::NOLCK);
        }
        match self.change(request.node, |file| {
            file.set_mut(family).attach(source, family)
        }) {
            // The locks that the guest already holds cannot follow the file to its copy.
            Some(Err(_)) if request.waits => fail(Errno::NOLCK),
            result => result.unwrap_or(Ok(())),
        }
    }

    fn run_or_park(
        &mut self,
        mut request: Request,
        defer: impl FnOnce() -> Option<Responder>,
    ) -> io::Result<Replied> {
        let mut step = self.step(&mut request);
        let mut defer = Some(defer).filter(|_| self.parked.len() < MAX_PARKED);
        while let Some(pause) = step? {
            if let Some(responder) = defer.take().and_then(|defer| defer()) {
                self.next_id += 1;
                self.park(self.next_id, request, pause, responder);
                return Ok(Replied::Later);
            }
            step = self.resume(&mut request, pause, Answer::Failed);
        }
        Ok(Replied::Now)
    }

    /// Parks a request, and queues the task whose answer it needs.
    fn park(&mut self, id: u64, request: Request, pause: Pause, responder: Responder) {
        let Request { node, thread, .. } = request;
        let task = match pause {
            Pause::Lock => None,
            Pause::WriteBack => Some(Task::Refresh {
                node,
                drop_names: false,
            }),
            Pause::Refresh { drop_names, .. } => Some(Task::Refresh { node, drop_names }),
            Pause::Descriptor | Pause::Deadlock => Some(Task::FindPosixDescriptor { thread }),
            Pause::Blocker(Holder { process, .. }, fd) => {
                Some(Task::IsClosed { process, fd, node })
            }
        };
        if let Some(task) = task {
            self.agent.push(task, Purpose::Resume(id));
        }
        let parked = Parked {
            request,
            pause,
            responder,
        };
        self.parked.insert(id, parked);
    }

    /// Takes a request as far as it can go now.
    fn step(&mut self, request: &mut Request) -> Step {
        let Request {
            node, family, lock, ..
        } = *request;
        let Some(file) = self.files.get(&node) else {
            return match lock.kind {
                Kind::Unlock => Ok(None),
                _ => fail(Errno::NOLCK),
            };
        };
        let set = file.set(family);
        if self.lock_count >= MAX_LOCKS && set.list.may_grow(lock) {
            return fail(Errno::NOLCK);
        }
        if request.to_do.write_back && set.ends_mapped_writes(lock, request.is_shm) {
            return Ok(Some(Pause::WriteBack));
        }
        if set.ends_database_writes(lock) && file.cached_version.is_some() {
            // Nobody else could write, and the guest's own writes went through its cache.
            let version = set.version(true);
            self.change(node, |file| file.cached_version = version);
        }
        if lock.kind == Kind::Unlock {
            self.change(node, |file| file.set_mut(family).unlock(lock));
            return Ok(None);
        }
        if request.to_do.find_descriptor {
            return Ok(Some(Pause::Descriptor));
        }
        if family == Family::Flock && lock.kind == Kind::Write {
            // As in Linux, an upgrade first gives up the shared lock, so two cannot deadlock.
            self.change(node, |file| {
                let set = file.set_mut(family);
                if set.list.replaced_by(lock).any(|old| old.kind == Kind::Read) {
                    set.unlock(lock);
                }
            });
        }
        match self.blocker(request) {
            Some(blocker) => self.step_blocked(request, blocker),
            None => self.acquire(request),
        }
    }

    /// Returns the holder in the guest of a lock that is in the request's way.
    fn blocker(&self, request: &Request) -> Option<Holder> {
        let set = self.files.get(&request.node)?.set(request.family);
        Some(set.list.conflict(request.lock)?.holder)
    }

    /// The rest of [`step`](Self::step), for a request that `blocker` is in the way of.
    fn step_blocked(&self, request: &mut Request, blocker: Holder) -> Step {
        if request.to_do.check_blocker
            && let Some(fd) = blocker.unflushed_fd
        {
            return Ok(Some(Pause::Blocker(blocker, fd)));
        }
        if std::mem::take(&mut request.to_do.check_deadlock)
            && self.waits_for(blocker, request.lock.holder)
        {
            return Ok(Some(Pause::Deadlock));
        }
        self.wait_or_fail(request)
    }

    /// Returns whether `waiter` waits for an `fcntl` lock of `holder`, directly or through others.
    fn waits_for(&self, waiter: Holder, holder: Holder) -> bool {
        let blocker_of = |waiter: &Holder| {
            let mut requests = self.waiters().map(|(_, request)| request);
            self.blocker(requests.find(|request| {
                request.family == Family::Fcntl && request.lock.holder.owner == waiter.owner
            })?)
        };
        let chain = std::iter::successors(blocker_of(&waiter), blocker_of);
        let mut chain = chain.take(MAX_DEADLOCK_STEPS);
        chain.any(|blocker| blocker.owner == holder.owner)
    }

    fn wait_or_fail(&self, request: &Request) -> Step {
        if !request.waits {
            fail(Errno::AGAIN)
        } else if self.parked.len() >= MAX_WAITERS && self.waiters().count() >= MAX_WAITERS {
            fail(Errno::NOLCK)
        } else {
            Ok(Some(Pause::Lock))
        }
    }

    /// The rest of [`step`](Self::step), for a request that nobody in the guest is in the way of.
    fn acquire(&mut self, request: &Request) -> Step {
        let Request {
            node,
            family,
            lock,
            is_shm,
            ..
        } = *request;
        let is_granted = match self.change(node, |file| file.set_mut(family).lock(lock, is_shm)) {
            Some(Err(error)) if is_errno(&error, Errno::AGAIN) => {
                if let Some((view, path)) = &request.database {
                    self.broker.report_wal(*view, path, WalClaim::Refused);
                }
                self.change(node, |file| file.is_contended = true);
                return self.wait_or_fail(request);
            }
            result => result.ok_or(Errno::NOLCK)??,
        };
        let file = self.files.get_mut(&node).ok_or(Errno::NOLCK)?;
        if is_granted
            && file.claimed.is_none()
            && let Some((view, path)) = &request.database
        {
            self.broker.report_wal(*view, path, WalClaim::Granted);
            file.claimed.clone_from(&request.database);
        }

        // SQLite takes its other locks while it holds the read lock on the database.
        let is_database = lock.kind == Kind::Read && lock.range == SHARED_LOCK;
        let is_sqlite_lock = sqlite::is_sqlite_lock(lock.range, is_shm);
        if is_sqlite_lock && !is_database {
            return Ok(None);
        }
        // Any other lock may stand for further files, which its last holder has just changed.
        let drop_names = std::mem::take(&mut file.is_contended) && !is_sqlite_lock;
        let version = file.set(family).version(is_database);
        if !drop_names && version.is_some() && version == file.cached_version {
            return Ok(None);
        }
        file.cached_version = None;
        Ok(Some(Pause::Refresh {
            version,
            drop_names,
        }))
    }

    /// Goes on with a request after its pause. For [`Pause::Lock`], `answer` is `Yes` to try again,
    /// and `Failed` if the request cannot wait.
    fn resume(&mut self, request: &mut Request, pause: Pause, answer: Answer) -> Step {
        let Request {
            node, family, lock, ..
        } = *request;
        match (pause, answer) {
            (Pause::Lock | Pause::Descriptor, Answer::Failed) => return fail(Errno::NOLCK),
            (Pause::Lock, _) => {}
            // A lock must not outlive its release, even if the pages could not be written.
            (Pause::WriteBack, _) => request.to_do.write_back = false,
            (Pause::Descriptor, _) => {
                request.to_do.find_descriptor = false;
                if let Answer::Descriptor(fd) = answer {
                    request.lock.holder.unflushed_fd = Some(fd);
                }
            }
            (Pause::Blocker(holder, _), Answer::Yes) => self.unlock_holder(node, holder),
            (Pause::Blocker(..), _) => request.to_do.check_blocker = false,
            (Pause::Deadlock, Answer::Descriptor(_)) => return fail(Errno::DEADLK),
            (Pause::Deadlock, _) => {}
            (Pause::Refresh { version, .. }, Answer::Yes) => {
                self.change(node, |file| file.cached_version = version);
                return Ok(None);
            }
            (Pause::Refresh { .. }, _) => {
                self.change(node, |file| file.set_mut(family).unlock(lock));
                return fail(Errno::NOLCK);
            }
        }
        self.step(request)
    }

    /// Resumes the parked request `id`, and then answers it or parks it again. Returns whether it
    /// has stopped waiting for a lock.
    fn resume_parked(&mut self, id: u64, answer: Answer) -> bool {
        let Some(mut parked) = self.parked.remove(&id) else {
            return false;
        };
        match self.resume(&mut parked.request, parked.pause, answer) {
            Ok(Some(pause)) => {
                self.park(id, parked.request, pause, parked.responder);
                pause != Pause::Lock
            }
            result => {
                parked.responder.send(result.map(|_| Vec::new()));
                true
            }
        }
    }

    /// Returns the requests that wait for a lock, with their ids.
    fn waiters(&self) -> impl Iterator<Item = (u64, &Request)> {
        let waiting = self.parked.iter();
        let waiting = waiting.filter(|(_, parked)| parked.pause == Pause::Lock);
        waiting.map(|(&id, parked)| (id, &parked.request))
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiters().next().is_some()
    }

    /// Lets the node's waiters try again, frees what its locks no longer need, and passes new tasks
    /// to the guest agent. Call this after every change to a node's locks.
    fn after_change(&mut self, node: NodeId) {
        // A waiter that gets its lock may free a range, by replacing a write lock of its own.
        let mut has_changed = true;
        while has_changed {
            has_changed = false;
            let waiters = self.waiters().filter(|(_, request)| request.node == node);
            for id in waiters.map(|(id, _)| id).collect::<Vec<_>>() {
                has_changed |= self.resume_parked(id, Answer::Yes);
            }
        }

        if let Some(file) = self.files.get_mut(&node) {
            let locks = file.fcntl.list.all();
            let is_claimed = locks.iter().any(|lock| lock.range.overlaps(SHARED_LOCK));
            if let Some((view, path)) = file.claimed.take_if(|_| !is_claimed) {
                self.broker.report_wal(view, &path, WalClaim::Released);
            }
        }
        if !self
            .parked
            .values()
            .any(|parked| parked.request.node == node)
        {
            self.change(node, |file| {
                for family in [Family::Flock, Family::Fcntl] {
                    let set = file.set_mut(family);
                    if set.list.all().is_empty() {
                        set.host = None;
                    }
                }
            });
        }
        self.agent.send();
    }

    fn unlock_holder(&mut self, node: NodeId, holder: Holder) {
        self.change(node, |file| file.fcntl.unlock_all(|other| *other == holder));
    }

    /// Releases the node's locks whose holders match.
    pub(super) fn release(&mut self, node: NodeId, matches: impl Fn(&Holder) -> bool) {
        let changed = self.change(node, |file| {
            for family in [Family::Flock, Family::Fcntl] {
                file.set_mut(family).unlock_all(&matches);
            }
        });
        if changed.is_some() {
            self.after_change(node);
        }
    }

    /// Releases the node's locks, and drops all that is known about it.
    pub(super) fn forget(&mut self, node: NodeId) {
        self.release(node, |_| true);
        self.change(node, |file| *file = LockedFile::default());
        self.files.remove(&node);
    }

    /// Acts on the guest agent's answers, and keeps its call until there are further tasks.
    pub(super) fn handle_answers(&mut self, thread: u32, call: Responder, answers: Vec<Answer>) {
        let mut nodes = Vec::new();
        for (purpose, answer) in self.agent.accept(thread, call, answers) {
            match purpose {
                Purpose::Resume(id) => {
                    nodes.extend(self.parked.get(&id).map(|parked| parked.request.node));
                    self.resume_parked(id, answer);
                }
                Purpose::Interrupt(id) if answer == Answer::Yes => nodes.extend(self.interrupt(id)),
                Purpose::Release(node, holder) if answer == Answer::Yes => {
                    self.unlock_holder(node, holder);
                    nodes.push(node);
                }
                Purpose::Interrupt(_) | Purpose::Release(..) => {}
            }
        }
        for node in nodes {
            self.after_change(node);
        }
        self.agent.send();
    }

    /// Fails the request `id` with `EINTR` if it still waits for a lock, and returns its node.
    fn interrupt(&mut self, id: u64) -> Option<NodeId> {
        if self.parked.get(&id)?.pause != Pause::Lock {
            return None;
        }
        let parked = self.parked.remove(&id)?;
        parked.responder.send(fail(Errno::INTR));
        Some(parked.request.node)
    }

    /// Does the work that is due: retries, and checks for signals and closed descriptors. Returns
    /// the time until the next call.
    pub(super) fn tick(&mut self) -> Duration {
        let unblocked = self.waiters().filter(|(_, r)| self.blocker(r).is_none());
        let nodes: HashSet<_> = unblocked.map(|(_, request)| request.node).collect();
        for node in nodes {
            self.after_change(node);
        }
        if !self.agent.has_checks() {
            self.queue_signal_checks();
            self.queue_close_checks();
        }
        self.agent.send();
        self.agent.end_call_after(IDLE_INTERVAL);
        if self.has_waiters() {
            RETRY_INTERVAL
        } else {
            IDLE_INTERVAL
        }
    }

    fn queue_signal_checks(&mut self) {
        let waiters: Vec<_> = self.waiters().map(|(id, r)| (id, r.thread)).collect();
        let count = u32::try_from(waiters.len()).unwrap_or(u32::MAX);
        if self.last_signal_check.elapsed() < SIGNAL_CHECK_INTERVAL + SIGNAL_CHECK_TIME * count {
            return;
        }
        self.last_signal_check = Instant::now();
        for (id, thread) in waiters {
            self.agent
                .push(Task::IsInterrupted { thread }, Purpose::Interrupt(id));
        }
    }

    fn queue_close_checks(&mut self) {
        if self.lock_count == 0 || self.last_close_check.elapsed() < IDLE_INTERVAL {
            return;
        }
        self.last_close_check = Instant::now();
        let mut seen = HashSet::new();
        for (&node, file) in &self.files {
            for &Lock { holder, .. } in file.fcntl.list.all() {
                if let Some(fd) = holder.unflushed_fd
                    && seen.insert(holder)
                {
                    let process = holder.process;
                    let task = Task::IsClosed { process, fd, node };
                    self.agent.push(task, Purpose::Release(node, holder));
                }
            }
        }
    }
}

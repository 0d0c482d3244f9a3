//! The FUSE server. It trusts nothing in a request, and runs in the jailed machine process, which
//! also runs the VM.
//!
//! A *share* is a directory or file that the guest mounts. A *view* is a shared directory with its
//! rules. *Held changes* are the guest's writes that the rules keep in a separate store until the
//! user runs `belljar apply`.
//!
//! # FUSE in brief
//!
//! The guest's kernel turns file operations into *requests*. Each has a header with an opcode and a
//! node id, followed by arguments. The server replies with a result or an errno. `wire` has the
//! layouts, and virtio-fs or vsock carries the bytes.
//!
//! - **Node ids.** Requests contain no paths. They name a file by a number that the server chose.
//!   Node 1 is the root directory, which here lists the shares.
//! - **Lookups and forgets.** `LOOKUP` takes a directory's node and a name, and returns the child's
//!   node. Each reply that returns a node adds one to its lookup count. `FORGET` subtracts from the
//!   count when the guest drops the file from its cache, and at zero the server frees the node.
//! - **Handles.** `OPEN` and `OPENDIR` return a number that the guest passes back with each read or
//!   write, until `RELEASE` or `RELEASEDIR`.
//! - **Caching.** A reply says for how long the guest may cache the name and its attributes, and
//!   `OPEN` says whether cached file data is still valid. Over virtio-fs the server cannot
//!   invalidate the guest's cache later.
//!
//! # How this server uses it
//!
//! A node stores its parent and its name, and no descriptor (`nodes`). A request rebuilds the path
//! from those and looks it up in the view (`state`), so the rules apply again to every write. For
//! the same reason a file handle owns nothing (`files`), and host descriptors are only a cache
//! (`descriptors`). The guest caches an entry for 1 s, or for longer if the supervisor watches its
//! directory (`caching`). The supervisor also makes all changes to modes, times and extended
//! attributes, because the jail forbids them. Owners exist only in a table (`owners`). File locks
//! are taken on the host's file (`locks`). The guest agent's `replay` of the host's changes has a
//! handler of its own, which never writes.

mod args;
mod attributes;
mod caching;
#[cfg(test)]
mod caching_test;
mod descriptors;
mod direct_io;
mod file_volume;
#[cfg(test)]
mod file_volume_test;
mod files;
mod journal;
mod listing;
mod locks;
mod masked;
#[cfg(test)]
mod metadata_test;
mod names;
mod nodes;
mod owners;
mod replay;
#[cfg(test)]
mod replay_test;
mod reporter;
#[cfg(test)]
mod server_test;
mod state;
mod unnamed;
pub(crate) mod wire;
mod xattrs;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use belljar_protocol::replay::Role;
use rustix::fs::{FlockOperation, Mode};
use rustix::io::{Errno, retry_on_intr};
use tracing::{debug, trace, warn};
use zerocopy::{Immutable, IntoBytes};

use self::args::{Args, FileName};
use self::journal::Journal;
use self::locks::Replied;
use self::owners::Identity;
use self::reporter::ChangeReporter;
use self::state::State;
use self::wire::{InHeader, OutHeader, capability, op};
use crate::common::config::Config;
use crate::common::disk::{Reserve, RootDir, Store, fail, is_errno};
use crate::common::journal::Recorder;
use crate::common::owners::Owners;
use crate::common::view::{Layer, View};
use crate::common::xattrs::check_name;
use crate::jailed::broker_client::{BrokerClient, BrokerLender};
use crate::jailed::transport::MAX_DATA_BYTES;
use crate::jailed::view::ServedView;
use crate::{Error, Handoff, MAX_REQUEST_BYTES, Reply, Request, Result};

/// A directory tree that the jail must let the server access.
#[derive(Clone, Copy, Debug)]
pub struct Grant<'a> {
    /// The directory.
    pub fd: BorrowedFd<'a>,
    /// Whether the server needs to write there.
    pub writable: bool,
}

/// Answers the guest's FUSE requests, and enforces the workspace's rules.
#[derive(Debug)]
pub struct Server {
    state: Mutex<State>,
    grants: Vec<(OwnedFd, bool)>,
    /// The lock file that keeps `apply` and `discard` from running during a guest's write.
    held_lock: File,
}

/// The server's state, locked for one request. A request that writes also has a shared lock on the
/// held changes. Dropping this value tells the supervisor which paths the request changed, and then
/// unlocks both.
struct Locked<'a> {
    state: MutexGuard<'a, State>,
    held_lock: Option<&'a File>,
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.held_lock.is_some() {
            self.state.finish_recording();
        }
        self.state.reporter.send_write_notices();
        if let Some(lock) = self.held_lock
            && let Err(error) = rustix::fs::flock(lock, FlockOperation::Unlock)
        {
            warn!(%error, "cannot unlock the held changes");
        }
    }
}

impl Server {
    /// Builds the server from the result of [`prepare`](crate::prepare). Starts no thread. Fails if
    /// the configuration or its descriptors are invalid.
    ///
    /// This clears the process's umask, since the guest applies its own.
    pub fn new(handoff: Handoff) -> Result<Self> {
        rustix::process::umask(Mode::empty());
        let config: Config =
            serde_json::from_slice(&handoff.config).map_err(|e| Error::Handoff(e.into()))?;

        // `Config` documents the order of the descriptors.
        let mut fds = handoff.fds.into_iter();
        let mut next_fd = || fds.next().ok_or(Error::Handoff(Errno::BADF.into()));
        let broker = Arc::new(BrokerClient::new(next_fd()?));
        let reporter = ChangeReporter::new(next_fd()?.into());
        let held_lock = next_fd()?.into();

        let supervisor = Arc::clone(&broker);
        let reserve = Arc::new(Reserve::new(move |file| supervisor.make_room(file)));

        let mut views = Vec::new();
        let mut grants = Vec::new();
        let mut next_dir = |writable| -> Result<RootDir> {
            let fd = next_fd()?;
            reserve.register(&fd).map_err(Error::Handoff)?;
            grants.push((fd.try_clone().map_err(Error::Handoff)?, writable));
            Ok(fd.into())
        };
        let mut journal = None;
        let mut trees = Vec::new().into_iter();
        if let Some(config) = config.journal {
            let logs = next_dir(true)?;
            journal = Some(Journal {
                recorder: Recorder::for_server(logs, config.checkpoint, Arc::clone(&reserve)),
                files: config.files,
            });
            trees = config.views.into_iter();
        }
        for view in config.views {
            let mut next_layer = |layer, writable| -> Result<RootDir> {
                let mut dir = next_dir(writable)?;
                dir.borrow_from(Arc::new(BrokerLender {
                    broker: Arc::clone(&broker),
                    view: views.len(),
                    layer,
                }));
                Ok(dir)
            };
            let mut host = next_layer(Layer::Host, view.writable)?;
            host.announce_to(reporter.witness(views.len()));
            let mut next_store =
                |layer| Store::open(next_layer(layer, true)?).map_err(Error::Handoff);
            let held = view.role.has_held_store().then(|| next_store(Layer::Held));
            let held = held.transpose()?;
            let local = view.role.is_work_tree().then(|| next_store(Layer::Local));
            let local = local.transpose()?;
            let mut view = View::new(view, host, held, local)?;
            if let Some((journal, trees)) = journal.as_ref().zip(trees.next()) {
                let observed = trees.observe(&mut view, &journal.recorder);
                observed.map_err(Error::Handoff)?;
            }
            let store = view
                .local
                .as_ref()
                .map(|it| it.dir.open_subdir(Path::new("")));
            let store = store.transpose().map_err(Error::Handoff)?;
            let recorder = journal.as_ref().map(|it| Arc::clone(&it.recorder));
            views.push(ServedView::new(
                view,
                views.len(),
                Arc::clone(&broker),
                Arc::clone(&reserve),
                Owners::new(store, recorder),
            ));
        }

        let state = State::new(views, config.shares, fds, broker, reporter, reserve);
        let mut state = state.map_err(Error::Handoff)?;
        state.journal = journal;
        Ok(Self {
            state: Mutex::new(state),
            grants,
            held_lock,
        })
    }

    /// Returns the directories that the jail must let the server access.
    pub fn grants(&self) -> Vec<Grant<'_>> {
        let grants = self.grants.iter();
        grants
            .map(|(fd, writable)| Grant {
                fd: fd.as_fd(),
                writable: *writable,
            })
            .collect()
    }

    /// Handles one request and writes its reply. A request that writes waits while `apply` or
    /// `discard` is running. `FORGET`, `BATCH_FORGET` and `INTERRUPT` get no reply, and the reply
    /// to a lock request may be [deferred](Reply::defer).
    ///
    /// Fails only if the request has no header or the reply has no room for one. Any other failure
    /// is sent to the guest as an errno.
    pub fn handle(&self, request: &mut impl Request, reply: &mut impl Reply) -> io::Result<()> {
        let header: InHeader = Args::new(request, size_of::<InHeader>() as u64).get()?;
        let length = (header.len as usize).checked_sub(size_of::<InHeader>());
        let capacity_before = reply.capacity();
        let result = match length.filter(|&length| length <= MAX_REQUEST_BYTES) {
            Some(length) if let Some(role) = Role::of_group(header.gid) => {
                let args = Args::new(request, length as u64);
                self.lock(false)
                    .and_then(|mut locked| locked.state.dispatch_replay(role, &header, args, reply))
                    .map(|()| Replied::Now)
            }
            Some(length) if locks::OPCODES.contains(&header.opcode) => {
                let args = Args::new(request, length as u64);
                self.lock(false)
                    .and_then(|mut locked| locked.state.dispatch_lock(&header, args, reply))
            }
            Some(length) => self
                .dispatch(&header, Args::new(request, length as u64), reply)
                .map(|()| Replied::Now),
            None => fail(Errno::INVAL),
        };
        log_request(&header, &result);

        if [op::FORGET, op::BATCH_FORGET, op::INTERRUPT].contains(&header.opcode) {
            return Ok(());
        }
        let (body, error) = match result {
            Ok(Replied::Later) => return Ok(()),
            Ok(Replied::Now) => (capacity_before.saturating_sub(reply.capacity()), 0),
            Err(error) => (0, -error.raw_os_error().unwrap_or(libc::EIO)),
        };
        let len = u32::try_from(body + size_of::<OutHeader>()).map_err(|_| Errno::OVERFLOW)?;
        let unique = header.unique;
        reply.finish(zerocopy::transmute!(OutHeader { len, error, unique }))
    }

    /// Locks the server's state. If `writes` is true, also waits until no `apply` or `discard` is
    /// running, and blocks those commands until the result is dropped.
    fn lock(&self, writes: bool) -> io::Result<Locked<'_>> {
        let state = self.state.lock().map_err(|_| Errno::IO)?;
        let held_lock = writes.then_some(&self.held_lock);
        if let Some(lock) = held_lock {
            retry_on_intr(|| rustix::fs::flock(lock, FlockOperation::LockShared))?;
            state.begin_recording();
        }
        Ok(Locked { state, held_lock })
    }

    /// Parses the arguments of one request, runs it, and writes the body of the reply.
    fn dispatch(
        &self,
        header: &InHeader,
        mut args: Args<'_, impl Request>,
        reply: &mut impl Reply,
    ) -> io::Result<()> {
        let node = header.node;
        let pid = header.pid;
        match header.opcode {
            // These requests can be slow, so they release the lock before they do the I/O.
            op::READ => {
                let file = self.lock(false)?.state.file_to_read(node)?;
                files::read(&file, &args.get()?, reply)
            }
            op::FSYNC => {
                let file = self.lock(false)?.state.file(node, false)?;
                // What the write has replaced must not be lost to a power cut that the write survives.
                let recorder = self.lock(false)?.state.recorder();
                recorder.map_or(Ok(()), |recorder| recorder.sync())?;
                self.lock(false)?.state.sync_owners(node)?;
                files::sync(&file, &args.get()?)
            }
            op::FSYNCDIR => {
                let dirs = self.lock(false)?.state.dirs_to_sync(node)?;
                dirs.iter().try_for_each(File::sync_all)
            }

            op::INIT => {
                let guest: wire::InitIn = args.get()?;
                let has_flags2 = guest.flags & capability::INIT_EXT != 0;
                let flags2 = if has_flags2 { args.get()? } else { 0 };
                let agreed = negotiate(&guest, flags2)?;
                let state = &mut self.lock(false)?.state;
                state.reset();
                state.can_map_direct_files = agreed.flags2 & capability::DIRECT_IO_ALLOW_MMAP != 0;
                send(reply, agreed)
            }
            op::DESTROY | op::INTERRUPT => Ok(()),
            op::FORGET => {
                self.lock(false)?.state.forget(node, args.get()?);
                Ok(())
            }
            op::BATCH_FORGET => {
                let state = &mut self.lock(false)?.state;
                for _ in 0..args.get::<wire::BatchForgetIn>()?.count {
                    let one: wire::ForgetOne = args.get()?;
                    state.forget(one.node, one.lookups);
                }
                Ok(())
            }
            op::LOOKUP => send(
                reply,
                self.lock(false)?.state.lookup(node, args.name()?, pid)?,
            ),
            op::GETATTR => send(reply, self.lock(false)?.state.getattr(node)?),
            op::READLINK => {
                let target = self.lock(false)?.state.read_link(node)?;
                reply.write_all(target.as_os_str().as_bytes())
            }
            op::GETXATTR => {
                let size = args.get()?;
                let [name] = args.strings()?;
                check_name(name.as_bytes())?;
                let value = self.lock(false)?.state.get_xattr(node, &name)?;
                xattrs::send(reply, size, &value.ok_or(Errno::NODATA)?)
            }
            op::LISTXATTR => {
                let names = self.lock(false)?.state.list_xattrs(node)?;
                xattrs::send(reply, args.get()?, &names)
            }
            op::STATFS => send(reply, self.lock(false)?.state.statfs(node)?),
            op::LSEEK => send(reply, self.lock(false)?.state.seek(node, &args.get()?)?),
            op::OPENDIR => send(reply, self.lock(false)?.state.open_dir(node)?),
            op::READDIR | op::READDIRPLUS => {
                let plus = header.opcode == op::READDIRPLUS;
                let state = &mut self.lock(false)?.state;
                state.read_dir(node, &args.get()?, plus, reply)
            }
            op::RELEASEDIR => {
                let release: wire::ReleaseIn = args.get()?;
                self.lock(false)?.state.listings.close(release.handle);
                Ok(())
            }
            op::OPEN => {
                let open: wire::OpenIn = args.get()?;
                let state = &mut self.lock(files::is_write_open(open.flags))?.state;
                if let Some(opened) = state.locks.open_for_agent(pid) {
                    return send(reply, opened);
                }
                if open.open_flags & wire::OPEN_KILL_SET_ID != 0 && files::is_write_open(open.flags)
                {
                    state.drop_set_id(node);
                }
                let opened = state.open(node, open.flags, pid)?;
                let opened = state.choose_io_mode(node, open.flags, opened)?;
                send(reply, state.locks.number_handle(node, open.flags, opened))
            }
            op::RELEASE => {
                let release: wire::ReleaseIn = args.get()?;
                if release.handle == locks::AGENT_HANDLE {
                    return Ok(());
                }
                let writer = release.handle & files::WRITE_HANDLE != 0;
                let state = &mut self.lock(writer)?.state;
                state.locks.release(node, release.handle);
                state.release(node, writer)
            }
            _ => dispatch_write(&mut self.lock(true)?.state, header, args, reply),
        }
    }
}

/// Logs the outcome of a request. Errors that programs cause all the time, such as `ENOENT`, are
/// logged only at `trace` level.
fn log_request(header: &InHeader, result: &io::Result<Replied>) {
    const ROUTINE_ERRORS: [Errno; 10] = [
        Errno::AGAIN,
        Errno::EXIST,
        Errno::NODATA,
        Errno::NOENT,
        Errno::NOSYS,
        Errno::NOTEMPTY,
        Errno::NOTTY,
        Errno::NXIO,
        Errno::OPNOTSUPP,
        Errno::STALE,
    ];

    let InHeader { opcode, node, .. } = *header;
    match result {
        Ok(_) => trace!(opcode, node, "FUSE request"),
        Err(error) if ROUTINE_ERRORS.iter().any(|&errno| is_errno(error, errno)) => {
            trace!(opcode, node, %error, "FUSE request failed");
        }
        Err(error) => debug!(opcode, node, %error, "FUSE request failed"),
    }
}

/// Like [`Server::dispatch`], for the requests that write and for unknown opcodes.
fn dispatch_write(
    state: &mut State,
    header: &InHeader,
    mut args: Args<'_, impl Request>,
    reply: &mut impl Reply,
) -> io::Result<()> {
    let node = header.node;
    state.caller = Identity {
        uid: header.uid,
        gid: header.gid,
    };
    match header.opcode {
        op::SETXATTR => {
            let set: wire::XattrSize = args.get()?;
            let (name, value) = args.name_and_value(set.size)?;
            state.set_xattr(node, &name, Some(&value), set.flags)
        }
        op::REMOVEXATTR => {
            let [name] = args.strings()?;
            state.set_xattr(node, &name, None, 0)
        }
        op::SETATTR => send(reply, state.setattr(node, &args.get()?)?),
        op::WRITE => {
            let write: wire::TransferIn = args.get()?;
            send(reply, state.write(node, &write, args.data(write.size)?)?)
        }
        op::FALLOCATE => state.allocate(node, &args.get()?),
        op::COPY_FILE_RANGE => send(reply, state.copy_range(node, &args.get()?)?),
        op::CREATE | op::TMPFILE => {
            let create: wire::CreateIn = args.get()?;
            let (entry, opened) = if header.opcode == op::CREATE {
                state.create(node, &create, args.name()?, header.pid)?
            } else {
                state.create_unnamed(node, create.mode)?
            };
            let opened = state.choose_io_mode(entry.node, create.flags, opened)?;
            let opened = state.locks.number_handle(entry.node, create.flags, opened);
            send(reply, entry)?;
            send(reply, opened)
        }
        op::MKDIR => {
            let mode = args.get::<wire::MkdirIn>()?.mode;
            send(reply, state.make_dir(node, args.name()?, mode)?)
        }
        op::MKNOD => {
            let mode = args.get::<wire::MknodIn>()?.mode;
            send(reply, state.make_node(node, args.name()?, mode)?)
        }
        op::SYMLINK => {
            let [name, target] = args.strings()?;
            let name = FileName::new(&name)?;
            send(reply, state.make_symlink(node, name, Path::new(&target))?)
        }
        op::LINK => send(reply, state.link(args.get()?, node, args.name()?)?),
        op::UNLINK => state.remove(node, args.name()?, false),
        op::RMDIR => state.remove(node, args.name()?, true),
        op::RENAME | op::RENAME2 => {
            let (new_dir, flags) = if header.opcode == op::RENAME {
                (args.get()?, 0)
            } else {
                let rename: wire::Rename2In = args.get()?;
                (rename.new_dir, rename.flags)
            };
            let [from, to]: [OsString; 2] = args.strings()?;
            let from = FileName::new(&from)?;
            let to = FileName::new(&to)?;
            state.rename((node, from), (new_dir, to), flags)
        }
        // After `ENOSYS` the guest stops sending the opcode.
        _ => fail(Errno::NOSYS),
    }
}

/// Appends `body` to the reply.
fn send(reply: &mut impl Reply, body: impl IntoBytes + Immutable) -> io::Result<()> {
    reply.write_all(body.as_bytes())
}

/// Builds the reply to `INIT`, which sets the protocol version and the capabilities. Fails with
/// `EPROTO` if the guest's version is not supported.
///
/// The writeback cache stays off, because the host writes the same files.
fn negotiate(guest: &wire::InitIn, flags2: u32) -> io::Result<wire::InitOut> {
    debug!(
        major = guest.major,
        minor = guest.minor,
        "the guest is mounting the shares"
    );
    if guest.major != wire::MAJOR || guest.minor < wire::OLDEST_MINOR {
        warn!(
            major = guest.major,
            minor = guest.minor,
            "the guest's FUSE version is not supported"
        );
        return fail(Errno::PROTO);
    }
    let wanted = capability::ASYNC_READ
        | capability::ASYNC_DIO
        | capability::ATOMIC_O_TRUNC
        | capability::AUTO_INVAL_DATA
        | capability::BIG_WRITES
        | capability::DO_READDIRPLUS
        | capability::FLOCK_LOCKS
        | capability::HANDLE_KILLPRIV_V2
        | capability::INIT_EXT
        | capability::MAX_PAGES
        | capability::PARALLEL_DIROPS
        | capability::POSIX_LOCKS;
    Ok(wire::InitOut {
        major: wire::MAJOR,
        minor: wire::MINOR.min(guest.minor),
        max_readahead: guest.max_readahead,
        flags: guest.flags & wanted,
        flags2: flags2 & capability::DIRECT_IO_ALLOW_MMAP,
        max_background: 64,
        congestion_threshold: 48,
        max_write: MAX_DATA_BYTES,
        time_gran: 1,
        max_pages: u16::try_from(MAX_DATA_BYTES / 4096).unwrap_or(u16::MAX),
        ..Default::default()
    })
}

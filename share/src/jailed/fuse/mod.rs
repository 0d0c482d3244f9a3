//! The FUSE server. It runs in the jailed machine process, and trusts nothing in a request.

mod args;
mod attributes;
mod caching;
#[cfg(test)]
mod caching_test;
mod descriptors;
mod files;
mod listing;
mod names;
mod nodes;
mod reporter;
#[cfg(test)]
mod server_test;
mod state;
pub(crate) mod wire;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::fs::{FlockOperation, Mode};
use rustix::io::{Errno, retry_on_intr};
use zerocopy::{Immutable, IntoBytes};

use self::args::{Args, FileName};
pub use self::attributes::TOUCH_MTIME;
use self::reporter::Activity;
use self::state::State;
use self::wire::{InHeader, OutHeader, can, op};
use crate::common::config::{Config, Role};
use crate::common::disk::{Root, Store, fail};
use crate::common::view::View;
use crate::jailed::broker_client::Broker;
use crate::jailed::transport::MAX_DATA_BYTES;
use crate::jailed::view::ServedView;
use crate::{Error, Handoff, MAX_REQUEST_BYTES, Reply, Request, Result};

/// A directory that the server needs, with all that is beneath it.
#[derive(Clone, Copy, Debug)]
pub struct Grant<'a> {
    /// The directory.
    pub fd: BorrowedFd<'a>,
    /// Whether the server changes anything there.
    pub writable: bool,
}

/// Answers the guest's FUSE requests, and enforces the workspace's rules while it does.
#[derive(Debug)]
pub struct Server {
    state: Mutex<State>,
    grants: Vec<(OwnedFd, bool)>,
    /// Keeps `apply` and `discard` apart from the guest's writes.
    held_lock: File,
}

/// The server's state, and for a request that writes the lock on the held changes too.
struct Locked<'a> {
    state: MutexGuard<'a, State>,
    held_lock: Option<&'a File>,
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.state.activity.send_echoes();
        if let Some(lock) = self.held_lock {
            let _ = rustix::fs::flock(lock, FlockOperation::Unlock);
        }
    }
}

impl Server {
    /// Makes the server that [`prepare`](crate::prepare) described. It starts no thread.
    ///
    /// This clears the process's umask, since the guest applies its own.
    pub fn new(handoff: Handoff) -> Result<Self> {
        rustix::process::umask(Mode::empty());
        let config: Config =
            serde_json::from_slice(&handoff.config).map_err(|e| Error::Handoff(e.into()))?;
        let mut fds = handoff.fds.into_iter();
        let mut next = || fds.next().ok_or(Error::Handoff(Errno::BADF.into()));
        let broker = Arc::new(Broker::new(next()?));
        let activity = Activity::new(next()?.into(), next()?.into());
        let held_lock = next()?.into();

        let (mut views, mut grants) = (Vec::new(), Vec::new());
        for view in config.views {
            let mut dir = |writable| -> Result<Root> {
                let fd = next()?;
                grants.push((fd.try_clone().map_err(Error::Handoff)?, writable));
                Ok(fd.into())
            };
            let host = dir(view.writable)?;
            let mut store = || Store::open(dir(true)?).map_err(Error::Handoff);
            let held = (view.role != Role::Volume).then(&mut store).transpose()?;
            let local = (view.role == Role::Workspace).then(store).transpose()?;
            let view = View::new(view, host, held, local)?;
            views.push(ServedView::new(view, views.len(), Arc::clone(&broker)));
        }
        let state = State::new(views, config.shares, fds, broker, activity);
        Ok(Self {
            state: Mutex::new(state.map_err(Error::Handoff)?),
            grants,
            held_lock,
        })
    }

    /// What the jail must leave open to the server.
    pub fn grants(&self) -> Vec<Grant<'_>> {
        let grants = self.grants.iter();
        grants
            .map(|(fd, writable)| Grant {
                fd: fd.as_fd(),
                writable: *writable,
            })
            .collect()
    }

    /// Handles one request. `FORGET` gets no reply. This fails only if the request has no header
    /// or the reply has no room for one: any other failure is the reply.
    pub fn handle(&self, request: &mut impl Request, reply: &mut impl Reply) -> io::Result<()> {
        let header: InHeader = Args::new(request, size_of::<InHeader>() as u64).get()?;
        let length = (header.len as usize).checked_sub(size_of::<InHeader>());
        let room = reply.capacity();
        let result = match length.filter(|&length| length <= MAX_REQUEST_BYTES) {
            Some(length) => self.dispatch(&header, Args::new(request, length as u64), reply),
            None => fail(Errno::INVAL),
        };
        if [op::FORGET, op::BATCH_FORGET, op::INTERRUPT].contains(&header.opcode) {
            return Ok(());
        }
        let (body, error) = match result {
            Ok(()) => (room.saturating_sub(reply.capacity()), 0),
            Err(error) => (0, -error.raw_os_error().unwrap_or(libc::EIO)),
        };
        let len = u32::try_from(body + size_of::<OutHeader>()).map_err(|_| Errno::OVERFLOW)?;
        let unique = header.unique;
        reply.finish(zerocopy::transmute!(OutHeader { len, error, unique }))
    }

    fn lock(&self, writes: bool) -> io::Result<Locked<'_>> {
        let state = self.state.lock().map_err(|_| Errno::IO)?;
        let held_lock = writes.then_some(&self.held_lock);
        if let Some(lock) = held_lock {
            retry_on_intr(|| rustix::fs::flock(lock, FlockOperation::LockShared))?;
        }
        Ok(Locked { state, held_lock })
    }

    fn dispatch(
        &self,
        header: &InHeader,
        mut args: Args<'_, impl Request>,
        reply: &mut impl Reply,
    ) -> io::Result<()> {
        let (node, pid) = (header.node, header.pid);
        match header.opcode {
            // These can take long, so they run outside the lock.
            op::READ => {
                let file = self.lock(false)?.state.file(node, false)?;
                files::read(&file, &args.get()?, reply)
            }
            op::FSYNC => {
                let file = self.lock(false)?.state.file(node, false)?;
                files::sync(&file, &args.get()?)
            }
            op::FSYNCDIR => {
                let dirs = self.lock(false)?.state.dirs_to_sync(node)?;
                dirs.iter().try_for_each(File::sync_all)
            }

            op::INIT => {
                self.lock(false)?.state.reset();
                send(reply, negotiate(&args.get()?)?)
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
                let state = &mut self.lock(files::writes(open.flags))?.state;
                send(reply, state.open(node, open.flags, pid)?)
            }
            op::RELEASE => {
                let release: wire::ReleaseIn = args.get()?;
                let writer = release.handle == files::WRITER;
                self.lock(writer)?.state.release(node, writer)
            }
            op::IOCTL => fail(Errno::NOTTY),
            _ => change(&mut self.lock(true)?.state, header, args, reply),
        }
    }
}

/// Handles the requests that write.
fn change(
    state: &mut State,
    header: &InHeader,
    mut args: Args<'_, impl Request>,
    reply: &mut impl Reply,
) -> io::Result<()> {
    let node = header.node;
    match header.opcode {
        op::SETATTR => send(reply, state.setattr(node, &args.get()?)?),
        op::WRITE => {
            let write: wire::TransferIn = args.get()?;
            send(reply, state.write(node, &write, args.data(write.size)?)?)
        }
        op::FALLOCATE => state.allocate(node, &args.get()?),
        op::COPY_FILE_RANGE => send(reply, state.copy_range(node, &args.get()?)?),
        op::CREATE => {
            let (entry, opened) = state.create(node, &args.get()?, args.name()?, header.pid)?;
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
            let (from, to) = (FileName::new(&from)?, FileName::new(&to)?);
            state.rename((node, from), (new_dir, to), flags)
        }
        // The guest then stops asking: for FLUSH and extended attributes that saves a round trip
        // at every close and write.
        _ => fail(Errno::NOSYS),
    }
}

fn send(reply: &mut impl Reply, body: impl IntoBytes + Immutable) -> io::Result<()> {
    reply.write_all(body.as_bytes())
}

/// There is no writeback cache, since the host writes the same files. Locks stay in the guest.
fn negotiate(guest: &wire::InitIn) -> io::Result<wire::InitOut> {
    if guest.major != wire::MAJOR || guest.minor < wire::OLDEST_MINOR {
        return fail(Errno::PROTO);
    }
    let wanted = can::ASYNC_READ
        | can::ASYNC_DIO
        | can::ATOMIC_O_TRUNC
        | can::AUTO_INVAL_DATA
        | can::BIG_WRITES
        | can::DO_READDIRPLUS
        | can::HANDLE_KILLPRIV_V2
        | can::MAX_PAGES
        | can::PARALLEL_DIROPS;
    Ok(wire::InitOut {
        major: wire::MAJOR,
        minor: wire::MINOR.min(guest.minor),
        max_readahead: guest.max_readahead,
        flags: guest.flags & wanted,
        max_background: 64,
        congestion_threshold: 48,
        max_write: MAX_DATA_BYTES,
        time_gran: 1,
        max_pages: u16::try_from(MAX_DATA_BYTES / 4096).unwrap_or(u16::MAX),
        ..Default::default()
    })
}

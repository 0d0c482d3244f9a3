//! The supervisor's thread that supports a running file server. The thread runs the *broker*, which
//! changes modes and times because the server's jail forbids that, and the *watcher*, which reports
//! the host's edits in the shared directories.

mod broker;
mod file_volume;
mod loans;
mod outdated;
mod own_writes;
mod refusals;
mod shortage;
mod wal;
mod watch;
mod watches;
mod xattrs;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use tracing::{Span, debug, error};

pub(crate) use self::file_volume::FileVolume;
use self::loans::Loans;
pub use self::outdated::OutdatedLocal;
use self::outdated::OutdatedReports;
use self::refusals::Refusals;
use self::shortage::Shortages;
pub use self::shortage::mount_point;
pub use self::wal::WalConflict;
use self::wal::WalListener;
pub use self::watch::HostEdits;
use self::watch::{Listener, Watcher};
use crate::common::config::ShareConfig;
use crate::common::disk::is_errno;
use crate::common::messages::Call;
use crate::common::view::View;
use crate::supervisor::git::list_tracked;
use crate::supervisor::journal::RunningJournal;
use crate::{MaskedFiles, Mount};

/// Makes the changes that the server's jail forbids, and watches the shared directories for the
/// host's edits. Both jobs run on one thread, and dropping the `Host` stops that thread and waits
/// for it.
pub struct Host {
    mounts: Vec<Mount>,
    listener: Arc<OnceLock<Listener>>,
    shortages: Arc<Shortages>,
    refusals: Arc<Refusals>,
    outdated: Arc<OutdatedReports>,
    wal_listener: Arc<OnceLock<WalListener>>,
    masks: Arc<MaskedFiles>,
    /// The thread, and a pipe that stops the thread when it is closed.
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Host {
    /// Starts the thread. `files` are the single-file volumes. Also returns the server's
    /// ends of the broker's socket and of the pipe for write notices, in which the server names the
    /// paths that the guest itself changed.
    pub(crate) fn start(
        views: Vec<View>,
        files: Vec<FileVolume>,
        shares: Vec<ShareConfig>,
        mut mounts: Vec<Mount>,
        journal: Option<RunningJournal>,
        masks: Arc<MaskedFiles>,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        let (socket, server_socket) = socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let (notices, server_notices) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // With a smaller pipe, a burst of the guest's own writes may be reported back to it.
        if let Err(error) = fcntl_setpipe_size(&notices, 256 << 10) {
            debug!(%error, "cannot enlarge the pipe for write notices");
        }
        let (stopped, stop) = io::pipe()?;

        let listener = Arc::new(OnceLock::new());
        let targets = mounts.iter().map(|mount| mount.target.clone());
        let mounted_shares = shares.into_iter().zip(targets).collect();
        let watcher = Watcher::new(mounted_shares, notices.into(), Arc::clone(&listener));
        let shortages = Arc::new(Shortages::new(journal));
        let thread_shortages = Arc::clone(&shortages);
        let wal_listener = watcher.wal_listener();
        let thread_masks = Arc::clone(&masks);
        let refusals = Arc::new(Refusals::default());
        let thread_refusals = Arc::clone(&refusals);
        let outdated = Arc::new(OutdatedReports::default());
        let thread_outdated = Arc::clone(&outdated);
        let span = Span::current();
        let thread = thread::Builder::new()
            .name("share-host".into())
            .spawn(move || {
                span.in_scope(|| {
                    serve(
                        &views,
                        &files,
                        Handlers {
                            shortages: &thread_shortages,
                            masks: &thread_masks,
                            refusals: &thread_refusals,
                            outdated: &thread_outdated,
                        },
                        &socket,
                        watcher,
                        &stopped,
                    )
                })
            })?;

        // A mount must come after the mounts that contain it.
        mounts.sort_by_key(|mount| mount.target.iter().count());
        let host = Self {
            mounts,
            listener,
            shortages,
            refusals,
            outdated,
            wal_listener,
            masks,
            running: Some((stop, thread)),
        };
        Ok((host, [server_socket, server_notices]))
    }

    /// Returns what the guest must mount, in order.
    pub fn mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// Returns the shares' masked files.
    pub fn masked_files(&self) -> &Arc<MaskedFiles> {
        &self.masks
    }

    /// Registers `listener`, which is called with the host's changes. The guest caches
    /// most files for minutes, so the listener must not drop a report.
    ///
    /// The listener must not wait for the guest, because it runs on the broker's thread, and the
    /// guest may be waiting for the broker. Only the first listener is used.
    pub fn on_change(&self, listener: impl Fn(HostEdits) + Send + Sync + 'static) {
        if self.listener.set(Box::new(listener)).is_err() {
            debug!("ignoring a second listener for host edits");
        }
    }

    /// Registers `listener`, which is called once, when the server first refuses a request to keep
    /// the host's reserve. It gets the mount point of the file system, and must not wait for the
    /// guest. Only the first listener is used.
    pub fn on_shortage(&self, listener: impl Fn(&Path) + Send + Sync + 'static) {
        self.shortages.set_listener(Box::new(listener));
    }

    /// Registers `listener`, which is called once, when the server first refuses to change a file of
    /// a git checkout that the guest cannot see. The guest chose the path that it gets. It must not
    /// wait for the guest.
    pub fn on_other_checkout(&self, listener: impl FnOnce(&Path) + Send + 'static) {
        self.refusals.set_listener(Box::new(listener));
    }

    /// Registers `listener`, which is called once for each shared directory in which the guest uses
    /// installed packages that are older than the host's. It must not wait for the guest.
    pub fn on_outdated_local(&self, listener: impl Fn(OutdatedLocal) + Send + Sync + 'static) {
        if self.outdated.listener.set(Box::new(listener)).is_err() {
            debug!("ignoring a second listener for outdated local files");
        }
    }

    /// Registers `listener`, which is called when one side is kept out of an SQLite database. The
    /// same rules apply as to [`on_change`](Self::on_change).
    pub fn on_wal_conflict(&self, listener: impl Fn(WalConflict) + Send + Sync + 'static) {
        if self.wal_listener.set(Box::new(listener)).is_err() {
            debug!("ignoring a second listener for database conflicts");
        }
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut host = f.debug_struct("Host");
        host.field("mounts", &self.mounts).finish_non_exhaustive()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            if thread.join().is_err() {
                error!("the broker's thread panicked");
            }
        }
    }
}

/// The parts of the [`Host`] that its thread passes calls to.
#[derive(Clone, Copy)]
struct Handlers<'a> {
    shortages: &'a Shortages,
    masks: &'a MaskedFiles,
    refusals: &'a Refusals,
    outdated: &'a OutdatedReports,
}

/// Handles broker calls and inotify events until the [`Host`] is dropped, or the server exits or
/// sends an invalid call.
fn serve(
    views: &[View],
    files: &[FileVolume],
    handlers: Handlers<'_>,
    socket: &OwnedFd,
    mut watcher: Watcher,
    stopped: &PipeReader,
) {
    let mut loans = Loans::default();
    loop {
        let mut fds = vec![
            PollFd::new(stopped, PollFlags::IN),
            PollFd::new(socket, PollFlags::IN),
        ];
        fds.extend(
            watcher
                .inotify_fd()
                .map(|fd| PollFd::new(fd, PollFlags::IN)),
        );
        let timeout = watcher
            .time_until_report()
            .and_then(|time| time.try_into().ok());
        if let Err(error) = poll(&mut fds, timeout.as_ref())
            && error != Errno::INTR
        {
            error!(%error, "the broker is stopping: poll failed");
            return;
        }
        let is_ready = |index: usize| fds.get(index).is_some_and(|fd| !fd.revents().is_empty());
        let should_stop = is_ready(0);
        let has_call = is_ready(1);
        let has_events = is_ready(2);

        if should_stop {
            return;
        }
        // A call's paths are those after the renames that came before it.
        if has_events {
            watcher.read_events(views);
        }
        if has_call {
            let Some((call, passed)) = broker::receive(socket) else {
                return;
            };
            if let Some(result) = handle_call(
                call,
                passed,
                views,
                files,
                handlers,
                &mut watcher,
                &mut loans,
            ) {
                broker::reply(socket, &result);
            }
        }
        watcher.report_if_due(views);
    }
}

/// Runs one call from the server. Returns the result to reply with, or `None` if the call has no
/// reply. `passed` is the descriptor that came with the call.
fn handle_call(
    call: Call,
    passed: Option<OwnedFd>,
    views: &[View],
    files: &[FileVolume],
    Handlers {
        shortages,
        masks,
        refusals,
        outdated,
    }: Handlers<'_>,
    watcher: &mut Watcher,
    loans: &mut Loans,
) -> Option<io::Result<Option<File>>> {
    let result = match call {
        Call::Watch { view, dir } => {
            match watcher.add_watch(views, view, dir.clone()) {
                // The directory exists only among the guest's own copies, or has just been removed.
                Err(error) if is_errno(&error, Errno::NOENT) => {}
                Err(error) => debug!(%error, ?dir, "cannot watch a directory for host edits"),
                Ok(()) => {}
            }
            return None;
        }
        Call::OtherCheckout(path) => {
            refusals.report(&path);
            return None;
        }
        Call::OutdatedLocal { view, path } => {
            outdated.report(views, view, path);
            return None;
        }
        Call::Wal { view, path, claim } => {
            watcher.record_wal_claim(view, &path, claim);
            return None;
        }
        Call::OpenFileVolume {
            share,
            write,
            current,
        } => {
            return Some(match files.iter().find(|volume| volume.share == share) {
                Some(volume) if current.is_some_and(|id| volume.is_file(id)) => Ok(None),
                Some(volume) => volume.open(write).map(Some),
                None => Err(Errno::INVAL.into()),
            });
        }
        Call::ListTracked { view, dir } => {
            return Some(match views.get(view) {
                Some(view) => list_tracked(view, &dir).map(Some),
                None => Err(Errno::INVAL.into()),
            });
        }
        Call::Mask(call) => return Some(masks.handle(call, passed)),
        Call::Xattr(target, call) => {
            return Some(xattrs::handle(target.as_ref(), call, passed, views, files));
        }
        Call::Lend {
            view,
            layer,
            path,
            is_for_journal,
        } => match views.get(view) {
            Some(view) => loans.lend(view, layer, &path, is_for_journal),
            None => Err(Errno::INVAL.into()),
        },
        Call::TakeBack => {
            loans.take_back();
            Ok(())
        }
        Call::MakeRoom => shortages.make_room(passed),
        Call::ThinJournal => shortages.thin_journal(),
        Call::ConfirmWatch(dir) => watcher.confirm_watch(views, &dir).inspect_err(|error| {
            debug!(%error, dir = ?dir.path, "cannot confirm a watch, so cache timeouts stay short");
        }),
        Call::Change(target, change) => {
            let result = broker::open_target(&target, views)
                .and_then(|file| broker::apply_change(change, &file));
            result.inspect_err(|error| {
                debug!(%error, path = ?target.path, ?change, "cannot change a file's metadata");
            })
        }
        Call::ChangeOpen(change) => {
            let result = broker::check_passed_file(passed, files)
                .and_then(|file| broker::apply_change(change, &file));
            result.inspect_err(|error| {
                debug!(%error, ?change, "cannot change an open file's metadata");
            })
        }
    };
    Some(result.map(|()| None))
}

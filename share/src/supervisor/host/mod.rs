//! The supervisor's side of a running file server.

mod broker;
mod watch;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

pub use self::watch::Edits;
use self::watch::{Listener, Watcher};
use crate::Mount;
use crate::common::config::ShareConfig;
use crate::common::messages::Call;
use crate::common::view::View;

/// Does for the server what its jail forbids, and watches the shared directories for the host's
/// own edits. Both run on one thread, which ends when this is dropped.
pub struct Host {
    mounts: Vec<Mount>,
    listener: Arc<OnceLock<Listener>>,
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Host {
    /// `files` are the writable volumes that are single files.
    /// Also returns the server's ends of the broker's socket and of the pipe for echoes.
    pub(crate) fn start(
        views: Vec<View>,
        files: Vec<File>,
        shares: Vec<ShareConfig>,
        mut mounts: Vec<Mount>,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let (socket, their_socket) = socketpair(family, SocketType::SEQPACKET, flags, None)?;
        let (echoes, their_echoes) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // A smaller pipe only means that a burst of the guest's writes is reported back to it.
        let _ = fcntl_setpipe_size(&echoes, 256 << 10);
        let (stopped, stop) = io::pipe()?;

        let listener = Arc::new(OnceLock::new());
        let targets = mounts.iter().map(|mount| mount.target.clone());
        let places = shares.into_iter().zip(targets).collect();
        let watcher = Watcher::new(places, echoes.into(), Arc::clone(&listener));
        let thread = thread::Builder::new()
            .name("share-host".into())
            .spawn(move || serve(&views, &files, &socket, watcher, &stopped))?;

        // A mount must come after those that it lies in.
        mounts.sort_by_key(|mount| mount.target.iter().count());
        let host = Self {
            mounts,
            listener,
            running: Some((stop, thread)),
        };
        Ok((host, [their_socket, their_echoes]))
    }

    /// What the guest is to mount, in order.
    pub fn mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// Has `listener` called with what the host changes. The guest trusts what it knows of most
    /// files for minutes, so none of it may be dropped.
    ///
    /// The listener must not wait for the guest. Only the first one counts.
    pub fn on_change(&self, listener: impl Fn(Edits) + Send + Sync + 'static) {
        let _ = self.listener.set(Box::new(listener));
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
            let _ = thread.join();
        }
    }
}

/// Runs until the `Host` or the server is gone.
fn serve(
    views: &[View],
    files: &[File],
    socket: &OwnedFd,
    mut watcher: Watcher,
    stopped: &PipeReader,
) {
    loop {
        let mut fds = vec![
            PollFd::new(stopped, PollFlags::IN),
            PollFd::new(socket, PollFlags::IN),
        ];
        fds.extend(watcher.events().map(|fd| PollFd::new(fd, PollFlags::IN)));
        let patience = watcher.patience().and_then(|time| time.try_into().ok());
        if poll(&mut fds, patience.as_ref()).is_err_and(|errno| errno != Errno::INTR) {
            return;
        }
        let ready = |index: usize| fds.get(index).is_some_and(|fd| !fd.revents().is_empty());
        let (stop, called, changed) = (ready(0), ready(1), ready(2));
        if stop {
            return;
        }
        if called {
            match broker::receive(socket) {
                Some((Call::Watch { view, dir }, _)) => drop(watcher.add(views, view, dir)),
                Some((Call::Vouch(dir), _)) => broker::answer(socket, &watcher.vouch(views, dir)),
                Some((Call::Change(target, how), _)) => {
                    broker::answer(
                        socket,
                        &broker::open_target(&target, views)
                            .and_then(|file| broker::apply_change(how, &file)),
                    );
                }
                Some((Call::ChangeOpen(how), file)) => {
                    let file = broker::check_passed(file, files);
                    broker::answer(
                        socket,
                        &file.and_then(|file| broker::apply_change(how, &file)),
                    );
                }
                None => return,
            }
        }
        if changed {
            watcher.collect();
        }
        watcher.report_if_due(views);
    }
}

//! Changes to modes and times. Landlock confines neither, even through a descriptor, so the jail
//! forbids them and the server asks the supervisor.
//!
//! The caller may be a machine process that the guest has taken over, so it gets no more here than
//! its jail gives it elsewhere: its own user's files, beneath the directories that it can write.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::disk::{SAFE_MODE, fail, name_of, raw_path};
use crate::view::{Layer, View};

/// Room for the longest path, with every byte escaped.
const MAX_CALL_BYTES: usize = 32 << 10;

#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    Change(Target, Change),
    /// Comes with the descriptor of a file that has no name in any view.
    ChangeOpen(Change),
    /// Succeeds if every change in this directory will be reported.
    Vouch(Target),
    /// The guest now knows this directory. It has no answer.
    Watch {
        view: usize,
        #[serde(with = "raw_path")]
        dir: PathBuf,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Mode(u32),
    /// Access and modification, each in seconds and nanoseconds as `utimensat` takes them.
    Times([(i64, i64); 2]),
}

impl Change {
    pub(super) fn make(self, file: &File) -> io::Result<()> {
        let (meta, name) = (file.metadata()?, name_of(file));
        // A supervisor that runs as root must not lend its powers.
        let is_now = |(_, nanos): &(i64, i64)| *nanos == rustix::fs::UTIME_NOW;
        let anyone_may = matches!(self, Self::Times(times) if times.iter().all(is_now));
        let user = rustix::process::geteuid();
        if meta.uid() != user.as_raw() && (user.is_root() || !anyone_may) {
            return fail(Errno::PERM);
        }
        match self {
            Self::Mode(_) if meta.is_symlink() => fail(Errno::OPNOTSUPP),
            Self::Mode(mode) => {
                // A directory keeps the set-group-id bit that the host gave it: teams rely on it.
                let kept = meta.mode() & if meta.is_dir() { libc::S_ISGID } else { 0 };
                fs::set_permissions(name, Permissions::from_mode((mode & SAFE_MODE) | kept))
            }
            Self::Times(times) => {
                let [last_access, last_modification] =
                    times.map(|(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec });
                let times = Timestamps {
                    last_access,
                    last_modification,
                };
                Ok(rustix::fs::utimensat(CWD, name, &times, AtFlags::empty())?)
            }
        }
    }
}

/// A file, in terms that mean the same in both processes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Target {
    pub(super) view: usize,
    layer: Layer,
    #[serde(with = "raw_path")]
    pub(super) path: PathBuf,
    pub(super) ino: u64,
}

impl Target {
    pub(crate) fn at(view: usize, layer: Layer, path: &Path, ino: u64) -> Self {
        let path = path.into();
        Self {
            view,
            layer,
            path,
            ino,
        }
    }

    pub(super) fn open(&self, views: &[View]) -> io::Result<File> {
        let view = views.get(self.view).ok_or(Errno::INVAL)?;
        if self.layer == Layer::Host && !view.config.writable {
            return fail(Errno::ROFS);
        }
        let file = view.root(self.layer)?.open(&self.path, OFlags::PATH)?;
        if file.metadata()?.ino() != self.ino {
            return fail(Errno::STALE);
        }
        Ok(file)
    }
}

/// A descriptor proves nothing: Landlock lets any file be opened for neither reading nor writing.
/// So it must be of a file that is deleted, or of one of the writable single-file `volumes`.
pub(super) fn check_passed(passed: Option<OwnedFd>, volumes: &[File]) -> io::Result<File> {
    let file = File::from(passed.ok_or(Errno::BADF)?);
    let meta = file.metadata()?;
    let mut volumes = volumes.iter().filter_map(|volume| volume.metadata().ok());
    if meta.nlink() == 0 || volumes.any(|v| (v.dev(), v.ino()) == (meta.dev(), meta.ino())) {
        Ok(file)
    } else {
        fail(Errno::PERM)
    }
}

/// The next call, or none if the server is gone or talks nonsense.
pub(super) fn receive(socket: &OwnedFd) -> Option<(Call, Option<OwnedFd>)> {
    let mut buffer = vec![0; MAX_CALL_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        let data = &mut [IoSliceMut::new(&mut buffer)];
        recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)
    });
    let call = serde_json::from_slice(buffer.get(..received.ok()?.bytes)?).ok()?;
    let passed = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Some((call, passed))
}

pub(super) fn answer(socket: &OwnedFd, result: &io::Result<()>) {
    let errno = match result {
        Ok(()) => 0,
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    };
    // A server that reads no answers must not be able to stall the supervisor.
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let _ = rustix::net::send(socket, &errno.to_ne_bytes(), flags);
}

/// The server's end. It makes one call at a time, under the server's lock.
#[derive(Debug)]
pub(crate) struct Broker(File);

impl Broker {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self(socket.into())
    }

    pub(crate) fn change(&self, target: Target, how: Change) -> io::Result<()> {
        self.call(&Call::Change(target, how), &[])?;
        self.result()
    }

    pub(crate) fn change_open(&self, file: &File, how: Change) -> io::Result<()> {
        self.call(&Call::ChangeOpen(how), &[file.as_fd()])?;
        self.result()
    }

    pub(crate) fn vouch(&self, dir: Target) -> io::Result<()> {
        self.call(&Call::Vouch(dir), &[])?;
        self.result()
    }

    pub(crate) fn watch(&self, view: usize, dir: &Path) {
        let dir = dir.into();
        // Without the supervisor there is nobody to tell the guest of changes anyway.
        let _ = self.call(&Call::Watch { view, dir }, &[]);
    }

    fn call(&self, call: &Call, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let message = serde_json::to_vec(call)?;
        if message.len() > MAX_CALL_BYTES {
            return fail(Errno::NAMETOOLONG);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let data = [IoSlice::new(&message)];
        retry_on_intr(|| sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    fn result(&self) -> io::Result<()> {
        let mut errno = [0; 4];
        (&self.0).read_exact(&mut errno)?;
        match i32::from_ne_bytes(errno) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

//! Changes to modes and times. Landlock confines neither, even through a descriptor, so the jail
//! forbids them and the server asks the supervisor.
//!
//! The caller may be a machine process that the guest has taken over, so it gets no more here than
//! its jail gives it elsewhere: its own user's files, beneath the directories that it can write.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg};

use crate::common::disk::{SAFE_MODE, fail, name_of};
use crate::common::messages::{Call, Change, MAX_CALL_BYTES, Target};
use crate::common::view::{Layer, View};

/// Changes the mode or times of `file`. Never sets a set-user-id or set-group-id bit.
pub(super) fn apply_change(change: Change, file: &File) -> io::Result<()> {
    let meta = file.metadata()?;
    let path = name_of(file);

    // Only the user's own files may change, even if the supervisor runs as root. The exception is
    // setting both times to now, which the kernel allows any user who may write the file.
    let is_now = |(_, nanos): &(i64, i64)| *nanos == rustix::fs::UTIME_NOW;
    let is_touch = matches!(change, Change::Times(times) if times.iter().all(is_now));
    let user = rustix::process::geteuid();
    if meta.uid() != user.as_raw() && (user.is_root() || !is_touch) {
        return fail(Errno::PERM);
    }

    match change {
        Change::Mode(_) if meta.is_symlink() => fail(Errno::OPNOTSUPP),
        Change::Mode(mode) => {
            let mut mode = mode & SAFE_MODE;
            // A directory keeps the set-group-id bit that the host gave it: teams rely on it.
            if meta.is_dir() {
                mode |= meta.mode() & libc::S_ISGID;
            }
            fs::set_permissions(path, Permissions::from_mode(mode))
        }
        Change::Times(times) => {
            let [last_access, last_modification] =
                times.map(|(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec });
            let times = Timestamps {
                last_access,
                last_modification,
            };
            Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())?)
        }
    }
}

/// Opens `target` with `O_PATH`. Fails if the server may not write its layer, or if another file
/// has replaced it.
pub(super) fn open_target(target: &Target, views: &[View]) -> io::Result<File> {
    let view = views.get(target.view).ok_or(Errno::INVAL)?;
    if target.layer == Layer::Host && !view.config.writable {
        return fail(Errno::ROFS);
    }
    let file = view.root(target.layer)?.open(&target.path, OFlags::PATH)?;
    if file.metadata()?.ino() != target.ino {
        return fail(Errno::STALE);
    }
    Ok(file)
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

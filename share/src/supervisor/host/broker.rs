//! The broker runs in the supervisor, and changes modes and times on behalf of the file server,
//! which runs in the jailed machine process.
//!
//! Landlock restricts which files the machine process can open, but it does not cover `chmod` or
//! `utimensat`, even on a descriptor. So the jail's seccomp filter forbids those calls, and the
//! server sends a [`Call`] over a Unix socket instead. The broker checks the call, makes the
//! change, and replies with an errno. Calls are handled one at a time, in order. The same socket
//! carries the requests for extended attributes and for loans of permissions, and those to watch a
//! directory, to open a single-file volume, and to make room.
//!
//! The guest may have taken over the machine process. So the broker allows no more than the jail
//! does elsewhere: changes to the user's own files, beneath the directories that the server can
//! write. A call names a file by view (a shared directory), layer (the host's files, or a store of
//! the guest's copies) and path, and the broker opens that file itself.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tracing::{debug, warn};

use super::FileVolume;
use super::loans::with_access;
use crate::common::disk::{SAFE_MODE, fail, parent, proc_fd_path};
use crate::common::messages::{Call, MAX_CALL_BYTES, MetadataChange, Target};
use crate::common::view::{Layer, View};

/// Changes the mode or times of `file`. Never sets a set-user-id or set-group-id bit. Fails with
/// `EPERM` for another user's file, except that a user other than root may set both times to now.
pub(super) fn apply_change(change: MetadataChange, file: &File) -> io::Result<()> {
    let meta = file.metadata()?;
    let path = proc_fd_path(file);

    // Only the user's own files may change, even if the supervisor runs as root. The exception is
    // setting both times to now, which the kernel allows any user who may write the file.
    let is_now = |(_, nanos): &(i64, i64)| *nanos == rustix::fs::UTIME_NOW;
    let is_touch = matches!(change, MetadataChange::Times(times) if times.iter().all(is_now));
    let user = rustix::process::geteuid();
    if meta.uid() != user.as_raw() && (user.is_root() || !is_touch) {
        return fail(Errno::PERM);
    }

    match change {
        MetadataChange::Mode(_) if meta.is_symlink() => fail(Errno::OPNOTSUPP),
        MetadataChange::Mode(mode) => {
            let mut mode = mode & SAFE_MODE;
            // A directory keeps the set-group-id bit that the host gave it: teams rely on it.
            if meta.is_dir() {
                mode |= meta.mode() & libc::S_ISGID;
            }
            fs::set_permissions(path, Permissions::from_mode(mode))
        }
        MetadataChange::Times(times) => {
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
    open_target_to_read(target, views)
}

/// Like [`open_target`], in any layer.
pub(super) fn open_target_to_read(target: &Target, views: &[View]) -> io::Result<File> {
    let view = views.get(target.view).ok_or(Errno::INVAL)?;
    let open = || view.root(target.layer)?.open(&target.path, OFlags::PATH);
    let file = with_access(views, target, parent(&target.path), open)?;
    if file.metadata()?.ino() != target.ino {
        return fail(Errno::STALE);
    }
    Ok(file)
}

/// Accepts a descriptor from the server only if its file is deleted, or is one of the writable
/// single-file `volumes`.
///
/// A descriptor does not prove that the server may change the file, because Landlock lets a process
/// open any file if it asks for neither reading nor writing.
pub(super) fn check_passed_file(
    passed: Option<OwnedFd>,
    volumes: &[FileVolume],
) -> io::Result<File> {
    let file = File::from(passed.ok_or(Errno::BADF)?);
    let meta = file.metadata()?;
    if meta.nlink() == 0 || volumes.iter().any(|volume| volume.allows_change(&meta)) {
        Ok(file)
    } else {
        fail(Errno::PERM)
    }
}

/// Waits for the next call, and returns it with its descriptor if one is attached. Returns `None`
/// if the server has exited or sent an invalid call, or if the socket fails.
pub(super) fn receive(socket: &OwnedFd) -> Option<(Call, Option<OwnedFd>)> {
    let mut buffer = vec![0; MAX_CALL_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        let data = &mut [IoSliceMut::new(&mut buffer)];
        recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)
    });
    let length = match received {
        Ok(message) if message.bytes > 0 => message.bytes,
        Ok(_) | Err(Errno::CONNRESET) => {
            debug!("the file server closed its connection to the broker");
            return None;
        }
        Err(error) => {
            warn!(%error, "the broker is stopping: cannot receive a call");
            return None;
        }
    };

    // The parser's error is not logged, because it may quote the message.
    let Ok(call) = serde_json::from_slice(buffer.get(..length)?) else {
        warn!(
            length,
            "the broker is stopping: the file server sent an invalid call"
        );
        return None;
    };
    let passed = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Some((call, passed))
}

/// Sends the result of a call to the server, as an errno, with the file if the result has one.
/// Drops the reply if the socket is full or closed.
pub(super) fn reply(socket: &OwnedFd, result: &io::Result<Option<File>>) {
    let errno: i32 = match result {
        Ok(_) => 0,
        Err(error) => error.raw_os_error().unwrap_or(libc::EIO),
    };
    // Never block, so that a server that does not read its replies cannot stall the supervisor.
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let fds: Vec<_> = result.iter().flatten().map(File::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&fds));
    }
    let errno = errno.to_ne_bytes();
    if let Err(error) = sendmsg(socket, &[IoSlice::new(&errno)], &mut control, flags) {
        debug!(%error, "cannot reply to the file server");
    }
}

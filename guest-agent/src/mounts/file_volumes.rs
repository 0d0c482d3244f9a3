//! Lets programs save a single-file volume by renaming, as `sed -i` and most editors do.
//!
//! Such a volume is a mount point, which the kernel refuses to rename or replace. So a guest that
//! has a writable one passes every `rename` to the guest agent, which does two kinds itself:
//!
//! | rename | becomes |
//! |---|---|
//! | a file onto the volume | the file's content is written to the volume, and the file is removed |
//! | the volume to another name, as for a backup | a copy. The volume stays |
//!
//! The call returns only when the host has the new content, and fails if the host refuses it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RenameFlags, StatxAttributes, StatxFlags, makedev, openat,
    renameat_with, statx, unlinkat,
};
use rustix::io::Errno;
use tracing::{debug, error, warn};

use super::caller::{Caller, read_path, writers_of};
use super::intercept::{Answer, Call, Listener};
use crate::threads;

const RENAME_CALLS: &[libc::c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_renameat2,
];

/// Starts handling the renames of every process that descends from this thread. `names` are the
/// file names of the volumes' mount points, and `device` is the device number of the shares.
pub fn handle_renames(names: Vec<OsString>, device: u64) -> Result<()> {
    let listener = match Listener::install(RENAME_CALLS) {
        Ok(listener) => Arc::new(listener),
        Err(error) => {
            // The user's own kernel may lack this. A rename then fails with `EBUSY`.
            warn!(%error, "single-file volumes cannot be saved by renaming");
            return Ok(());
        }
    };
    threads::spawn(move || serve(&listener, &names, device)).context("start handling renames")
}

/// Answers calls for as long as the guest runs. One that may involve a volume gets its own thread.
fn serve(listener: &Arc<Listener>, names: &[OsString], device: u64) {
    loop {
        let call = match listener.receive() {
            Ok(call) => call,
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Interrupted) => {
                continue;
            }
            Err(error) => return error!(%error, "cannot receive a rename"),
        };
        // The kernel reports arguments that cannot be read.
        let rename = match Rename::read(call) {
            Ok(rename) if names.iter().any(|name| rename.involves(name)) => rename,
            _ => {
                answer(listener, call, Answer::Continue);
                continue;
            }
        };
        let own_listener = Arc::clone(listener);
        let handle = move || answer(&own_listener, call, rename.handle(&own_listener, device));
        if let Err(error) = threads::spawn(handle) {
            warn!(%error, "cannot start a thread for a rename");
            answer(listener, call, Answer::Continue);
        }
    }
}

fn answer(listener: &Listener, call: Call, answer: Answer) {
    if let Err(error) = listener.answer(call, answer) {
        debug!(%error, "cannot answer a rename");
    }
}

/// The arguments of a rename. Each path comes with the descriptor that it is relative to.
struct Rename {
    call: Call,
    from: (i32, PathBuf),
    to: (i32, PathBuf),
    flags: RenameFlags,
}

impl Rename {
    #[expect(
        clippy::cast_possible_truncation,
        reason = "these arguments have 32 bits"
    )]
    fn read(call: Call) -> io::Result<Self> {
        let memory = File::open(format!("/proc/{}/mem", call.thread))?;
        let [a, b, c, d, e, _] = call.args;
        let (from_dir, from, to_dir, to, flags) = match call.number {
            libc::SYS_renameat2 => (a as i32, b, c as i32, d, e as u32),
            libc::SYS_renameat => (a as i32, b, c as i32, d, 0),
            _ => (libc::AT_FDCWD, a, libc::AT_FDCWD, b, 0),
        };
        Ok(Self {
            call,
            from: (from_dir, read_path(&memory, from)?),
            to: (to_dir, read_path(&memory, to)?),
            flags: RenameFlags::from_bits_retain(flags),
        })
    }

    fn involves(&self, name: &OsStr) -> bool {
        [&self.from.1, &self.to.1]
            .map(|path| path.file_name())
            .contains(&Some(name))
    }

    /// Carries the rename out if it is of one of the two kinds, and leaves any other to the kernel.
    fn handle(&self, listener: &Listener, device: u64) -> Answer {
        let locate = || -> io::Result<_> {
            let caller = Caller::inspect(self.call.thread)?;
            let from = Entry::locate(&caller, self.from.0, &self.from.1, device)?;
            let to = Entry::locate(&caller, self.to.0, &self.to.1, device)?;
            Ok((caller, from, to))
        };
        // The kernel reports a path that cannot be resolved.
        let Ok((caller, from, to)) = locate() else {
            return Answer::Continue;
        };
        if !RenameFlags::NOREPLACE.contains(self.flags) {
            return Answer::Continue;
        }
        match (from.kind, to.kind) {
            // From another file system the kernel would answer `EXDEV`, and `mv` would give up.
            (Kind::File, Kind::Volume) if self.flags == RenameFlags::NOREPLACE => {
                Answer::Done(Err(Errno::EXIST.into()))
            }
            (Kind::File, Kind::Volume) => Answer::Done(self.save(listener, &caller, &from, &to)),
            (Kind::Volume, Kind::File | Kind::Other) => {
                Answer::Done(caller.impersonate(|| self.back_up(&from, &to)))
            }
            _ => Answer::Continue,
        }
    }

    /// Gives the volume `to` the content, mode and time of `from`, and removes `from`.
    ///
    /// A program may go on writing to a file that it has renamed. So the caller's descriptors for
    /// `from` are pointed at the volume. Those of another process cannot be, and then this fails
    /// with `EBUSY`.
    fn save(
        &self,
        listener: &Listener,
        caller: &Caller,
        from: &Entry,
        to: &Entry,
    ) -> io::Result<()> {
        let source = caller.impersonate(|| from.open(OFlags::RDONLY))?;
        let meta = source.metadata()?;
        let writers = writers_of(&from.name, &meta)?;
        if writers
            .iter()
            .any(|writer| writer.process != caller.process)
        {
            return Err(Errno::BUSY.into());
        }

        caller.impersonate(|| {
            let volume = to.open(OFlags::WRONLY)?;
            overwrite(&source, &volume)?;
            for writer in writers {
                let mut file = to.open(writer.flags & (OFlags::RWMODE | OFlags::APPEND))?;
                file.seek(SeekFrom::Start(writer.position))?;
                let flags = (writer.flags & OFlags::CLOEXEC).bits();
                listener.replace_descriptor(self.call, writer.number, file.as_fd(), flags)?;
            }
            // The host refuses this for another user's file, whose content is saved all the same.
            if let Err(error) = copy_attributes(&source, &volume) {
                debug!(%error, "cannot set a volume's mode and time");
            }
            Ok(unlinkat(&from.dir, &from.name, AtFlags::empty())?)
        })
    }

    /// Puts a copy of the volume `from` at `to`, which is replaced only by a complete copy.
    fn back_up(&self, from: &Entry, to: &Entry) -> io::Result<()> {
        let mut volume = from.open(OFlags::RDONLY)?;
        let temporary = format!(".rename-{}", self.call.thread);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut copy = File::from(openat(&to.dir, &temporary, flags, Mode::RUSR | Mode::WUSR)?);
        let mut fill = || {
            io::copy(&mut volume, &mut copy)?;
            copy_attributes(&volume, &copy)?;
            Ok(renameat_with(
                &to.dir, &temporary, &to.dir, &to.name, self.flags,
            )?)
        };
        fill().inspect_err(|_| {
            if let Err(error) = unlinkat(&to.dir, &temporary, AtFlags::empty()) {
                warn!(%error, "cannot remove an incomplete copy of a volume");
            }
        })
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Volume,
    /// Any other regular file.
    File,
    /// Something else, or nothing.
    Other,
}

/// One side of a rename.
struct Entry {
    dir: OwnedFd,
    name: OsString,
    kind: Kind,
}

impl Entry {
    /// Resolves `path` as `caller` would. Fails if the path can only name a directory.
    fn locate(caller: &Caller, base: i32, path: &Path, device: u64) -> io::Result<Self> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        if !path.as_os_str().as_bytes().ends_with(name.as_bytes()) {
            return Err(Errno::NOTDIR.into());
        }
        let dir = caller.open_parent(base, path)?;
        let kind = match statx(&dir, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE) {
            Ok(stat) if FileType::from_raw_mode(stat.stx_mode.into()).is_file() => {
                if !stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
                    Kind::File
                } else if makedev(stat.stx_dev_major, stat.stx_dev_minor) == device {
                    Kind::Volume
                } else {
                    return Err(Errno::BUSY.into());
                }
            }
            Ok(_) | Err(Errno::NOENT) => Kind::Other,
            Err(error) => return Err(error.into()),
        };
        Ok(Self {
            dir,
            name: name.into(),
            kind,
        })
    }

    fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(openat(&self.dir, &self.name, flags, Mode::empty())?.into())
    }
}

/// Replaces the content of `volume` with that of `source`, and syncs it. The part that needs new
/// space is written first, so that a full disk leaves the old content whole.
fn overwrite(source: &File, volume: &File) -> io::Result<()> {
    let old_length = volume.metadata()?.len();
    let new_length = source.metadata()?.len();
    if new_length > old_length
        && let Err(error) = copy_range(source, volume, old_length..new_length)
    {
        volume.set_len(old_length)?;
        return Err(error);
    }
    copy_range(source, volume, 0..old_length.min(new_length))?;
    volume.set_len(new_length)?;
    volume.sync_data()
}

fn copy_range(mut from: &File, mut to: &File, range: Range<u64>) -> io::Result<()> {
    from.seek(SeekFrom::Start(range.start))?;
    to.seek(SeekFrom::Start(range.start))?;
    io::copy(&mut from.take(range.end - range.start), &mut to).map(drop)
}

fn copy_attributes(from: &File, to: &File) -> io::Result<()> {
    let meta = from.metadata()?;
    to.set_permissions(meta.permissions())?;
    to.set_modified(meta.modified()?)
}

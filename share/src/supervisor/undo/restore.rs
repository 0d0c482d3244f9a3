//! Makes single files as the journal records them: a new one, or an existing one in place.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, Gid, OFlags, Timespec, Timestamps, UTIME_OMIT, Uid, XattrFlags};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use tracing::debug;

use super::files::RestoredFile;
use crate::common::disk::{RootDir, SAFE_MODE, TreePath, copy_data};
use crate::common::journal::{
    Fingerprint, InPlaceChange, Overwritten, Recorder, Stat, restore_blocks,
};
use crate::supervisor::journal::{Base, Entry, Reader, Source};

/// The kernel's limit on a list of extended attributes, and on one value.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// Returns the mode for a file that is recorded to have had `recorded`.
///
/// The file server writes the records, and a guest may have taken it over. So a file gets a
/// set-user-id or set-group-id bit only if the original, whose mode is `original`, still has it.
fn file_mode(recorded: u32, original: u32) -> u32 {
    recorded & (SAFE_MODE | (original & (libc::S_ISUID | libc::S_ISGID)))
}

pub(super) fn dir_mode(recorded: u32) -> u32 {
    recorded & (SAFE_MODE | libc::S_ISGID)
}

fn times(file: &Fingerprint) -> Timestamps {
    Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: Timespec {
            tv_sec: file.mtime,
            tv_nsec: file.mtime_nsec.min(999_999_999).into(),
        },
    }
}

/// Gives the new `file` its recorded owner, if that is not this user. Only root can always do so.
fn set_owner(file: &File, before: &Stat) {
    let uid = Some(before.uid)
        .filter(|&uid| uid != u32::MAX)
        .map(Uid::from_raw);
    let gid = Some(before.gid)
        .filter(|&gid| gid != u32::MAX)
        .map(Gid::from_raw);
    if (uid, gid) != (Some(geteuid()), Some(getegid()))
        && let Err(error) = fs::chownat(file, "", uid, gid, AtFlags::EMPTY_PATH)
    {
        debug!(%error, "cannot give a restored file its owner");
    }
}

/// Copies the extended attributes, which include any access control list.
fn copy_xattrs(from: &File, to: &File) -> io::Result<()> {
    let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
    fs::flistxattr(from, spare_capacity(&mut names))?;
    for name in names
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty())
    {
        let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
        fs::fgetxattr(from, name, spare_capacity(&mut value))?;
        if let Err(error) = fs::fsetxattr(to, name, &value, XattrFlags::empty()) {
            debug!(%error, "cannot restore an extended attribute");
        }
    }
    Ok(())
}

/// Creates the directory `path`. Its owner gets full access, whatever `entry` says.
pub(super) fn make_dir(root: &RootDir, path: &Path, entry: Option<&Entry>) -> io::Result<()> {
    let Some(entry) = entry else {
        return root.make_dir(path, 0o777);
    };
    root.make_dir(path, 0o700)?;
    let dir = root.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
    set_owner(&dir, &entry.before);
    dir.set_permissions(Permissions::from_mode(
        dir_mode(entry.before.fingerprint.mode) | 0o700,
    ))
}

/// Creates `file` anew at `path`. `overwritten` is the file that the guest wrote in place, if it
/// still has one of the names.
pub(super) fn make_file(
    reader: &Reader<'_>,
    root: &RootDir,
    path: &Path,
    file: &RestoredFile<'_>,
    overwritten: Option<&TreePath>,
) -> io::Result<()> {
    let Some(Source { base, patches }) = file.source else {
        return make_special_file(root, path, file.entry);
    };
    let before = file.before();
    let from = reader.open(base)?;
    let copy = root.create(path, 0o600)?;
    copy_data(&from, &copy)?;
    for patch in patches.iter().rev() {
        let blob = reader.open(&Base::Blob(*patch))?;
        restore_blocks(&blob, &copy, patch.file.fingerprint.size, |_| Ok(()))?;
    }

    set_owner(&copy, &file.entry.before);
    // A copy in the journal has neither extended attributes nor special mode bits.
    let overwritten = overwritten.and_then(|at| root.open_regular(&at.path).ok());
    if let Err(error) = copy_xattrs(overwritten.as_ref().unwrap_or(&from), &copy) {
        debug!(%error, "cannot read a file's extended attributes");
    }
    let is_special = before.mode & !(libc::S_IFMT | SAFE_MODE) != 0;
    let original = is_special.then(|| from.metadata()).transpose()?;
    let original = original.filter(|meta| {
        patches.is_empty()
            && (meta.uid(), meta.gid()) == (file.entry.before.uid, file.entry.before.gid)
    });
    let mode = file_mode(before.mode, original.map_or(0, |meta| meta.mode()));
    copy.set_permissions(Permissions::from_mode(mode))?;
    // A file that the host edited after the guest had moved it keeps the host's time.
    let modified = match base {
        Base::InPlace(_, stat) if patches.is_empty() => &stat.fingerprint,
        _ => before,
    };
    Ok(fs::futimens(&copy, &times(modified))?)
}

/// Creates a symlink, a FIFO or a socket.
fn make_special_file(root: &RootDir, path: &Path, entry: &Entry) -> io::Result<()> {
    let before = &entry.before.fingerprint;
    if before.is_symlink() {
        root.make_symlink(path, &entry.target)?;
    } else {
        root.make_node(path, before.mode)?;
        root.set_mode(path, before.mode & SAFE_MODE)?;
    }
    let (file, name) = root.open_proc_path(path)?;
    set_owner(&file, &entry.before);
    Ok(fs::utimensat(
        fs::CWD,
        name,
        &times(before),
        AtFlags::empty(),
    )?)
}

/// Records and makes a change of mode, unless the file with these `names` has the mode already.
/// `choose` gets its current one.
pub(super) fn change_mode(
    recorder: &Recorder,
    root: &RootDir,
    names: &[TreePath],
    choose: impl FnOnce(u32) -> u32,
) -> io::Result<()> {
    let path = &names.first().ok_or(Errno::INVAL)?.path;
    let meta = root.stat(path)?.ok_or(Errno::NOENT)?;
    let mode = choose(meta.mode());
    if mode == meta.mode() & !libc::S_IFMT {
        return Ok(());
    }
    recorder.before_write(&InPlaceChange {
        names,
        before: (&meta).into(),
        overwritten: Overwritten::Mode,
        file: None,
    })?;
    root.set_mode(path, mode)
}

/// Gives a file that has all its names again its recorded blocks, time and mode.
pub(super) fn repair(
    reader: &Reader<'_>,
    recorder: &Recorder,
    root: &RootDir,
    restored: &RestoredFile<'_>,
) -> io::Result<()> {
    let names: Vec<_> = restored.names.iter().copied().cloned().collect();
    let before = restored.before();
    if let Some(first) = names.first().filter(|_| !restored.patches().is_empty()) {
        let file = Arc::new(root.open_as_owner(&first.path, OFlags::RDWR)?);
        let before_write = |range| {
            recorder.before_write(&InPlaceChange {
                names: &names,
                before: (&file.metadata()?).into(),
                overwritten: Overwritten::Bytes(range),
                file: Some(Arc::clone(&file)),
            })
        };
        for patch in restored.patches().iter().rev() {
            let blob = reader.open(&Base::Blob(*patch))?;
            restore_blocks(&blob, &file, patch.file.fingerprint.size, before_write)?;
        }
        before_write(0..0)?;
        fs::futimens(&*file, &times(before))?;
        recorder.after_close(&names, &file);
    }
    change_mode(recorder, root, &names, |mode| file_mode(before.mode, mode))
}

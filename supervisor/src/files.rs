//! Reading and replacing whole files on the host.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// Opens a regular file for reading, and fails for any other kind. Unlike a plain open, this does
/// not block on a FIFO.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    require_regular(File::options().read(true).custom_flags(flags).open(path)?)
}

/// Returns `file`, or fails if it is not a regular file.
pub fn require_regular(file: File) -> io::Result<File> {
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}

/// Opens a directory without following any symbolic link in `path`, since a guest may have made
/// one.
pub(crate) fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let path = Path::new(".").join(path);
    match openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP) => Err(io::Error::other(
            "the path goes through a symbolic link, which a guest may have made. Give the real path",
        )),
        opened => Ok(opened?),
    }
}

/// Reads all of `file`. Fails if it is over `limit` bytes, which must be a whole number of MiB.
pub fn read_with_limit(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is over {} MiB", limit >> 20)));
    }
    Ok(bytes)
}

/// Creates or replaces the file atomically, so that it is never partly written, even after a crash.
/// The new file has mode 0600.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}

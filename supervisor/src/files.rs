//! Reading and replacing whole files on the host.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens a regular file. A FIFO is refused, where a plain open would wait for ever.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    regular(File::options().read(true).custom_flags(flags).open(path)?)
}

/// Returns `file`, or fails if it is not a regular file.
pub fn regular(file: File) -> io::Result<File> {
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

/// All of `file`, unless that is over `limit` bytes, which is a whole number of MiB.
pub fn read_within(file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        true => Err(io::Error::other(format!("it is over {} MiB", limit >> 20))),
        false => Ok(bytes),
    }
}

/// Replaces the file in one step, so that no reader and no crash meets half of one.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(contents)?;
    file.as_file().sync_data()?;
    Ok(file.persist(path).map(drop)?)
}

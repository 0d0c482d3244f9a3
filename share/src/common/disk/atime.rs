//! Keeps belljar's own reads from changing a file's access time, which a guest may just have set.

use std::fs::File;
use std::io;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;

/// Makes reads through `file` leave its access time alone, and returns its earlier flags.
pub(super) fn preserve_atime(file: &File) -> io::Result<OFlags> {
    let flags = fcntl_getfl(file)?;
    match fcntl_setfl(file, flags | OFlags::NOATIME) {
        // Only a file's owner may set the flag, and only its owner can set its times.
        Ok(()) | Err(Errno::PERM) => Ok(flags),
        Err(error) => Err(error.into()),
    }
}

/// Calls `read`, whose reads of `file` leave its access time alone. Use this for a descriptor that
/// also serves the guest's reads.
pub(crate) fn preserving_atime<T>(
    file: &File,
    read: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    let flags = preserve_atime(file)?;
    let result = read();
    fcntl_setfl(file, flags)?;
    result
}

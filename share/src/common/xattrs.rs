//! Extended attributes. A guest can use only those in the `user.` namespace, since the others grant
//! rights on the host.
//!
//! Landlock does not cover the system calls for them, so the jail forbids those, and the functions
//! that make them are for the supervisor and for commands.

use std::fs::File;
use std::io;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::disk::{fail, proc_fd_path};
use super::messages::Target;

/// The longest value that a guest can set. It is about what ext4 allows.
pub(crate) const MAX_VALUE_BYTES: usize = 4096;
/// The kernel's limit on a list of names, and on one value.
pub(crate) const MAX_READ_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 255;

/// A request to the broker about one file's attributes.
#[derive(Serialize, Deserialize)]
pub(crate) enum XattrCall {
    /// Attaches the names to the reply, each with a NUL after it. Attaches nothing if there is none.
    List,
    /// Attaches the value to the reply, if the file has this attribute.
    Get(Vec<u8>),
    /// Sets an attribute, or removes it if there is no value.
    Set(Vec<u8>, Option<Vec<u8>>),
    /// Gives every attribute to another file.
    CopyTo(Target),
}

/// A change to one attribute. A value is `None` if the file does not have the attribute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct XattrChange {
    pub(crate) name: Vec<u8>,
    pub(crate) before: Option<Vec<u8>>,
    pub(crate) after: Option<Vec<u8>>,
}

/// Fails unless a guest may use the attribute `name`.
pub(crate) fn check_name(name: &[u8]) -> io::Result<()> {
    if !name.starts_with(b"user.") {
        fail(Errno::OPNOTSUPP)
    } else if name.len() > MAX_NAME_BYTES {
        fail(Errno::RANGE)
    } else {
        Ok(())
    }
}

/// Returns the names that a guest may use. `file` may be open with `O_PATH`, here and below.
pub(crate) fn list(file: &File) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::with_capacity(MAX_READ_BYTES);
    fs::listxattr(proc_fd_path(file), spare_capacity(&mut names))?;
    let names = names.split(|&byte| byte == 0);
    let names = names.filter(|name| check_name(name).is_ok());
    Ok(names.map(Vec::from).collect())
}

pub(crate) fn get(file: &File, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
    check_name(name)?;
    let mut value = Vec::with_capacity(MAX_READ_BYTES);
    match fs::getxattr(proc_fd_path(file), name, spare_capacity(&mut value)) {
        Ok(_) => Ok(Some(value)),
        Err(Errno::NODATA) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Sets an attribute, or removes it if `value` is `None`.
pub(crate) fn set(file: &File, name: &[u8], value: Option<&[u8]>) -> io::Result<()> {
    check_name(name)?;
    let path = proc_fd_path(file);
    Ok(match value {
        Some(value) => fs::setxattr(path, name, value, XattrFlags::empty()),
        None => fs::removexattr(path, name),
    }?)
}

//! Access to the host's file system, confined to directories that are already open.

mod atime;
mod file_id;
mod json;
mod lender;
mod moved;
mod observer;
mod reserve;
mod root;
mod store;
mod temp_file;
mod version;
mod witness;

pub(crate) use self::atime::preserving_atime;
pub(crate) use self::file_id::FileId;
pub(crate) use self::json::{read_json, write_json};
pub(crate) use self::lender::Lender;
pub(crate) use self::moved::{Moved, MovedFiles, MovedKind};
pub(crate) use self::observer::{NameChange, Observer, TreeId, TreePath};
pub use self::reserve::FreeSpace;
pub(crate) use self::reserve::Reserve;
pub(crate) use self::root::{RootDir, kind_of, proc_fd_path};
pub(crate) use self::store::{PendingWhiteout, Store, Whiteout, read_text};
pub(crate) use self::temp_file::{TempFile, copy_data};
pub(crate) use self::version::{Version, digest, hashed_bytes};
pub(crate) use self::witness::{NameEffect, Witness};

/// The mode bits that a guest may set on the host: all except set-user-id and set-group-id.
pub(crate) const SAFE_MODE: u32 = 0o1777;
pub(crate) const SET_ID_BITS: u32 = libc::S_ISUID | libc::S_ISGID;

/// The length limit of a path within a shared directory. It is the kernel's limit for one system
/// call.
pub(crate) const MAX_PATH_BYTES: usize = 4095;

/// The limit on the components of such a path. The cost of matching the rules against a path can
/// grow with the square of its depth.
const MAX_PATH_DEPTH: usize = 128;

/// Fails with `ENAMETOOLONG` if `path` is too long or too deep.
pub(crate) fn check_path(path: &std::path::Path) -> std::io::Result<()> {
    if path.as_os_str().len() > MAX_PATH_BYTES || path.iter().nth(MAX_PATH_DEPTH).is_some() {
        return fail(rustix::io::Errno::NAMETOOLONG);
    }
    Ok(())
}

/// The size limit of a file that is parsed: a git config, a pointer file or a `package.json`.
pub(crate) const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Fails with `errno`.
pub(crate) fn fail<T>(errno: rustix::io::Errno) -> std::io::Result<T> {
    Err(errno.into())
}

/// Returns whether `error` has the code `errno`.
pub(crate) fn is_errno(error: &std::io::Error, errno: rustix::io::Errno) -> bool {
    error.raw_os_error() == Some(errno.raw_os_error())
}

/// Returns the directory that contains `path`. The empty path is its own parent.
pub(crate) fn parent(path: &std::path::Path) -> &std::path::Path {
    path.parent().unwrap_or(path)
}

/// Serialises a path as a string if it is UTF-8, and otherwise as bytes.
pub(crate) mod raw_path {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Text(String),
        Bytes(Vec<u8>),
    }

    pub(crate) fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        match path.to_str() {
            Some(text) => to.serialize_str(text),
            None => to.serialize_bytes(path.as_os_str().as_bytes()),
        }
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        Ok(match Stored::deserialize(from)? {
            Stored::Text(text) => text.into(),
            Stored::Bytes(bytes) => OsString::from_vec(bytes).into(),
        })
    }
}

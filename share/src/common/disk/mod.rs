//! The host's file system, reached only beneath directories that are already open.

mod root;
mod store;
mod temp_file;
mod version;

pub(crate) use self::root::{Root, kind_of, name_of};
pub(crate) use self::store::{Mark, PendingMark, Store};
pub(crate) use self::temp_file::{Draft, copy_data};
pub(crate) use self::version::{Version, digest, hashed_bytes};

/// The mode bits that a guest may put on the host: all but set-user-id and set-group-id.
pub(crate) const SAFE_MODE: u32 = 0o1777;

/// The longest path beneath a share, as for any one system call.
pub(crate) const MAX_PATH_BYTES: usize = 4095;

/// The most names in such a path. Deciding for a path costs up to the square of their number.
const MAX_PATH_NAMES: usize = 128;

/// Fails for a path that is too long or too deep.
pub(crate) fn check_path(path: &std::path::Path) -> std::io::Result<()> {
    if path.as_os_str().len() > MAX_PATH_BYTES || path.iter().nth(MAX_PATH_NAMES).is_some() {
        return fail(rustix::io::Errno::NAMETOOLONG);
    }
    Ok(())
}

/// The largest file that is parsed: a git config, a pointer file or a `package.json`.
pub(crate) const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Fails with `errno`.
pub(crate) fn fail<T>(errno: rustix::io::Errno) -> std::io::Result<T> {
    Err(errno.into())
}

/// Whether `error` is `errno`.
pub(crate) fn is(error: &std::io::Error, errno: rustix::io::Errno) -> bool {
    error.raw_os_error() == Some(errno.raw_os_error())
}

/// The directory that `path` lies in; the root's is the root.
pub(crate) fn parent(path: &std::path::Path) -> &std::path::Path {
    path.parent().unwrap_or(path)
}

/// Serialises a path as bytes, since file names need not be UTF-8.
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

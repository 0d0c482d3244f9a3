//! What a file was at one moment, in a form that shows whether it has changed since.

use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_policy::paths::Kind;
use rustix::fs::FileType;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Root, SAFE_MODE, is};

/// A larger file is told by its size and time, so that a sparse terabyte stalls nothing.
const MAX_HASHED_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    /// The type, and for a file the permissions. Like git, we track no directory's.
    pub(crate) mode: u32,
    content: String,
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// How much is read to tell the version of this entry.
pub(crate) fn hashed_bytes(meta: &Metadata) -> u64 {
    match meta.len() {
        length @ ..=MAX_HASHED_BYTES if meta.is_file() => length,
        _ => 0,
    }
}

impl Version {
    pub(crate) const DIRECTORY: Self = Self {
        mode: libc::S_IFDIR,
        content: String::new(),
    };

    /// The version of whatever is at `path` now.
    pub(crate) fn at(root: &Root, path: &Path) -> io::Result<Option<Self>> {
        let meta = root.stat(path)?;
        meta.map(|meta| Self::of(root, path, &meta)).transpose()
    }

    pub(crate) fn of(root: &Root, path: &Path, meta: &Metadata) -> io::Result<Self> {
        let stamp = || format!("{}@{}.{}", meta.len(), meta.mtime(), meta.mtime_nsec());
        let content = if meta.is_dir() {
            return Ok(Self::DIRECTORY);
        } else if meta.is_symlink() {
            digest(root.read_link(path)?.as_os_str().as_bytes())
        } else if !meta.is_file() {
            String::new()
        } else if meta.len() > MAX_HASHED_BYTES {
            stamp()
        } else {
            match root.open_regular(path) {
                Ok(file) => {
                    let mut hasher = Sha256::new();
                    io::copy(&mut io::Read::take(file, MAX_HASHED_BYTES), &mut hasher)?;
                    format!("{:x}", hasher.finalize())
                }
                Err(error) if is(&error, Errno::ACCESS) => stamp(),
                Err(error) => return Err(error),
            }
        };
        let mode = meta.mode() & (libc::S_IFMT | SAFE_MODE);
        Ok(Self { mode, content })
    }

    /// The version of a regular file with this content.
    pub(crate) fn of_text(text: &[u8], mode: u32) -> Self {
        Self {
            mode: libc::S_IFREG | (mode & SAFE_MODE),
            content: digest(text),
        }
    }

    /// Whether this is the version of a file, or of a symlink, with exactly this content.
    pub(crate) fn has_content(&self, bytes: &[u8]) -> bool {
        self.content == digest(bytes)
    }

    pub(crate) fn has_content_of(&self, other: &Self) -> bool {
        self.content == other.content
    }

    /// Whether the version stays the same when the file's time changes.
    pub(crate) fn is_hashed(&self) -> bool {
        !self.content.contains('@')
    }

    pub(crate) fn is_regular(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::RegularFile
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.kind() == Kind::Directory
    }

    pub(crate) fn kind(&self) -> Kind {
        match FileType::from_raw_mode(self.mode) {
            FileType::Directory => Kind::Directory,
            FileType::Symlink => Kind::Symlink,
            _ => Kind::File,
        }
    }
}

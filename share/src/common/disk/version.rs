//! A fingerprint of a file, which shows whether the file has changed since the fingerprint was
//! taken.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_policy::paths::Kind;
use rustix::fs::FileType;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{RootDir, SAFE_MODE, is_errno};

/// A larger file is identified by its size and modification time instead of a hash, so that a huge
/// sparse file cannot stall the host.
const MAX_HASHED_BYTES: u64 = 256 << 20;

/// The type, permissions and content of a file at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    /// The file type and the permissions. Of a directory, only [`with_mode`](Self::with_mode) gives
    /// the permissions.
    pub(crate) mode: u32,
    /// The SHA-256 of the content or of a symlink's target. For a file that is too large or
    /// unreadable, this is `SIZE@MTIME`.
    content: String,
}

/// Returns the SHA-256 of `bytes`, in hexadecimal.
pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Returns how many bytes [`Version::of`] reads for this entry.
pub(crate) fn hashed_bytes(meta: &Metadata) -> u64 {
    if meta.is_file() && meta.len() <= MAX_HASHED_BYTES {
        meta.len()
    } else {
        0
    }
}

fn hash_file(file: &File) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut io::Read::take(file, MAX_HASHED_BYTES), &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}

fn size_and_mtime(meta: &Metadata) -> String {
    format!("{}@{}.{}", meta.len(), meta.mtime(), meta.mtime_nsec())
}

impl Version {
    pub(crate) const DIRECTORY: Self = Self {
        mode: libc::S_IFDIR,
        content: String::new(),
    };

    /// Returns the version of a directory, including its permissions.
    pub(crate) fn with_mode(dir: &Metadata) -> Self {
        Self {
            mode: libc::S_IFDIR | (dir.mode() & SAFE_MODE),
            ..Self::DIRECTORY
        }
    }

    /// Returns the version of the entry at `path`, or `None` if nothing is there.
    pub(crate) fn at(root: &RootDir, path: &Path) -> io::Result<Option<Self>> {
        let meta = root.stat(path)?;
        meta.map(|meta| Self::of(root, path, &meta)).transpose()
    }

    /// Returns the version of the entry at `path`, whose metadata is `meta`. Reads and hashes a
    /// regular file, unless the file is unreadable or larger than [`MAX_HASHED_BYTES`].
    pub(crate) fn of(root: &RootDir, path: &Path, meta: &Metadata) -> io::Result<Self> {
        if meta.is_dir() {
            return Ok(Self::DIRECTORY);
        }

        let content = if meta.is_symlink() {
            digest(root.read_link(path)?.as_os_str().as_bytes())
        } else if !meta.is_file() {
            String::new()
        } else if meta.len() > MAX_HASHED_BYTES {
            size_and_mtime(meta)
        } else {
            match root.open_regular(path) {
                Ok(file) => hash_file(&file)?,
                Err(error) if is_errno(&error, Errno::ACCESS) => size_and_mtime(meta),
                Err(error) => return Err(error),
            }
        };
        let mode = meta.mode() & (libc::S_IFMT | SAFE_MODE);
        Ok(Self { mode, content })
    }

    /// Like [`of`](Self::of), for a regular file that has just been opened.
    pub(crate) fn of_file(file: &File) -> io::Result<Self> {
        let meta = file.metadata()?;
        let content = if meta.len() > MAX_HASHED_BYTES {
            size_and_mtime(&meta)
        } else {
            hash_file(file)?
        };
        let mode = meta.mode() & (libc::S_IFMT | SAFE_MODE);
        Ok(Self { mode, content })
    }

    /// Returns the version of a regular file whose content is not known. No real file has it.
    pub(crate) fn unknown() -> Self {
        Self {
            mode: libc::S_IFREG,
            content: "@".into(),
        }
    }

    /// Returns the version of a regular file with this content and mode.
    pub(crate) fn of_text(text: &[u8], mode: u32) -> Self {
        Self {
            mode: libc::S_IFREG | (mode & SAFE_MODE),
            content: digest(text),
        }
    }

    /// Returns whether the file's content, or the symlink's target, is exactly `bytes`. Always
    /// false for a version that is not a hash.
    pub(crate) fn has_content(&self, bytes: &[u8]) -> bool {
        self.content == digest(bytes)
    }

    /// Returns whether the two versions have the same content, whatever their modes.
    pub(crate) fn has_content_of(&self, other: &Self) -> bool {
        self.content == other.content
    }

    /// Returns whether the version is a hash, and so does not depend on the modification time.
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

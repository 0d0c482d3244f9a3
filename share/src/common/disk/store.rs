//! A store is a directory that keeps the guest's writes that must not reach the host's files. A
//! held store keeps them until `belljar apply`. A local store keeps them for later runs, and is
//! never applied.
//!
//! | directory | contains |
//! |---|---|
//! | `tree/` | the guest's files, under their own paths |
//! | `marks/` | a whiteout for each host entry that the guest has replaced or deleted |
//! | `drafts/` | temporary files |
//! | `moved/` | the originals of the host's files that the guest moved here (see `moved.rs`) |
//!
//! A whiteout hides the host's entry from the guest, and records the version that the entry had.
//! A whiteout with no file in `tree/` is therefore a deletion. A held directory whose mode the guest
//! has changed has one too, which hides none of the directory's entries.
//!
//! Every change is one rename, and nothing is kept in memory. So a crash leaves the store
//! consistent, and several processes can use it at once.

use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{MAX_TEXT_BYTES, RootDir, TempFile, Version, digest, is_errno, parent, raw_path};

const SUBDIRS: [&str; 3] = ["tree", "marks", "drafts"];

/// An open store.
#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) dir: RootDir,
    pub(crate) tree: RootDir,
    whiteouts: RootDir,
    temp_dir: RootDir,
}

/// The record of a host entry that the guest has replaced or deleted.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Whiteout {
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    /// The version that the host's entry had at that moment.
    pub(crate) base: Version,
    /// The host file's content, if the file can be merged. On disk it follows the JSON and a
    /// newline.
    #[serde(skip)]
    pub(crate) text: Vec<u8>,
}

/// A whiteout that is written but not yet in effect. Its disk space is already allocated.
pub(crate) struct PendingWhiteout<'a> {
    temp_file: TempFile<'a>,
    whiteouts: &'a RootDir,
    name: PathBuf,
}

impl PendingWhiteout<'_> {
    /// Puts the whiteout into effect, with one rename.
    pub(crate) fn commit(self) -> io::Result<()> {
        self.temp_file.persist(self.whiteouts, &self.name)
    }
}

/// Returns the directory in `marks/` for the whiteouts of the entries of `dir`. `marks/` cannot
/// mirror the tree, because a directory and its entries may each need a whiteout.
fn whiteout_dir(dir: &Path) -> PathBuf {
    digest(dir.as_os_str().as_bytes()).into()
}

/// Returns the path in `marks/` of the whiteout for `path`.
fn whiteout_path(path: &Path) -> PathBuf {
    whiteout_dir(parent(path)).join(path.file_name().unwrap_or_default())
}

/// Returns the content of the file at `path`, whose metadata is `meta`, if it can be merged: it is
/// readable, is no longer than [`MAX_TEXT_BYTES`], and has no NUL byte.
pub(crate) fn read_text(root: &RootDir, path: &Path, meta: &Metadata) -> Option<Vec<u8>> {
    if !meta.is_file() || meta.len() > MAX_TEXT_BYTES {
        return None;
    }
    root.read_small_file(path).filter(|text| !text.contains(&0))
}

impl Store {
    /// Opens the store in `dir`, and creates its subdirectories if they are missing.
    pub(crate) fn open(dir: RootDir) -> io::Result<Self> {
        let [tree, whiteouts, temp_dir] = SUBDIRS.map(Path::new).map(|name| {
            dir.ensure_dir(name)?;
            dir.open_subdir(name)
        });
        Ok(Self {
            tree: tree?,
            whiteouts: whiteouts?,
            temp_dir: temp_dir?,
            dir,
        })
    }

    /// Returns the guest's path of the file at `path` in a store's directory. Returns `None` for a
    /// whiteout or a temporary file.
    pub(crate) fn shared_path(path: &Path) -> Option<&Path> {
        path.strip_prefix(SUBDIRS[0]).ok()
    }

    /// Returns where, in a store's directory, the guest's file for `shared_path` is.
    pub(crate) fn file(shared_path: &Path) -> PathBuf {
        Path::new(SUBDIRS[0]).iter().chain(shared_path).collect()
    }

    /// Returns where, in a store's directory, the whiteout for `shared_path` is.
    pub(crate) fn whiteout_file(shared_path: &Path) -> PathBuf {
        Path::new(SUBDIRS[1]).join(whiteout_path(shared_path))
    }

    /// Returns where, in a store's directory, the whiteouts of the entries of `shared_dir` are.
    pub(crate) fn whiteout_files_of(shared_dir: &Path) -> PathBuf {
        Path::new(SUBDIRS[1]).join(whiteout_dir(shared_dir))
    }

    /// Returns whether `path` in a store's directory is a whiteout, or a directory of them.
    pub(crate) fn is_whiteout_file(path: &Path) -> bool {
        path.starts_with(SUBDIRS[1])
    }

    /// Returns a temporary name on the same file system as the store's files.
    pub(crate) fn temp_file(&self) -> TempFile<'_> {
        TempFile::new(&self.temp_dir, Path::new(""))
    }

    /// Removes the temporary files that a killed server left. Call this only while no file server
    /// uses the store, because a running server's files would be removed too.
    pub(crate) fn remove_temp_files(&self) -> io::Result<()> {
        self.temp_dir.clear()
    }

    /// Deletes all of the guest's files and whiteouts. The whiteouts go first: after a crash in
    /// between, a whiteout without its file would look like a deletion by the guest.
    pub(crate) fn clear(&self) -> io::Result<()> {
        self.whiteouts.clear()?;
        self.tree.clear()
    }

    /// Returns whether the store has none of the guest's files, and no deletion. Returns false if
    /// the store cannot be read.
    pub(crate) fn is_empty(&self) -> bool {
        let mut has_files = false;
        for dir in [&self.tree, &self.whiteouts] {
            let walked = dir.walk(Path::new(""), |_, meta| {
                has_files |= !meta.is_dir();
                Ok(!has_files)
            });
            if let Err(error) = walked {
                warn!(%error, "cannot tell whether a store is empty");
                return false;
            }
        }
        !has_files
    }

    /// Returns whether the store has, or once had, a file or a whiteout in the directory `dir`.
    pub(crate) fn has_any_in(&self, dir: &Path) -> io::Result<bool> {
        Ok(self.tree.has_dir(dir)? || self.whiteouts.has_dir(&whiteout_dir(dir))?)
    }

    /// Returns whether `path` has a whiteout. The top directory never has one.
    pub(crate) fn has_whiteout(&self, path: &Path) -> io::Result<bool> {
        let has_name = path.file_name().is_some();
        Ok(has_name && self.whiteouts.stat(&whiteout_path(path))?.is_some())
    }

    /// Prepares a whiteout that records the current version of the host's entry. If `keep_text` is
    /// true, the whiteout also records the content, if [`read_text`] accepts it.
    pub(crate) fn prepare_host_whiteout(
        &self,
        host: &RootDir,
        path: &Path,
        meta: &Metadata,
        keep_text: bool,
    ) -> io::Result<PendingWhiteout<'_>> {
        let text = if keep_text {
            read_text(host, path, meta)
        } else {
            None
        };
        let base = if meta.is_dir() {
            Version::with_mode(meta)
        } else {
            Version::of(host, path, meta)?
        };
        self.prepare_whiteout(path, base, &text.unwrap_or_default())
    }

    /// Prepares a whiteout that records `base` and `text`.
    pub(crate) fn prepare_whiteout(
        &self,
        path: &Path,
        base: Version,
        text: &[u8],
    ) -> io::Result<PendingWhiteout<'_>> {
        let mut content = serde_json::to_vec(&Whiteout {
            path: path.into(),
            base,
            text: Vec::new(),
        })?;
        content.push(b'\n');
        content.extend(text);
        self.prepare_whiteout_file(path, &content)
    }

    /// Prepares a whiteout that records nothing. It is for a local change, which is never applied.
    pub(crate) fn prepare_empty_whiteout(&self, path: &Path) -> io::Result<PendingWhiteout<'_>> {
        self.prepare_whiteout_file(path, &[])
    }

    /// Writes `content` to a temporary file, and creates the directory in `marks/` that the
    /// whiteout for `path` will be renamed into.
    fn prepare_whiteout_file(
        &self,
        path: &Path,
        content: &[u8],
    ) -> io::Result<PendingWhiteout<'_>> {
        let temp_file = self.temp_file();
        let name = whiteout_path(path);
        temp_file.write(content, 0o600)?;
        self.whiteouts.ensure_dir(parent(&name))?;
        let whiteouts = &self.whiteouts;
        Ok(PendingWhiteout {
            temp_file,
            whiteouts,
            name,
        })
    }

    /// Removes the whiteout for `path`, if there is one.
    pub(crate) fn remove_whiteout(&self, path: &Path) -> io::Result<()> {
        match self.whiteouts.remove(&whiteout_path(path), false) {
            Err(error) if is_errno(&error, Errno::NOENT) => Ok(()),
            other => other,
        }
    }

    /// Removes the whiteouts of the entries of `dir`.
    pub(crate) fn remove_whiteouts_in(&self, dir: &Path) -> io::Result<()> {
        self.whiteouts.remove_all(&whiteout_dir(dir))
    }

    /// Returns the whiteout for `path`, or `None` if it is missing, is damaged or records nothing.
    pub(crate) fn whiteout(&self, path: &Path) -> Option<Whiteout> {
        self.read_whiteout_file(&whiteout_path(path))
    }

    /// Returns every whiteout that records a version, without its text.
    pub(crate) fn all_whiteouts(&self) -> io::Result<Vec<Whiteout>> {
        let mut whiteouts = Vec::new();
        self.whiteouts.walk(Path::new(""), |name, meta| {
            if meta.is_file() {
                let whiteout = self.read_whiteout_file(name);
                let text = Vec::new();
                whiteouts.extend(whiteout.map(|whiteout| Whiteout { text, ..whiteout }));
            }
            Ok(true)
        })?;
        Ok(whiteouts)
    }

    /// Reads the whiteout file `name` in `marks/`.
    ///
    /// Returns `None` if the file is missing or damaged, as it may be after a power cut. That is
    /// safe: a deletion is forgotten, and a changed file shows as a conflict.
    fn read_whiteout_file(&self, name: &Path) -> Option<Whiteout> {
        // The limit fits the recorded text, plus the line of JSON before it.
        let content = match self.whiteouts.read(name, 2 * MAX_TEXT_BYTES) {
            Ok(content) => content,
            Err(error) if is_errno(&error, Errno::NOENT) => return None,
            Err(error) => {
                warn!(%error, ?name, "ignoring a whiteout that cannot be read");
                return None;
            }
        };
        let whiteout = parse_whiteout(&content).filter(|found| whiteout_path(&found.path) == name);
        // An empty whiteout is valid, and records nothing.
        if whiteout.is_none() && !content.is_empty() {
            warn!(?name, "ignoring a damaged whiteout");
        }
        whiteout
    }
}

/// Parses a whiteout file. Returns `None` if it is malformed, or if its path could lead out of the
/// shared directory.
fn parse_whiteout(content: &[u8]) -> Option<Whiteout> {
    let mut parts = content.splitn(2, |&byte| byte == b'\n');
    let mut whiteout: Whiteout = serde_json::from_slice(parts.next()?).ok()?;
    whiteout.text = parts.next()?.to_vec();

    let mut names = whiteout.path.iter();
    if names.any(|name| name == ".." || name == "/" || name == ".") {
        return None;
    }
    Some(whiteout)
}

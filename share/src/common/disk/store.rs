//! A store keeps the guest's writes that must not reach the host's files.
//!
//! | directory | contains |
//! |---|---|
//! | `tree/` | the guest's files, under their own paths |
//! | `marks/` | a whiteout for each host entry that the guest has replaced or deleted |
//! | `drafts/` | temporary files |
//!
//! A whiteout hides the host's entry from the guest, and records the version that the entry had.
//! A whiteout with no file in `tree/` is therefore a deletion.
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

use super::{Draft, MAX_TEXT_BYTES, Root, Version, digest, is, parent, raw_path};

const SUBDIRS: [&str; 3] = ["tree", "marks", "drafts"];

/// An open store.
#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) dir: Root,
    pub(crate) tree: Root,
    marks: Root,
    drafts: Root,
}

/// The record of a host entry that the guest has replaced or deleted.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Mark {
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
pub(crate) struct PendingMark<'a> {
    draft: Draft<'a>,
    marks: &'a Root,
    name: PathBuf,
}

impl PendingMark<'_> {
    /// Puts the whiteout into effect, with one rename.
    pub(crate) fn set(self) -> io::Result<()> {
        self.draft.publish(self.marks, &self.name)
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

impl Store {
    /// Opens the store in `dir`, and creates its subdirectories if they are missing.
    pub(crate) fn open(dir: Root) -> io::Result<Self> {
        let [tree, marks, drafts] = SUBDIRS.map(Path::new).map(|name| {
            dir.ensure_dir(name)?;
            dir.enter(name)
        });
        Ok(Self {
            tree: tree?,
            marks: marks?,
            drafts: drafts?,
            dir,
        })
    }

    /// Returns a temporary name on the same file system as the store's files.
    pub(crate) fn draft(&self) -> Draft<'_> {
        Draft::new(&self.drafts, Path::new(""))
    }

    /// Removes the temporary files that a killed server left. No server may be running.
    pub(crate) fn sweep(&self) -> io::Result<()> {
        self.drafts.clear()
    }

    /// Drops every change. The whiteouts go first, because a whiteout without a file means a
    /// deletion.
    pub(crate) fn clear(&self) -> io::Result<()> {
        self.marks.clear()?;
        self.tree.clear()
    }

    /// Returns whether the store has none of the guest's files. It may still have deletions.
    /// Returns false if the store cannot be read.
    pub(crate) fn is_empty(&self) -> bool {
        let mut has_files = false;
        let walked = self.tree.walk(Path::new(""), |_, meta| {
            has_files |= !meta.is_dir();
            Ok(!has_files)
        });
        if let Err(error) = walked {
            warn!(%error, "cannot tell whether a store is empty");
            return false;
        }
        !has_files
    }

    /// Returns whether the store has, or once had, a file or a whiteout in the directory `dir`.
    pub(crate) fn has_any_in(&self, dir: &Path) -> io::Result<bool> {
        Ok(self.tree.has_dir(dir)? || self.marks.has_dir(&whiteout_dir(dir))?)
    }

    /// Returns whether `path` has a whiteout. The top directory never has one.
    pub(crate) fn is_marked(&self, path: &Path) -> io::Result<bool> {
        let has_name = path.file_name().is_some();
        Ok(has_name && self.marks.stat(&whiteout_path(path))?.is_some())
    }

    /// Prepares a whiteout that records the current version of the host's entry. If `keep_text` is
    /// true, the whiteout also records the content.
    pub(crate) fn mark_host(
        &self,
        host: &Root,
        path: &Path,
        meta: &Metadata,
        keep_text: bool,
    ) -> io::Result<PendingMark<'_>> {
        let text = if keep_text { host.text(path) } else { None };
        let base = Version::of(host, path, meta)?;
        self.mark_as(path, base, &text.unwrap_or_default())
    }

    /// Prepares a whiteout that records `base` and `text`.
    pub(crate) fn mark_as(
        &self,
        path: &Path,
        base: Version,
        text: &[u8],
    ) -> io::Result<PendingMark<'_>> {
        let mut content = serde_json::to_vec(&Mark {
            path: path.into(),
            base,
            text: Vec::new(),
        })?;
        content.push(b'\n');
        content.extend(text);
        self.prepare_whiteout_file(path, &content)
    }

    /// Prepares a whiteout that records nothing. It is for a local change, which is never applied.
    pub(crate) fn mark_only(&self, path: &Path) -> io::Result<PendingMark<'_>> {
        self.prepare_whiteout_file(path, &[])
    }

    fn prepare_whiteout_file(&self, path: &Path, content: &[u8]) -> io::Result<PendingMark<'_>> {
        let draft = self.draft();
        let name = whiteout_path(path);
        draft.write(content, 0o600)?;
        self.marks.ensure_dir(parent(&name))?;
        let marks = &self.marks;
        Ok(PendingMark { draft, marks, name })
    }

    /// Removes the whiteout for `path`, if there is one.
    pub(crate) fn unmark(&self, path: &Path) -> io::Result<()> {
        match self.marks.remove(&whiteout_path(path), false) {
            Err(error) if is(&error, Errno::NOENT) => Ok(()),
            other => other,
        }
    }

    /// Removes the whiteouts of the entries of `dir`.
    pub(crate) fn unmark_entries(&self, dir: &Path) -> io::Result<()> {
        self.marks.remove_all(&whiteout_dir(dir))
    }

    /// Returns the whiteout for `path`, if there is one and it records a version.
    pub(crate) fn mark(&self, path: &Path) -> Option<Mark> {
        self.read_whiteout_file(&whiteout_path(path))
    }

    /// Returns every whiteout that records a version.
    pub(crate) fn all_marks(&self) -> io::Result<Vec<Mark>> {
        let mut marks = Vec::new();
        self.marks.walk(Path::new(""), |name, meta| {
            if meta.is_file() {
                marks.extend(self.read_whiteout_file(name));
            }
            Ok(true)
        })?;
        Ok(marks)
    }

    /// Reads the whiteout file `name` in `marks/`.
    ///
    /// Returns `None` if the file is missing or damaged, as it may be after a power cut. That is
    /// safe: a deletion is forgotten, and a changed file shows as a conflict.
    fn read_whiteout_file(&self, name: &Path) -> Option<Mark> {
        let content = match self.marks.read(name, 2 * MAX_TEXT_BYTES) {
            Ok(content) => content,
            Err(error) if is(&error, Errno::NOENT) => return None,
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

/// Parses a whiteout file. Returns `None` if it is malformed, or if its path could leave the view.
fn parse_whiteout(content: &[u8]) -> Option<Mark> {
    let mut parts = content.splitn(2, |&byte| byte == b'\n');
    let mut whiteout: Mark = serde_json::from_slice(parts.next()?).ok()?;
    whiteout.text = parts.next()?.to_vec();

    let mut names = whiteout.path.iter();
    if names.any(|name| name == ".." || name == "/" || name == ".") {
        return None;
    }
    Some(whiteout)
}

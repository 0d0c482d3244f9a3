//! Where writes go that must not reach the host's files.
//!
//! `tree/` has the guest's files under their own paths. `marks/` has a file for each host entry
//! that the guest has replaced or deleted, which records what that entry was then. So a mark with
//! nothing in `tree/` is a deletion. Every change is one rename, and nothing is kept in memory: a
//! crash leaves the store whole, and several processes can use it at once.

use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Draft, MAX_TEXT_BYTES, Root, Version, digest, is, parent, raw_path};

const PARTS: [&str; 3] = ["tree", "marks", "drafts"];

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) dir: Root,
    pub(crate) tree: Root,
    marks: Root,
    drafts: Root,
}

/// A host entry that the guest no longer sees, as it was when the guest last did.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Mark {
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    pub(crate) base: Version,
    /// The content, for a file that can be merged. It follows the rest, after a line break.
    #[serde(skip)]
    pub(crate) text: Vec<u8>,
}

/// A mark that has all the space it needs, and takes effect when it is set.
pub(crate) struct PendingMark<'a> {
    draft: Draft<'a>,
    marks: &'a Root,
    name: PathBuf,
}

impl PendingMark<'_> {
    pub(crate) fn set(self) -> io::Result<()> {
        self.draft.publish(self.marks, &self.name)
    }
}

/// The folder for the marks of a directory's entries. A mirror of the tree would not do, since a
/// directory and its entries each need a mark.
fn folder(dir: &Path) -> PathBuf {
    digest(dir.as_os_str().as_bytes()).into()
}

fn mark_name(path: &Path) -> PathBuf {
    folder(parent(path)).join(path.file_name().unwrap_or_default())
}

impl Store {
    /// Opens the store in `dir`, making its parts if need be.
    pub(crate) fn open(dir: Root) -> io::Result<Self> {
        let [tree, marks, drafts] = PARTS.map(Path::new).map(|part| {
            dir.ensure_dir(part)?;
            dir.enter(part)
        });
        Ok(Self {
            tree: tree?,
            marks: marks?,
            drafts: drafts?,
            dir,
        })
    }

    pub(crate) fn draft(&self) -> Draft<'_> {
        Draft::new(&self.drafts, Path::new(""))
    }

    /// Removes what a killed server left unfinished. No server may be running.
    pub(crate) fn sweep(&self) -> io::Result<()> {
        self.drafts.clear()
    }

    /// Drops every change. The marks go first, since one that is left alone means a deletion.
    pub(crate) fn clear(&self) -> io::Result<()> {
        self.marks.clear()?;
        self.tree.clear()
    }

    /// Whether the store has none of the guest's files. It may still have deletions.
    pub(crate) fn is_empty(&self) -> bool {
        let mut has_files = false;
        let walked = self.tree.walk(Path::new(""), |_, meta| {
            has_files |= !meta.is_dir();
            Ok(!has_files)
        });
        walked.is_ok() && !has_files
    }

    /// Whether it has ever had an entry of this directory, or a mark for one.
    pub(crate) fn has_any_in(&self, dir: &Path) -> io::Result<bool> {
        Ok(self.tree.has_dir(dir)? || self.marks.has_dir(&folder(dir))?)
    }

    pub(crate) fn is_marked(&self, path: &Path) -> io::Result<bool> {
        let named = path.file_name().is_some();
        Ok(named && self.marks.stat(&mark_name(path))?.is_some())
    }

    /// Prepares a mark that records the host's entry, with its content if `keep_text` asks.
    pub(crate) fn mark_host(
        &self,
        host: &Root,
        path: &Path,
        meta: &Metadata,
        keep_text: bool,
    ) -> io::Result<PendingMark<'_>> {
        let text = keep_text.then(|| host.text(path)).flatten();
        let base = Version::of(host, path, meta)?;
        self.mark_as(path, base, &text.unwrap_or_default())
    }

    /// Prepares a mark that records `base`.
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
        self.mark_with(path, &content)
    }

    /// Prepares a mark that records nothing, for a change that is never applied.
    pub(crate) fn mark_only(&self, path: &Path) -> io::Result<PendingMark<'_>> {
        self.mark_with(path, &[])
    }

    fn mark_with(&self, path: &Path, content: &[u8]) -> io::Result<PendingMark<'_>> {
        let (draft, name) = (self.draft(), mark_name(path));
        draft.write(content, 0o600)?;
        self.marks.ensure_dir(parent(&name))?;
        let marks = &self.marks;
        Ok(PendingMark { draft, marks, name })
    }

    pub(crate) fn unmark(&self, path: &Path) -> io::Result<()> {
        match self.marks.remove(&mark_name(path), false) {
            Err(error) if is(&error, Errno::NOENT) => Ok(()),
            other => other,
        }
    }

    /// Drops the marks of a directory's entries.
    pub(crate) fn unmark_entries(&self, dir: &Path) -> io::Result<()> {
        self.marks.remove_all(&folder(dir))
    }

    pub(crate) fn mark(&self, path: &Path) -> Option<Mark> {
        self.read_mark(&mark_name(path))
    }

    /// Every mark that records something.
    pub(crate) fn all_marks(&self) -> io::Result<Vec<Mark>> {
        let mut marks = Vec::new();
        self.marks.walk(Path::new(""), |name, meta| {
            marks.extend(meta.is_file().then(|| self.read_mark(name)).flatten());
            Ok(true)
        })?;
        Ok(marks)
    }

    /// A mark that a power cut has damaged reads as none. That is safe: a deletion is forgotten,
    /// and a changed file shows as a conflict.
    fn read_mark(&self, name: &Path) -> Option<Mark> {
        let content = self.marks.read(name, 2 * MAX_TEXT_BYTES).ok()?;
        let mut parts = content.splitn(2, |&byte| byte == b'\n');
        let mut mark: Mark = serde_json::from_slice(parts.next()?).ok()?;
        mark.text = parts.next()?.to_vec();
        let plain = mark
            .path
            .iter()
            .all(|name| name != ".." && name != "/" && name != ".");
        (plain && mark_name(&mark.path) == name).then_some(mark)
    }
}

//! Notices when the guest moves one of the host's files to a held name, and keeps the original so
//! that `discard` can give it back.
//!
//! Many programs save a file by writing a temporary one and renaming it. Giving that back would
//! litter the workspace, so a file that the guest has only just written is not kept.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_policy::paths::Disposition;

use super::ServedView;
use crate::common::disk::{MovedFiles, MovedKind};
use crate::common::messages::now_nanos;
use crate::common::view::{Entry, Layer};

const SECOND_NANOS: i64 = 1_000_000_000;
/// For how long after its last write a new file counts as temporary.
const TEMPORARY_NANOS: i64 = 10 * SECOND_NANOS;
/// The limit on the new files that are remembered. A forgotten one is kept like any other.
const MAX_NEW_FILES: usize = 4096;

/// What the server remembers in order to recognise a move.
#[derive(Debug, Default)]
pub(super) struct Moves {
    /// When the guest last wrote each shared file that it has created, by device and inode number.
    new_files: HashMap<(u64, u64), i64>,
}

impl Moves {
    /// Returns whether the guest has just written the file, and nobody else has changed it.
    fn is_temporary(&self, meta: &Metadata) -> bool {
        let seconds = meta.ctime().saturating_mul(SECOND_NANOS);
        let changed_at = seconds.saturating_add(meta.ctime_nsec());
        let written_at = self.new_files.get(&(meta.dev(), meta.ino()));
        written_at.is_some_and(|&written_at| {
            // A write is recorded just before it is made.
            changed_at < written_at.saturating_add(SECOND_NANOS)
                && now_nanos() < written_at.saturating_add(TEMPORARY_NANOS)
        })
    }

    /// Records that the guest is about to change the file that `meta` describes.
    pub(super) fn note_write(&mut self, meta: &Metadata) {
        let id = (meta.dev(), meta.ino());
        if self.is_temporary(meta) {
            self.new_files.insert(id, now_nanos());
        } else {
            self.new_files.remove(&id);
        }
    }
}

impl ServedView {
    /// Returns whether removing `entry` deletes it on the host. Git's logs are left out: they have
    /// masked names, so git moves them through the held store all the time.
    fn is_deleted_at_once(&self, path: &Path, entry: &Entry) -> bool {
        entry.layer == Layer::Host
            && (entry.disposition == Disposition::Share
                || (!entry.scope.in_git_dir() && self.is_masked_by_name_only(path, entry)))
    }

    /// Records that the guest has created `entry`.
    pub(crate) fn note_created(&mut self, entry: &Entry) {
        let meta = &entry.meta;
        // A new hard link has old content.
        if entry.layer != Layer::Host || (!meta.is_dir() && meta.nlink() > 1) {
            return;
        }
        let new_files = &mut self.moves.new_files;
        if new_files.len() >= MAX_NEW_FILES {
            new_files.clear();
        }
        new_files.insert((meta.dev(), meta.ino()), now_nanos());
    }

    /// Call this before `entry` is moved from `from` to the held path `to`. Keeps it, if it is one
    /// of the host's shared entries.
    pub(super) fn keep_moved(&self, from: &Path, entry: &Entry, to: &Path) -> io::Result<()> {
        let meta = &entry.meta;
        if self.moves.is_temporary(meta) || !self.is_deleted_at_once(from, entry) {
            return Ok(());
        }
        let store = self.store(Layer::Held)?;
        let kind = if meta.is_file() || meta.is_symlink() {
            MovedKind::File
        } else if !meta.is_dir() {
            return Ok(());
        } else if store.tree.list(to)?.is_empty() {
            MovedKind::EmptyDirectory
        } else {
            MovedKind::Directory
        };
        self.take_space_for_copy(Layer::Held, Path::new(""), meta, true)?;
        MovedFiles(store).keep(&self.host, [from, to], meta, kind)
    }
}

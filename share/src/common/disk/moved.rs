//! The originals of the host's files that the guest has moved into a held store.
//!
//! Such a move deletes the host's file at once, so dropping the held change would drop the only
//! copy. The store's `moved/` directory therefore has a JSON record of each move, and beside it the
//! entry as it was then. The record is written last and removed first.

use std::fs::Metadata;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{MAX_TEXT_BYTES, RootDir, SAFE_MODE, Store, check_path, raw_path};

const MOVED_DIR: &str = "moved";
const RECORD_EXTENSION: &str = "json";

/// What was moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum MovedKind {
    /// A regular file or a symlink.
    File,
    /// A directory with entries, which have their own records.
    Directory,
    EmptyDirectory,
}

/// The record of one move.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Moved {
    /// The path that the host's entry had.
    #[serde(with = "raw_path")]
    pub(crate) from: PathBuf,
    /// The held path that it was moved to. The guest may have moved it on since.
    #[serde(with = "raw_path")]
    pub(crate) to: PathBuf,
    pub(crate) kind: MovedKind,
    pub(crate) mode: u32,
    pub(crate) modified: Option<SystemTime>,
    /// The path of a file's original, in the store's directory.
    #[serde(skip)]
    pub(crate) original: PathBuf,
}

/// The moved entries of one held store.
pub(crate) struct MovedFiles<'a>(pub(crate) &'a Store);

impl MovedFiles<'_> {
    /// Records that the entry `from` in `host`, which has the metadata `meta`, is about to be moved
    /// to `to` in the store.
    pub(crate) fn keep(
        &self,
        host: &RootDir,
        [from, to]: [&Path; 2],
        meta: &Metadata,
        kind: MovedKind,
    ) -> io::Result<()> {
        let store = self.0;
        let name = format!("{:016x}", RandomState::new().hash_one(()));
        let moved = Moved {
            from: from.into(),
            to: to.into(),
            kind,
            mode: meta.mode() & SAFE_MODE,
            // JSON has no form for a time before 1970.
            modified: meta.modified().ok().filter(|_| meta.mtime() >= 0),
            original: Path::new(MOVED_DIR).join(name),
        };
        store.dir.ensure_dir(Path::new(MOVED_DIR))?;
        if kind == MovedKind::File {
            let copy = store.temp_file();
            copy.copy(host, from, meta, true)?;
            copy.persist(&store.dir, &moved.original)?;
        }
        let record = store.temp_file();
        record.write(&serde_json::to_vec(&moved)?, 0o600)?;
        record.persist(&store.dir, &moved.original.with_extension(RECORD_EXTENSION))
    }

    /// Returns every record, parents first. Skips one that is damaged.
    pub(crate) fn list(&self) -> io::Result<Vec<Moved>> {
        let mut all = Vec::new();
        for name in self.0.dir.list(Path::new(MOVED_DIR))? {
            let path = Path::new(MOVED_DIR).join(name);
            if path.extension().is_none_or(|end| end != RECORD_EXTENSION) {
                continue;
            }
            let text = self.0.dir.read(&path, MAX_TEXT_BYTES);
            let parsed = text
                .ok()
                .and_then(|text| serde_json::from_slice(&text).ok());
            match parsed.filter(|moved: &Moved| is_beneath(&moved.from) && is_beneath(&moved.to)) {
                Some(moved) => all.push(Moved {
                    original: path.with_extension(""),
                    ..moved
                }),
                None => warn!(?path, "ignoring a damaged record of a moved file"),
            }
        }
        all.sort_by(|a, b| (&a.from, a.modified).cmp(&(&b.from, b.modified)));
        Ok(all)
    }

    /// Deletes one record and its original.
    pub(crate) fn remove(&self, moved: &Moved) -> io::Result<()> {
        let record = moved.original.with_extension(RECORD_EXTENSION);
        self.0.dir.remove(&record, false)?;
        self.0.dir.remove_all(&moved.original)
    }

    /// Deletes every record and original.
    pub(crate) fn clear(&self) -> io::Result<()> {
        for moved in self.list()? {
            self.remove(&moved)?;
        }
        self.0.dir.remove_all(Path::new(MOVED_DIR))
    }

    /// Hard-links every record and original into `other`.
    pub(crate) fn link_into(&self, other: &Store) -> io::Result<()> {
        let dir = &self.0.dir;
        for moved in self.list()? {
            other.dir.ensure_dir(Path::new(MOVED_DIR))?;
            if moved.kind == MovedKind::File {
                dir.link_to(&moved.original, &other.dir, &moved.original)?;
            }
            let record = moved.original.with_extension(RECORD_EXTENSION);
            dir.link_to(&record, &other.dir, &record)?;
        }
        Ok(())
    }
}

/// Returns whether `path` names an entry beneath a shared directory.
fn is_beneath(path: &Path) -> bool {
    let is_name = |component| matches!(component, Component::Normal(_));
    path.file_name().is_some() && path.components().all(is_name) && check_path(path).is_ok()
}

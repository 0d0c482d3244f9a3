//! Copies an SQLite database into a store together with its side files, as one snapshot. From then
//! on the host's side files are hidden, because they belong to the host's version.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use belljar_policy::paths::{SIDE_FILE_SUFFIXES, database_of};
use rustix::io::Errno;
use tracing::{debug, warn};

use super::ServedView;
use crate::common::disk::is_errno;
use crate::common::ofd::{self, Kind, Range};
use crate::common::sqlite::{SHARED_LOCK, SHM_SNAPSHOT_LOCK, open_database, side_file};
use crate::common::view::{Entry, Layer};

/// How long a copy waits for a commit or a checkpoint on the host. Other requests wait meanwhile.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(1);

impl ServedView {
    /// If the guarded host file at `path` is a database or a side file of one, copies them all into
    /// their store and returns true. If `copy_content` is false, the copy of `path` is empty.
    pub(super) fn copy_up_database(
        &self,
        path: &Path,
        entry: &Entry,
        copy_content: bool,
    ) -> io::Result<bool> {
        let layer = Layer::for_writes(entry.disposition)?;
        let open = |path| Some((path, open_database(&self.host, path)?));
        let Some((database, file)) = open(path).or_else(|| open(database_of(path)?)) else {
            return Ok(false);
        };
        if self.original_for(layer, database)?.is_none() {
            return Ok(false);
        }

        // These locks last until the files are closed.
        lock_for_snapshot(&file, SHARED_LOCK);
        let shm = self.host.open_regular(&side_file(database, "-shm"));
        if let Ok(shm) = &shm {
            lock_for_snapshot(shm, SHM_SNAPSHOT_LOCK);
        }

        // The database goes first: the journal or log that is copied later covers all its changes.
        let side_files = SIDE_FILE_SUFFIXES.map(|suffix| side_file(database, suffix));
        let mut originals = Vec::new();
        for member in [database.into()].into_iter().chain(side_files) {
            let original = self.original_for(layer, &member)?;
            originals.extend(original.map(|original| (member, original)));
        }
        let mut copied = Vec::new();
        for (member, original) in originals {
            match self.copy_up_entry(&member, &original, copy_content || member != path) {
                Ok(()) => copied.push(member),
                // A writer on the host has given up its transaction, and deleted its journal.
                Err(error) if is_errno(&error, Errno::NOENT) && member != database => {}
                Err(error) => {
                    self.remove_copies(layer, &copied);
                    return Err(error);
                }
            }
        }
        Ok(copied.iter().any(|member| member == path))
    }

    /// Returns the entry at `path`, if it is a regular file of the host whose writes go to `layer`.
    fn original_for(&self, layer: Layer, path: &Path) -> io::Result<Option<Entry>> {
        Ok(self.find(path)?.filter(|entry| {
            entry.is_guarded_original()
                && entry.meta.is_file()
                && Layer::for_writes(entry.disposition).ok() == Some(layer)
        }))
    }

    /// Takes back the copies of an incomplete snapshot. A failure is only logged.
    fn remove_copies(&self, layer: Layer, paths: &[PathBuf]) {
        for path in paths {
            let removed = self.store(layer).and_then(|store| {
                store.remove_whiteout(path)?;
                store.tree.remove(path, false)
            });
            if let Err(error) = removed {
                warn!(%error, ?path, "cannot remove a part of a database's copy");
            }
        }
    }
}

/// Takes a read lock, unless a writer keeps its own for too long. The copy then goes ahead, and is
/// like the files after a crash of that writer. If the writer changes them meanwhile, the copy may
/// be damaged, but it is then in conflict and cannot be applied.
fn lock_for_snapshot(file: &File, range: Range) {
    let start = Instant::now();
    while let Err(error) = ofd::set(file, Kind::Read, range) {
        if !is_errno(&error, Errno::AGAIN) || start.elapsed() > LOCK_TIMEOUT {
            debug!(%error, "copying a database without its lock");
            return;
        }
        std::thread::sleep(LOCK_RETRY_INTERVAL);
    }
}

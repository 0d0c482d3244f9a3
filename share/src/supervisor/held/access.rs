//! Reaches the guest's held files, whatever modes it gave them and their directories.
//!
//! Only root can read a file whose mode forbids it, so the mode changes for a moment. That happens
//! under the lock of the held changes, which keeps the guest from changing or renaming the file
//! meanwhile.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use belljar_policy::paths::Kind;

use super::scan::HeldTree;
use super::{HeldDir, LOCK_TIMEOUT, lock};
use crate::common::disk::{Lender, RootDir, SAFE_MODE, Version, kind_of};
use crate::supervisor::loan::Loan;

/// Opens the directories of one tree to their owner, for one system call at a time.
#[derive(Debug)]
struct DirectoryLender {
    root: RootDir,
    held_dir: Arc<HeldDir>,
    /// Each loan has the lock, and ends before that is released.
    loans: Mutex<Vec<(Loan, Arc<File>)>>,
}

impl Lender for DirectoryLender {
    fn lend(&self, path: &Path, _: bool) -> io::Result<()> {
        let lock = lock(&self.held_dir, LOCK_TIMEOUT).map_err(io::Error::other)?;
        let loan = Loan::new(&self.root, path, |_, meta| meta.is_dir())?;
        let mut loans = self.loans.lock().unwrap_or_else(PoisonError::into_inner);
        loans.push((loan, lock));
        Ok(())
    }

    fn take_back(&self) {
        let mut loans = self.loans.lock().unwrap_or_else(PoisonError::into_inner);
        loans.pop();
    }
}

/// Returns `root` as a directory in which no mode of the user's own directories is an obstacle.
pub(super) fn with_lender(mut root: RootDir, held_dir: &Arc<HeldDir>) -> io::Result<RootDir> {
    let lender = DirectoryLender {
        root: root.unobserved()?,
        held_dir: Arc::clone(held_dir),
        loans: Mutex::default(),
    };
    root.borrow_from(Arc::new(lender));
    Ok(root)
}

/// If `path` is a directory, gives its owner full access, whatever mode the guest set.
pub(super) fn make_dir_accessible(root: &RootDir, path: &Path, meta: &Metadata) -> io::Result<()> {
    if meta.is_dir() && meta.mode() & 0o700 != 0o700 {
        root.set_mode(path, (meta.mode() & SAFE_MODE) | 0o700)?;
    }
    Ok(())
}

fn is_unreadable(meta: &Metadata) -> bool {
    meta.is_file() && meta.mode() & 0o400 == 0
}

impl HeldTree {
    fn lock(&self) -> io::Result<Arc<File>> {
        lock(&self.held_dir, LOCK_TIMEOUT).map_err(io::Error::other)
    }

    /// Calls `read` with the root of the held files, while the file at `path` is readable. Then
    /// restores the mode that the guest set.
    pub(super) fn with_read_access<T>(
        &self,
        path: &Path,
        read: impl FnOnce(&RootDir) -> io::Result<T>,
    ) -> io::Result<T> {
        let tree = &self.store()?.tree;
        if !tree.stat(path)?.is_some_and(|meta| is_unreadable(&meta)) {
            return read(tree);
        }
        let _lock = self.lock()?;
        // The guest may have changed the file while this waited for the lock.
        let Some(meta) = tree.stat(path)?.filter(is_unreadable) else {
            return read(tree);
        };
        let mode = meta.mode() & SAFE_MODE;
        tree.set_mode(path, mode | 0o400)?;
        let result = read(tree);
        tree.set_mode(path, mode)?;
        result
    }

    /// Opens the held regular file at `path` for reading.
    pub(super) fn open_held(&self, path: &Path) -> io::Result<File> {
        self.with_read_access(path, |tree| tree.open_regular(path))
    }

    /// Returns the version of the guest's entry. FIFOs and sockets are useless on the host, so they
    /// count as missing.
    pub(super) fn held_version(&self, path: &Path) -> io::Result<Option<Version>> {
        let tree = &self.store()?.tree;
        match tree.stat(path)? {
            Some(meta) if is_unreadable(&meta) => {
                Version::of_file(&self.open_held(path)?).map(Some)
            }
            Some(meta) if meta.is_file() || kind_of(&meta) != Kind::File => {
                Version::of(tree, path, &meta).map(Some)
            }
            _ => Ok(None),
        }
    }
}

//! Keeps a shared directory's `local` files between runs. These are the guest's writes that later
//! runs see, but that never reach the host's files, such as installed packages.
//!
//! Each shared directory has a folder, named by the hash of its path:
//!
//! | entry | contains |
//! |---|---|
//! | `v1/` | the store. A running sandbox has a shared lock on it |
//! | `owner.json` | the path, and which directory and repository were there |
//! | `retired-*/` | a store that no new run gets, and that waits to be deleted |
//!
//! A run under `--review` uses none of this. Its local files are with its held changes.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

use crate::Result;
use crate::common::disk::{Store, digest, raw_path};
use crate::error::Context;
use crate::supervisor::held::Held;

/// The store's name, which is also the version of its layout.
const STORE: &str = "v1";
const OWNER_FILE: &str = "owner.json";
const RETIRED_PREFIX: &str = "retired-";

/// The `local` files of one workspace or volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalFiles {
    dir: PathBuf,
}

/// What [`LocalFiles::reset`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    /// There were no local files.
    Nothing,
    /// The files are deleted.
    Deleted,
    /// No new run gets the files, but a running sandbox still has them.
    InUse,
}

/// The directory and the repository that the local files were made for.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Owner {
    #[serde(with = "raw_path")]
    path: PathBuf,
    directory: FileId,
    /// The directory's `.git`, once it has had one.
    repository: Option<FileId>,
}

/// Tells a file from a later one at the same path. File systems reuse inode numbers at once, so the
/// number is used only where there is no time of creation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum FileId {
    Created(u128),
    Inode(u64),
}

impl FileId {
    fn of(meta: &Metadata) -> Self {
        let created = meta.created().ok();
        match created.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()) {
            Some(since_epoch) => Self::Created(since_epoch.as_nanos()),
            None => Self::Inode(meta.ino()),
        }
    }
}

impl Owner {
    fn of(shared: &Path) -> io::Result<Self> {
        let git = fs::symlink_metadata(shared.join(".git")).ok();
        Ok(Self {
            path: shared.into(),
            directory: FileId::of(&fs::metadata(shared)?),
            repository: git.as_ref().map(FileId::of),
        })
    }

    /// Returns whether `now` is the same project. A first `git init` does not make it another.
    fn is_same_project(&self, now: &Self) -> bool {
        self.directory == now.directory
            && (self.repository.is_none() || self.repository == now.repository)
    }
}

impl LocalFiles {
    /// Returns the local files of the directory `shared`, which must be a real path. `root` has
    /// those of every directory. Reads and creates nothing.
    pub fn of(root: &Path, shared: &Path) -> Self {
        Self {
            dir: root.join(digest(shared.as_os_str().as_bytes())),
        }
    }

    /// Returns the local files of every directory that has been shared.
    pub fn list(root: &Path) -> Result<Vec<Self>> {
        let dirs = subdirectories(root).context("list", root)?;
        Ok(dirs.into_iter().map(|dir| Self { dir }).collect())
    }

    /// Returns the folder in the state directory that has the files.
    pub fn path(&self) -> &Path {
        &self.dir
    }

    /// Returns the directory that the files belong to. It is unknown if only belljar 0.1 has run
    /// there.
    pub fn project(&self) -> Option<PathBuf> {
        Some(self.read_owner()?.path)
    }

    /// Returns whether a reset would find any of a guest's files.
    pub fn has_files(&self) -> bool {
        subdirectories(&self.dir).is_ok_and(|stores| stores.iter().any(|store| has_files(store)))
    }

    /// Drops the files, so that the next run starts from the host's. A running sandbox keeps the
    /// ones that it has.
    ///
    /// The folder itself stays, as the record that a guest could write the shared directory.
    pub fn reset(&self) -> Result<Reset> {
        let _lock = match self.lock() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Reset::Nothing),
            other => other.context("lock", &self.dir)?,
        };
        self.retire_store().context("reset", &self.dir)?;
        self.delete_retired()
    }

    /// Creates the folder, which also records that the directory has been shared.
    pub(crate) fn create(&self) -> Result<()> {
        let created = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.dir);
        created.context("create", &self.dir)
    }

    /// Opens the store for a run in `shared`, and locks it for as long as it is open.
    ///
    /// If the files were made for another directory or repository at that path, the run gets an
    /// empty store. The old one is deleted by a reset, or when the same happens again.
    pub(crate) fn open_store(&self, shared: &Path) -> Result<Store> {
        self.create()?;
        let _lock = self.lock().context("lock", &self.dir)?;
        let owner = Owner::of(shared).context("open", shared)?;
        let recorded = self.read_owner();
        if recorded
            .as_ref()
            .is_some_and(|old| !old.is_same_project(&owner))
        {
            info!(?shared, "the local files are another repository's");
            self.delete_retired()?;
            self.retire_store().context("reset", &self.dir)?;
        }

        let open = || {
            if recorded.as_ref() != Some(&owner) {
                self.write_owner(&owner)?;
            }
            let path = self.dir.join(STORE);
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)?;
            let dir = File::open(path)?;
            dir.lock_shared()?;
            Store::open(OwnedFd::from(dir).into())
        };
        open().context("create", &self.dir)
    }

    /// Records that the store at `store` belongs to the repository that `shared` has now, if it
    /// belongs to that directory.
    pub(crate) fn keep_for(store: &Path, shared: &Path) -> io::Result<()> {
        let files = Self {
            dir: store.parent().unwrap_or(store).into(),
        };
        let _lock = files.lock()?;
        let owner = Owner::of(shared)?;
        match files.read_owner() {
            Some(old) if old.directory == owner.directory => files.write_owner(&owner),
            _ => Ok(()),
        }
    }

    fn write_owner(&self, owner: &Owner) -> io::Result<()> {
        let draft = self.dir.join(OWNER_FILE).with_extension("new");
        fs::write(&draft, serde_json::to_vec(owner)?)?;
        fs::rename(draft, self.dir.join(OWNER_FILE))
    }

    /// Keeps other starts and resets from the folder until the returned file is dropped.
    fn lock(&self) -> io::Result<File> {
        let dir = File::open(&self.dir)?;
        dir.lock()?;
        Ok(dir)
    }

    fn read_owner(&self) -> Option<Owner> {
        let text = fs::read(self.dir.join(OWNER_FILE)).ok()?;
        serde_json::from_slice(&text)
            .inspect_err(|error| warn!(%error, "ignoring a damaged record of local files"))
            .ok()
    }

    /// Renames the store, if there is one. A sandbox that has it open does not notice.
    fn retire_store(&self) -> io::Result<()> {
        let name = format!("{RETIRED_PREFIX}{:016x}", RandomState::new().hash_one(()));
        match fs::rename(self.dir.join(STORE), self.dir.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// Deletes the retired stores that no sandbox has open.
    fn delete_retired(&self) -> Result<Reset> {
        let mut result = Reset::Nothing;
        for path in subdirectories(&self.dir).context("list", &self.dir)? {
            let name = path.file_name().unwrap_or_default();
            if !name.as_bytes().starts_with(RETIRED_PREFIX.as_bytes()) {
                continue;
            }
            let dir = File::open(&path).context("open", &path)?;
            match dir.try_lock() {
                Ok(()) => {
                    let had_files = has_files(&path);
                    Held::remove_dir(&path)?;
                    if had_files && result == Reset::Nothing {
                        result = Reset::Deleted;
                    }
                }
                Err(TryLockError::WouldBlock) => {
                    debug!(?path, "a sandbox still uses these local files");
                    result = Reset::InUse;
                }
                Err(TryLockError::Error(error)) => return Err(error).context("lock", &path),
            }
        }
        Ok(result)
    }
}

/// Returns the directory in which a workspace keeps its records of masked files.
pub(super) fn mask_records(local_dir: &Path, workspace: &Path) -> PathBuf {
    LocalFiles::of(local_dir, workspace).path().join("masks")
}

/// Returns whether the store at `path` has any of the guest's files or deletions.
fn has_files(path: &Path) -> bool {
    let has_entries = |dir: &PathBuf| fs::read_dir(dir).is_ok_and(|mut it| it.next().is_some());
    subdirectories(path).is_ok_and(|dirs| dirs.iter().any(has_entries))
}

/// Returns the directories in `dir`, or none if it is missing.
fn subdirectories(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let mut dirs = Vec::new();
    for entry in entries {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            dirs.push(entry.path());
        }
    }
    dirs.sort();
    Ok(dirs)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustix::io::Errno;

    use super::*;
    use crate::testing::Fixture;

    const PACKAGE: &str = "node_modules/a/i.js";

    fn local_files(fixture: &Fixture) -> LocalFiles {
        LocalFiles::of(&fixture.spec.local_dir, &fixture.path("."))
    }

    /// Returns what a new sandbox reads in the package.
    fn next_run_reads(fixture: &mut Fixture) -> std::result::Result<String, Errno> {
        fixture.next_sandbox();
        fixture.start().read(PACKAGE)
    }

    /// Makes `path` anew, later than the file system's clock has ticked.
    fn recreate(fixture: &Fixture, path: &str) {
        fs::remove_dir_all(fixture.path(path)).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        fs::create_dir(fixture.path(path)).unwrap();
    }

    #[test]
    fn belong_to_one_repository() {
        let mut fixture = Fixture::new(&[]);
        fixture.start().put(PACKAGE, "first");
        fixture.git(".", "init -q");
        assert_eq!(next_run_reads(&mut fixture).unwrap(), "first");

        recreate(&fixture, ".git");
        assert_eq!(next_run_reads(&mut fixture), Err(Errno::NOENT));
        fixture.start().put(PACKAGE, "second");
        recreate(&fixture, ".");
        assert_eq!(next_run_reads(&mut fixture), Err(Errno::NOENT));
        let stores = subdirectories(local_files(&fixture).path()).unwrap();
        assert_eq!(stores.len(), 2, "only the last old store stays");
    }

    /// A review neither sees nor changes the files of other runs, and `discard` drops its own.
    #[test]
    fn belong_to_one_mode() {
        let mut fixture = Fixture::new(&[(PACKAGE, "host")]);
        fixture.start().put(PACKAGE, "ordinary");
        fixture.next_sandbox();
        fixture.spec.review = true;
        let guest = fixture.start();
        assert_eq!(guest.read(PACKAGE).unwrap(), "host");
        guest.put(PACKAGE, "reviewed");
        guest
            .chmod(guest.node("node_modules/a").unwrap(), 0)
            .unwrap();
        fixture.held().discard(&[]).unwrap();
        assert_eq!(guest.read(PACKAGE).unwrap(), "host");

        guest.put(PACKAGE, "reviewed");
        assert_eq!(next_run_reads(&mut fixture).unwrap(), "host");
        fixture.spec.review = false;
        assert_eq!(next_run_reads(&mut fixture).unwrap(), "ordinary");
    }

    #[test]
    fn reset_spares_a_running_sandbox() {
        let mut fixture = Fixture::new(&[(PACKAGE, "host")]);
        let files = local_files(&fixture);
        assert_eq!(files.reset().unwrap(), Reset::Nothing);
        let running = fixture.start();
        running.put(PACKAGE, "guest");
        let listed = LocalFiles::list(&fixture.spec.local_dir).unwrap();
        assert_eq!(listed, std::slice::from_ref(&files));
        assert_eq!(files.project(), Some(fixture.path(".")));

        assert_eq!(files.reset().unwrap(), Reset::InUse);
        assert_eq!(running.read(PACKAGE).unwrap(), "guest");
        assert_eq!(next_run_reads(&mut fixture).unwrap(), "host");
        drop(running);
        // Another test's child process may have the descriptor until it calls `exec`.
        let results = (0..500).map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            files.reset().unwrap()
        });
        let result = results.into_iter().find(|reset| *reset != Reset::InUse);
        assert_eq!(result, Some(Reset::Deleted));
    }
}

//! The cache directory, and how several processes add entries to it safely.
//!
//! A process creates an entry in a work directory under `tmp/`, and then publishes the entry with a
//! rename. It holds a `flock` on the work directory meanwhile, so a second process that needs the
//! same entry waits. An unlocked work directory was left by a process that died, and any process
//! may delete it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Instant;

use tracing::{debug, info, warn};

use crate::error::IoContext;
use crate::progress::ProgressStep;
use crate::{Progress, Result};

/// The symlink in a work directory that points to its external [`WorkDir::build_dir`], if any.
const BUILD_DIR_LINK: &str = "annex";

/// A handle to the cache directory.
#[derive(Clone, Debug)]
pub(crate) struct Cache {
    root: PathBuf,
}

impl Cache {
    /// Creates the cache if it is missing, and deletes abandoned work directories.
    pub fn open(root: &Path) -> Result<Self> {
        let cache = Self {
            root: std::path::absolute(root).context("find", root)?,
        };
        create_dirs(&cache.path("tmp"))?;
        cache.remove_abandoned_work_dirs();
        Ok(cache)
    }

    /// Returns the absolute path of `relative` in the cache.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// Creates and locks the empty work directory for `key`. Waits, without a timeout, while
    /// another process holds the lock, and deletes any files that a dead process left there.
    ///
    /// The other process may have created the cache entry meanwhile, so the caller should look for
    /// the entry again.
    pub fn lock_work_dir(&self, key: &str, progress: &dyn Progress) -> Result<WorkDir> {
        let dir = self.path("tmp").join(key);
        loop {
            create_dirs(&self.path("tmp"))?;
            match DirBuilder::new().mode(0o700).create(&dir) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => created.context("create", &dir)?,
            }
            let lock = match File::open(&dir) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    debug!(
                        key,
                        "the work directory was deleted before it was opened; retrying"
                    );
                    continue;
                }
                opened => opened.context("open", &dir)?,
            };

            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    let _step = ProgressStep::begin(progress, "Waiting for another belljar", None);
                    debug!(key, "waiting for another process to release a cache lock");
                    let started = Instant::now();
                    lock.lock().context("lock", &dir)?;
                    info!(key, elapsed = ?started.elapsed(), "waited for a cache lock");
                }
                Err(TryLockError::Error(error)) => return Err(error).context("lock", &dir),
            }
            if !is_same_file(&lock, &dir) {
                debug!(
                    key,
                    "the previous holder deleted the work directory; retrying"
                );
                continue;
            }
            if fs::read_dir(&dir).context("list", &dir)?.next().is_none() {
                return Ok(WorkDir { dir, lock });
            }

            // The previous holder died and left files. Its child processes may write for a moment
            // longer, in which case the next iteration tries again.
            debug!(key, "deleting the files of a process that died; retrying");
            match remove_work_dir(&dir) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                removed => removed.context("remove", &dir)?,
            }
        }
    }

    /// Returns the path of the cache entry `key`, which is a relative path.
    ///
    /// If the entry is missing, locks its work directory, which waits for any other process that is
    /// creating the entry. If it is still missing, calls `create` to write a file or a directory at
    /// the temporary path that `create` is given, and then syncs that and renames it into place.
    pub fn get_or_create(
        &self,
        key: &str,
        progress: &dyn Progress,
        create: impl FnOnce(&WorkDir, &Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.path(key);
        if entry.exists() {
            debug!(key, "cache hit");
            return Ok(entry);
        }
        let work = self.lock_work_dir(&key.replace('/', "-"), progress)?;
        if entry.exists() {
            debug!(key, "cache hit after waiting for another process");
            return Ok(entry);
        }

        debug!(key, "cache miss");
        let started = Instant::now();
        let temporary = work.path("result");
        create(&work, &temporary)?;
        sync_tree(&temporary)?;
        publish(&temporary, &entry)?;
        info!(key, elapsed = ?started.elapsed(), "created a cache entry");
        Ok(entry)
    }

    /// Deletes the work directories of processes that died. The next call retries any that fail.
    fn remove_abandoned_work_dirs(&self) {
        let dirs = match list_dir(&self.path("tmp")) {
            Ok(dirs) => dirs,
            Err(error) => {
                warn!(?error, "cannot look for abandoned work directories");
                return;
            }
        };
        for dir in dirs {
            // If one of these checks fails, the directory is in use or was just deleted.
            if let Ok(lock) = File::open(&dir)
                && lock.try_lock().is_ok()
                && is_same_file(&lock, &dir)
            {
                debug!(?dir, "deleting an abandoned work directory");
                drop(WorkDir { dir, lock });
            }
        }
    }
}

/// A private, locked directory for temporary files, which is deleted on drop.
pub(crate) struct WorkDir {
    dir: PathBuf,
    lock: File,
}

impl WorkDir {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns the path of `name` in this directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Returns a directory that is safe for build scripts, which split paths at spaces and colons.
    ///
    /// The result is the work directory itself, unless its path has a special character. In that
    /// case this method creates a directory in `/var/tmp`, which is deleted together with the work
    /// directory. Call this method at most once.
    pub fn build_dir(&self) -> Result<PathBuf> {
        let is_safe = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
        let real_path = self.dir.canonicalize().context("find", &self.dir)?;
        if real_path.as_os_str().as_bytes().iter().all(is_safe) {
            return Ok(self.dir.clone());
        }

        let parent = Path::new("/var/tmp");
        let external = tempfile::Builder::new()
            .prefix("belljar-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .context("create a directory in", parent)?;
        symlink(external.path(), self.path(BUILD_DIR_LINK)).context("write in", &self.dir)?;
        debug!(dir = ?external.path(), "the cache's path has special characters; building elsewhere");
        Ok(external.keep())
    }

    /// Writes a file in this directory, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path(name);
        fs::write(&path, contents).context("write", &path)?;
        Ok(path)
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        if let Err(error) = remove_work_dir(&self.dir) {
            warn!(%error, dir = ?self.dir, "cannot delete a work directory");
        }
        // Closing the file does not release the lock while another thread's child process holds a
        // copy of the descriptor, between fork and exec.
        if let Err(error) = self.lock.unlock() {
            warn!(%error, dir = ?self.dir, "cannot unlock a work directory");
        }
    }
}

/// Deletes a work directory, and its external build directory if it has one. A failure to delete
/// the build directory is only logged, unless a process is still writing there.
fn remove_work_dir(dir: &Path) -> io::Result<()> {
    // Most work directories have no such link.
    if let Ok(build_dir) = fs::read_link(dir.join(BUILD_DIR_LINK)) {
        match fs::remove_dir_all(&build_dir) {
            Ok(()) => {}
            // A process is still writing there. Keep the link, so that a later attempt finds it.
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => return Err(error),
            Err(error) => warn!(%error, dir = ?build_dir, "cannot delete a build directory"),
        }
    }
    fs::remove_dir_all(dir)
}

/// Returns whether `path` still names the open `file`. It does not after the previous holder of a
/// lock has deleted its directory.
fn is_same_file(file: &File, path: &Path) -> bool {
    match (file.metadata(), fs::metadata(path)) {
        (Ok(open), Ok(named)) => open.dev() == named.dev() && open.ino() == named.ino(),
        _ => false,
    }
}

/// Creates a directory and its parents, if they are missing. The new directories are private,
/// because the cache may hold images that were pulled with a password.
pub(crate) fn create_dirs(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .context("create", path)
}

/// Calls `fsync` on a file or a whole tree, so that a power cut cannot leave a published entry
/// without its content.
pub(crate) fn sync_tree(path: &Path) -> Result<()> {
    let kind = fs::symlink_metadata(path)
        .context("inspect", path)?
        .file_type();
    if kind.is_symlink() {
        return Ok(());
    }
    if kind.is_dir() {
        for child in list_dir(path)? {
            sync_tree(&child)?;
        }
    }
    File::open(path)
        .and_then(|file| file.sync_all())
        .context("write", path)
}

/// Renames `from` to `to`, creating the parent directories of `to` first. A file at `to` is
/// replaced. Nothing is synced: call [`sync_tree`] first for that.
pub(crate) fn publish(from: &Path, to: &Path) -> Result<()> {
    if let Some(parent) = to.parent() {
        create_dirs(parent)?;
    }
    fs::rename(from, to).context("create", to)
}

/// Returns the sorted paths in a directory. A missing directory counts as empty.
pub(crate) fn list_dir(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.context("list", dir)?,
    };
    let mut paths = Vec::new();
    for entry in entries {
        paths.push(entry.context("list", dir)?.path());
    }
    paths.sort();
    Ok(paths)
}

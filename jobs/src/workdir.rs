//! Working directories: the private directory of one job, whose `work/` is a sandbox's workspace.
//!
//! A working directory is in use while the process that created it holds its lock, or while a
//! sandbox runs in it. Any other is left over from a killed belljar, and is removed unless it is
//! marked as kept. belljar refuses to show a guest anything inside its state directory, so working
//! directories are in `belljar-work`, next to the state directory.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_sandbox::workspace::Held;
use belljar_sandbox::{Dirs, Error, Name, Result, StoredSandbox};
use tracing::{debug, warn};
use uuid::Uuid;

use crate::blocking::spawn_blocking;

/// The kind of working directory that unattended jobs use.
pub(crate) const JOBS: &str = "jobs";
/// The kind of working directory that CI runners use.
pub(crate) const RUNNERS: &str = "runners";
pub(crate) const WORKSPACE: &str = "work";
/// The directory of all working directories, next to the state directory.
pub(crate) const WORK_DIR: &str = "belljar-work";
/// The file whose presence says that a working directory has work that may be nowhere else.
const KEEP: &str = "keep.json";

/// Returns belljar's directories, with the home of all working directories as the state directory.
fn work_dirs(dirs: &Dirs) -> Dirs {
    let mut work_dirs = dirs.clone();
    work_dirs.state.set_file_name(WORK_DIR);
    work_dirs
}

/// Returns whether there has ever been a working directory of this kind.
pub(crate) fn exists(dirs: &Dirs, kind: &str) -> bool {
    work_dirs(dirs).state.join(kind).exists()
}

/// Returns the directory that holds the working directories of one kind, and creates it if needed.
pub(crate) fn root(dirs: &Dirs, kind: &str) -> Result<PathBuf> {
    let root = work_dirs(dirs).private_dir(kind)?;
    root.canonicalize().map_err(Error::file("find", &root))
}

/// All working directories of one kind. No other process can add one while this value exists.
pub(crate) struct Workdirs {
    dirs: Dirs,
    root: PathBuf,
    /// The working directories that are in use.
    pub in_use: Vec<PathBuf>,
    /// The working directories that are not in use, but are marked as kept.
    pub kept: Vec<Workdir>,
    _lock: File,
}

impl Workdirs {
    /// Waits for the lock on the directory that holds the working directories of this `kind`. Then
    /// removes those that are neither in use nor kept, with their sandboxes.
    pub async fn lock(dirs: &Dirs, kind: &str) -> Result<Self> {
        let root = root(dirs, kind)?;
        let lock = File::open(&root).map_err(Error::file("open", &root))?;
        let lock = spawn_blocking(move || lock.lock().map(|()| lock))
            .await
            .map_err(Error::io("wait for a lock"))?
            .map_err(Error::file("lock", &root))?;

        let mut in_use = Vec::new();
        let mut kept = Vec::new();
        let mut unlocked = Vec::new();
        for entry in fs::read_dir(&root).map_err(Error::file("list", &root))? {
            let path = entry.map_err(Error::file("list", &root))?.path();
            match Workdir::try_lock(dirs, path.clone()) {
                Ok(workdir) => unlocked.push(workdir),
                Err(_) => in_use.push(path),
            }
        }

        // A process starts its sandbox before it releases its working directory's lock. So the
        // sandboxes must be listed after the locks have been tried.
        let sandboxes = if unlocked.is_empty() {
            Vec::new()
        } else {
            sandboxes_by_workspace(dirs)?
        };
        for workdir in unlocked {
            let path = workdir.path.clone();
            let has_running_sandbox = sandboxes
                .iter()
                .any(|(workspace, sandbox)| workspace.starts_with(&path) && is_running(sandbox));
            if has_running_sandbox {
                in_use.push(path);
                continue;
            }
            if workdir.is_kept() {
                kept.push(workdir);
                continue;
            }
            // A directory that cannot be removed must not stop every later job.
            match workdir.remove().await {
                Ok(()) => debug!(?path, "removed a leftover working directory"),
                Err(error) => warn!(
                    ?path,
                    code = error.code(),
                    "cannot remove a leftover working directory"
                ),
            }
        }
        Ok(Self {
            dirs: dirs.clone(),
            root,
            in_use,
            kept,
            _lock: lock,
        })
    }

    /// Creates and locks a working directory. Its name is random if `name` is `None`.
    pub fn create(&self, name: Option<&str>) -> Result<Workdir> {
        let name = name.map_or_else(random_id, str::to_owned);
        let path = self.root.join(name);
        fs::create_dir(&path).map_err(Error::file("create", &path))?;
        fs::create_dir(path.join(WORKSPACE)).map_err(Error::file("create", &path))?;
        Workdir::try_lock(&self.dirs, path)
    }
}

/// One working directory.
pub(crate) struct Workdir {
    dirs: Dirs,
    path: PathBuf,
    _lock: Option<File>,
}

impl Workdir {
    /// Locks the working directory at `path`. Fails if it is locked already.
    pub fn try_lock(dirs: &Dirs, path: PathBuf) -> Result<Self> {
        let lock = File::open(&path).map_err(Error::file("open", &path))?;
        lock.try_lock().map_err(Error::file("lock", &path))?;
        Ok(Self {
            dirs: dirs.clone(),
            path,
            _lock: Some(lock),
        })
    }

    /// Returns the working directory with this name, without a lock. It may not exist.
    pub fn named(dirs: &Dirs, kind: &str, name: &str) -> Result<Self> {
        Ok(Self {
            dirs: dirs.clone(),
            path: root(dirs, kind)?.join(name),
            _lock: None,
        })
    }

    /// Returns the top directory, which no guest sees.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the directory's name as a sandbox name.
    pub fn name(&self) -> Result<Name> {
        let name = self.path.file_name().unwrap_or_default();
        name.to_string_lossy().parse()
    }

    /// Returns the subdirectory that is shared with a guest.
    pub fn workspace(&self) -> PathBuf {
        self.path.join(WORKSPACE)
    }

    /// Returns the path of the file that marks the directory as kept.
    pub fn keep_file(&self) -> PathBuf {
        self.path.join(KEEP)
    }

    /// Returns whether the directory is marked as kept, and the user has not deleted its workspace.
    /// If that cannot be told, it is kept.
    pub fn is_kept(&self) -> bool {
        let may_exist = |path: PathBuf| path.try_exists().unwrap_or(true);
        may_exist(self.keep_file()) && may_exist(self.workspace())
    }

    /// Removes the directory, and every sandbox that was started in it, even a running one. Also
    /// removes the workspace's local files: the guest's writes that belljar stores outside it.
    pub async fn remove(self) -> Result<()> {
        // The mark goes first, so that a removal which is cut short is finished later.
        if let Err(error) = fs::remove_file(self.keep_file())
            && error.kind() != ErrorKind::NotFound
        {
            return Err(Error::file("remove", &self.path)(error));
        }
        for (workspace, sandbox) in sandboxes_by_workspace(&self.dirs)? {
            if workspace.starts_with(&self.path) {
                sandbox.remove(true).await?;
            }
        }
        let local_files = self.dirs.local_files(&self.workspace())?;
        let remove = move || {
            Held::remove_dir(&local_files)?;
            Held::remove_dir(&self.path)
        };
        let removed = spawn_blocking(remove)
            .await
            .map_err(Error::io("remove a working directory"))?;
        Ok(removed?)
    }
}

/// Returns eight random hexadecimal digits.
pub(crate) fn random_id() -> String {
    format!("{:08x}", Uuid::new_v4().as_fields().0)
}

/// Returns whether `sandbox` runs. A sandbox whose state cannot be read counts as stopped.
pub(crate) fn is_running(sandbox: &StoredSandbox) -> bool {
    sandbox.is_running().unwrap_or_else(|error| {
        debug!(code = error.code(), "cannot tell whether a sandbox runs");
        false
    })
}

/// Returns every stored sandbox with the path of its workspace. Skips one that cannot be read.
fn sandboxes_by_workspace(dirs: &Dirs) -> Result<Vec<(PathBuf, StoredSandbox)>> {
    let mut sandboxes = Vec::new();
    for sandbox in StoredSandbox::list(dirs)? {
        match sandbox.workspace() {
            Ok(workspace) => sandboxes.push((workspace, sandbox)),
            // Another process may be creating or removing this sandbox.
            Err(error) => debug!(code = error.code(), "skipped a sandbox that cannot be read"),
        }
    }
    Ok(sandboxes)
}

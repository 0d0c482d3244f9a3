//! The private directory behind the sandboxes of one job, and the removal of those that were left.
//!
//! It is in use while its maker holds its lock, or while a sandbox runs in it. No share may lie in
//! the state directory, so these are kept beside that.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use belljar_sandbox::workspace::Held;
use belljar_sandbox::{Dirs, Error, Name, Result, StoredSandbox};
use uuid::Uuid;

pub(crate) const JOBS: &str = "jobs";
pub(crate) const RUNNERS: &str = "runners";
const SHARE: &str = "work";

/// The directory that holds the working directories of one kind.
pub(crate) fn root(dirs: &Dirs, kind: &str) -> Result<PathBuf> {
    let mut beside = dirs.clone();
    beside.state.set_file_name("belljar-work");
    let root = beside.private(kind)?;
    root.canonicalize().map_err(Error::file("find", &root))
}

/// All working directories of one kind. No other process adds one while this is held.
pub(crate) struct Workdirs {
    dirs: Dirs,
    root: PathBuf,
    /// Those that are in use.
    pub used: Vec<PathBuf>,
    _lock: File,
}

impl Workdirs {
    /// Waits for its turn, and removes what a killed belljar has left.
    pub async fn open(dirs: &Dirs, kind: &str) -> Result<Self> {
        let root = root(dirs, kind)?;
        let lock = File::open(&root).map_err(Error::file("open", &root))?;
        let lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock))
            .await
            .map_err(Error::io("wait for a lock"))?
            .map_err(Error::file("lock", &root))?;
        let (mut used, mut unlocked) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&root).map_err(Error::file("list", &root))? {
            let path = entry.map_err(Error::file("list", &root))?.path();
            match Workdir::lock(dirs, path.clone()) {
                Ok(workdir) => unlocked.push(workdir),
                Err(_) => used.push(path),
            }
        }
        // A maker starts its sandbox before it lets go of the lock, so this has to come second.
        let sandboxes = if unlocked.is_empty() {
            Vec::new()
        } else {
            sandboxes(dirs)?
        };
        for workdir in unlocked {
            let mut inside = sandboxes
                .iter()
                .filter(|(at, _)| at.starts_with(&workdir.path));
            if inside.any(|(_, sandbox)| sandbox.is_running().unwrap_or(false)) {
                used.push(workdir.path);
            } else {
                // One that cannot be removed must not stop every later job.
                let _ = workdir.remove().await;
            }
        }
        Ok(Self {
            dirs: dirs.clone(),
            root,
            used,
            _lock: lock,
        })
    }

    /// Makes one, under a made-up name if none is given.
    pub fn create(&self, name: Option<&str>) -> Result<Workdir> {
        let name = name.map_or_else(random_id, str::to_owned);
        let path = self.root.join(name);
        fs::create_dir(&path)
            .and_then(|()| fs::create_dir(path.join(SHARE)))
            .map_err(Error::file("create", &path))?;
        Workdir::lock(&self.dirs, path)
    }
}

/// One working directory.
pub(crate) struct Workdir {
    dirs: Dirs,
    path: PathBuf,
    _lock: Option<File>,
}

impl Workdir {
    /// The one at `path`, unless another process holds it.
    pub fn lock(dirs: &Dirs, path: PathBuf) -> Result<Self> {
        let lock = File::open(&path).map_err(Error::file("open", &path))?;
        lock.try_lock().map_err(Error::file("lock", &path))?;
        Ok(Self {
            dirs: dirs.clone(),
            path,
            _lock: Some(lock),
        })
    }

    /// The one of this name, which an earlier process may have made.
    pub fn named(dirs: &Dirs, kind: &str, name: &str) -> Result<Self> {
        Ok(Self {
            dirs: dirs.clone(),
            path: root(dirs, kind)?.join(name),
            _lock: None,
        })
    }

    /// Its top, which no guest sees.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its name, as that of a sandbox.
    pub fn name(&self) -> Result<Name> {
        let name = self.path.file_name().unwrap_or_default();
        name.to_string_lossy().parse()
    }

    /// The part that is a sandbox's workspace.
    pub fn share(&self) -> PathBuf {
        self.path.join(SHARE)
    }

    /// Removes it, and every sandbox that was started in it.
    pub async fn remove(self) -> Result<()> {
        for (workspace, sandbox) in sandboxes(&self.dirs)? {
            if workspace.starts_with(&self.path) {
                sandbox.remove(true).await?;
            }
        }
        let local = self.dirs.local_files(&self.share())?;
        let remove = move || Held::remove_dir(&local).and_then(|()| Held::remove_dir(&self.path));
        Ok(tokio::task::spawn_blocking(remove)
            .await
            .map_err(Error::io("remove a working directory"))??)
    }
}

/// Eight hexadecimal digits.
pub(crate) fn random_id() -> String {
    format!("{:08x}", Uuid::new_v4().as_fields().0)
}

/// Every sandbox, after its workspace.
fn sandboxes(dirs: &Dirs) -> Result<Vec<(PathBuf, StoredSandbox)>> {
    let all = StoredSandbox::list(dirs)?.into_iter();
    Ok(all
        .filter_map(|sandbox| Some((sandbox.workspace().ok()?, sandbox)))
        .collect())
}

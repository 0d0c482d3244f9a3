//! What belljar stores, and how much space each part takes up.
//!
//! An [`Inventory`] names directories, and then measures them. A directory that is inside another
//! counts only for its own part, and whatever no part names is [`Kind::Other`]. So the parts add up
//! to what `du` says of belljar's directories.
//!
//! To list something new, give it a [`Kind`] and add its directories in [`Inventory::of`].

mod meter;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_images::Store;
use belljar_supervisor::directory_key;
use belljar_supervisor::workspace::{FreeSpace, LocalFiles, journals, mount_point};
use serde::Serialize;
use tracing::debug;

use self::meter::Meter;
use crate::recipe::HISTORY_DIR;
use crate::{Dirs, Error, Result, Status, StoredSandbox};

/// The directory of all projects' download caches, in the state directory.
pub(crate) const DOWNLOADS_DIR: &str = "downloads";
/// The directory of cached build steps, in the cache.
const BUILD_STEPS: &str = "steps";
/// The cache's directories whose content is made again when a start needs it.
const REMADE_DIRS: [&str; 5] = ["indexes", "initramfs", "kernels", "packages", "templates"];

/// The kinds of things that belljar stores.
///
/// A file with several hard links counts for the kind that comes first here. So an image counts in
/// the cache for as long as it is there, and then for a kept sandbox that has a link to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// An image. The part's name is the image's first name, or else its id.
    Image,
    /// The cached steps of image builds.
    BuildSteps,
    /// A directory of the cache that is made again when it is needed, such as that of the kernels.
    Cache,
    /// The disk and the logs of a sandbox that runs.
    RunningSandbox,
    /// The disk and the logs of a sandbox that is kept, has held changes, or cannot be read.
    Sandbox,
    /// What is left of all other runs in a project.
    FinishedRuns,
    /// A sandbox's held changes.
    HeldChanges,
    /// The journals of a project's runs, from which they can be undone.
    Journals,
    /// A project's `local` files.
    LocalFiles,
    /// What package managers have downloaded in a project's sandboxes.
    DownloadCaches,
    /// The sessions that coding agents have saved for a project.
    AgentHistory,
    /// The copy of a project in which a job works, or which a job has kept.
    JobCopy,
    /// The workspace of a CI job. Its runner removes it.
    RunnerWorkspace,
    /// The caches that CI jobs have saved.
    RunnerCaches,
    /// The audit logs of CI jobs.
    RunnerAuditLogs,
    /// Everything else, such as trust records and the logs of failed starts.
    Other,
}

/// One thing that belljar stores.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Part {
    /// What the part is.
    pub kind: Kind,
    /// The workspace or the volume that the part belongs to, if that is known.
    pub project: Option<PathBuf>,
    /// Tells the part from others of its kind, as a sandbox's name does.
    pub name: Option<String>,
    /// The part's directories. There is at least one.
    pub paths: Vec<PathBuf>,
    /// The space that the part takes up. The holes of a sparse file do not count.
    pub bytes: u64,
    /// False if a directory could not be read, so that the part is larger than `bytes`.
    pub is_complete: bool,
}

/// A file system that has some of belljar's directories.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileSystem {
    /// Where the file system is mounted.
    pub mount_point: PathBuf,
    /// What is free, and how much of that a guest may not use.
    pub space: FreeSpace,
}

/// The directories of everything that belljar stores.
#[derive(Debug, Default)]
pub struct Inventory {
    paths: BTreeMap<(Kind, Option<PathBuf>, Option<String>), Vec<PathBuf>>,
}

impl Inventory {
    /// Lists what is in the state directory and the cache.
    pub fn of(dirs: &Dirs) -> Result<Self> {
        let mut inventory = Self::default();
        // Opening a store would create it, for which there may be no room.
        if dirs.state.exists() {
            inventory.add_sandboxes(dirs)?;
            inventory.add_project_files(dirs)?;
            // A journal that cannot be opened counts among the other things.
            for journal in journals::list(dirs)?.0 {
                inventory.add(Kind::Journals, journal.workspace(), None, journal.path());
            }
            inventory.add(Kind::Other, None, None, &dirs.state);
        }
        if dirs.cache.exists() {
            inventory.add_cache(dirs)?;
            inventory.add(Kind::Other, None, None, &dirs.cache);
        }
        Ok(inventory)
    }

    /// Adds the directory `path`, if it exists. Directories with the same kind, project and name
    /// make up one part.
    pub fn add(&mut self, kind: Kind, project: Option<&Path>, name: Option<&str>, path: &Path) {
        if path.exists() {
            let key = (kind, project.map(Into::into), name.map(Into::into));
            self.paths.entry(key).or_default().push(path.into());
        }
    }

    /// Measures every part. This reads the metadata of each of their files, and changes nothing.
    pub fn measure(self) -> Vec<Part> {
        let mut meter = Meter::new(self.paths.values().flatten());
        let parts = self
            .paths
            .into_iter()
            .map(|((kind, project, name), paths)| {
                let size = meter.measure(&paths);
                Part {
                    kind,
                    project,
                    name,
                    paths,
                    bytes: size.bytes,
                    is_complete: size.is_complete,
                }
            });
        parts.collect()
    }

    fn add_sandboxes(&mut self, dirs: &Dirs) -> Result<()> {
        for sandbox in StoredSandbox::list(dirs)? {
            // A sandbox whose record cannot be read still takes up space, and can be removed.
            let summary = sandbox.summary().ok();
            let project = sandbox.workspace().ok();
            let project = project.as_deref();
            let name = Some(sandbox.name().as_str());

            let held_dir = sandbox.held_changes_dir();
            if let Some(held_dir) = &held_dir {
                self.add(Kind::HeldChanges, project, name, held_dir);
            }
            let (kind, name) = match summary {
                Some(summary) if summary.status == Status::Running => (Kind::RunningSandbox, name),
                Some(summary) if !summary.kept && held_dir.is_none() => (Kind::FinishedRuns, None),
                _ => (Kind::Sandbox, name),
            };
            self.add(kind, project, name, sandbox.path());
        }
        Ok(())
    }

    /// Adds what is stored under the hash of a project's path. Call this after the sandboxes are
    /// added, because their records may be all that still has that path.
    fn add_project_files(&mut self, dirs: &Dirs) -> Result<()> {
        let local_files = LocalFiles::list(&dirs.local_root()?)?;
        let of_sandboxes = self.paths.keys().filter_map(|key| key.1.clone());
        let known = of_sandboxes.chain(local_files.iter().filter_map(LocalFiles::project));
        let projects: HashMap<_, _> = known.map(|path| (directory_key(&path), path)).collect();

        let mut add = |kind, path: &Path| {
            let key = path.file_name().unwrap_or_default().to_string_lossy();
            match projects.get(&*key) {
                Some(project) => self.add(kind, Some(project), None, path),
                None => self.add(kind, None, Some(&key), path),
            }
        };
        for files in local_files.iter().filter(|files| files.has_files()) {
            add(Kind::LocalFiles, files.path());
        }
        for caches in entries(&dirs.state.join(DOWNLOADS_DIR))? {
            add(Kind::DownloadCaches, &caches);
        }
        for history in entries(&dirs.state.join(HISTORY_DIR))? {
            add(Kind::AgentHistory, &history);
        }
        Ok(())
    }

    fn add_cache(&mut self, dirs: &Dirs) -> Result<()> {
        for listing in Store::open(&dirs.cache)?.list()? {
            let name = listing.names.first().unwrap_or(&listing.image.id);
            self.add(Kind::Image, None, Some(name), listing.image.layout());
        }
        self.add(Kind::BuildSteps, None, None, &dirs.cache.join(BUILD_STEPS));
        for name in REMADE_DIRS {
            self.add(Kind::Cache, None, Some(name), &dirs.cache.join(name));
        }
        Ok(())
    }
}

/// Returns the paths of the entries in `dir`, or none if it is missing.
pub fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect();
    match list() {
        Err::<_, std::io::Error>(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.map_err(Error::file("list", dir)),
    }
}

/// Returns the file systems of the state directory and of the cache, each once.
pub fn file_systems(dirs: &Dirs) -> Vec<FileSystem> {
    let mut found: Vec<FileSystem> = Vec::new();
    for path in [&dirs.state, &dirs.cache] {
        let measured = File::open(path).and_then(|dir| {
            Ok(FileSystem {
                mount_point: mount_point(&dir)?,
                space: FreeSpace::of(&dir)?,
            })
        });
        match measured {
            Ok(new) if found.iter().any(|old| old.mount_point == new.mount_point) => {}
            Ok(new) => found.push(new),
            // The directory is missing until the first run.
            Err(error) => debug!(%error, ?path, "cannot measure a file system"),
        }
    }
    found
}

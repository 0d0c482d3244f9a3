//! A journal's directory.
//!
//! | entry | contains |
//! |---|---|
//! | `manifest.json` | the format version, the sandbox's name and the trees |
//! | `manifest.backup.json` | the same again, since no record can be understood without it |
//! | `guest/`, `commands/` | the logs and blobs: see `common/journal/` |
//! | `thinned.json` | the checkpoints that have been thinned out |
//! | `undo.json` | the directories in which an unfinished `undo` has temporary files |
//! | `lock` | nothing: a command locks it while it changes the journal |
//!
//! A running sandbox has a shared lock on the directory itself.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::{Span, warn};

use super::links::Links;
use super::manifest::{FORMAT, Manifest, creation_time, real_path};
use crate::common::disk::{RootDir, is_errno, parent, read_json, write_json};
use crate::common::journal::{CheckpointKind, LOG_FILE, Recorder, ViewTrees, number_name};
use crate::common::view::View;
use crate::error::Context;
use crate::{Error, Result};

const MANIFEST_FILE: &str = "manifest.json";
const BACKUP_FILE: &str = "manifest.backup.json";
const THINNED_FILE: &str = "thinned.json";
const LOCK_FILE: &str = "lock";
const GUEST_DIR: &str = "guest";
const COMMANDS_DIR: &str = "commands";
/// The start of the name that a journal gets when its removal begins.
pub(super) const REMOVED_PREFIX: &str = ".removed-";

/// Where one sandbox's journal is kept.
#[derive(Clone, Debug)]
pub struct JournalSpec {
    /// The directory that has every journal. It must exist.
    pub journals_dir: PathBuf,
    /// The sandbox's name.
    pub sandbox: String,
    /// Whether the guest boots only to copy files. That begins no new run, so the summary and
    /// `undo` still cover the last one.
    pub is_for_copy: bool,
}

/// What has been dropped from a journal to save space.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Thinned {
    /// These checkpoints can no longer be returned to.
    pub(crate) checkpoints: BTreeSet<u32>,
    /// Local files can no longer be returned to this checkpoint, or to an earlier one.
    pub(crate) local_through: Option<u32>,
}

/// One log with its blobs. The order is that in which they were written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SegmentId {
    pub(crate) checkpoint: u32,
    pub(crate) is_guests: bool,
}

impl SegmentId {
    /// Returns the segment's directory, relative to the journal's.
    pub(crate) fn dir(self) -> PathBuf {
        let top = if self.is_guests {
            GUEST_DIR
        } else {
            COMMANDS_DIR
        };
        Path::new(top).join(number_name(self.checkpoint))
    }

    pub(crate) fn log(self) -> PathBuf {
        self.dir().join(LOG_FILE)
    }

    /// Returns the two segments of a checkpoint.
    pub(super) fn both(checkpoint: u32) -> [Self; 2] {
        [false, true].map(|is_guests| Self {
            checkpoint,
            is_guests,
        })
    }
}

/// An open journal.
#[derive(Debug)]
pub(crate) struct JournalDir {
    path: PathBuf,
    pub(crate) root: RootDir,
    pub(crate) manifest: Manifest,
}

/// Records a command's changes until it is dropped.
#[derive(Debug)]
pub(crate) struct Recording {
    pub(crate) recorder: Arc<Recorder>,
    _lock: File,
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.recorder.finish();
    }
}

fn read_manifest(root: &RootDir, path: &Path) -> Result<Manifest> {
    match read_manifest_file(root, path, MANIFEST_FILE) {
        Err(error @ Error::JournalDamaged { .. }) => {
            warn!(
                ?path,
                "the journal's manifest is damaged; reading its backup"
            );
            read_manifest_file(root, path, BACKUP_FILE).map_err(|_| error)
        }
        other => other,
    }
}

fn read_manifest_file(root: &RootDir, path: &Path, name: &str) -> Result<Manifest> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }

    let damaged = |source| Error::JournalDamaged {
        path: path.join(name),
        source,
    };
    let missing = || damaged(Errno::NOENT.into());
    let Versioned { format } = read_json(root, name)
        .map_err(damaged)?
        .ok_or_else(missing)?;
    if format > FORMAT {
        return Err(Error::NewerJournal {
            dir: path.into(),
            found: format,
        });
    }
    read_json(root, name).map_err(damaged)?.ok_or_else(missing)
}

impl JournalDir {
    /// Opens the journal at `path`. Returns `None` if there is none.
    pub(crate) fn open(path: &Path) -> Result<Option<Self>> {
        let root = match RootDir::new(path) {
            Err(error) if is_errno(&error, Errno::NOENT) => return Ok(None),
            other => other.context("open", path)?,
        };
        Ok(Some(Self {
            manifest: read_manifest(&root, path)?,
            path: path.into(),
            root,
        }))
    }

    /// Returns the path of every journal in `journals_dir`.
    pub(crate) fn list(journals_dir: &Path) -> Result<Vec<PathBuf>> {
        let names = RootDir::new(journals_dir).and_then(|dir| dir.list(Path::new("")));
        let names = names.context("list", journals_dir)?.into_iter();
        let visible = names.filter(|name| !name.as_encoded_bytes().starts_with(b"."));
        Ok(visible.map(|name| journals_dir.join(name)).collect())
    }

    /// Opens the journal of the sandbox whose held changes are in `held_dir`, if it has one.
    pub(crate) fn of_sandbox(journals_dir: &Path, held_dir: &Path) -> Result<Option<Self>> {
        match Links::read(held_dir)?.own {
            Some(name) => Self::open(&journals_dir.join(name)),
            None => Ok(None),
        }
    }

    /// Opens the journal of the sandbox whose held changes are in `held_dir`, and locks it. Creates
    /// one if the sandbox has none, or if that is too damaged to open.
    pub(super) fn open_or_create(spec: &JournalSpec, held_dir: &Path) -> Result<(Self, File)> {
        match Self::of_sandbox(&spec.journals_dir, held_dir) {
            Ok(Some(mut journal)) => {
                if let Some(lock) = journal.lock()? {
                    return Ok((journal, lock));
                }
            }
            Ok(None) => {}
            Err(Error::JournalDamaged { path, .. }) => warn!(?path, "starting a new journal"),
            Err(error) => return Err(error),
        }

        let name = format!(
            "{}-{:08x}",
            spec.sandbox,
            RandomState::new().hash_one(()) >> 32
        );
        let path = spec.journals_dir.join(&name);
        let manifest = Manifest {
            format: FORMAT,
            sandbox: spec.sandbox.clone(),
            held_dir: held_dir.into(),
            trees: Vec::new(),
            mask_rules: Vec::new(),
        };
        // The journal gets its name only once it is complete and locked.
        let draft = spec.journals_dir.join(format!(".new-{name}"));
        let create = || {
            DirBuilder::new().mode(0o700).create(&draft)?;
            let root = RootDir::new(&draft)?;
            root.make_dir(Path::new(GUEST_DIR), 0o700)?;
            root.make_dir(Path::new(COMMANDS_DIR), 0o700)?;
            write_json(&root, MANIFEST_FILE, &manifest, false)?;
            let lock = root.create(Path::new(LOCK_FILE), 0o600)?;
            lock.lock()?;
            fs::rename(&draft, &path)?;
            io::Result::Ok((root, lock))
        };
        let (root, lock) = create()
            // Nothing more can be done about a draft that stays. It expires like a journal.
            .inspect_err(|_| drop(fs::remove_dir_all(&draft)))
            .context("create the journal", &path)?;
        let links = Links {
            own: Some(name),
            ..Links::read(held_dir)?
        };
        links.write(held_dir)?;
        Ok((
            Self {
                path,
                root,
                manifest,
            },
            lock,
        ))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the name of the journal's directory: the sandbox's name and a random suffix.
    pub(crate) fn id(&self) -> String {
        self.path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into()
    }

    fn open_lock_file(&self) -> io::Result<File> {
        self.root
            .open(Path::new(LOCK_FILE), OFlags::RDWR | OFlags::CREATE)
    }

    /// Waits until no other command is changing the journal, and keeps them out until the result is
    /// dropped. Reads the manifest again. Returns `None` if the journal has been removed.
    pub(crate) fn lock(&mut self) -> Result<Option<File>> {
        let locked = self
            .open_lock_file()
            .and_then(|lock| lock.lock().map(|()| lock));
        if !self.path.exists() {
            return Ok(None);
        }
        self.manifest = read_manifest(&self.root, &self.path)?;
        Ok(Some(locked.context("lock", &self.path)?))
    }

    /// Like [`lock`](Self::lock), but returns `None` instead of waiting.
    pub(super) fn try_lock(&self) -> Result<Option<File>> {
        try_lock(self.open_lock_file()).context("lock", &self.path)
    }

    /// Marks the journal as that of a running sandbox, until the result is dropped.
    pub(super) fn mark_running(&self) -> Result<File> {
        let dir = self.root.open(Path::new(""), OFlags::RDONLY);
        dir.and_then(|dir| dir.lock_shared().map(|()| dir))
            .context("lock", &self.path)
    }

    pub(crate) fn is_running(&self) -> Result<bool> {
        let lock = try_lock(self.root.open(Path::new(""), OFlags::RDONLY));
        Ok(lock.context("lock", &self.path)?.is_none())
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        read_json(&self.root, name).context("read", &self.path.join(name))
    }

    pub(crate) fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        write_json(&self.root, name, value, false).context("write", &self.path.join(name))
    }

    /// A list that cannot be read counts as empty. The versions that were dropped are then reported
    /// as missing.
    pub(crate) fn thinned(&self) -> Thinned {
        let thinned = self.read(THINNED_FILE);
        let thinned =
            thinned.inspect_err(|error| warn!(code = error.code(), "cannot read what was thinned"));
        thinned.ok().flatten().unwrap_or_default()
    }

    pub(super) fn set_thinned(&self, thinned: &Thinned) -> Result<()> {
        self.write(THINNED_FILE, thinned)
    }

    /// Saves the manifest. A thread syncs it to disk, since waiting would slow every start.
    pub(super) fn save_manifest(&self) -> Result<()> {
        self.write(BACKUP_FILE, &self.manifest)?;
        self.write(MANIFEST_FILE, &self.manifest)?;
        let path = self.path.join(MANIFEST_FILE);
        let span = Span::current();
        let sync = move || match File::open(&path).and_then(|file| file.sync_all()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                span.in_scope(|| warn!(%error, ?path, "cannot sync the journal's manifest"));
            }
            _ => {}
        };
        std::thread::Builder::new()
            .spawn(sync)
            .context("write", &self.path)?;
        Ok(())
    }

    /// Returns the number of every checkpoint, in order.
    pub(crate) fn checkpoints(&self) -> Result<Vec<u32>> {
        let mut numbers = BTreeSet::new();
        for top in [GUEST_DIR, COMMANDS_DIR] {
            let names = self.root.list(Path::new(top)).context("list", &self.path)?;
            numbers.extend(
                names
                    .iter()
                    .filter_map(|name| name.to_str()?.parse::<u32>().ok()),
            );
        }
        Ok(numbers.into_iter().collect())
    }

    /// Returns when anything was last recorded between this checkpoint and the next.
    pub(super) fn last_written(&self, checkpoint: u32) -> Option<SystemTime> {
        let logs = SegmentId::both(checkpoint).map(|segment| self.root.stat(&segment.log()));
        let logs = logs.into_iter().flatten().flatten();
        logs.filter_map(|meta| meta.modified().ok()).max()
    }

    /// Returns the space that the journal takes on disk.
    pub(crate) fn size(&self) -> Result<u64> {
        self.size_of(Path::new(""))
    }

    pub(super) fn size_of(&self, dir: &Path) -> Result<u64> {
        let mut bytes = 0;
        let walked = self.root.walk(dir, |_, meta| {
            bytes += meta.blocks() * 512;
            Ok(true)
        });
        walked.context("measure", &self.path).map(|()| bytes)
    }

    pub(super) fn open_guest_dir(&self) -> io::Result<RootDir> {
        self.root.open_subdir(Path::new(GUEST_DIR))
    }

    /// Returns a recorder for a command that holds `lock`. The command must also keep the file
    /// server from writing.
    pub(crate) fn record(
        &self,
        lock: File,
        kind: CheckpointKind,
        label: Option<String>,
    ) -> Result<Recording> {
        let latest = self.checkpoints()?.pop();
        let open = || {
            Ok([
                self.open_guest_dir()?,
                self.root.open_subdir(Path::new(COMMANDS_DIR))?,
            ])
        };
        let dirs: io::Result<_> = open();
        Ok(Recording {
            recorder: Recorder::for_command(dirs.context("open", &self.path)?, latest, kind, label),
            _lock: lock,
        })
    }

    /// Adds the trees of `views` to the manifest, without saving it.
    pub(super) fn add_views<'a>(
        &mut self,
        views: impl IntoIterator<Item = &'a View>,
        held_dir: &Path,
    ) -> Result<Vec<ViewTrees>> {
        let add = || {
            let held_dir = real_path(&RootDir::new(held_dir)?)?;
            let trees = views
                .into_iter()
                .map(|view| self.manifest.add_view(view, &held_dir));
            trees.collect::<io::Result<_>>()
        };
        add().context("add the shares to", &self.path)
    }

    /// Records what an `apply` or a `discard` changes in `views`, in the journal of the sandbox
    /// whose held changes are in `held_dir`. The caller must have locked those.
    pub(crate) fn record_views(
        spec: &JournalSpec,
        held_dir: &Path,
        mut views: Vec<&mut View>,
        kind: CheckpointKind,
    ) -> Result<Recording> {
        let (mut journal, lock) = Self::open_or_create(spec, held_dir)?;
        let known_trees = journal.manifest.trees.len();
        let trees = journal.add_views(views.iter().map(|view| &**view), held_dir)?;
        if journal.manifest.trees.len() > known_trees {
            journal.save_manifest()?;
        }
        let recording = journal.record(lock, kind, None)?;
        for (view, trees) in views.iter_mut().zip(trees) {
            trees
                .observe(view, &recording.recorder)
                .context("open", &journal.path)?;
        }
        Ok(recording)
    }

    /// Returns the directory that has the held changes which this journal describes, unless the
    /// sandbox that had them has been removed.
    pub(crate) fn held_dir(&self) -> Result<Option<&Path>> {
        let dir = &self.manifest.held_dir;
        Ok(Links::read(dir)?
            .all()
            .any(|name| *name == self.id())
            .then_some(dir))
    }

    /// Opens each tree. One is `None` if it is gone, or if another has taken its place.
    pub(super) fn open_trees(&self) -> Result<Vec<Option<RootDir>>> {
        let held_dir = self.held_dir()?;
        let open = |tree: &super::Tree| {
            let path = match held_dir {
                _ if tree.dir.is_absolute() => tree.dir.clone(),
                Some(held_dir) => held_dir.join(&tree.dir),
                None => return Ok(None),
            };
            // The path had no symlink when it was recorded. A guest may have put one there since.
            let opened = if tree.dir.is_absolute() {
                let relative = path.strip_prefix("/").unwrap_or(&path);
                RootDir::new(Path::new("/")).and_then(|top| top.open_subdir(relative))
            } else {
                RootDir::new(&path)
            };
            let gone = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP];
            match opened {
                Err(error) if gone.iter().any(|&errno| is_errno(&error, errno)) => Ok(None),
                Ok(dir) if tree.created.is_some() && creation_time(&dir) != tree.created => {
                    Ok(None)
                }
                other => other.map(Some).context("open", &path),
            }
        };
        self.manifest.trees.iter().map(open).collect()
    }

    /// Deletes the journal. The caller must have locked it.
    pub(crate) fn remove(&self) -> Result<()> {
        // With a hidden name, a journal that is partly deleted is never taken for a damaged one.
        let hidden = parent(&self.path).join(format!("{REMOVED_PREFIX}{}", self.id()));
        let removed = fs::rename(&self.path, &hidden).and_then(|()| fs::remove_dir_all(&hidden));
        match removed {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.context("remove", &self.path),
        }
    }
}

/// Takes the exclusive lock on `file`, unless someone has a lock on it.
fn try_lock(file: io::Result<File>) -> io::Result<Option<File>> {
    let file = file?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

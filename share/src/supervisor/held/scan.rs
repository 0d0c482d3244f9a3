//! Finds a store's changes, by comparing its files with the host's files and with its whiteouts.
//!
//! A *store* keeps the guest's *held* writes, which wait for `belljar apply`. A *whiteout* in it
//! hides a host entry that the guest replaced or deleted, and records the version that the guest
//! started from. A *view* is one shared directory with its rules and its store.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use belljar_policy::paths::{Disposition, Kind, Reason};
use serde::Serialize;
use tracing::debug;

use super::masked::{MaskConflict, ShownTexts};
use super::merge::MAX_MERGED_BYTES;
use super::progress::{Pass, ProgressListener};
use super::{HeldDir, Selection};
use crate::MaskedFiles;
use crate::common::config::Role;
use crate::common::disk::{
    MAX_TEXT_BYTES, RootDir, Store, Version, Whiteout, hashed_bytes, parent,
};
use crate::common::git::Config;
use crate::common::view::{Layer, View};

/// The limit on the bytes that one scan hashes. Holes and hard links count in full, because they
/// are read in full.
const MAX_BYTES: u64 = 64 << 30;
const MAX_ENTRIES: usize = 2_000_000;

/// Returns the error for holding more than `limit`. `discard` recognises the error's kind,
/// `FileTooLarge`, and goes on without a list of the changes.
pub(super) fn limit_exceeded(limit: impl fmt::Display) -> io::Error {
    let text = format!("over {limit} are held");
    io::Error::new(io::ErrorKind::FileTooLarge, text)
}

/// What `apply` would do at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// Create it.
    Added,
    /// Replace its content, its mode or its kind.
    Modified,
    /// Remove it.
    Deleted,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Added => "added",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        })
    }
}

/// Why a change cannot be applied as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conflict {
    /// The host has changed, created or removed the file too.
    File,
    /// The host has changed this key of a git config too.
    Key(String),
    /// A file would replace a directory in which the host has other files.
    Occupied,
    /// The host would run the file, and it is too large for `diff` to show.
    Unseen,
    /// The file is masked, and the change does not fit its real values.
    Masked(MaskConflict),
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File => f.write_str("the host changed it too"),
            Self::Key(key) => write!(f, "the host changed {key} too"),
            Self::Unseen => f.write_str("it is too large to show, and the host would run it"),
            Self::Masked(conflict) => conflict.fmt(f),
            Self::Occupied => f.write_str("the host has other files in this directory"),
        }
    }
}

/// One held change. The guest chose its path, so escape that before printing it.
#[derive(Clone, Debug)]
pub struct Change {
    /// The path, relative to the workspace. It is absolute in a volume or a git directory outside
    /// the workspace.
    pub path: PathBuf,
    /// What `apply` would do at the path.
    pub action: Action,
    /// The kind of the new entry or, for a deletion, of the deleted one.
    pub kind: Kind,
    /// Why the change is held.
    pub reason: String,
    /// Whether git tracks the path. If so, the host's checkout differs from the guest's commits.
    pub tracked: bool,
    /// What prevents applying the change, if anything.
    pub conflict: Option<Conflict>,
    pub(super) role: Role,
    pub(super) record: Record,
}

/// The result of comparing one path in a store with the host.
#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) path: PathBuf,
    /// The host's current version, if the host has an entry.
    pub(super) host: Option<Version>,
    /// The guest's version. `None` for a deletion.
    pub(super) held: Option<Version>,
    /// The content to apply instead of the guest's file, if the file was merged with the host's.
    pub(super) merged: Option<Vec<u8>>,
    /// The mode of the merged file. Without one, the host's mode stays.
    pub(super) merged_mode: Option<u32>,
    /// What a patch shows in place of the contents, if the file is masked.
    pub(super) masked: Option<ShownTexts>,
    pub(super) conflict: Option<Conflict>,
    /// Whether there is anything to apply. False if the guest's entry equals the host's current
    /// entry, or the one that the guest started from.
    pub(super) differs: bool,
}

impl Record {
    /// Returns whether the guest's entry or, for a deletion, the host's entry is a directory.
    pub(super) fn is_dir(&self) -> bool {
        self.held
            .as_ref()
            .or(self.host.as_ref())
            .is_some_and(Version::is_dir)
    }

    /// Returns whether this changes the mode of a directory that both sides have.
    pub(super) fn is_directory_mode(&self) -> bool {
        let is_dir = |version: &Option<Version>| version.as_ref().is_some_and(Version::is_dir);
        self.differs && is_dir(&self.host) && is_dir(&self.held)
    }
}

/// A view with held changes, and the results of its last scan.
#[derive(Debug)]
pub(super) struct HeldTree {
    pub(super) view: View,
    pub(super) held_dir: Arc<HeldDir>,
    /// Parents come before their children.
    pub(super) records: Vec<Record>,
    /// The host's git directories in which the guest has its own objects and refs.
    pub(super) repositories: BTreeSet<PathBuf>,
    pub(super) masks: OnceLock<MaskedFiles>,
}

impl HeldTree {
    pub(super) fn new(view: View, held_dir: Arc<HeldDir>) -> Self {
        Self {
            view,
            held_dir,
            records: Vec::new(),
            repositories: BTreeSet::new(),
            masks: OnceLock::new(),
        }
    }

    pub(super) fn store(&self) -> io::Result<&Store> {
        self.view.store(Layer::Held)
    }

    /// Converts a path in the view to an absolute path.
    pub(super) fn absolute(&self, path: &Path) -> PathBuf {
        self.view.config.path.iter().chain(path).collect()
    }

    /// Returns the path to show the user: relative in the workspace, and absolute elsewhere.
    pub(super) fn display_path(&self, path: &Path) -> PathBuf {
        match self.view.config.role {
            Role::Workspace => path.into(),
            _ => self.absolute(path),
        }
    }

    /// Compares every file and whiteout in the store with the host, and updates `records` and
    /// `repositories`. Fails if the store exceeds [`MAX_ENTRIES`] or [`MAX_BYTES`].
    pub(super) fn scan(&mut self, progress: &ProgressListener) -> io::Result<()> {
        let store = self.store()?;
        let mut paths: BTreeMap<PathBuf, Option<Whiteout>> = BTreeMap::new();
        let mut bytes = 0;
        store.tree.walk(Path::new(""), |path, meta| {
            bytes += hashed_bytes(meta);
            if paths.len() <= MAX_ENTRIES {
                paths.insert(path.into(), None);
            }
            Ok(true)
        })?;
        if paths.len() > MAX_ENTRIES || bytes > MAX_BYTES {
            return Err(limit_exceeded(format_args!(
                "{MAX_ENTRIES} entries or {} GiB",
                MAX_BYTES >> 30
            )));
        }
        let whiteouts = store.all_whiteouts()?.into_iter();
        paths.extend(whiteouts.map(|whiteout| (whiteout.path.clone(), Some(whiteout))));

        // The file server also holds the paths that files such as git configs refer to. Find those
        // paths again, so that each change gets the reason for which it was held.
        let dirs: BTreeSet<_> = paths
            .keys()
            .flat_map(|path| parent(path).ancestors())
            .collect();
        for dir in dirs {
            if self.view.host.has_dir(dir)?
                && !self.view.rules.scope(dir, Kind::Directory).in_git_dir()
            {
                // A failure affects only the reasons that are shown.
                if let Err(error) = self.view.follow_references(dir) {
                    debug!(%error, ?dir, "cannot follow the references of guarded files");
                }
            }
        }

        // A path with a local name is in this store because git tracks it, or the files around it.
        for path in paths.keys() {
            if self
                .view
                .rules
                .scope(path, Kind::Directory)
                .has_local_name()
            {
                self.view.rules.set_tracked(path, Some(true));
            }
        }

        // Visit children before their parents, because a directory's result depends on its entries.
        let mut records = Vec::new();
        let mut repositories = BTreeSet::new();
        let mut deleted = HashSet::new();
        let mut needed = HashSet::new();
        let mut merged_bytes = 0;
        for (path, whiteout) in progress.track(Pass::Comparing, paths.into_iter().rev()) {
            if let Some(repository) = self.repository_of(&path)? {
                repositories.insert(repository);
                continue;
            }
            let record = self.compare(path, whiteout, &deleted, &needed)?;
            merged_bytes += record.merged.as_ref().map_or(0, Vec::len);
            merged_bytes += record.masked.as_ref().map_or(0, ShownTexts::len);
            if merged_bytes > MAX_MERGED_BYTES {
                let limit = MAX_MERGED_BYTES >> 20;
                return Err(limit_exceeded(format_args!("{limit} MiB of merged files")));
            }
            if record.differs && record.held.is_none() {
                deleted.insert(record.path.clone());
            } else if record.differs {
                needed.insert(parent(&record.path).to_owned());
            }
            records.push(record);
        }
        records.reverse();
        self.records = records;
        self.repositories = repositories;
        Ok(())
    }

    /// If `path` is internal state of one of the host's repositories, such as its index or a ref,
    /// returns that git directory. Such files are never copied over the host's. Commits are
    /// imported as objects and refs instead.
    fn repository_of(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        let rules = &self.view.rules;
        let host = &self.view.host;
        let scope = rules.scope(path, Kind::Directory);
        let guard = match scope.guard() {
            // Under `--review`, the state of a rebase is internal state too.
            Some(Reason::GitSequence) if self.view.config.review => None,
            guard => guard.or(rules.scope(path, Kind::File).guard()),
        };
        let is_held = rules
            .decision(rules.scope(parent(path), Kind::Directory))
            .disposition
            == Disposition::Hold;
        if !scope.in_git_dir() || guard.is_some() || !is_held {
            return Ok(None);
        }

        for dir in parent(path).ancestors() {
            if !rules.scope(dir, Kind::Directory).in_git_dir() {
                break;
            }
            if host.has_dir(&dir.join("objects"))? && host.stat(&dir.join("HEAD"))?.is_some() {
                let relative: PathBuf = path.iter().skip(dir.iter().count()).take(2).collect();
                let is_new_worktree =
                    relative.starts_with("worktrees") && !host.has_dir(&dir.join(&relative))?;
                let is_applied_as_files = is_new_worktree
                    || ["modules", "lfs", "hooks"]
                        .iter()
                        .any(|name| relative.starts_with(name));
                return Ok((!is_applied_as_files).then(|| dir.into()));
            }
        }
        Ok(None)
    }

    /// Compares the guest's entry at `path` with the host's entry and with the whiteout, and finds
    /// any conflict. Merges the file in memory if both sides changed it.
    ///
    /// `deleted` has the paths already found to be deleted, and `needed` has the directories
    /// already found to contain a change.
    fn compare(
        &self,
        path: PathBuf,
        whiteout: Option<Whiteout>,
        deleted: &HashSet<PathBuf>,
        needed: &HashSet<PathBuf>,
    ) -> io::Result<Record> {
        let mut host = Version::at(&self.view.host, &path)?;
        let mut held = self.held_version(&path)?;
        let mut base = whiteout.map(|whiteout| whiteout.base);
        if let Some(base) = base.as_mut().filter(|base| base.is_dir()) {
            match self.changed_directory_modes(&path, base)? {
                Some(modes) => [host, held] = modes.map(Some),
                None => *base = Version::DIRECTORY,
            }
        }
        let base = base.as_ref();
        let is_dir = |version: &Option<Version>| version.as_ref().is_some_and(Version::is_dir);

        let mut differs = held != host && held.as_ref() != base;
        let mut conflict = (host.as_ref() != base).then_some(Conflict::File);
        if is_dir(&held) && !is_dir(&host) {
            // A store also contains the parent directories of its files. Such a directory is a
            // change only if a file needs it, or if it is held itself.
            let is_held_itself = self.view.disposition(&path, Kind::Directory) == Disposition::Hold;
            differs = needed.contains(&path) || (differs && is_held_itself);
            conflict = conflict.filter(|_| host.is_some());
        } else if differs && is_dir(&host) && !is_dir(&held) {
            // The host's directory can be removed only if the guest deleted everything in it.
            let names = self.view.host.list(&path)?;
            if !names.iter().all(|name| deleted.contains(&path.join(name))) {
                differs = held.is_some();
                conflict = Some(Conflict::Occupied);
            }
        }

        let mut record = Record {
            path,
            host,
            held,
            merged: None,
            merged_mode: None,
            masked: None,
            conflict: conflict.filter(|_| differs),
            differs,
        };
        if self.merge_masked(&mut record)? {
            return Ok(record);
        }
        if record.conflict.is_some() {
            // The scan's list of whiteouts leaves out their texts.
            let whiteout = self.store()?.whiteout(&record.path);
            self.merge_config(&mut record, whiteout.as_ref());
            self.merge_text(&mut record, whiteout.as_ref());
        } else if record.differs && self.is_too_large_to_review(&record.path)? {
            record.conflict = Some(Conflict::Unseen);
        }
        Ok(record)
    }

    /// If both sides have a directory at `path`, and the guest has given it a mode that the host's
    /// has neither now nor in `base`, returns the host's version and the guest's.
    fn changed_directory_modes(
        &self,
        path: &Path,
        base: &Version,
    ) -> io::Result<Option<[Version; 2]>> {
        let version = |root: &RootDir| -> io::Result<_> {
            let dir = root.stat(path)?.filter(Metadata::is_dir);
            Ok(dir.as_ref().map(Version::with_mode))
        };
        let Some((host, held)) = version(&self.view.host)?.zip(version(&self.store()?.tree)?)
        else {
            return Ok(None);
        };
        // Any other directory is in the store only as the way to its files.
        let is_held = self.view.disposition(path, Kind::Directory) == Disposition::Hold;
        let has_base_mode = *base != Version::DIRECTORY;
        let is_changed = is_held && has_base_mode && held != *base && held != host;
        Ok(is_changed.then_some([host, held]))
    }

    /// Returns whether `path` is a held file that the host would run, and that is too large for
    /// `diff` to show.
    pub(super) fn is_too_large_to_review(&self, path: &Path) -> io::Result<bool> {
        let held = self.store()?.tree.stat(path)?;
        Ok(
            held.is_some_and(|meta| meta.is_file() && meta.len() > super::patch::MAX_SHOWN_BYTES)
                && self.view.rules.scope(path, Kind::File).guard().is_some(),
        )
    }

    /// Resolves the conflict in `record` if it is a git config in which the host and the guest
    /// changed different keys, and puts the merged text in `record`. If they changed the same key,
    /// names that key in the conflict.
    fn merge_config(&self, record: &mut Record, whiteout: Option<&Whiteout>) {
        if self.view.rules.scope(&record.path, Kind::File).guard() != Some(Reason::GitConfig) {
            return;
        }
        let Some([base, host, guest]) = self.read_configs(record, whiteout) else {
            debug!(path = ?record.path, "cannot read every version of a git config to merge it");
            return;
        };

        let edits = guest.edits_since(&base);
        if let Some(edit) = edits.iter().find(|edit| host.conflicts_with(edit, &base)) {
            record.conflict = Some(Conflict::Key(edit.key.to_string()));
            return;
        }
        let Some(merged) = host.edited(&edits) else {
            debug!(path = ?record.path, "cannot merge a git config");
            return;
        };
        record.conflict = None;
        record.differs = !merged.edits_since(&host).is_empty();
        record.merged = Some(merged.text().to_vec());
    }

    /// Parses the base, host and guest versions of a config, in that order. Returns `None` if one
    /// is missing or malformed, or has changed since `record` was made.
    fn read_configs(&self, record: &Record, whiteout: Option<&Whiteout>) -> Option<[Config; 3]> {
        let parse = |text: &[u8], version: &Version| {
            if version.has_content(text) {
                Config::parse(text)
            } else {
                None
            }
        };
        let path = &record.path;
        let text = self.with_read_access(path, |tree| tree.read(path, MAX_TEXT_BYTES));
        let guest = parse(&text.ok()?, record.held.as_ref()?)?;
        let host = parse(
            &self.view.host.read_small_file(path)?,
            record.host.as_ref()?,
        )?;
        let base = match whiteout {
            Some(whiteout) => parse(&whiteout.text, &whiteout.base)?,
            None => Config::default(),
        };
        Some([base, host, guest])
    }

    /// Returns the changes that the last scan found, and that applying `selection` would make.
    /// Leaves out an added or deleted directory if a change in it is listed.
    pub(super) fn changes(&self, selection: &Selection) -> Vec<Change> {
        let differing = || self.records.iter().filter(|record| record.differs);
        let parents: HashSet<_> = differing().map(|record| parent(&record.path)).collect();
        let implied = |record: &Record| {
            let one_sided = record.host.is_none() || record.held.is_none();
            one_sided && record.conflict.is_none() && parents.contains(&*record.path)
        };
        let selected = self.selected_records(selection).into_iter();
        let listed = selected.filter(|record| record.differs && !implied(record));
        listed.map(|record| self.to_change(record)).collect()
    }

    /// Converts a record to the change that the user sees.
    fn to_change(&self, record: &Record) -> Change {
        let (action, kind) = match (&record.host, &record.held) {
            (None, held) => (
                Action::Added,
                held.as_ref().map_or(Kind::File, Version::kind),
            ),
            (Some(host), None) => (Action::Deleted, host.kind()),
            (Some(_), Some(held)) => (Action::Modified, held.kind()),
        };
        let rules = &self.view.rules;
        let decision = rules.decision(rules.scope(&record.path, kind));
        let reason = match (decision.reason, decision.rule) {
            (Some(reason), _) if decision.disposition == Disposition::Hold => reason.to_string(),
            (_, Some(rule)) if decision.disposition == Disposition::Hold => {
                format!("the rule {:?} holds it", rule.pattern)
            }
            _ if decision.disposition == Disposition::Mask => "it is masked".into(),
            _ if kind == Kind::Directory => "it had guarded files in it".into(),
            _ => "it was guarded when the guest wrote it".into(),
        };
        Change {
            path: self.display_path(&record.path),
            action,
            kind,
            reason,
            tracked: false,
            conflict: record.conflict.clone(),
            role: self.view.config.role,
            record: record.clone(),
        }
    }
}

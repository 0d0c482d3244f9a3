//! Works out what a store changes, by comparing it with the host's files and with its marks.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind, Reason};
use serde::Serialize;

use crate::common::config::Role;
use crate::common::disk::{
    MAX_TEXT_BYTES, Mark, Root, SAFE_MODE, Store, Version, hashed_bytes, kind_of, parent,
};
use crate::common::git::Config;
use crate::common::view::{Layer, View};

/// The most that is compared. Holes and hard links count in full, since they are read in full.
const MAX_BYTES: u64 = 64 << 30;
const MAX_ENTRIES: usize = 2_000_000;

/// More is held than `limit`. `discard` still works.
pub(super) fn too_much(limit: impl fmt::Display) -> io::Error {
    let text = format!("over {limit} are held. Drop some with `belljar discard NAME PATH`");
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

/// Why a change cannot simply land.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conflict {
    /// The host has changed, created or removed the file too.
    File,
    /// The host has changed this key of a git config too.
    Key(String),
    /// A file is to replace a directory in which the host has other files.
    Occupied,
    /// The host would run it, and it is too large for `diff` to show.
    Unseen,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File => f.write_str("the host changed it too"),
            Self::Key(key) => write!(f, "the host changed {key} too"),
            Self::Unseen => f.write_str("it is too large to show, and the host would run it"),
            Self::Occupied => f.write_str("the host has other files in this directory"),
        }
    }
}

/// One held change. The guest chose its path, so escape that before printing it.
#[derive(Clone, Debug)]
pub struct Change {
    /// From the workspace; absolute in a git directory outside it.
    pub path: PathBuf,
    /// What would happen to it.
    pub action: Action,
    /// What it would be, or for a deletion what it is.
    pub kind: Kind,
    /// Why it is held.
    pub reason: String,
    /// Whether git tracks it, so that the host's checkout differs from the guest's commits.
    pub tracked: bool,
    /// What stands in its way.
    pub conflict: Option<Conflict>,
    pub(super) role: Role,
    pub(super) record: Record,
}

/// All that is known about one path in a store.
#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) path: PathBuf,
    pub(super) host: Option<Version>,
    pub(super) held: Option<Version>,
    /// What lands in place of the guest's file, where that is merged with the host's.
    pub(super) merged: Option<Vec<u8>>,
    pub(super) conflict: Option<Conflict>,
    /// False where the guest's entry is the same as the host's, or as what the host had.
    pub(super) differs: bool,
}

impl Record {
    pub(super) fn is_dir(&self) -> bool {
        self.held
            .as_ref()
            .or(self.host.as_ref())
            .is_some_and(Version::is_dir)
    }
}

/// One directory with held changes, and what the last scan found.
#[derive(Debug)]
pub(super) struct Tree {
    pub(super) view: View,
    /// Parents come before their children.
    pub(super) records: Vec<Record>,
    /// The host's git directories that the guest has its own objects and refs in.
    pub(super) repositories: BTreeSet<PathBuf>,
}

/// Makes sure that we can enter one of the guest's directories, whatever mode it gave it.
pub(super) fn open_up(root: &Root, path: &Path, meta: &Metadata) -> io::Result<()> {
    if meta.is_dir() && meta.mode() & 0o700 != 0o700 {
        root.set_mode(path, (meta.mode() & SAFE_MODE) | 0o700)?;
    }
    Ok(())
}

/// Runs `read` while one of the guest's files is readable, whatever mode it gave it.
pub(super) fn readable<T>(
    root: &Root,
    path: &Path,
    read: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    let meta = root
        .stat(path)?
        .filter(|meta| meta.is_file() && meta.mode() & 0o400 == 0);
    let Some(mode) = meta.map(|meta| meta.mode() & SAFE_MODE) else {
        return read();
    };
    root.set_mode(path, mode | 0o400)?;
    let result = read();
    root.set_mode(path, mode)?;
    result
}

/// The version of the guest's entry. FIFOs and sockets are of no use to the host, and count as none.
pub(super) fn held_version(store: &Store, path: &Path) -> io::Result<Option<Version>> {
    let meta = store.tree.stat(path)?;
    let meta = meta.filter(|meta| meta.is_file() || kind_of(meta) != Kind::File);
    let version = |meta| readable(&store.tree, path, || Version::of(&store.tree, path, &meta));
    meta.map(version).transpose()
}

impl Tree {
    pub(super) fn new(view: View) -> Self {
        Self {
            view,
            records: Vec::new(),
            repositories: BTreeSet::new(),
        }
    }

    pub(super) fn store(&self) -> io::Result<&Store> {
        self.view.store(Layer::Held)
    }

    pub(super) fn absolute(&self, path: &Path) -> PathBuf {
        self.view.config.path.iter().chain(path).collect()
    }

    /// How the user knows a path.
    pub(super) fn shown_path(&self, path: &Path) -> PathBuf {
        match self.view.config.role {
            Role::Workspace => path.into(),
            _ => self.absolute(path),
        }
    }

    pub(super) fn scan(&mut self) -> io::Result<()> {
        let store = self.store()?;
        let mut paths: BTreeMap<PathBuf, Option<Mark>> = BTreeMap::new();
        let mut bytes = 0;
        store.tree.walk(Path::new(""), |path, meta| {
            bytes += hashed_bytes(meta);
            if paths.len() <= MAX_ENTRIES {
                paths.insert(path.into(), None);
            }
            open_up(&store.tree, path, meta).map(|()| true)
        })?;
        if paths.len() > MAX_ENTRIES || bytes > MAX_BYTES {
            return Err(too_much(format_args!(
                "{MAX_ENTRIES} entries or {} GiB",
                MAX_BYTES >> 30
            )));
        }
        let marks = store.all_marks()?.into_iter();
        paths.extend(marks.map(|mark| (mark.path.clone(), Some(mark))));

        // The same reading of the host's guarded files as the server had, for the same reasons.
        let dirs: BTreeSet<_> = paths
            .keys()
            .flat_map(|path| parent(path).ancestors())
            .collect();
        for dir in dirs {
            if self.view.host.has_dir(dir)?
                && !self.view.rules.scope(dir, Kind::Directory).in_git_dir()
            {
                // Here that only explains why a path is held.
                let _ = self.view.follow(dir);
            }
        }

        let (mut records, mut repositories) = (Vec::new(), BTreeSet::new());
        let (mut deleted, mut needed) = (HashSet::new(), HashSet::new());
        for (path, mark) in paths.into_iter().rev() {
            if let Some(repository) = self.repository_of(&path)? {
                repositories.insert(repository);
                continue;
            }
            let record = self.compare(path, mark, &deleted, &needed)?;
            if record.differs && record.held.is_none() {
                deleted.insert(record.path.clone());
            } else if record.differs {
                needed.insert(parent(&record.path).to_owned());
            }
            records.push(record);
        }
        records.reverse();
        (self.records, self.repositories) = (records, repositories);
        Ok(())
    }

    /// The host's git directory whose own working state `path` is part of. Such files are never
    /// copied over the host's: commits come over as objects and refs.
    fn repository_of(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        let (rules, host) = (&self.view.rules, &self.view.host);
        let scope = rules.scope(path, Kind::Directory);
        let guard = match scope.guard() {
            // Under review, a rebase is part of the guest's own working state.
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
                let inner: PathBuf = path.iter().skip(dir.iter().count()).take(2).collect();
                let is_new_worktree =
                    inner.starts_with("worktrees") && !host.has_dir(&dir.join(&inner))?;
                let as_files = is_new_worktree
                    || ["modules", "lfs", "hooks"]
                        .iter()
                        .any(|name| inner.starts_with(name));
                return Ok((!as_files).then(|| dir.into()));
            }
        }
        Ok(None)
    }

    /// `deleted` and `needed` tell what was found beneath the path.
    fn compare(
        &self,
        path: PathBuf,
        mark: Option<Mark>,
        deleted: &HashSet<PathBuf>,
        needed: &HashSet<PathBuf>,
    ) -> io::Result<Record> {
        let host = Version::at(&self.view.host, &path)?;
        let held = held_version(self.store()?, &path)?;
        let base = mark.as_ref().map(|mark| &mark.base);
        let is_dir = |version: &Option<Version>| version.as_ref().is_some_and(Version::is_dir);
        let mut differs = held != host && held.as_ref() != base;
        let mut conflict = (host.as_ref() != base).then_some(Conflict::File);
        if is_dir(&held) && !is_dir(&host) {
            // A store also has the directories on the way to its files.
            let own = self.view.disposition(&path, Kind::Directory) == Disposition::Hold;
            differs = needed.contains(&path) || (differs && own);
            conflict = conflict.filter(|_| host.is_some());
        } else if differs && is_dir(&host) {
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
            conflict: conflict.filter(|_| differs),
            differs,
        };
        if record.conflict.is_some() {
            self.merge_config(&mut record, mark.as_ref());
        } else if record.differs && self.is_unseen(&record.path)? {
            record.conflict = Some(Conflict::Unseen);
        }
        Ok(record)
    }

    fn is_unseen(&self, path: &Path) -> io::Result<bool> {
        let held = self.store()?.tree.stat(path)?;
        Ok(
            held.is_some_and(|meta| meta.is_file() && meta.len() > super::patch::MAX_SHOWN_BYTES)
                && self.view.rules.scope(path, Kind::File).guard().is_some(),
        )
    }

    /// Resolves a conflict in a git config, where the two sides have changed different keys.
    fn merge_config(&self, record: &mut Record, mark: Option<&Mark>) -> Option<()> {
        let (path, tree) = (&record.path, &self.store().ok()?.tree);
        if self.view.rules.scope(path, Kind::File).guard() != Some(Reason::GitConfig) {
            return None;
        }
        let parse = |text: Vec<u8>, version: &Version| {
            version.has_content(&text).then(|| Config::parse(&text))?
        };
        let text = readable(tree, path, || tree.read(path, MAX_TEXT_BYTES)).ok()?;
        let guest = parse(text, record.held.as_ref()?)?;
        let host = parse(self.view.host.text(path)?, record.host.as_ref()?)?;
        let base = match mark {
            Some(mark) => parse(mark.text.clone(), &mark.base)?,
            None => Config::default(),
        };
        let edits = guest.edits_since(&base);
        if let Some(edit) = edits.iter().find(|edit| host.conflicts_with(edit, &base)) {
            record.conflict = Some(Conflict::Key(edit.key.to_string()));
            return None;
        }
        let merged = host.edited(&edits)?;
        record.conflict = None;
        record.differs = !merged.edits_since(&host).is_empty();
        record.merged = Some(merged.text().to_vec());
        Some(())
    }

    /// The changes that the last scan found, less the directories that their entries imply.
    pub(super) fn changes(&self) -> Vec<Change> {
        let differing = || self.records.iter().filter(|record| record.differs);
        let parents: HashSet<_> = differing().map(|record| parent(&record.path)).collect();
        let implied = |record: &Record| {
            let one_sided = record.host.is_none() || record.held.is_none();
            one_sided && record.conflict.is_none() && parents.contains(&*record.path)
        };
        let listed = differing().filter(|record| !implied(record));
        listed.map(|record| self.describe(record)).collect()
    }

    fn describe(&self, record: &Record) -> Change {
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
            _ if kind == Kind::Directory => "it had guarded files in it".into(),
            _ => "it was guarded when the guest wrote it".into(),
        };
        Change {
            path: self.shown_path(&record.path),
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

//! Works out what an `undo` is asked for: the moment to return to, and the paths.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use super::history::host_versions;
use crate::common::disk::{Store, TreeId, TreePath};
use crate::common::view::Layer;
use crate::supervisor::journal::{Entry, Reader, entry_at, last_host_entry};
use crate::{Error, Result};

/// Names the start of the sandbox's latest run that changed anything.
const START: &str = "start";

/// Returns whether `label` could be mistaken for another way to name a checkpoint.
pub(super) fn is_reserved(label: &str) -> bool {
    label == START
        || label
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.')
}

/// The state to return to.
#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    /// What the trees would have if the guest had stopped at this checkpoint. The host's later
    /// edits stay, and those that the guest replaced come back.
    WithoutGuest(u32),
    /// What the trees had at this checkpoint.
    Checkpoint(u32),
    /// One version of the host's, which has the entry at this position.
    Version { checkpoint: u32, position: u64 },
}

impl Target {
    /// Resolves a checkpoint's number or label, or the id of a host's version. Returns `None` for
    /// the default, the start of the latest run with changes, if there is no such run.
    pub(super) fn resolve(reader: &Reader<'_>, name: Option<&str>) -> Result<Option<Self>> {
        let timeline = &reader.timeline;
        let last_run = || timeline.last_changed_run(reader.journal);
        let Some(name) = name else {
            return Ok(last_run().map(Self::WithoutGuest));
        };
        let mut checkpoints = timeline.checkpoints.iter().rev();
        let is_named =
            |number: &u32, label: Option<&str>| number.to_string() == name || label == Some(name);
        let found = if name == START {
            last_run()
                .or(timeline.start_of_run(u32::MAX))
                .map(Self::Checkpoint)
        } else if let Some((&number, _)) =
            checkpoints.find(|(number, it)| is_named(number, it.label.as_deref()))
        {
            Some(Self::Checkpoint(number))
        } else {
            let version = host_versions(reader.journal, timeline)
                .into_iter()
                .find(|(id, ..)| id == name);
            version.map(|(_, _, entry)| Self::Version {
                checkpoint: entry.checkpoint,
                position: entry.position,
            })
        };
        let is_thinned = name
            .parse()
            .is_ok_and(|number| timeline.thinned.checkpoints.contains(&number));
        found.map(Some).ok_or_else(|| Error::NoSuchCheckpoint {
            name: name.into(),
            is_thinned,
        })
    }

    pub(super) fn checkpoint(self) -> u32 {
        match self {
            Self::WithoutGuest(checkpoint)
            | Self::Checkpoint(checkpoint)
            | Self::Version { checkpoint, .. } => checkpoint,
        }
    }

    /// Returns the one of a path's `entries` that says what the path is to have. Returns `None` if
    /// the path is to stay as it is.
    pub(super) fn entry(self, entries: &[Entry], layer: Layer) -> Option<&Entry> {
        match self {
            // In a store, what looks like the host's edit is another sandbox's.
            Self::WithoutGuest(checkpoint) if layer != Layer::Held => {
                last_host_entry(entries, checkpoint)
            }
            Self::WithoutGuest(checkpoint) | Self::Checkpoint(checkpoint) => {
                entry_at(entries, checkpoint)
            }
            Self::Version { position, .. } => {
                entries.iter().find(|entry| entry.position == position)
            }
        }
    }
}

/// The paths that a command is limited to.
#[derive(Debug, Default)]
pub(super) struct Selection {
    /// Absolute paths on the host. An empty list selects everything.
    paths: Vec<PathBuf>,
    /// The whiteouts at and beneath those paths, and the directories that have only such whiteouts.
    whiteouts: HashSet<TreePath>,
}

impl Selection {
    /// A relative path starts at the workspace. Fails for a path at which nothing is recorded,
    /// because that is probably a typo.
    pub(super) fn new(reader: &Reader<'_>, paths: &[PathBuf]) -> Result<Self> {
        let manifest = &reader.journal.manifest;
        let mut all = Self::default();
        for given in paths {
            let mut path = PathBuf::new();
            for component in manifest
                .workspace()
                .unwrap_or(Path::new("/"))
                .join(given)
                .components()
            {
                match component {
                    Component::ParentDir => drop(path.pop()),
                    other => path.push(other),
                }
            }
            let one = Self {
                whiteouts: (0..)
                    .zip(&manifest.trees)
                    .flat_map(|(id, _)| whiteouts(reader, id, &path))
                    .collect(),
                paths: vec![path],
            };
            if !reader
                .timeline
                .paths
                .keys()
                .any(|at| one.contains(reader, at))
            {
                return Err(Error::NothingRecorded {
                    path: given.clone(),
                });
            }
            all.paths.extend(one.paths);
            all.whiteouts.extend(one.whiteouts);
        }
        Ok(all)
    }

    /// Returns whether `at` stands for a path at or beneath a selected one.
    pub(super) fn contains(&self, reader: &Reader<'_>, at: &TreePath) -> bool {
        if self.paths.is_empty() {
            return true;
        }
        match reader.journal.manifest.absolute(at) {
            Some(absolute) => self.paths.iter().any(|path| absolute.starts_with(path)),
            None => at
                .path
                .ancestors()
                .any(|path| self.whiteouts.contains(&TreePath::new(at.tree, path))),
        }
    }

    /// Returns whether `at` stands for a directory above a selected path, or for that directory's
    /// whiteout, which would hide the path.
    pub(super) fn is_above(&self, reader: &Reader<'_>, at: &TreePath) -> bool {
        let manifest = &reader.journal.manifest;
        match (manifest.absolute(at), manifest.tree(at.tree)) {
            (Some(absolute), _) => self.paths.iter().any(|path| path.starts_with(&absolute)),
            (None, Some(tree)) => {
                let selected = self
                    .paths
                    .iter()
                    .filter_map(|path| path.strip_prefix(&tree.shared).ok());
                selected
                    .flat_map(Path::ancestors)
                    .any(|dir| Store::whiteout_file(dir) == at.path)
            }
            (None, None) => false,
        }
    }
}

/// Returns where the store `id` would have the whiteouts at and beneath the absolute `path`. A
/// whiteout's name does not tell its directory, so this goes by the directories that the host has.
fn whiteouts(reader: &Reader<'_>, id: TreeId, path: &Path) -> Vec<TreePath> {
    let trees = &reader.journal.manifest.trees;
    let Some(tree) = reader
        .journal
        .manifest
        .tree(id)
        .filter(|tree| tree.layer != Layer::Host)
    else {
        return Vec::new();
    };
    let relative = match path.strip_prefix(&tree.shared) {
        Ok(relative) => relative,
        Err(_) if tree.shared.starts_with(path) => Path::new(""),
        Err(_) => return Vec::new(),
    };
    let mut found = vec![
        Store::whiteout_file(relative),
        Store::whiteout_files_of(relative),
    ];
    let mut hosts = (0..)
        .zip(trees)
        .filter(|(_, host)| host.layer == Layer::Host && host.shared == tree.shared);
    if let Some(host) = hosts.find_map(|(id, _)| reader.root(id).ok()) {
        // The guest could not see into a directory that cannot be read, so that has no whiteouts.
        let mut pending = vec![relative.to_owned()];
        while let Some(dir) = pending.pop() {
            _ = host.for_each_name(&dir, |name, may_be_dir| {
                pending.extend(may_be_dir.then(|| dir.join(name)))
            });
            found.push(Store::whiteout_files_of(&dir));
        }
    }
    found
        .into_iter()
        .map(|path| TreePath::new(id, path))
        .collect()
}

//! Works out what an `undo` is asked for: the moment to return to, and the paths.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use super::history::host_versions;
use crate::common::disk::{Store, TreePath};
use crate::common::view::Layer;
use crate::supervisor::journal::{Entry, Reader, entry_at, last_changed_run, last_host_entry};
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
        let last_run = || last_changed_run(reader);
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

/// The paths that a command is limited to. The default selects everything.
#[derive(Debug, Default)]
pub(super) struct Selection {
    /// The selected paths in each tree, with their whiteouts in the stores.
    tops: Option<HashSet<TreePath>>,
    /// The directories above those, and their whiteouts, which would hide what is selected.
    above: HashSet<TreePath>,
}

impl Selection {
    /// A relative path starts at the workspace. Fails for a path at which nothing is recorded,
    /// because that is probably a typo.
    pub(super) fn new(reader: &Reader<'_>, paths: &[PathBuf]) -> Result<Self> {
        let manifest = &reader.journal.manifest;
        let mut selection = Self::default();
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
            let mut tops = Vec::new();
            for (id, tree) in (0..).zip(&manifest.trees) {
                let relative = match path.strip_prefix(&tree.shared) {
                    Ok(relative) => relative,
                    Err(_) if tree.shared.starts_with(&path) => Path::new(""),
                    Err(_) => continue,
                };
                let places = |path: &Path| match tree.layer {
                    Layer::Host => vec![TreePath::new(id, path)],
                    _ => [Store::file(path), Store::whiteout_file(path)]
                        .map(|path| TreePath::new(id, path))
                        .into(),
                };
                tops.extend(places(relative));
                selection
                    .above
                    .extend(relative.ancestors().skip(1).flat_map(places));
                if tree.layer != Layer::Host {
                    let dirs = host_dirs(reader, &tree.shared, relative);
                    tops.extend(
                        dirs.iter()
                            .map(|dir| TreePath::new(id, Store::whiteout_files_of(dir))),
                    );
                }
            }
            let is_recorded = |top: &TreePath| {
                reader
                    .timeline
                    .paths
                    .range(top..)
                    .next()
                    .is_some_and(|(at, _)| at.starts_with(top))
            };
            if !tops.iter().any(is_recorded) {
                return Err(Error::NothingRecorded {
                    path: given.clone(),
                });
            }
            selection.tops.get_or_insert_default().extend(tops);
        }
        Ok(selection)
    }

    /// Returns whether `at` stands for a path at or beneath a selected one.
    pub(super) fn contains(&self, at: &TreePath) -> bool {
        let is_beneath = |tops: &HashSet<_>| {
            at.path
                .ancestors()
                .any(|path| tops.contains(&TreePath::new(at.tree, path)))
        };
        self.tops.as_ref().is_none_or(is_beneath)
    }

    /// Returns whether `at` stands for a directory above a selected path, or is its whiteout.
    pub(super) fn is_above(&self, at: &TreePath) -> bool {
        self.above.contains(at)
    }
}

/// Returns `top` and the directories beneath it in the host's directory `shared`. Only their entries
/// can have whiteouts, and a whiteout's name does not tell its directory.
fn host_dirs(reader: &Reader<'_>, shared: &Path, top: &Path) -> Vec<PathBuf> {
    let trees = (0..).zip(&reader.journal.manifest.trees);
    let mut hosts = trees.filter(|(_, tree)| tree.layer == Layer::Host && tree.shared == shared);
    let host = hosts.find_map(|(id, _)| reader.root(id).ok());
    let mut found = Vec::new();
    let mut pending = vec![top.to_owned()];
    while let Some((dir, host)) = pending.pop().zip(host) {
        // The guest could not see into a directory that cannot be read, so that has no whiteouts.
        _ = host.for_each_name(&dir, |name, may_be_dir| {
            pending.extend(may_be_dir.then(|| dir.join(name)))
        });
        found.push(dir);
    }
    found
}

//! The last part of an `undo`: it gives files their extended attributes back, and gives each file
//! that it has made anew the owner that the guest saw.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;
use tracing::debug;

use super::plan::{Plan, Wanted};
use super::target::{Selection, Target};
use crate::Result;
use crate::common::disk::{SAFE_MODE, TreePath, is_errno};
use crate::common::journal::{InPlaceChange, Overwritten, Recorder, Stat};
use crate::common::owners::Owners;
use crate::common::view::Layer;
use crate::common::xattrs::{self, XattrChange};
use crate::error::Context;
use crate::supervisor::journal::{Entry, Reader, XattrEvent};

/// Finds and restores the attributes that the selected paths had at `target`. A value that the host
/// has set since stays, unless `force` is true.
pub(super) struct Attributes<'a> {
    pub(super) reader: &'a Reader<'a>,
    pub(super) target: Target,
    pub(super) selection: &'a Selection,
    pub(super) force: bool,
}

impl<'a> Attributes<'a> {
    /// Returns the changes to extended attributes that the files need now, sorted by path.
    pub(super) fn changes(&self) -> Vec<(&'a TreePath, XattrChange)> {
        let reader = self.reader;
        let mut all = Vec::new();
        if reader.timeline.xattrs.is_empty() {
            return all;
        }
        for (at, entries) in &reader.timeline.paths {
            if let Some(tree) = reader.journal.manifest.tree(at.tree)
                && let Some(entry) = self.target.entry(entries, tree.layer)
                && let Some(events) = reader.timeline.xattrs.get(&(at.tree, entry.before.id()))
                && self.selection.contains(at)
            {
                match self.changes_at(at, entry, events) {
                    Ok(changes) => all.extend(changes.into_iter().map(|change| (at, change))),
                    Err(error) => {
                        debug!(%error, path = ?at.path, "cannot read extended attributes")
                    }
                }
            }
        }
        all
    }

    fn changes_at(
        &self,
        at: &TreePath,
        entry: &Entry,
        events: &[XattrEvent],
    ) -> io::Result<Vec<XattrChange>> {
        let now = self.reader.stat(at)?;
        let is_original = now.id() == entry.before.id();
        if !is_original && !now.fingerprint.is_version_of(&entry.before.fingerprint) {
            return Ok(Vec::new());
        }
        let mut by_name: BTreeMap<_, Vec<&XattrEvent>> = BTreeMap::new();
        for event in events {
            by_name.entry(&event.change.name).or_default().push(event);
        }

        let mut changes = Vec::new();
        for (name, events) in by_name {
            let since = self.target.checkpoint();
            let wanted = match (
                events.iter().find(|it| it.checkpoint >= since),
                events.last(),
            ) {
                (Some(first), _) => &first.change.before,
                // A file that is made from a copy in the journal has no attributes.
                (None, Some(last)) if !is_original => &last.change.after,
                _ => continue,
            };
            let value = self.with_access(at, |file| xattrs::get(file, name))?;
            let is_recorded = |event: &&XattrEvent| event.change.after == value;
            let is_hosts = !events.iter().any(is_recorded) && (is_original || value.is_some());
            if value != *wanted && (self.force || !is_hosts) {
                changes.push(XattrChange {
                    name: name.clone(),
                    before: value,
                    after: wanted.clone(),
                });
            }
        }
        Ok(changes)
    }

    /// Calls `call` with the entry at `at`. If its mode forbids that, changes the mode for a moment.
    fn with_access<T>(
        &self,
        at: &TreePath,
        call: impl Fn(&std::fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let root = self.reader.root(at.tree)?;
        let file = root.open(&at.path, OFlags::PATH)?;
        match call(&file) {
            Err(error) if is_errno(&error, Errno::ACCESS) => {
                let mode = file.metadata()?.mode();
                root.set_mode(&at.path, (mode & SAFE_MODE) | 0o600)?;
                let result = call(&file);
                root.set_mode(&at.path, mode)?;
                result
            }
            other => other,
        }
    }

    /// Call this once `plan` has been carried out.
    pub(super) fn restore(&self, plan: &Plan<'_>, recorder: &Arc<Recorder>) -> Result<()> {
        for (at, change) in self.changes() {
            let restored = self.change_xattr(at, &change, recorder);
            restored.context("restore", &self.reader.describe(at))?;
        }
        let restored = self.restore_owners(plan, recorder);
        restored.context("restore the owners in", self.reader.journal.path())?;
        recorder.finish();
        Ok(())
    }

    fn change_xattr(
        &self,
        at: &TreePath,
        change: &XattrChange,
        recorder: &Recorder,
    ) -> io::Result<()> {
        recorder.before_write(&InPlaceChange {
            names: std::slice::from_ref(at),
            before: self.reader.stat(at)?,
            overwritten: Overwritten::Xattr(change.clone()),
            file: None,
        })?;
        let value = change.after.as_deref();
        self.with_access(at, |file| xattrs::set(file, &change.name, value))
    }

    fn restore_owners(&self, plan: &Plan<'_>, recorder: &Arc<Recorder>) -> io::Result<()> {
        let manifest = &self.reader.journal.manifest;
        let stores = (0..).zip(&manifest.trees);
        for (id, store) in stores.filter(|(_, tree)| tree.layer == Layer::Local) {
            // The local files may have been reset.
            let Ok(root) = self.reader.root(id) else {
                continue;
            };
            let mut root = root.unobserved()?;
            recorder.observe_tree(&mut root, id)?;
            let mut owners = Owners::new(Some(root), Some(Arc::clone(recorder)));
            if owners.is_empty() {
                continue;
            }
            for (at, step) in &plan.steps {
                if let Wanted::File(entry, _) | Wanted::Dir(Some(entry)) = step.wanted
                    && manifest
                        .tree(at.tree)
                        .is_some_and(|it| it.shared == store.shared)
                    && let Some(now) = self.reader.stat(at).ok().filter(exists)
                {
                    let owner = owners.get(entry.before.id());
                    owners.set(now.id(), owner)?;
                }
            }
        }
        Ok(())
    }
}

fn exists(stat: &Stat) -> bool {
    stat.fingerprint.exists()
}

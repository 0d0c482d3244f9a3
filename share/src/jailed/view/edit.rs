//! Creating, changing and removing single entries, each in the layer that its name calls for.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind, Reason};
use rustix::io::Errno;

use super::ServedView;
use crate::common::disk::{Draft, PendingMark, Root, SAFE_MODE, fail, is, parent};
use crate::common::messages::{Change, Target};
use crate::common::view::{Entry, Layer};

impl ServedView {
    /// What the guest finds at a path that must exist.
    pub(crate) fn get(&self, path: &Path) -> io::Result<Entry> {
        Ok(self.find(path)?.ok_or(Errno::NOENT)?)
    }

    /// The layer for a new entry at `path`, with the directories on the way made there.
    pub(super) fn place(&self, path: &Path, kind: Kind) -> io::Result<Layer> {
        let layer = self.layer_for(path, kind)?;
        self.make_way(layer, parent(path))?;
        Ok(layer)
    }

    /// A shared directory that the guest removed lingers on the host while it has guarded files
    /// in it. A file that takes its name has to wait too.
    fn layer_for(&self, path: &Path, kind: Kind) -> io::Result<Layer> {
        let layer = Layer::for_writes(self.disposition(path, kind))?;
        if let (Layer::Host, Some(held)) = (layer, &self.held)
            && kind != Kind::Directory
            && self.host.has_dir(path)?
            && self.disposition(path, Kind::Directory) == Disposition::Share
            && held.is_marked(path)?
        {
            return Ok(Layer::Held);
        }
        Ok(layer)
    }

    /// Gives `layer` a directory that the guest already sees.
    pub(super) fn make_way(&self, layer: Layer, dir: &Path) -> io::Result<()> {
        let root = self.root(layer)?;
        let mut missing = Vec::new();
        for ancestor in dir.ancestors() {
            if root.has_dir(ancestor)? {
                break;
            }
            missing.push((ancestor, self.get(ancestor)?.meta));
        }
        for (path, meta) in missing.into_iter().rev() {
            match root.make_dir(path, (meta.mode() & SAFE_MODE) | 0o700) {
                Err(error) if is(&error, Errno::EXIST) => {}
                other => other?,
            }
        }
        Ok(())
    }

    /// Has `make` create a new entry in the right layer.
    pub(crate) fn create<T>(
        &self,
        path: &Path,
        kind: Kind,
        make: impl FnOnce(&Root) -> io::Result<T>,
    ) -> io::Result<T> {
        if self.find(path)?.is_some() {
            return fail(Errno::EXIST);
        }
        let layer = self.place(path, kind)?;
        if layer != Layer::Host {
            self.root(layer)?.prune(path)?;
        }
        make(self.root(layer)?)
    }

    pub(crate) fn make_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.create(path, Kind::Directory, |root| {
            match (
                root.make_dir(path, self.directory_mode(path, mode)),
                &self.held,
            ) {
                // The guest removed this shared directory, but guarded files kept it on the host.
                (Err(error), Some(held))
                    if is(&error, Errno::EXIST)
                        && root.has_dir(path)?
                        && held.is_marked(path)? =>
                {
                    held.unmark(path)
                }
                (made, _) => made,
            }
        })
    }

    /// Adds the name `to` to a file that is already in the layer that writes to it go to.
    pub(crate) fn link(&self, from: &Path, source: &Entry, to: &Path) -> io::Result<()> {
        let kind = crate::common::disk::kind_of(&source.meta);
        if self.layer_for(to, kind)? != source.layer || source.is_guarded_original() {
            return fail(Errno::XDEV);
        }
        self.create(to, kind, |root| root.link(from, to))
    }

    /// Prepares to keep the guest from seeing the host's side of `entry`, if it has one.
    pub(super) fn cover(&self, path: &Path, entry: &Entry) -> io::Result<Option<PendingMark<'_>>> {
        let meta = match &entry.merged {
            Some(meta) => meta,
            None if entry.layer == Layer::Host => &entry.meta,
            None => return Ok(None),
        };
        let mark = match entry.disposition {
            Disposition::Local => self.store(Layer::Local)?.mark_only(path),
            _ => {
                let is_config = entry.scope.guard() == Some(Reason::GitConfig);
                let store = self.store(Layer::Held)?;
                store.mark_host(&self.host, path, meta, is_config)
            }
        };
        mark.map(Some)
    }

    /// Gives the guest its own copy of a guarded host entry. Without `data` a file starts empty.
    pub(crate) fn copy_up(&self, path: &Path, entry: &Entry, data: bool) -> io::Result<()> {
        let layer = Layer::for_writes(entry.disposition)?;
        if entry.meta.is_dir() {
            return self.make_way(layer, path);
        }
        let store = self.store(layer)?;
        self.make_way(layer, parent(path))?;
        let mark = self.cover(path, entry)?;
        let draft = store.draft();
        draft.copy(&self.host, path, &entry.meta, data)?;
        // In this order a crash leaves a conflict. In the other it would leave a deletion.
        draft.publish(&store.tree, path)?;
        self.keep_times(layer, path, entry);
        mark.map_or(Ok(()), PendingMark::set)
    }

    /// Moves `names`, all of one shared file, to a copy, so that its other links stay as they are.
    pub(crate) fn unshare(&self, names: &[PathBuf], entry: &Entry, data: bool) -> io::Result<()> {
        let (first, others) = names.split_first().ok_or(Errno::STALE)?;
        let copy = Draft::new(&self.host, parent(first));
        copy.copy(&self.host, first, &entry.meta, data)?;
        for other in others {
            let link = Draft::new(&self.host, parent(other));
            self.host.link(copy.path(), link.path())?;
            link.publish(&self.host, other)?;
        }
        copy.publish(&self.host, first)?;
        self.keep_times(Layer::Host, first, entry);
        Ok(())
    }

    /// Gives a copy the times of its original. A copy with later times is still good.
    pub(super) fn keep_times(&self, layer: Layer, copy: &Path, original: &Entry) {
        let meta = &original.meta;
        let times = [
            (meta.atime(), meta.atime_nsec()),
            (meta.mtime(), meta.mtime_nsec()),
        ];
        if let Ok(Some(made)) = self.root(layer).and_then(|root| root.stat(copy)) {
            let target = Target::new(self.index, layer, copy, made.ino());
            let _ = self.broker.change(target, Change::Times(times));
        }
    }

    /// Removes a file, or a directory that looks empty to the guest.
    pub(crate) fn remove(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        let layer = Layer::for_writes(entry.disposition)?;
        if entry.meta.is_dir() {
            return self.remove_dir(path, entry, layer);
        }
        if layer == Layer::Host || self.may_remove_at_once(path, entry) {
            self.own_configs.remove(path);
            return self.host.remove(path, false);
        }
        match self.cover(path, entry)? {
            Some(mark) => mark.set(),
            None => self.root(layer)?.remove(path, false),
        }
    }

    fn remove_dir(&self, path: &Path, entry: &Entry, layer: Layer) -> io::Result<()> {
        if !self.is_empty(path, entry)? {
            return fail(Errno::NOTEMPTY);
        }
        let removed = layer == Layer::Host
            && match self.host.remove(path, true) {
                // What is left in it is hidden, or its removal is held.
                Err(error) if is(&error, Errno::NOTEMPTY) && self.held.is_some() => false,
                other => other.map(|()| true)?,
            };
        if !removed && let Some(mark) = self.cover(path, entry)? {
            mark.set()?;
            if layer == Layer::Local {
                self.store(layer)?.unmark_entries(path)?;
            }
        }
        self.stores()
            .try_for_each(|(_, store)| store.tree.prune(path))
    }
}

//! Creates, copies up and removes single entries, each in the layer that its disposition selects.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind, Reason};
use rustix::io::Errno;
use tracing::debug;

use super::ServedView;
use crate::common::disk::{Draft, PendingMark, Root, SAFE_MODE, fail, is, parent};
use crate::common::messages::{Change, Target};
use crate::common::view::{Entry, Layer};

impl ServedView {
    /// Returns the entry that the guest sees at `path`. Fails with `ENOENT` if there is none.
    pub(crate) fn get(&self, path: &Path) -> io::Result<Entry> {
        Ok(self.find(path)?.ok_or(Errno::NOENT)?)
    }

    /// Returns the layer for a new entry at `path`, after creating the parent directories in that
    /// layer.
    pub(super) fn prepare_layer(&self, path: &Path, kind: Kind) -> io::Result<Layer> {
        let layer = self.layer_for(path, kind)?;
        self.make_way(layer, parent(path))?;
        Ok(layer)
    }

    /// Returns the layer for a new entry at `path`. Fails if the rules forbid writing there.
    ///
    /// A shared directory that the guest removed stays on the host while it contains guarded files.
    /// A file that takes its name cannot be created on the host, so that file is held.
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

    /// Creates `dir` and its parents in `layer`, where they are missing. The guest must already see
    /// `dir`.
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

    /// Creates a new entry by calling `make` with the root of the right layer. Fails with `EEXIST`
    /// if the guest already sees an entry at `path`.
    pub(crate) fn create<T>(
        &self,
        path: &Path,
        kind: Kind,
        make: impl FnOnce(&Root) -> io::Result<T>,
    ) -> io::Result<T> {
        if self.find(path)?.is_some() {
            return fail(Errno::EXIST);
        }
        let layer = self.prepare_layer(path, kind)?;
        if layer != Layer::Host {
            self.root(layer)?.prune(path)?;
        }
        make(self.root(layer)?)
    }

    /// Creates a directory, or restores one that the guest removed but the host still has.
    pub(crate) fn make_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.create(path, Kind::Directory, |root| {
            let created = root.make_dir(path, self.directory_mode(path, mode));
            match (created, &self.held) {
                // The guest removed this shared directory, but guarded files kept it on the host.
                (Err(error), Some(held))
                    if is(&error, Errno::EXIST)
                        && root.has_dir(path)?
                        && held.is_marked(path)? =>
                {
                    held.unmark(path)
                }
                (created, _) => created,
            }
        })
    }

    /// Creates `to` as a hard link to `from`. Fails with `EXDEV` unless `source` is already in the
    /// layer that takes the writes of both names.
    pub(crate) fn link(&self, from: &Path, source: &Entry, to: &Path) -> io::Result<()> {
        let kind = crate::common::disk::kind_of(&source.meta);
        if self.layer_for(to, kind)? != source.layer || source.is_guarded_original() {
            return fail(Errno::XDEV);
        }
        self.create(to, kind, |root| root.link(from, to))
    }

    /// Prepares a whiteout for the host's entry at `path`. Returns `None` if no host entry is part
    /// of `entry`.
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

    /// Copies a guarded host entry into its store, so that the guest can change the copy. If
    /// `copy_content` is false, the copy of a file is empty.
    pub(crate) fn copy_up(&self, path: &Path, entry: &Entry, copy_content: bool) -> io::Result<()> {
        let layer = Layer::for_writes(entry.disposition)?;
        if entry.meta.is_dir() {
            return self.make_way(layer, path);
        }
        let store = self.store(layer)?;
        self.make_way(layer, parent(path))?;
        let mark = self.cover(path, entry)?;
        let draft = store.draft();
        draft.copy(&self.host, path, &entry.meta, copy_content)?;
        // The copy goes first, so that a crash here leaves a conflict. With the whiteout first, a
        // crash would leave a deletion.
        draft.publish(&store.tree, path)?;
        self.keep_times(layer, path, entry);
        mark.map_or(Ok(()), PendingMark::set)
    }

    /// Replaces a shared file with a copy under each of `names`, so that writes do not reach the
    /// file's other hard links.
    pub(crate) fn unshare(
        &self,
        names: &[PathBuf],
        entry: &Entry,
        copy_content: bool,
    ) -> io::Result<()> {
        let (first, others) = names.split_first().ok_or(Errno::STALE)?;
        let copy = Draft::new(&self.host, parent(first));
        copy.copy(&self.host, first, &entry.meta, copy_content)?;
        for other in others {
            let link = Draft::new(&self.host, parent(other));
            self.host.link(copy.path(), link.path())?;
            link.publish(&self.host, other)?;
        }
        copy.publish(&self.host, first)?;
        self.keep_times(Layer::Host, first, entry);
        Ok(())
    }

    /// Gives `copy` the times of `original`. A failure is only logged, because a copy with later
    /// times is still usable.
    pub(super) fn keep_times(&self, layer: Layer, copy: &Path, original: &Entry) {
        let meta = &original.meta;
        let times = [
            (meta.atime(), meta.atime_nsec()),
            (meta.mtime(), meta.mtime_nsec()),
        ];
        let set_times = || {
            let ino = self.root(layer)?.stat(copy)?.ok_or(Errno::NOENT)?.ino();
            let target = Target::new(self.index, layer, copy, ino);
            self.broker.change(target, Change::Times(times))
        };
        if let Err(error) = set_times() {
            debug!(%error, path = ?copy, "cannot give a copy the times of its original");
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

    /// Removes a directory from every layer. If the host's directory has to stay, hides it with a
    /// whiteout.
    fn remove_dir(&self, path: &Path, entry: &Entry, layer: Layer) -> io::Result<()> {
        if !self.is_empty(path, entry)? {
            return fail(Errno::NOTEMPTY);
        }

        let mut removed = false;
        if layer == Layer::Host {
            match self.host.remove(path, true) {
                Ok(()) => removed = true,
                // The remaining entries are hidden, or their removal is held.
                Err(error) if is(&error, Errno::NOTEMPTY) && self.held.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        if !removed && let Some(mark) = self.cover(path, entry)? {
            mark.set()?;
            if layer == Layer::Local {
                self.store(layer)?.unmark_entries(path)?;
            }
        }

        for (_, store) in self.stores() {
            store.tree.prune(path)?;
        }
        Ok(())
    }
}

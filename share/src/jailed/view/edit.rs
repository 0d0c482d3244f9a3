//! Creates, copies up and removes single entries, each in the layer that its disposition selects.
//!
//! A path's *disposition* is what the rules say about it, and a *layer* is the host's files, the
//! held store or the local store. A *guarded* file is one that the guest's writes must not reach.
//! To *copy it up* is to copy it into a store, where a *whiteout* then hides the host's file.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind};
use rustix::io::Errno;
use tracing::debug;

use super::ServedView;
use super::other_checkouts::Change;
use crate::common::disk::{
    MAX_TEXT_BYTES, PendingWhiteout, RootDir, SAFE_MODE, TempFile, copy_data, fail, is_errno,
    kind_of, parent,
};
use crate::common::view::{Entry, Layer};
use crate::common::xattrs::XattrCall;

impl ServedView {
    /// Returns the entry that the guest sees at `path`. Fails with `ENOENT` if there is none.
    pub(crate) fn get(&self, path: &Path) -> io::Result<Entry> {
        Ok(self.find(path)?.ok_or(Errno::NOENT)?)
    }

    /// Returns the layer for a new entry at `path`, after creating the parent directories in that
    /// layer.
    pub(super) fn prepare_layer(&self, path: &Path, kind: Kind) -> io::Result<Layer> {
        let layer = self.layer_for(path, kind)?;
        self.create_dirs_in_layer(layer, parent(path))?;
        Ok(layer)
    }

    /// Returns the layer for a new entry at `path`. Fails if the rules forbid writing there.
    ///
    /// A shared directory that the guest removed stays on the host while it contains guarded files.
    /// A file that takes its name cannot be created on the host, so that file is held.
    fn layer_for(&self, path: &Path, kind: Kind) -> io::Result<Layer> {
        let layer = Layer::for_writes(self.disposition(path, kind))?;
        if layer == Layer::Host
            && let Some(held) = &self.held
            && kind != Kind::Directory
            && self.host.has_dir(path)?
            && self.disposition(path, Kind::Directory) == Disposition::Share
            && held.has_whiteout(path)?
        {
            return Ok(Layer::Held);
        }
        Ok(layer)
    }

    /// Creates `dir` and its parents in `layer`, where they are missing. The guest must already see
    /// `dir`.
    pub(super) fn create_dirs_in_layer(&self, layer: Layer, dir: &Path) -> io::Result<()> {
        let root = self.root(layer)?;
        let mut missing = Vec::new();
        for ancestor in dir.ancestors() {
            if root.has_dir(ancestor)? {
                break;
            }
            missing.push((ancestor, self.get(ancestor)?));
        }
        for (path, entry) in missing.into_iter().rev() {
            let meta = &entry.meta;
            // A store has other directories only as the way to its files.
            let is_copy = Layer::for_writes(entry.disposition).ok() == Some(layer);
            let access = if is_copy { 0 } else { 0o700 };
            match root.make_dir(path, (meta.mode() & SAFE_MODE) | access) {
                Err(error) if is_errno(&error, Errno::EXIST) => {}
                other => other?,
            }
            self.copy_owner(layer, path, meta)?;
            if is_copy {
                self.copy_xattrs(layer, path, path, &entry);
            }
        }
        Ok(())
    }

    /// Creates a new entry by calling `make` with the root of the layer that takes the writes at
    /// `path`. First creates the parents in that layer, and removes empty directories that a store
    /// has left at `path`. Fails if the rules forbid the write, or with `EEXIST` if the guest
    /// already sees an entry there.
    pub(crate) fn create<T>(
        &self,
        path: &Path,
        kind: Kind,
        make: impl FnOnce(&RootDir) -> io::Result<T>,
    ) -> io::Result<T> {
        if self.find(path)?.is_some() {
            return fail(Errno::EXIST);
        }
        self.check_other_checkouts(path, Change::Write)?;
        let layer = self.prepare_layer(path, kind)?;
        self.take_space(layer, path, 0)?;
        if layer != Layer::Host {
            self.root(layer)?.remove_empty_dirs(path)?;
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
                    if is_errno(&error, Errno::EXIST)
                        && root.has_dir(path)?
                        && held.has_whiteout(path)? =>
                {
                    held.remove_whiteout(path)
                }
                (created, _) => created,
            }
        })
    }

    /// Creates `to` as a hard link to `from`. Fails with `EXDEV` unless `source` is already in the
    /// layer that takes the writes of both names.
    pub(crate) fn link(&self, from: &Path, source: &Entry, to: &Path) -> io::Result<()> {
        let kind = kind_of(&source.meta);
        if self.layer_for(to, kind)? != source.layer || source.is_guarded_original() {
            return fail(Errno::XDEV);
        }
        self.check_other_checkouts(from, Change::Write)?;
        if self.may_get_secrets(from, source.layer) || self.may_get_secrets(to, source.layer) {
            return fail(Errno::XDEV);
        }
        self.create(to, kind, |root| root.link(from, to))
    }

    /// Creates a file without a name, for the directory `entry` at `dir`. Also returns its layer.
    pub(crate) fn create_unnamed(
        &self,
        dir: &Path,
        entry: &Entry,
        mode: u32,
    ) -> io::Result<(Layer, File)> {
        let layer = Layer::for_writes(entry.disposition)?;
        let dir = if layer == Layer::Host {
            dir
        } else {
            Path::new("")
        };
        let root = self.root(layer)?;
        self.reserve.take_new_file(root.open_subdir(dir)?, 0)?;
        Ok((layer, root.create_unnamed(dir, mode)?))
    }

    /// Gives the unnamed `file` in `file_layer` the name `to`. A name in another layer gets a copy.
    pub(crate) fn link_unnamed(&self, file: &File, file_layer: Layer, to: &Path) -> io::Result<()> {
        let layer = self.layer_for(to, Kind::File)?;
        self.create(to, Kind::File, |root| {
            if layer == file_layer {
                return root.link_unnamed(file, to);
            }
            let meta = file.metadata()?;
            self.take_space_for_copy(layer, to, &meta, true)?;
            let temp_file = self.temp_file_for(layer, to)?;
            copy_data(file, &temp_file.write(&[], meta.mode())?)?;
            temp_file.persist(root, to)?;
            self.copy_owner_and_times(layer, to, &meta);
            let call = XattrCall::CopyTo(self.target(layer, to)?);
            if let Err(error) = self.broker.xattr_of_open(file, call) {
                debug!(%error, path = ?to, "cannot give a copy the attributes of its original");
            }
            Ok(())
        })
    }

    /// Returns a temporary name from which a file can be renamed to `path` in `layer`.
    pub(super) fn temp_file_for(&self, layer: Layer, path: &Path) -> io::Result<TempFile<'_>> {
        Ok(match layer {
            Layer::Host => TempFile::new(&self.host, parent(path)),
            _ => self.store(layer)?.temp_file(),
        })
    }

    /// Prepares a whiteout for the host's entry at `path`, which the guest is replacing or
    /// removing. Returns `None` if `entry` exists only in a store, so that there is nothing to hide.
    pub(super) fn prepare_whiteout_for(
        &self,
        path: &Path,
        entry: &Entry,
    ) -> io::Result<Option<PendingWhiteout<'_>>> {
        if entry.layer == Layer::Host
            && let Some(whiteout) = self.prepare_stale_whiteout(path, entry)?
        {
            return Ok(Some(whiteout));
        }
        self.prepare_current_whiteout(path, entry)
    }

    /// Like [`prepare_whiteout_for`](Self::prepare_whiteout_for), but always records the version
    /// that the host has now.
    fn prepare_current_whiteout(
        &self,
        path: &Path,
        entry: &Entry,
    ) -> io::Result<Option<PendingWhiteout<'_>>> {
        let meta = match &entry.merged {
            Some(meta) => meta,
            None if entry.layer == Layer::Host => &entry.meta,
            None => return Ok(None),
        };
        let whiteout = match entry.disposition {
            Disposition::Local => self.store(Layer::Local)?.prepare_empty_whiteout(path),
            _ => {
                let keep_text = entry.disposition == Disposition::Hold
                    && (!entry.scope.in_git_dir() || entry.scope.guard().is_some());
                self.take_space(Layer::Held, Path::new(""), meta.len().min(MAX_TEXT_BYTES))?;
                if entry.host_mask().is_some() {
                    return self.prepare_masked_whiteout(path, entry).map(Some);
                }
                let store = self.store(Layer::Held)?;
                store.prepare_host_whiteout(&self.host, path, meta, keep_text)
            }
        };
        whiteout.map(Some)
    }

    /// Like [`copy_up_entry`](Self::copy_up_entry), but copies an SQLite database's files together.
    pub(crate) fn copy_up(&self, path: &Path, entry: &Entry, copy_content: bool) -> io::Result<()> {
        if entry.meta.is_file() && self.copy_up_database(path, entry, copy_content)? {
            return Ok(());
        }
        self.copy_up_entry(path, entry, copy_content)
    }

    /// Copies a guarded host entry into its store, so that the guest can change the copy. A
    /// directory is copied without its entries. If `copy_content` is false, the copy of a file is
    /// empty.
    pub(super) fn copy_up_entry(
        &self,
        path: &Path,
        entry: &Entry,
        copy_content: bool,
    ) -> io::Result<()> {
        let layer = Layer::for_writes(entry.disposition)?;
        if entry.meta.is_dir() {
            return self.create_dirs_in_layer(layer, path);
        }

        let store = self.store(layer)?;
        self.create_dirs_in_layer(layer, parent(path))?;
        self.take_space_for_copy(layer, path, &entry.meta, copy_content)?;
        let whiteout = if copy_content {
            self.prepare_current_whiteout(path, entry)?
        } else {
            self.prepare_whiteout_for(path, entry)?
        };
        let temp_file = store.temp_file();
        self.copy_as_seen(&temp_file, path, entry, copy_content)?;
        // The copy goes first, so that a crash here leaves a conflict. With the whiteout first, a
        // crash would leave a deletion.
        temp_file.persist(&store.tree, path)?;
        self.copy_xattrs(layer, path, path, entry);
        self.copy_owner_and_times(layer, path, &entry.meta);
        whiteout.map_or(Ok(()), PendingWhiteout::commit)
    }

    /// Replaces a shared file with a copy under each of `names`, so that writes do not reach the
    /// file's other hard links. If `copy_content` is false, the copy is empty.
    pub(crate) fn break_hard_links(
        &self,
        names: &[PathBuf],
        entry: &Entry,
        copy_content: bool,
    ) -> io::Result<()> {
        let (first, others) = names.split_first().ok_or(Errno::STALE)?;
        self.take_space_for_copy(Layer::Host, first, &entry.meta, copy_content)?;
        let copy = TempFile::new(&self.host, parent(first));
        copy.copy(&self.host, first, &entry.meta, copy_content)?;
        self.copy_xattrs(Layer::Host, copy.path(), first, entry);
        for other in others {
            let link = TempFile::new(&self.host, parent(other));
            self.host.link(copy.path(), link.path())?;
            link.persist(&self.host, other)?;
        }
        copy.persist(&self.host, first)?;
        self.copy_owner_and_times(Layer::Host, first, &entry.meta);
        Ok(())
    }

    /// Removes a file, or a directory that looks empty to the guest. A guarded host file stays on
    /// the host, hidden by a whiteout, unless it is a git file whose removal needs no review.
    pub(crate) fn remove(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        let layer = Layer::for_writes(entry.disposition)?;
        self.check_other_checkouts(path, Change::Remove)?;
        if entry.meta.is_dir() {
            self.remove_dir(path, entry, layer)?;
            self.forget_environments(path);
            return Ok(());
        }
        if layer == Layer::Host
            || self.may_remove_without_review(path, entry)
            || self.is_masked_by_name_only(path, entry)
        {
            self.guest_configs.remove(path);
            return self.host.remove(path, false);
        }
        self.note_replacement(path, entry)?;
        match self.prepare_whiteout_for(path, entry)? {
            Some(whiteout) => whiteout.commit(),
            None => self.root(layer)?.remove(path, false),
        }
    }

    /// Removes a directory from every layer. If the host's directory has to stay, hides it with a
    /// whiteout. Fails with `ENOTEMPTY` if the guest still sees an entry in the directory.
    fn remove_dir(&self, path: &Path, entry: &Entry, layer: Layer) -> io::Result<()> {
        if !self.is_empty(path, entry)? {
            return fail(Errno::NOTEMPTY);
        }

        let mut removed = false;
        if layer == Layer::Host {
            self.remove_host_caches(path)?;
            match self.host.remove(path, true) {
                Ok(()) => removed = true,
                // The remaining entries are hidden, or their removal is held.
                Err(error) if is_errno(&error, Errno::NOTEMPTY) && self.held.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        if !removed && let Some(whiteout) = self.prepare_whiteout_for(path, entry)? {
            whiteout.commit()?;
            if layer == Layer::Local {
                self.store(layer)?.remove_whiteouts_in(path)?;
            }
        }

        for (_, store) in self.stores() {
            store.tree.remove_empty_dirs(path)?;
        }
        Ok(())
    }
}

//! The FUSE requests that look up, create, rename and remove names.
//!
//! A *node* is a file that the guest has looked up, and a *share* is a directory or file that the
//! guest mounts. A *guarded* file is one that the guest's writes must not reach, so it is first
//! *copied up* from the host into a store, which is another *layer*.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_policy::paths::{Disposition, Kind};
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;
use tracing::debug;

use super::args::FileName;
use super::caching::{SHORT_TIMEOUT_SECONDS, name_timeout};
use super::files::{WRITE_HANDLE, has_flag};
use super::nodes::{Backing, Name, NodeId, share_top_id};
use super::state::{Location, State};
use super::wire::{CreateIn, EntryOut, OpenOut, ROOT};
use crate::common::disk::{SAFE_MODE, fail, is_errno};
use crate::common::view::Entry;

/// The limit on a file's hard links, because each write to a file checks all of its names.
const MAX_LINKS: u64 = 4096;

impl State {
    /// Returns the location of `name` in the directory `dir`, or `None` if the guest sees nothing
    /// there.
    pub(super) fn find(&self, dir: &Location, name: &FileName) -> io::Result<Option<Location>> {
        let path = dir.child(name)?;
        let view = self.view(dir.view)?;
        let entry = view.find_in(dir.entry.scope, &path)?;
        let entry = entry.filter(|entry| !view.is_unparsable(&path, entry));
        Ok(entry.map(|entry| dir.with_path(path, entry)))
    }

    /// Handles `LOOKUP` for the guest thread `pid`: returns the node for `name`, and adds one to
    /// its lookup count. A name that is missing from a share gets node 0 instead of an error.
    pub(super) fn lookup(
        &mut self,
        parent: NodeId,
        name: FileName,
        pid: u32,
    ) -> io::Result<EntryOut> {
        if parent == ROOT {
            return self.lookup_share(&name);
        }
        let dir = self.locate_dir(parent)?;
        let is_watched = self.ensure_watched(parent, &dir)?;
        let Some(location) = self.find(&dir, &name)? else {
            self.end_retry(pid);
            self.view_mut(dir.view)?
                .check_local_removal(dir.entry.scope, &dir.child(&name)?);
            // Node 0 lets the guest cache that the name is missing. That saves most of the round
            // trips of an interpreter that searches for its modules.
            return Ok(EntryOut {
                entry_valid: name_timeout(&name, SHORT_TIMEOUT_SECONDS),
                ..Default::default()
            });
        };

        let id = self.node_for_lookup((parent, name), &location)?;
        self.nodes.get_mut(id)?.is_parent_watched = is_watched;
        // Open the file now, so that the retried open succeeds even if the host replaces the file
        // again. If this fails, the open reports the error.
        if self.is_retrying(pid)
            && !self.descriptors.has(id)
            && let Ok(file) = self.file_at(id, Some(&location), false)
        {
            self.descriptors.insert(id, file, false);
        }
        self.entry_out(id, Some(&location))
    }

    /// Looks up a name in the root directory, which lists the shares. Also asks the supervisor to
    /// watch the share for the host's edits.
    pub(super) fn lookup_share(&mut self, name: &FileName) -> io::Result<EntryOut> {
        let mut shares = self.shares.iter();
        let index = shares.position(|share| Path::new(&share.name) == name.as_ref());
        let id = share_top_id(index.ok_or(Errno::NOENT)?);
        let location = self.locate_if_named(id)?;
        if let Some(location) = &location {
            self.broker.watch(location.view, &location.path);
        }
        self.entry_out(id, location.as_ref())
    }

    pub(super) fn read_link(&mut self, id: NodeId) -> io::Result<PathBuf> {
        let location = self.locate(id)?;
        self.view_mut(location.view)?
            .mask_link_target(&location.path, &location.entry)?;
        self.view_mut(location.view)?
            .check_local_copy(&location.path, &location.entry);
        let root = self.view(location.view)?.root(location.entry.layer)?;
        root.read_link(&location.path)
    }

    /// Returns the location of a directory whose entries are about to change, after bringing the
    /// rules up to date. Fails if its share is read-only or the node table is full.
    pub(super) fn locate_dir_for_change(&mut self, id: NodeId) -> io::Result<Location> {
        self.prepare_for_change(id)?;
        self.nodes.check_room()?;
        self.locate_dir(id)
    }

    /// Creates the node for an entry that the guest has just created, reports the change to the
    /// supervisor, and returns the reply for the entry. `mode` is what the guest asked for, or
    /// `None` for a hard link.
    fn register_created(
        &mut self,
        dir: &Location,
        name: Name,
        mode: Option<u32>,
    ) -> io::Result<EntryOut> {
        self.view_mut(dir.view)?
            .adopt_environment(&dir.child(&name.1)?)?;
        let location = self.find(dir, &name.1)?.ok_or(Errno::NOENT)?;
        self.reporter.record(&location);
        if let Some(mode) = mode {
            self.own_new_file(dir, &location.entry.meta, mode)?;
        }
        let view = self.view_mut(dir.view)?;
        view.note_created(&location.entry);
        view.guest_worktrees
            .note_created(&location.path, &location.entry);
        self.nodes.remove_name(&name);
        let id = self.node_for_lookup(name, &location)?;
        self.entry_out(id, Some(&location))
    }

    /// Handles `CREATE`, which creates a file and opens it. Without `O_EXCL`, opens an existing
    /// file instead.
    pub(super) fn create(
        &mut self,
        parent: NodeId,
        request: &CreateIn,
        name: FileName,
        pid: u32,
    ) -> io::Result<(EntryOut, OpenOut)> {
        let dir = self.locate_dir_for_change(parent)?;
        let path = dir.child(&name)?;
        let mode = request.mode & SAFE_MODE;
        let view = self.view(dir.view)?;
        let file = match view.create(&path, Kind::File, |root| root.create(&path, mode)) {
            Err(error)
                if is_errno(&error, Errno::EXIST) && !has_flag(request.flags, OFlags::EXCL) =>
            {
                return self.open_existing(&dir, (parent, name), request.flags, pid);
            }
            other => other?,
        };

        let entry = self.register_created(&dir, (parent, name), Some(request.mode))?;
        let node = self.nodes.get_mut(entry.node)?;
        if node.backing != Backing::new(node.backing.layer, &file.metadata()?) {
            // The host has already replaced the new file.
            self.forget(entry.node, 1);
            return self.ask_to_retry(pid);
        }
        node.opens += 1;
        node.writers += 1;
        self.descriptors.insert(entry.node, Arc::new(file), true);
        let opened = OpenOut {
            handle: WRITE_HANDLE,
            ..Default::default()
        };
        Ok((entry, opened))
    }

    /// Opens the existing file for a `CREATE` without `O_EXCL`. This happens when the guest has
    /// cached the name as missing, but the host has created the file since.
    fn open_existing(
        &mut self,
        dir: &Location,
        name: Name,
        flags: u32,
        pid: u32,
    ) -> io::Result<(EntryOut, OpenOut)> {
        let location = self.find(dir, &name.1)?.ok_or(Errno::ACCESS)?;
        if !location.entry.meta.is_file() {
            return self.ask_to_retry(pid);
        }
        let id = self.node_for_lookup(name, &location)?;
        let opened = self.open_at(id, Some(location), flags).and_then(|opened| {
            let location = self.locate_if_named(id)?;
            Ok((self.entry_out(id, location.as_ref())?, opened))
        });
        opened.inspect_err(|_| self.forget(id, 1))
    }

    pub(super) fn make_dir(
        &mut self,
        parent: NodeId,
        name: FileName,
        mode: u32,
    ) -> io::Result<EntryOut> {
        let dir = self.locate_dir_for_change(parent)?;
        let view = self.view(dir.view)?;
        view.make_dir(&dir.child(&name)?, mode & SAFE_MODE)?;
        self.register_created(&dir, (parent, name), Some(mode))
    }

    /// Handles `MKNOD`, which creates an empty file, a FIFO or a socket.
    pub(super) fn make_node(
        &mut self,
        parent: NodeId,
        name: FileName,
        mode: u32,
    ) -> io::Result<EntryOut> {
        let dir = self.locate_dir_for_change(parent)?;
        let path = dir.child(&name)?;
        let view = self.view(dir.view)?;
        view.create(&path, Kind::File, |root| root.make_node(&path, mode))?;
        self.register_created(&dir, (parent, name), Some(mode))
    }

    pub(super) fn make_symlink(
        &mut self,
        parent: NodeId,
        name: FileName,
        to: &Path,
    ) -> io::Result<EntryOut> {
        let dir = self.locate_dir_for_change(parent)?;
        let path = dir.child(&name)?;
        let view = self.view(dir.view)?;
        view.create(&path, Kind::Symlink, |root| root.make_symlink(&path, to))?;
        self.register_created(&dir, (parent, name), Some(0))
    }

    /// Creates `name` in `parent` as a hard link to the node `id`. A guarded file is copied up
    /// first. Fails with `EXDEV` if the two names would be in different shares or layers.
    pub(super) fn link(
        &mut self,
        id: NodeId,
        parent: NodeId,
        name: FileName,
    ) -> io::Result<EntryOut> {
        let dir = self.locate_dir_for_change(parent)?;
        self.prepare_for_change(id)?;
        let node = self.nodes.get(id)?;
        if node.share != dir.share {
            return fail(Errno::XDEV);
        }
        if node.is_unnamed {
            return self.link_unnamed(id, parent, &dir, name);
        }
        let mut source = self.locate(id)?;
        let path = dir.child(&name)?;
        let kind = crate::common::disk::kind_of(&source.entry.meta);
        if kind == Kind::Directory {
            return fail(Errno::PERM);
        }
        if source.entry.meta.nlink() >= MAX_LINKS {
            return fail(Errno::MLINK);
        }
        let view = self.view(dir.view)?;
        if source.entry.is_guarded_original()
            && view.disposition(&path, kind) == source.entry.disposition
        {
            source = self.make_writable(id, true)?.ok_or(Errno::STALE)?;
        }
        self.view(dir.view)?
            .link(&source.path, &source.entry, &path)?;
        self.nodes.index_by_backing(id);
        self.register_created(&dir, (parent, name), None)
    }

    /// Returns the node that has `name`. If the node has no other name, opens its file, so that the
    /// guest can use the file after the removal.
    fn before_unlinking(&mut self, name: &Name) -> io::Result<Option<NodeId>> {
        let id = self.nodes.find_by_name(name);
        if let Some(id) = id
            && self.nodes.get(id)?.names.len() == 1
        {
            self.open_before_unlink(id)?;
        }
        Ok(id)
    }

    /// Keeps the descriptor of an open node that has lost its last name from being evicted. Closes
    /// the descriptor of a node that still has a name and is not open.
    pub(super) fn after_unlinking(&mut self, id: Option<NodeId>) {
        let Some(id) = id else {
            return;
        };
        // A forgotten node has no descriptor.
        let Ok(node) = self.nodes.get(id) else {
            return;
        };
        if node.names.is_empty() && node.opens > 0 {
            self.descriptors.pin(id);
        } else if !node.names.is_empty() && node.opens == 0 {
            self.descriptors.close(id);
        }
    }

    /// Handles `RMDIR` if `is_dir` is true, and otherwise `UNLINK`.
    pub(super) fn remove(
        &mut self,
        parent: NodeId,
        name: FileName,
        is_dir: bool,
    ) -> io::Result<()> {
        let dir = self.locate_dir_for_change(parent)?;
        let location = self.find(&dir, &name)?.ok_or(Errno::NOENT)?;
        match (is_dir, location.entry.meta.is_dir()) {
            (true, false) => return fail(Errno::NOTDIR),
            (false, true) => return fail(Errno::ISDIR),
            _ => {}
        }

        self.record_deletion(&location)?;
        let name = (parent, name);
        let id = self.before_unlinking(&name)?;
        self.reporter.record(&location);
        let removed = self
            .view_mut(dir.view)?
            .remove(&location.path, &location.entry);
        if removed.is_ok() {
            self.nodes.remove_name(&name);
        }
        self.after_unlinking(id);
        removed
    }

    /// Handles `RENAME` and `RENAME2`. Fails with `EXDEV` between shares.
    pub(super) fn rename(&mut self, from: Name, to: Name, flags: u32) -> io::Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        let supported = [
            RenameFlags::empty(),
            RenameFlags::NOREPLACE,
            RenameFlags::EXCHANGE,
        ];
        if !supported.contains(&flags) {
            return fail(Errno::INVAL);
        }

        let from_dir = self.locate_dir_for_change(from.0)?;
        let to_dir = self.locate_dir_for_change(to.0)?;
        if from_dir.share != to_dir.share {
            return fail(Errno::XDEV);
        }
        let source = self.find(&from_dir, &from.1)?.ok_or(Errno::NOENT)?;
        let to_path = to_dir.child(&to.1)?;
        let target = self.find(&to_dir, &to.1)?;
        if from == to {
            return Ok(());
        }

        // If the host has replaced the file, the old node must not get the new name.
        let moved = self
            .nodes
            .find_by_name(&from)
            .filter(|&id| self.locate(id).is_ok());
        let displaced = self.before_unlinking(&to)?;
        for location in [&source].into_iter().chain(&target) {
            self.reporter.record(location);
        }

        let renamed = self
            .view_mut(source.view)?
            .rename(&source.path, &to_path, flags);
        if renamed.is_ok() {
            self.nodes.remove_name(&from);
            self.nodes.remove_name(&to);
            if flags == RenameFlags::EXCHANGE {
                self.register_renamed(displaced, &from_dir, from)?;
            }
            self.register_renamed(moved, &to_dir, to)?;
        } else if renamed.as_ref().is_err_and(may_have_copied) {
            // What was moved and moved back may be a copy now.
            for (id, dir, name) in [(moved, &from_dir, from), (displaced, &to_dir, to)] {
                if let Err(error) = self.register_returned(id, dir, name) {
                    debug!(%error, "cannot find the files of a rename that failed");
                }
            }
        }
        self.after_unlinking(displaced);
        renamed
    }

    /// Records that a rename has put a file at `name` in `dir`, and gives that name to the node
    /// `id`. Also reports the change, points the node at the copy if the rename made one, and
    /// applies the harmless part of a renamed git config or pointer file.
    fn register_renamed(
        &mut self,
        id: Option<NodeId>,
        dir: &Location,
        name: Name,
    ) -> io::Result<()> {
        let Some(location) = self.find(dir, &name.1)? else {
            return Ok(());
        };
        self.reporter.record(&location);
        let has_type = |id: &NodeId| {
            self.nodes
                .get(*id)
                .is_ok_and(|it| it.has_file_type(&location.entry))
        };
        let Some(id) = id.filter(has_type) else {
            return Ok(());
        };
        if location.entry.meta.is_dir() && location.entry.disposition != Disposition::Local {
            self.broker.watch(location.view, &location.path);
        }
        let is_remade = !self.nodes.get(id)?.is_backed_by(&location.entry);
        if is_remade {
            self.rebind_to_moved(id, &location.entry)?;
        }
        self.nodes.add_name(id, name);
        if is_remade {
            self.register_entries(id, &location)?;
        }
        self.finish_writing(id);
        Ok(())
    }

    /// Like [`register_renamed`](Self::register_renamed), for a node that is back at its own name.
    fn register_returned(
        &mut self,
        id: Option<NodeId>,
        dir: &Location,
        name: Name,
    ) -> io::Result<()> {
        match (id, self.find(dir, &name.1)?) {
            (Some(id), Some(location)) if self.nodes.get(id)?.is_backed_by(&location.entry) => {
                self.register_entries(id, &location)
            }
            _ => self.register_renamed(id, dir, name),
        }
    }

    /// If the node `id` is a directory whose entries were moved one at a time, points their nodes at
    /// what they are now. So open files and working directories go along.
    fn register_entries(&mut self, id: NodeId, dir: &Location) -> io::Result<()> {
        if !dir.entry.meta.is_dir() {
            return Ok(());
        }
        for name in self.view(dir.view)?.names(&dir.path, &dir.entry)? {
            let name = (id, FileName::new(&name)?);
            self.register_renamed(self.nodes.find_by_name(&name), dir, name)?;
        }
        Ok(())
    }

    /// Points a node at `copy`, which has taken its file's place. The file's other hard links still
    /// lead to the original.
    pub(super) fn rebind_to_moved(&mut self, id: NodeId, copy: &Entry) -> io::Result<()> {
        for other in self.nodes.get(id)?.names.clone() {
            self.nodes.remove_name(&other);
        }
        self.rebind(id, copy)?;
        if !copy.meta.is_dir() {
            self.nodes.get_mut(id)?.ino = self.guest_ino(&copy.meta);
        }
        Ok(())
    }
}

/// Returns whether a rename that failed with `error` can have got as far as moving something.
fn may_have_copied(error: &io::Error) -> bool {
    let early = [
        Errno::EXIST,
        Errno::INVAL,
        Errno::ISDIR,
        Errno::NOENT,
        Errno::NOTDIR,
        Errno::NOTEMPTY,
    ];
    !early.into_iter().any(|errno| is_errno(error, errno))
}

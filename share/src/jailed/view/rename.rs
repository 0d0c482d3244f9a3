//! Renames entries, within a layer or from one layer to another.
//!
//! A *layer* is the host's files, the held store or the local store, and a path's *disposition* is
//! what the rules say about it, which selects the layer. A *guarded* file is one that the guest's
//! writes must not reach. To *copy it up* is to copy it into a store, where a *whiteout* then hides
//! the host's file.
//!
//! Within this module, `EXDEV` means that one rename cannot do the job. `piecewise` then does it.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind, Reason};
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::ServedView;
use super::other_checkouts::Change;
use crate::common::disk::{PendingWhiteout, check_path, fail, is_errno, kind_of, parent};
use crate::common::view::{Entry, Layer};

/// A directory with more entries than this is moved in pieces.
const MAX_MOVED_ENTRIES: usize = 1_000_000;

/// The entries that the guest sees beneath a directory, parents first. The paths are relative to
/// the directory.
pub(super) type Contents = Vec<(PathBuf, Entry)>;

impl ServedView {
    /// Renames `from` to `to`, or swaps them if `flags` is `EXCHANGE`. Fails if the rules forbid
    /// writing either name, or the old or new name of anything in a directory.
    pub(crate) fn rename(&mut self, from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
        let source = self.get(from)?;
        let target = self.find(to)?;
        if flags == RenameFlags::NOREPLACE && target.is_some() {
            return fail(Errno::EXIST);
        }
        if from == to {
            return Ok(());
        }
        if to.starts_with(from) {
            return fail(Errno::INVAL);
        }

        // Fail if the rules forbid writing either name.
        Layer::for_writes(source.disposition)?;
        Layer::for_writes(self.disposition(to, kind_of(&source.meta)))?;
        if let Some(target) = &target {
            Layer::for_writes(target.disposition)?;
        }
        self.check_other_checkouts(from, Change::Remove)?;
        self.check_other_checkouts(to, Change::ReplaceWith(from))?;

        if flags == RenameFlags::EXCHANGE {
            self.check_other_checkouts(from, Change::ReplaceWith(to))?;
            let target = target.ok_or(Errno::NOENT)?;
            return match self.exchange(from, &source, to, &target) {
                Err(error) if is_errno(&error, Errno::XDEV) => {
                    self.exchange_in_steps([(from, &source), (to, &target)])
                }
                other => other,
            };
        }
        match (source.meta.is_dir(), &target) {
            (true, Some(target)) if !target.meta.is_dir() => fail(Errno::NOTDIR),
            (true, Some(target)) if !self.is_empty(to, target)? => fail(Errno::NOTEMPTY),
            (true, _) => self.carrying_environments(from, to, |view| {
                view.carrying_tracked(from, to, |view| {
                    match view.rename_dir(from, &source, to, target.clone(), flags) {
                        Err(error) if is_errno(&error, Errno::XDEV) => {
                            view.move_dir(from, &source, to, target)
                        }
                        other => other,
                    }
                })
            }),
            (false, Some(target)) if target.meta.is_dir() => fail(Errno::ISDIR),
            (false, _) => self.rename_file(from, &source, to, target, flags),
        }
    }

    /// Renames anything except a directory.
    ///
    /// A file that changes layers is copied. Failing with `EXDEV` would break programs that save by
    /// renaming, since few of them expect that error within one directory.
    fn rename_file(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        target: Option<Entry>,
        flags: RenameFlags,
    ) -> io::Result<()> {
        let layer = self.prepare_layer(to, kind_of(&source.meta))?;
        if let Some(old) = &target {
            self.note_replacement(to, old)?;
        }
        let in_place = source.layer == layer
            && !source.is_guarded_original()
            && !(source.meta.nlink() > 1 && self.may_get_secrets(to, layer));
        let root = self.root(layer)?;
        if layer == Layer::Host {
            self.check_replaceable(to)?;
        } else if target.is_none() {
            root.remove_empty_dirs(to)?;
        }
        let whiteout = match &target {
            Some(old) if layer != Layer::Host && Layer::for_writes(old.disposition)? == layer => {
                self.prepare_whiteout_for(to, old)?
            }
            _ => None,
        };

        if in_place {
            root.rename(from, root, to, flags)?;
        } else {
            if layer == Layer::Held {
                self.keep_moved(from, source, to)?;
            }
            self.take_space_for_copy(layer, to, &source.meta, true)?;
            let temp_file = self.temp_file_for(layer, to)?;
            self.copy_as_seen(&temp_file, from, source, true)?;
            temp_file.persist(root, to)?;
            self.copy_xattrs(layer, to, from, source);
            self.copy_owner_and_times(layer, to, &source.meta);
        }
        whiteout.map_or(Ok(()), PendingWhiteout::commit)?;

        if let Some(old) = target
            && Layer::for_writes(old.disposition)? != layer
        {
            self.remove(to, &old)?;
        }
        if !in_place {
            self.remove(from, source)?;
        }
        Ok(())
    }

    /// Fails with `EXDEV` if the host has a guarded entry at `path`, even one that the guest does
    /// not see. This can happen because a name may be shared for one kind of entry and guarded for
    /// another.
    fn check_replaceable(&self, path: &Path) -> io::Result<()> {
        match self.host.stat(path)? {
            Some(meta) if self.disposition(path, kind_of(&meta)) != Disposition::Share => {
                fail(Errno::XDEV)
            }
            _ => Ok(()),
        }
    }

    /// Renames a directory in every layer that has it. A held or local directory is first copied
    /// up with everything in it.
    fn rename_dir(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        target: Option<Entry>,
        flags: RenameFlags,
    ) -> io::Result<()> {
        let (contents, packages) = self.movable_contents(from, source, to, None)?;
        let layer = self.prepare_layer(to, Kind::Directory)?;
        if layer == Layer::Host {
            match self.host.rename(from, &self.host, to, flags) {
                // The guest sees nothing there, but the host still has guarded files.
                Err(error)
                    if is_errno(&error, Errno::NOTEMPTY) || is_errno(&error, Errno::NOTDIR) =>
                {
                    return fail(Errno::XDEV);
                }
                other => other?,
            }
            self.report_moved_masks(from, to, &contents);
        } else {
            self.copy_up_tree(from, source, &contents)?;
            if let Some(old) = target {
                self.remove(to, &old)?;
            }
        }

        self.rename_in_stores(from, to)?;
        self.move_records(from, to, &contents, packages)
    }

    /// Moves the host's guarded entry `name` from the shared directory `source` into the shared
    /// directory `to`, if it would go along with a rename of `source`. Masked files and installed
    /// packages do. Returns whether it has moved.
    pub(super) fn move_along(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        name: &OsStr,
    ) -> io::Result<bool> {
        let old = from.join(name);
        let new = to.join(name);
        let Some(meta) = self.host.stat(&old)? else {
            return Ok(false);
        };
        let is_candidate = match self.disposition(&old, kind_of(&meta)) {
            Disposition::Share => false,
            Disposition::Mask => true,
            _ => meta.is_dir(),
        };
        if !is_candidate
            || source.disposition != Disposition::Share
            || self.host.stat(&new)?.is_some()
        {
            return Ok(false);
        }
        let (contents, packages) = match self.movable_contents(from, source, to, Some(name)) {
            Err(error) if is_errno(&error, Errno::XDEV) => return Ok(false),
            other => other?,
        };
        self.host
            .rename(&old, &self.host, &new, RenameFlags::empty())?;
        self.report_moved_masks(from, to, &contents);
        self.rename_in_stores(&old, &new)?;
        self.move_records(from, to, &contents, packages)?;
        Ok(true)
    }

    /// Renames the directory `from` in each store that has it.
    fn rename_in_stores(&self, from: &Path, to: &Path) -> io::Result<()> {
        for (layer, store) in self.stores() {
            if store.tree.has_dir(from)? {
                store.tree.remove_empty_dirs(to)?;
                self.create_dirs_in_layer(layer, parent(to))?;
                store
                    .tree
                    .rename(from, &store.tree, to, RenameFlags::empty())?;
            }
        }
        Ok(())
    }

    /// Moves what is recorded by path about the entries that have moved from `from` to `to`.
    fn move_records(
        &mut self,
        from: &Path,
        to: &Path,
        contents: &Contents,
        packages: Vec<PathBuf>,
    ) -> io::Result<()> {
        // Move the whiteouts of the host's installed packages along with the packages.
        for relative in packages {
            let store = self.store(Layer::Local)?;
            let old = from.join(&relative);
            if store.has_whiteout(&old)? {
                store.prepare_empty_whiteout(&to.join(relative))?.commit()?;
                store.remove_whiteout(&old)?;
            }
        }
        for (relative, _) in contents {
            if self.guest_configs.remove(&from.join(relative)) {
                self.guest_configs.insert(to.join(relative));
            }
        }
        Ok(())
    }

    /// Checks that `source` can be renamed. Returns the entries that the guest sees in it, and the
    /// paths of the host's installed packages (such as `node_modules`) in it, which move along.
    ///
    /// Fails with `EXDEV` if the rename would change any entry's disposition, or move any other
    /// guarded host file. If there is an `only`, looks at no other entry of `source` itself.
    fn movable_contents(
        &self,
        from: &Path,
        source: &Entry,
        to: &Path,
        only: Option<&OsStr>,
    ) -> io::Result<(Contents, Vec<PathBuf>)> {
        let new_scope = self.rules.scope(to, kind_of(&source.meta));
        if self.rules.decision(new_scope).disposition != source.disposition {
            return fail(Errno::XDEV);
        }

        let moves_on_host = source.disposition == Disposition::Share;
        let mut contents = Vec::new();
        let mut packages = Vec::new();
        let mut pending = Vec::new();
        if source.meta.is_dir() && self.held.is_some() {
            pending.push((PathBuf::new(), source.clone(), new_scope));
        }
        while let Some((relative_dir, dir, new_scope)) = pending.pop() {
            let old_dir: PathBuf = from.iter().chain(&relative_dir).collect();
            let names = match only.filter(|_| relative_dir.as_os_str().is_empty()) {
                Some(name) => vec![name.to_owned()],
                None => self.names(&old_dir, &dir)?,
            };
            for name in names {
                let relative = relative_dir.join(name);
                let old = from.join(&relative);
                let new = to.join(&relative);
                check_path(&new)?;
                if contents.len() + packages.len() > MAX_MOVED_ENTRIES {
                    return fail(Errno::XDEV);
                }

                let found = self.find_in(dir.scope, &old)?;
                if let Some(meta) = self.host.stat(&old)? {
                    let scope = self.rules.step(dir.scope, &old, kind_of(&meta));
                    let decision = self.rules.decision(scope);
                    let must_stay = match decision.disposition {
                        // The host may still have a directory that the guest removed, because it
                        // contains guarded files.
                        Disposition::Share => {
                            !moves_on_host || found.as_ref().is_none_or(|e| e.layer != Layer::Host)
                        }
                        Disposition::Local if moves_on_host && decision.reason.is_some() => {
                            if dir.disposition != Disposition::Local {
                                packages.extend(self.movable_packages(from, &relative, &meta, to)?);
                            }
                            false
                        }
                        // Tracked packages move along too, but the record of a held change cannot.
                        Disposition::Hold
                            if moves_on_host && decision.reason == Some(Reason::Tracked) =>
                        {
                            self.store(Layer::Held)?.has_whiteout(&old)?
                        }
                        Disposition::Hold | Disposition::Local => {
                            moves_on_host && !self.is_movable_guest_config(&old, &new)?
                        }
                        Disposition::Mask => {
                            !moves_on_host || !self.is_movable_masked(&new, found.as_ref())
                        }
                        Disposition::Readonly | Disposition::Hide | Disposition::Unmask => true,
                    };
                    if must_stay {
                        return fail(Errno::XDEV);
                    }
                }

                let Some(entry) = found else {
                    continue;
                };
                let scope = self.rules.step(new_scope, &new, kind_of(&entry.meta));
                let is_unmasked =
                    moves_on_host && entry.scope.mask().is_some() && scope.mask().is_none();
                if self.rules.decision(scope).disposition != entry.disposition || is_unmasked {
                    return fail(Errno::XDEV);
                }
                if entry.meta.is_dir() {
                    pending.push((relative.clone(), entry.clone(), scope));
                }
                contents.push((relative, entry));
            }
        }
        Ok((contents, packages))
    }

    /// Returns every path in the host's installed packages at `from/relative`, relative to `from`.
    /// This includes paths that the guest no longer sees. Fails with `EXDEV` unless each is local
    /// both before and after the rename.
    fn movable_packages(
        &self,
        from: &Path,
        relative: &Path,
        meta: &Metadata,
        to: &Path,
    ) -> io::Result<Vec<PathBuf>> {
        let mut all = Vec::new();
        let mut visit = |old: &Path, meta: &Metadata| {
            let relative = old.strip_prefix(from).unwrap_or(old);
            let is_local =
                |path: &Path| self.disposition(path, kind_of(meta)) == Disposition::Local;
            if !is_local(old) || !is_local(&to.join(relative)) || all.len() > MAX_MOVED_ENTRIES {
                return fail(Errno::XDEV);
            }
            all.push(relative.into());
            Ok(true)
        };
        visit(&from.join(relative), meta)?;
        self.host.walk(&from.join(relative), visit)?;
        Ok(all)
    }

    /// Copies up a held or local entry and its contents, so that it can be renamed within its
    /// store.
    fn copy_up_tree(&self, path: &Path, top: &Entry, contents: &Contents) -> io::Result<()> {
        let descendants = contents
            .iter()
            .map(|(relative, entry)| (path.join(relative), entry));
        let all: Vec<_> = [(path.to_owned(), top)]
            .into_iter()
            .chain(descendants)
            .collect();
        for (path, entry) in all.iter().filter(|(_, entry)| entry.layer == Layer::Host) {
            self.copy_up(path, entry, true)?;
        }
        // The directories' whiteouts come last, because the whiteout of a local directory hides
        // whatever has not been copied yet.
        for (path, entry) in all.iter().filter(|(_, entry)| entry.meta.is_dir()) {
            if let Some(whiteout) = self.prepare_whiteout_for(path, entry)? {
                whiteout.commit()?;
            }
        }
        Ok(())
    }

    /// Swaps two entries (`RENAME_EXCHANGE`). Fails with `EXDEV` unless both entries and all their
    /// contents are in one layer.
    fn exchange(&self, a: &Path, entry_a: &Entry, b: &Path, entry_b: &Entry) -> io::Result<()> {
        if a.starts_with(b) {
            return fail(Errno::INVAL);
        }

        let is_linked = |entry: &Entry| !entry.meta.is_dir() && entry.meta.nlink() > 1;
        if (is_linked(entry_a) && self.may_get_secrets(b, entry_a.layer))
            || (is_linked(entry_b) && self.may_get_secrets(a, entry_b.layer))
        {
            return fail(Errno::XDEV);
        }
        let (in_a, packages_a) = self.movable_contents(a, entry_a, b, None)?;
        let (in_b, packages_b) = self.movable_contents(b, entry_b, a, None)?;
        if !packages_a.is_empty() || !packages_b.is_empty() {
            return fail(Errno::XDEV);
        }
        let entries = in_a.iter().chain(&in_b).map(|(_, entry)| entry);
        if entries
            .chain([entry_b])
            .any(|e| e.disposition != entry_a.disposition)
        {
            return fail(Errno::XDEV);
        }

        let layer = Layer::for_writes(entry_a.disposition)?;
        if layer != Layer::Host {
            self.copy_up_tree(a, entry_a, &in_a)?;
            self.copy_up_tree(b, entry_b, &in_b)?;
        }
        let root = self.root(layer)?;
        root.rename(a, root, b, RenameFlags::EXCHANGE)
    }
}

//! Renames, within a layer and between layers.

use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind};
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::ServedView;
use crate::common::disk::{Draft, PendingMark, check_path, fail, is, kind_of, parent};
use crate::common::view::{Entry, Layer};

/// A directory with more in it is moved by `mv`, one file at a time.
const MAX_MOVED: usize = 1_000_000;

/// What the guest sees beneath a directory, parents first, by paths relative to it.
pub(crate) type Contents = Vec<(PathBuf, Entry)>;

impl ServedView {
    /// Renames `from` to `to`, and returns what moved along with it.
    pub(crate) fn rename(
        &mut self,
        from: &Path,
        to: &Path,
        flags: RenameFlags,
    ) -> io::Result<Contents> {
        let (source, target) = (self.get(from)?, self.find(to)?);
        if flags == RenameFlags::NOREPLACE && target.is_some() {
            return fail(Errno::EXIST);
        }
        if from == to {
            return Ok(Vec::new());
        }
        if to.starts_with(from) {
            return fail(Errno::INVAL);
        }
        Layer::for_writes(source.disposition)?;
        Layer::for_writes(self.disposition(to, kind_of(&source.meta)))?;
        if let Some(target) = &target {
            Layer::for_writes(target.disposition)?;
        }
        if flags == RenameFlags::EXCHANGE {
            let target = target.ok_or(Errno::NOENT)?;
            return self.exchange([(from, &source), (to, &target)]);
        }
        match (source.meta.is_dir(), &target) {
            (true, Some(target)) if !target.meta.is_dir() => fail(Errno::NOTDIR),
            (true, Some(target)) if !self.is_empty(to, target)? => fail(Errno::NOTEMPTY),
            (true, _) => self.rename_dir(from, &source, to, target, flags),
            (false, Some(target)) if target.meta.is_dir() => fail(Errno::ISDIR),
            (false, _) => {
                self.rename_file(from, &source, to, target, flags)?;
                Ok(Vec::new())
            }
        }
    }

    /// A file changes layers by being copied, since programs save by renaming and few of them
    /// expect `EXDEV` within one directory.
    fn rename_file(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        target: Option<Entry>,
        flags: RenameFlags,
    ) -> io::Result<()> {
        let layer = self.place(to, kind_of(&source.meta))?;
        let in_place = source.layer == layer && !source.is_guarded_original();
        let root = self.root(layer)?;
        if layer == Layer::Host {
            self.check_replaceable(to)?;
        } else if target.is_none() {
            root.prune(to)?;
        }
        let mark = match &target {
            Some(old) if layer != Layer::Host && Layer::for_writes(old.disposition)? == layer => {
                self.cover(to, old)?
            }
            _ => None,
        };
        if in_place {
            root.rename(from, root, to, flags)?;
        } else {
            let draft = match layer {
                Layer::Host => Draft::new(root, parent(to)),
                _ => self.store(layer)?.draft(),
            };
            draft.copy(self.root(source.layer)?, from, &source.meta, true)?;
            draft.publish(root, to)?;
            self.keep_times(layer, to, source);
        }
        mark.map_or(Ok(()), PendingMark::set)?;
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

    /// A name can be shared for one kind of entry and guarded for another. The host's entry of
    /// that other kind must stay, even when the guest does not see it.
    fn check_replaceable(&self, path: &Path) -> io::Result<()> {
        match self.host.stat(path)? {
            Some(meta) if self.disposition(path, kind_of(&meta)) != Disposition::Share => {
                fail(Errno::XDEV)
            }
            _ => Ok(()),
        }
    }

    fn rename_dir(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        target: Option<Entry>,
        flags: RenameFlags,
    ) -> io::Result<Contents> {
        let (contents, packages) = self.movable_contents(from, source, to)?;
        let layer = self.place(to, Kind::Directory)?;
        if layer == Layer::Host {
            match self.host.rename(from, &self.host, to, flags) {
                // The guest sees nothing there, but the host still has guarded files.
                Err(error) if is(&error, Errno::NOTEMPTY) || is(&error, Errno::NOTDIR) => {
                    return fail(Errno::XDEV);
                }
                other => other?,
            }
        } else {
            self.copy_up_tree(from, source, &contents)?;
            if let Some(old) = target {
                self.remove(to, &old)?;
            }
        }
        for (layer, store) in self.stores() {
            if store.tree.has_dir(from)? {
                store.tree.prune(to)?;
                self.make_way(layer, parent(to))?;
                store
                    .tree
                    .rename(from, &store.tree, to, RenameFlags::empty())?;
            }
        }
        for inner in packages {
            let (store, old) = (self.store(Layer::Local)?, from.join(&inner));
            if store.is_marked(&old)? {
                store.mark_only(&to.join(inner))?.set()?;
                store.unmark(&old)?;
            }
        }
        for (inner, _) in &contents {
            if self.own_configs.remove(&from.join(inner)) {
                self.own_configs.insert(to.join(inner));
            }
        }
        Ok(contents)
    }

    /// What is in a directory, or `EXDEV` if renaming it would change any entry's disposition or
    /// move a guarded file of the host's. `mv` then copies, and each file meets the rules alone.
    ///
    /// The host's installed packages do move along. All that is in them is returned as well.
    fn movable_contents(
        &self,
        from: &Path,
        source: &Entry,
        to: &Path,
    ) -> io::Result<(Contents, Vec<PathBuf>)> {
        let new_scope = self.rules.scope(to, kind_of(&source.meta));
        if self.rules.decision(new_scope).disposition != source.disposition {
            return fail(Errno::XDEV);
        }
        let moves_on_host = source.disposition == Disposition::Share;
        let (mut contents, mut packages) = (Vec::new(), Vec::new());
        let mut pending = Vec::new();
        if source.meta.is_dir() && self.held.is_some() {
            pending.push((PathBuf::new(), source.clone(), new_scope));
        }
        while let Some((inner_dir, dir, new_scope)) = pending.pop() {
            let old_dir: PathBuf = from.iter().chain(&inner_dir).collect();
            for name in self.names(&old_dir, &dir)? {
                let inner = inner_dir.join(name);
                let (old, new) = (from.join(&inner), to.join(&inner));
                check_path(&new)?;
                if contents.len() + packages.len() > MAX_MOVED {
                    return fail(Errno::XDEV);
                }
                let found = self.find_in(dir.scope, &old)?;
                if let Some(meta) = self.host.stat(&old)? {
                    let scope = self.rules.step(dir.scope, &old, kind_of(&meta));
                    let decision = self.rules.decision(scope);
                    let stays = match decision.disposition {
                        // A directory that the guest has removed lingers for its guarded files.
                        Disposition::Share => {
                            !moves_on_host || found.as_ref().is_none_or(|e| e.layer != Layer::Host)
                        }
                        Disposition::Local if moves_on_host && decision.reason.is_some() => {
                            if dir.disposition != Disposition::Local {
                                packages.extend(self.movable_packages(from, &inner, &meta, to)?);
                            }
                            false
                        }
                        Disposition::Hold | Disposition::Local => {
                            moves_on_host && !self.is_own_config(&old, &new)?
                        }
                        Disposition::Readonly | Disposition::Hide => true,
                    };
                    if stays {
                        return fail(Errno::XDEV);
                    }
                }
                let Some(entry) = found else {
                    continue;
                };
                let scope = self.rules.step(new_scope, &new, kind_of(&entry.meta));
                if self.rules.decision(scope).disposition != entry.disposition {
                    return fail(Errno::XDEV);
                }
                if entry.meta.is_dir() {
                    pending.push((inner.clone(), entry.clone(), scope));
                }
                contents.push((inner, entry));
            }
        }
        Ok((contents, packages))
    }

    /// All that the host has in the packages at `from/inner`, even what the guest no longer sees.
    fn movable_packages(
        &self,
        from: &Path,
        inner: &Path,
        meta: &Metadata,
        to: &Path,
    ) -> io::Result<Vec<PathBuf>> {
        let mut all = Vec::new();
        let mut visit = |old: &Path, meta: &Metadata| {
            let inner = old.strip_prefix(from).unwrap_or(old);
            let is_local =
                |path: &Path| self.disposition(path, kind_of(meta)) == Disposition::Local;
            if !is_local(old) || !is_local(&to.join(inner)) || all.len() > MAX_MOVED {
                return fail(Errno::XDEV);
            }
            all.push(inner.into());
            Ok(true)
        };
        visit(&from.join(inner), meta)?;
        self.host.walk(&from.join(inner), visit)?;
        Ok(all)
    }

    /// Takes a held or local entry, and all in it, off the host's files, so that it can move.
    fn copy_up_tree(&self, path: &Path, top: &Entry, contents: &Contents) -> io::Result<()> {
        let inner = contents
            .iter()
            .map(|(inner, entry)| (path.join(inner), entry));
        let all: Vec<_> = [(path.to_owned(), top)].into_iter().chain(inner).collect();
        for (path, entry) in all.iter().filter(|(_, entry)| entry.layer == Layer::Host) {
            self.copy_up(path, entry, true)?;
        }
        // Only now: the mark of a local directory cuts off whatever is not yet copied.
        for (path, entry) in all.iter().filter(|(_, entry)| entry.meta.is_dir()) {
            self.cover(path, entry)?.map_or(Ok(()), PendingMark::set)?;
        }
        Ok(())
    }

    /// An exchange is atomic or it fails, so both sides must lie wholly in one layer.
    fn exchange(&self, [a, b]: [(&Path, &Entry); 2]) -> io::Result<Contents> {
        if a.0.starts_with(b.0) {
            return fail(Errno::INVAL);
        }
        let (in_a, packages_a) = self.movable_contents(a.0, a.1, b.0)?;
        let (in_b, packages_b) = self.movable_contents(b.0, b.1, a.0)?;
        if !packages_a.is_empty() || !packages_b.is_empty() {
            return fail(Errno::XDEV);
        }
        let entries = in_a.iter().chain(&in_b).map(|(_, entry)| entry);
        if entries
            .chain([b.1])
            .any(|e| e.disposition != a.1.disposition)
        {
            return fail(Errno::XDEV);
        }
        let layer = Layer::for_writes(a.1.disposition)?;
        if layer != Layer::Host {
            self.copy_up_tree(a.0, a.1, &in_a)?;
            self.copy_up_tree(b.0, b.1, &in_b)?;
        }
        let root = self.root(layer)?;
        root.rename(a.0, root, b.0, RenameFlags::EXCHANGE)?;
        Ok(in_a.into_iter().chain(in_b).collect())
    }
}

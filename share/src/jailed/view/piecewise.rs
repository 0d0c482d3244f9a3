//! Renames what no single rename can: a directory in which something changes its layer, or has to
//! stay on the host.
//!
//! The entries are moved one at a time, and the rules apply to each as if the guest had renamed it.
//! The server handles nothing else meanwhile, so the guest sees one step. If an entry cannot be
//! moved, the earlier ones are moved back.

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, Kind};
use rustix::fs::RenameFlags;
use tracing::{debug, warn};

use super::ServedView;
use super::other_checkouts::Change;
use crate::common::disk::{SAFE_MODE, check_path, kind_of, parent};
use crate::common::view::{Entry, Layer};

impl ServedView {
    /// Moves the directory `from` to `to`, where the guest sees the empty directory `target` or
    /// nothing. What the guest does not see in `from` stays there on the host.
    pub(super) fn move_dir(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        target: Option<Entry>,
    ) -> io::Result<()> {
        self.check_entries_may_move(from, source, to)?;
        if let Some(old) = &target {
            self.remove(to, old)?;
        }
        let was_on_host = self.host.has_dir(to)?;
        self.make_dir(to, source.meta.mode() & SAFE_MODE)?;
        let layer = self.get(to)?.layer;
        // Guarded files have kept that directory on the host, and the journal must see its changes.
        if layer != Layer::Host || !was_on_host {
            self.copy_xattrs(layer, to, from, source);
        }

        let mut moved = Vec::new();
        if let Err(error) = self.empty_into(from, source, to, &mut moved) {
            if let Err(error) = self.move_back(to, from, &moved, target.is_some()) {
                warn!(%error, ?from, ?to, "a directory stays partly moved");
            }
            return Err(error);
        }
        self.copy_owner_and_times(layer, to, &source.meta);

        for name in moved {
            let path = to.join(name);
            if let Err(error) = self.finish_writing(&path) {
                debug!(%error, ?path, "a moved file is not applied");
            }
        }
        Ok(())
    }

    /// Fails if the rules forbid writing the old or the new name of anything in `source`.
    fn check_entries_may_move(&self, from: &Path, source: &Entry, to: &Path) -> io::Result<()> {
        let new_scope = self.rules.scope(to, Kind::Directory);
        let mut pending = vec![(PathBuf::new(), source.clone(), new_scope)];
        while let Some((relative_dir, dir, new_scope)) = pending.pop() {
            let old_dir: PathBuf = from.iter().chain(&relative_dir).collect();
            for name in self.names(&old_dir, &dir)? {
                let relative = relative_dir.join(name);
                let old = from.join(&relative);
                let Some(entry) = self.find_in(dir.scope, &old)? else {
                    continue;
                };
                let new = to.join(&relative);
                check_path(&new)?;
                let scope = self.rules.step(new_scope, &new, kind_of(&entry.meta));
                Layer::for_writes(entry.disposition)?;
                Layer::for_writes(self.rules.decision(scope).disposition)?;
                self.check_other_checkouts(&old, Change::Remove)?;
                if entry.meta.is_dir() {
                    pending.push((relative, entry, scope));
                }
            }
        }
        Ok(())
    }

    /// Moves the entries of `from` into `to`, adds their names to `moved`, and removes `from`.
    fn empty_into(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        moved: &mut Vec<OsString>,
    ) -> io::Result<()> {
        for name in self.names(from, source)? {
            if self.move_entry(from, source, to, &name)? {
                moved.push(name);
            }
        }
        if self.get(to)?.layer == Layer::Held {
            self.keep_moved(from, source, to)?;
        }
        // A directory that the guest once removed disappears with its last entry.
        match self.find(from)? {
            Some(emptied) => self.remove(from, &emptied),
            None => Ok(()),
        }
    }

    /// Moves `name` from the directory `source` into `to`. Returns false if there is nothing to move.
    fn move_entry(
        &mut self,
        from: &Path,
        source: &Entry,
        to: &Path,
        name: &OsStr,
    ) -> io::Result<bool> {
        if self.move_along(from, source, to, name)? {
            return Ok(true);
        }
        let old = from.join(name);
        if self.find_in(source.scope, &old)?.is_none() {
            return Ok(false);
        }
        self.rename(&old, &to.join(name), RenameFlags::empty())?;
        Ok(true)
    }

    /// Returns the entries `names` from `dir` to `origin`. Removes `dir`, unless `keeps_dir` is true.
    fn move_back(
        &mut self,
        dir: &Path,
        origin: &Path,
        names: &[OsString],
        keeps_dir: bool,
    ) -> io::Result<()> {
        let entry = self.get(dir)?;
        for name in names.iter().rev() {
            self.move_entry(dir, &entry, origin, name)?;
        }
        if keeps_dir {
            return Ok(());
        }
        self.remove(dir, &self.get(dir)?)
    }

    /// Swaps two entries by three renames.
    pub(super) fn exchange_in_steps(&mut self, mut pair: [(&Path, &Entry); 2]) -> io::Result<()> {
        // The first gets the temporary name. If a file went from there into a hold, `discard` would
        // give it back under that name.
        pair.sort_by_key(|(_, entry)| match entry.disposition {
            Disposition::Hold | Disposition::Mask => 0,
            Disposition::Local => 1,
            _ => 2,
        });
        let [(first, _), (second, _)] = pair;
        let random = RandomState::new().hash_one(());
        let temporary = parent(second).join(format!(".exchange-{random:016x}"));
        let steps = [(first, &*temporary), (second, first), (&*temporary, second)];

        for (done, (from, to)) in steps.into_iter().enumerate() {
            let Err(error) = self.rename(from, to, RenameFlags::empty()) else {
                continue;
            };
            let mut earlier = steps.into_iter().take(done).rev();
            let undone =
                earlier.try_for_each(|(from, to)| self.rename(to, from, RenameFlags::empty()));
            if let Err(error) = undone {
                warn!(%error, ?first, ?second, "two entries stay partly swapped");
            }
            return Err(error);
        }
        Ok(())
    }
}

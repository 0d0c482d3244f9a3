//! Copies, replaces and removes *masked* files, which the guest reads with placeholders for their
//! secret values. `common/mask.rs` has the design.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_policy::paths::{Disposition, Followed, Format, is_secret_template};
use rustix::io::Errno;
use tracing::debug;

use super::ServedView;
use super::rename::Contents;
use crate::common::disk::{
    MAX_TEXT_BYTES, PendingWhiteout, TempFile, Version, copy_data, fail, is_errno, kind_of, parent,
    read_text,
};
use crate::common::mask::MaskCall;
use crate::common::view::{Entry, Layer};

impl ServedView {
    /// Returns the masked copy of the host's file at `path`.
    fn open_masked(&self, path: &Path, format: Format) -> io::Result<File> {
        let file = self.host.open_regular(path)?;
        self.broker
            .masked_copy(self.masked_name(path, format), &file)
    }

    /// Fails as [`MaskCall::Check`] does for the host's file at `path`.
    fn check_nothing_masked(&self, path: &Path, format: Format) -> io::Result<()> {
        // A file that the server cannot open is not unparsable, but it may have secrets.
        let file = self.host.open_regular(path).map_err(|_| Errno::PERM)?;
        let call = MaskCall::Check(self.masked_name(path, format));
        self.broker.mask(call, Some(&file)).map(drop)
    }

    /// Returns whether `entry` has a masked name and cannot be parsed, which hides it.
    pub(crate) fn is_unparsable(&self, path: &Path, entry: &Entry) -> bool {
        match entry.host_mask() {
            // Git would take a missing file for an empty one. Reading it fails instead.
            None | Some(Format::GitConfig | Format::GitLog) => false,
            Some(format) => self
                .check_nothing_masked(path, format)
                .is_err_and(|error| is_errno(&error, Errno::ACCESS)),
        }
    }

    /// Creates `temp_file` as a copy of what the guest sees at `path`. If `copy_content` is false,
    /// the copy of a regular file is empty.
    pub(super) fn copy_as_seen(
        &self,
        temp_file: &TempFile<'_>,
        path: &Path,
        entry: &Entry,
        copy_content: bool,
    ) -> io::Result<()> {
        match entry.host_mask().filter(|_| copy_content) {
            Some(format) => {
                let masked = self.open_masked(path, format)?;
                copy_data(&masked, &temp_file.write(&[], entry.meta.mode())?)
            }
            None => temp_file.copy(self.root(entry.layer)?, path, &entry.meta, copy_content),
        }
    }

    /// Returns the text that the guest sees at `path`, if it can be merged.
    pub(super) fn text_as_seen(&self, path: &Path, entry: &Entry) -> Option<Vec<u8>> {
        let Some(format) = entry.host_mask() else {
            return read_text(self.root(entry.layer).ok()?, path, &entry.meta);
        };
        if entry.meta.len() > MAX_TEXT_BYTES {
            return None;
        }
        // A file that cannot be masked cannot be merged either.
        let masked = self.open_masked(path, format).ok()?;
        let mut text = Vec::new();
        masked.take(MAX_TEXT_BYTES).read_to_end(&mut text).ok()?;
        (!text.contains(&0)).then_some(text)
    }

    /// Prepares the whiteout for the host's masked file `entry`. It records the real file's version,
    /// and the text that the guest saw.
    pub(super) fn prepare_masked_whiteout(
        &self,
        path: &Path,
        entry: &Entry,
    ) -> io::Result<PendingWhiteout<'_>> {
        let base = Version::of(&self.host, path, &entry.meta)?;
        let text = match entry.host_mask() {
            Some(Format::GitLog) => None,
            _ => self.text_as_seen(path, entry),
        };
        let store = self.store(Layer::Held)?;
        store.prepare_whiteout(path, base, &text.unwrap_or_default())
    }

    /// Returns whether the guest may replace or remove the host's file, with the metadata `meta`,
    /// without review. A token in one of git's logs is of no use to the host.
    pub(super) fn has_nothing_to_lose(&self, path: &Path, meta: &Metadata, format: Format) -> bool {
        meta.is_file()
            && (format == Format::GitLog || self.check_nothing_masked(path, format).is_ok())
    }

    /// Returns whether `entry` is a host file whose name is masked, but which has nothing to mask.
    pub(super) fn is_masked_by_name_only(&self, path: &Path, entry: &Entry) -> bool {
        let format = entry.host_mask();
        entry.disposition == Disposition::Mask
            && format.is_some_and(|format| self.has_nothing_to_lose(path, &entry.meta, format))
    }

    /// Moves the held file at `path` to the host, if only its masked name holds it. It stays held if
    /// the host's file has a masked value, or if it has a placeholder itself. A symlink always does,
    /// since the host would write its secrets to the link's target.
    pub(super) fn land_masked(&self, path: &Path, entry: &Entry) -> io::Result<()> {
        let is_held_by_name = entry.disposition == Disposition::Mask && entry.meta.is_file();
        let Some(format) = entry.scope.mask().filter(|_| is_held_by_name) else {
            return Ok(());
        };
        let on_host = self.host.stat(path)?;
        if let Some(meta) = &on_host
            && !self.has_nothing_to_lose(path, meta, format)
        {
            return Ok(());
        }

        let store = self.store(Layer::Held)?;
        let has_same_attributes = |host: &Metadata| {
            let attributes = |it: &Metadata| (it.mode(), it.len(), it.mtime(), it.mtime_nsec());
            attributes(host) == attributes(&entry.meta)
        };
        let is_unchanged = on_host.as_ref().is_some_and(has_same_attributes)
            && Version::at(&self.host, path)? == Version::at(&store.tree, path)?
            && self.xattrs(Layer::Host, path) == self.xattrs(Layer::Held, path);
        if !is_unchanged {
            if format != Format::GitLog {
                let held = store.tree.open_regular(path)?;
                let call = MaskCall::Adopt(self.masked_name(path, format));
                self.broker.mask(call, Some(&held))?;
            }
            self.take_space_for_copy(Layer::Host, path, &entry.meta, true)?;
            let temp_file = TempFile::new(&self.host, parent(path));
            temp_file.copy(&store.tree, path, &entry.meta, true)?;
            self.copy_xattrs(Layer::Host, temp_file.path(), path, entry);
            temp_file.persist(&self.host, path)?;
            self.copy_owner_and_times(Layer::Host, path, &entry.meta);
        }
        store.remove_whiteout(path)?;
        store.tree.remove(path, false)
    }

    /// Returns whether the user may well rename the file at `path` in `layer` to a masked name, and
    /// fill it in. Such a file must have no hard link, through which the guest could then read it.
    pub(super) fn may_get_secrets(&self, path: &Path, layer: Layer) -> bool {
        layer == Layer::Host && self.held.is_some() && is_secret_template(path)
    }

    /// Returns whether a masked entry of the host's may move to `new` with its directory. `found`
    /// is what the guest sees at its old path.
    pub(super) fn is_movable_masked(&self, new: &Path, found: Option<&Entry>) -> bool {
        found.is_some_and(|entry| {
            let scope = self.rules.scope(new, kind_of(&entry.meta));
            entry.layer == Layer::Host && scope.mask() == entry.scope.mask()
        })
    }

    /// Tells the supervisor of the masked files in a directory that has moved, so that what the
    /// guest wrote in them stays readable.
    pub(super) fn report_moved_masks(&self, from: &Path, to: &Path, contents: &Contents) {
        for (relative, entry) in contents {
            if entry.host_mask().is_some_and(|it| it != Format::GitLog) {
                let [from, to] = [from, to].map(|dir| self.config.path.join(dir).join(relative));
                if let Err(error) = self.broker.mask(MaskCall::Moved { from, to }, None) {
                    debug!(%error, path = ?relative, "the guest's own values will be masked");
                }
            }
        }
    }

    /// If `entry` is a symlink of the host's with a masked name, masks the file that it leads to.
    /// Call this before the guest learns the target.
    pub(crate) fn mask_link_target(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        let Some(format) = entry.scope.mask().filter(|_| entry.layer == Layer::Host) else {
            return Ok(());
        };
        for target in self.follower().links_and_target(path) {
            if !self.has_room_to_follow() {
                return fail(Errno::NOMEM);
            }
            self.rules.follow(&target, Followed::Masked(format));
        }
        Ok(())
    }
}

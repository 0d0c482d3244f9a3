//! The owners that the guest sees, and what a copy takes over from its original besides the content
//! and the mode.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::io::Errno;
use tracing::debug;

use super::ServedView;
use crate::common::disk::FileId;
use crate::common::messages::{MetadataChange, Target};
use crate::common::owners::Owner;
use crate::common::view::{Entry, Layer};
use crate::common::xattrs::XattrCall;

impl ServedView {
    pub(crate) fn owner(&self, meta: &Metadata) -> Owner {
        self.owners.borrow_mut().get(FileId::of(meta))
    }

    pub(crate) fn set_owner(&self, meta: &Metadata, owner: Owner) -> io::Result<()> {
        let mut owners = self.owners.borrow_mut();
        let stores = self.stores().map(|(_, store)| &store.tree);
        owners.compact_if_due(stores.chain([&self.host]))?;
        owners.set(FileId::of(meta), owner)
    }

    pub(crate) fn sync_owners(&self) -> io::Result<()> {
        self.owners.borrow_mut().sync()
    }

    /// Gives the entry at `copy` the owner of `original`.
    pub(super) fn copy_owner(
        &self,
        layer: Layer,
        copy: &Path,
        original: &Metadata,
    ) -> io::Result<()> {
        if self.owners.borrow_mut().is_empty() {
            return Ok(());
        }
        match self.root(layer)?.stat(copy)? {
            Some(meta) => self.set_owner(&meta, self.owner(original)),
            None => Ok(()),
        }
    }

    /// Returns the identifier by which the broker finds the entry that is now at `path`.
    pub(super) fn target(&self, layer: Layer, path: &Path) -> io::Result<Target> {
        let ino = self.root(layer)?.stat(path)?.ok_or(Errno::NOENT)?.ino();
        Ok(Target::new(self.index, layer, path, ino))
    }

    /// Gives `copy` the owner and the times of `original`. A failure is only logged, because the
    /// copy is still usable.
    pub(super) fn copy_owner_and_times(&self, layer: Layer, copy: &Path, original: &Metadata) {
        let times = MetadataChange::Times([
            (original.atime(), original.atime_nsec()),
            (original.mtime(), original.mtime_nsec()),
        ]);
        let copy_both = || {
            self.copy_owner(layer, copy, original)?;
            self.broker.change(self.target(layer, copy)?, times)
        };
        if let Err(error) = copy_both() {
            debug!(%error, path = ?copy, "cannot give a copy the owner and times of its original");
        }
    }

    /// Returns whether `entry` is a file with masked values. Its attributes may hold secrets too,
    /// such as the URL that it was downloaded from.
    pub(crate) fn hides_xattrs(&self, path: &Path, entry: &Entry) -> bool {
        let format = entry.host_mask();
        format.is_some_and(|format| !self.has_nothing_to_lose(path, &entry.meta, format))
    }

    /// Returns the extended attributes of the entry at `path`, or `None` if they cannot be read.
    pub(super) fn xattrs(&self, layer: Layer, path: &Path) -> Option<BTreeMap<Vec<u8>, Vec<u8>>> {
        let call = |call| self.broker.xattr(self.target(layer, path).ok()?, call).ok();
        let names = call(XattrCall::List)?.unwrap_or_default();
        let names = names.split(|&byte| byte == 0).filter(|it| !it.is_empty());
        let with_value = |name: &[u8]| Some((name.into(), call(XattrCall::Get(name.into()))??));
        names.map(with_value).collect()
    }

    /// Call this before changing the mode of the directory `entry`. If that is a held copy of one of
    /// the host's, a whiteout records the host's mode, from which `apply` tells who has changed it.
    pub(crate) fn note_directory_mode(&self, path: &Path, entry: &Entry) -> io::Result<()> {
        if entry.layer == Layer::Held
            && !self.store(Layer::Held)?.has_whiteout(path)?
            && let Some(whiteout) = self.prepare_whiteout_for(path, entry)?
        {
            whiteout.commit()?;
        }
        Ok(())
    }

    /// Gives `copy` the extended attributes of `original`, which is still at `path`. A failure is
    /// only logged, because the copy's file system may have no such attributes.
    pub(super) fn copy_xattrs(&self, layer: Layer, copy: &Path, path: &Path, original: &Entry) {
        if self.hides_xattrs(path, original) {
            return;
        }
        let from = Target::new(self.index, original.layer, path, original.meta.ino());
        let copied = self
            .target(layer, copy)
            .and_then(|copy| self.broker.xattr(from, XattrCall::CopyTo(copy)));
        if let Err(error) = copied {
            debug!(%error, path = ?copy, "cannot give a copy the attributes of its original");
        }
    }
}

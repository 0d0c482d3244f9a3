//! Checks that a new entry or a copy leaves the host's reserve free.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::ServedView;
use crate::common::disk::parent;
use crate::common::view::Layer;

impl ServedView {
    /// Fails with `ENOSPC` unless a new entry with `bytes` fits at `path` in `layer`. The parent
    /// directory must exist there.
    pub(super) fn take_space(&self, layer: Layer, path: &Path, bytes: u64) -> io::Result<()> {
        // Another file system may be mounted on the parent.
        let dir = self.root(layer)?.open_subdir(parent(path))?;
        self.reserve.take_new_file(dir, bytes)
    }

    /// Like [`take_space`](Self::take_space), for a copy of the file that `original` describes. A
    /// copy keeps the holes, and is empty unless `copy_content` is true.
    pub(super) fn take_space_for_copy(
        &self,
        layer: Layer,
        path: &Path,
        original: &Metadata,
        copy_content: bool,
    ) -> io::Result<()> {
        let bytes = original.blocks().saturating_mul(512);
        self.take_space(layer, path, if copy_content { bytes } else { 0 })
    }
}

//! Keeps a single-file volume on the file that has its name, when the host replaces that file.
//!
//! The guest bind-mounts such a volume, so it never looks the name up again. The volume has one
//! node with a pinned descriptor, and this module swaps that descriptor. The new one comes from the
//! supervisor's broker thread, because the jail has no access to the file's directory.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use tracing::debug;

use super::nodes::{Backing, NodeId};
use super::state::State;
use crate::common::view::Layer;

impl State {
    /// Points a single-file volume at the file that has its name now, with write access if `write`
    /// is true. Does nothing for any other node.
    ///
    /// If no regular file has the name, a write fails, since it would be lost. A reader keeps the
    /// last file, because some editors remove the name for a moment.
    pub(super) fn follow_file_volume(&mut self, id: NodeId, write: bool) -> io::Result<()> {
        if !self.nodes.is_top(id) || self.share_of(id)?.view.is_some() {
            return Ok(());
        }
        let node = self.nodes.get(id)?;
        let share = node.share;
        let needs_write = write || node.writers > 0;
        let current = match self.descriptors.get(id) {
            Some(open) if open.writable || !needs_write => Some(open.file.metadata()?),
            _ => None,
        };
        let current = current.map(|meta| (meta.dev(), meta.ino()));

        let file = match self.broker.open_file_volume(share, needs_write, current) {
            Ok(Some(file)) => file,
            Ok(None) => return Ok(()),
            Err(error) if write => return Err(error),
            Err(error) => {
                debug!(%error, share, "cannot reopen a single-file volume, so the last file stays");
                return Ok(());
            }
        };
        let meta = file.metadata()?;
        let ino = self.guest_ino(&meta);
        let backing = Backing::new(Layer::Host, &meta);
        self.nodes.set_backing(id, backing)?.ino = ino;
        self.descriptors.insert(id, Arc::new(file), needs_write);
        self.descriptors.pin(id);
        Ok(())
    }
}

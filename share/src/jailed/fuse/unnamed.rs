//! Files that are created without a name (`O_TMPFILE`), and may get one later.
//!
//! Such a file is made in the layer that takes its directory's writes. The rules apply when it is
//! linked, and a name of another layer gets a copy.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;

use super::args::FileName;
use super::files::WRITE_HANDLE;
use super::nodes::{Node, NodeId};
use super::state::{Location, State};
use super::wire::{EntryOut, OpenOut};
use crate::common::disk::SAFE_MODE;

impl State {
    /// Handles `TMPFILE`.
    pub(super) fn create_unnamed(
        &mut self,
        parent: NodeId,
        mode: u32,
    ) -> io::Result<(EntryOut, OpenOut)> {
        let dir = self.locate_dir_for_change(parent)?;
        self.descriptors.check_room_to_pin()?;
        let view = self.view(dir.view)?;
        let (layer, file) = view.create_unnamed(&dir.path, &dir.entry, mode & SAFE_MODE)?;
        let meta = file.metadata()?;
        self.own_new_file(&dir, &meta, mode)?;

        let mut node = Node::new(dir.share, layer, &meta, self.guest_ino(&meta));
        node.lookups = 1;
        node.opens = 1;
        node.writers = 1;
        node.is_unnamed = true;
        let id = self.nodes.insert(node);
        self.descriptors.insert(id, Arc::new(file), true);
        self.descriptors.pin(id);
        let opened = OpenOut {
            handle: WRITE_HANDLE,
            ..Default::default()
        };
        Ok((self.entry_out(id, None)?, opened))
    }

    /// Gives the unnamed node `id` its first name, in the directory `parent` at `dir`.
    pub(super) fn link_unnamed(
        &mut self,
        id: NodeId,
        parent: NodeId,
        dir: &Location,
        name: FileName,
    ) -> io::Result<EntryOut> {
        let file = Arc::clone(&self.descriptors.get(id).ok_or(Errno::STALE)?.file);
        let layer = self.nodes.get(id)?.backing.layer;
        self.view(dir.view)?
            .link_unnamed(&file, layer, &dir.child(&name)?)?;

        let location = self.find(dir, &name)?.ok_or(Errno::NOENT)?;
        self.reporter.record(&location);
        self.view_mut(dir.view)?.note_created(&location.entry);
        if !self.nodes.get(id)?.is_backed_by(&location.entry) {
            self.rebind_to_moved(id, &location.entry)?;
        }
        self.nodes.add_name(id, (parent, name));
        let node = self.nodes.get_mut(id)?;
        node.is_unnamed = false;
        node.lookups = node.lookups.saturating_add(1);
        let entry = self.entry_out(id, Some(&location));
        self.finish_writing(id);
        entry
    }
}

//! Serves the reads of *masked* files from the supervisor's copies, which have placeholders for the
//! secret values. `common/mask.rs` has the design.
//!
//! A node's cached descriptor is always the real file, as locks and attributes need. Every request
//! that gives the guest a file's content must get the file from [`State::file_to_read`].

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use belljar_policy::paths::{Disposition, Format};
use rustix::io::Errno;

use super::nodes::{NodeId, Stamp};
use super::state::{Location, State};
use crate::common::disk::fail;
use crate::common::mask::{MaskCall, MaskedName};
use crate::common::view::Layer;

/// The limit on the copies that are kept. Each is in memory.
const MAX_COPIES: usize = 4;

/// The most recent masked copies, oldest first.
pub(super) type MaskedCopies = VecDeque<Arc<File>>;

/// Whether a node's backing inode is masked.
#[derive(Debug, Default)]
pub(super) struct NodeMask {
    /// The masked name that the inode has, or once had.
    name: Option<Box<MaskedName>>,
    /// The inode's stamp when its name was last checked. A rename changes the stamp.
    checked: Option<Stamp>,
    copy: Weak<File>,
}

impl State {
    /// Call this before using a node's descriptor. Records whether `location` is masked. Fails for
    /// a write to a masked file that has lost its name, which could expose the file's values.
    pub(super) fn note_mask(
        &mut self,
        id: NodeId,
        location: Option<&Location>,
        write: bool,
    ) -> io::Result<()> {
        let Some(at) = location else {
            let is_masked = self.nodes.get(id)?.mask.name.is_some();
            return if write && is_masked {
                fail(Errno::STALE)
            } else {
                Ok(())
            };
        };
        let view = self.view(at.view)?;
        let name = at.entry.host_mask();
        let name = name.map(|format| view.masked_name(&at.path, format).into());
        let mask = &mut self.nodes.get_mut(id)?.mask;
        *mask = NodeMask {
            name: name.or(mask.name.take()),
            checked: Some(Stamp::of_inode(&at.entry.meta)),
            copy: Weak::new(),
        };
        Ok(())
    }

    /// Returns whether a node that has no location is one of the host's masked files.
    pub(super) fn was_masked(&self, id: NodeId) -> io::Result<bool> {
        let node = self.nodes.get(id)?;
        let has_masked_name = node.mask.name.is_some() || self.share_of(id)?.mask.is_some();
        Ok(node.backing.layer == Layer::Host && has_masked_name)
    }

    /// Returns the file from which the guest may read a node's content.
    pub(super) fn file_to_read(&mut self, id: NodeId) -> io::Result<Arc<File>> {
        let file = self.file(id, false)?;
        if self.nodes.get(id)?.backing.layer != Layer::Host {
            return Ok(file);
        }
        self.check_name(id, &file)?;

        let mask = &self.nodes.get(id)?.mask;
        let of_volume = self.share_of(id)?.mask.as_ref();
        let Some(name) = mask.name.as_deref().or(of_volume) else {
            return Ok(file);
        };
        if let Some(copy) = mask.copy.upgrade() {
            return Ok(copy);
        }
        let copy = Arc::new(self.broker.masked_copy(name.clone(), &file)?);
        self.nodes.get_mut(id)?.mask.copy = Arc::downgrade(&copy);
        if self.masked_copies.len() == MAX_COPIES {
            self.masked_copies.pop_front();
        }
        self.masked_copies.push_back(Arc::clone(&copy));
        Ok(copy)
    }

    /// If the node's open `file` has changed, drops its copy and checks its name again. Fails if the
    /// host has renamed the file to a masked name, as from `.env.example` to `.env`.
    fn check_name(&mut self, id: NodeId, file: &File) -> io::Result<()> {
        let meta = file.metadata()?;
        let stamp = Some(Stamp::of_inode(&meta));
        let node = self.nodes.get(id)?;
        if node.mask.checked == stamp {
            return Ok(());
        }
        if node.mask.name.is_none() && self.share_of(id)?.view.is_some() {
            let own = |at: &Location| node.is_backed_by(&at.entry);
            let location = self.locations(id)?.flatten().find(own);
            if location.is_some() {
                self.note_mask(id, location.as_ref(), false)?;
            } else {
                self.broker.mask(MaskCall::CheckRenamed, Some(file))?;
            }
        }
        let mask = &mut self.nodes.get_mut(id)?.mask;
        mask.checked = stamp;
        mask.copy = Weak::new();
        Ok(())
    }

    /// Like [`make_writable`](Self::make_writable), for a write that adds to the end of the file.
    /// One of git's logs is not copied for that: no new line changes how the others are masked, and
    /// the host's git may be appending too.
    pub(super) fn make_appendable(&mut self, id: NodeId) -> io::Result<Option<Location>> {
        self.prepare_for_change(id)?;
        match self.locate_if_named(id)? {
            Some(mut at)
                if at.entry.host_mask() == Some(Format::GitLog)
                    && at.entry.disposition == Disposition::Mask
                    && at.entry.meta.nlink() == 1 =>
            {
                at.entry.disposition = Disposition::Share;
                self.view_mut(at.view)?
                    .begin_writing(&at.path, &at.entry, true)?;
                self.reporter.record(&at);
                Ok(Some(at))
            }
            _ => self.make_writable(id, true),
        }
    }
}

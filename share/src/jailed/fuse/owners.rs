//! Gives each file the owner and the set-id bits that it would have on a local file system.
//! `common/owners.rs` keeps them. The guest's kernel checks who may change them.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use libc::{S_ISGID, S_ISUID, S_IXGRP};
use rustix::io::Errno;
use tracing::debug;

use super::nodes::NodeId;
use super::state::{Location, State};
use super::wire::{SetattrIn, set};
use crate::common::disk::SET_ID_BITS;
use crate::common::owners::{Owner, SANDBOX_USER};
use crate::common::view::Layer;

/// A user and a group in the guest.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Identity {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

/// Converts an id to the form in which it is kept. `own` is that of the sandbox's user.
fn to_stored(id: u32, own: u32) -> u32 {
    if id == own { SANDBOX_USER } else { id }
}

fn from_stored(id: u32, own: u32) -> u32 {
    if id == SANDBOX_USER { own } else { id }
}

/// Returns the set-id bits that are left after a write or a change of owner.
fn without_privileges(set_id: u32, meta: &Metadata) -> u32 {
    if meta.is_dir() {
        set_id
    } else if meta.mode() & S_IXGRP == 0 {
        set_id & !S_ISUID
    } else {
        0
    }
}

impl State {
    /// Returns the record of the node `id`, whose file has `meta`. A single-file volume has none.
    pub(super) fn owner(&self, id: NodeId, meta: &Metadata) -> io::Result<Owner> {
        match self.share_of(id)?.view {
            Some(view) => Ok(self.view(view)?.owner(meta)),
            None => Ok(Owner::default()),
        }
    }

    /// Returns who `owner` is in this run.
    pub(super) fn identity(&self, owner: Owner) -> Identity {
        Identity {
            uid: from_stored(owner.uid, self.user.uid),
            gid: from_stored(owner.gid, self.user.gid),
        }
    }

    /// Gives the current request's caller the file with `meta`, which it has just created in `dir`.
    /// `mode` is what it asked for.
    pub(super) fn own_new_file(
        &self,
        dir: &Location,
        meta: &Metadata,
        mode: u32,
    ) -> io::Result<()> {
        let view = self.view(dir.view)?;
        let mut owner = Owner {
            uid: to_stored(self.caller.uid, self.user.uid),
            gid: to_stored(self.caller.gid, self.user.gid),
            set_id: mode & SET_ID_BITS,
        };
        let of_dir = view.owner(&dir.entry.meta);
        if (of_dir.set_id | dir.entry.meta.mode()) & S_ISGID != 0 {
            owner.gid = of_dir.gid;
            if meta.is_dir() {
                owner.set_id |= S_ISGID & !meta.mode();
            }
        }
        view.set_owner(meta, owner)
    }

    /// Makes the changes to the owner and the set-id bits that `request` asks for or implies. No
    /// host file changes, so a guarded one is not copied.
    pub(super) fn change_owner(&mut self, id: NodeId, request: &SetattrIn) -> io::Result<()> {
        let has = |field| request.valid & field != 0;
        let Some(view) = self.share_of(id)?.view else {
            return Ok(());
        };
        let location = self.locate_if_named(id)?;
        let meta = match &location {
            Some(location) => location.entry.meta.clone(),
            None => self
                .descriptors
                .get(id)
                .ok_or(Errno::STALE)?
                .file
                .metadata()?,
        };

        let old = self.view(view)?.owner(&meta);
        let mut new = old;
        if has(set::UID) {
            new.uid = to_stored(request.uid, self.user.uid);
        }
        if has(set::GID) {
            new.gid = to_stored(request.gid, self.user.gid);
        }
        // Before a write that drops the bits, the kernel sends a request that names no attribute.
        let names_nothing = !has(set::SIZE | set::ATIME | set::MTIME | set::UID | set::GID);
        if has(set::MODE) {
            new.set_id = request.mode & SET_ID_BITS & !meta.mode();
        } else if has(set::KILL_SET_ID) || names_nothing {
            new.set_id = without_privileges(old.set_id, &meta);
        }
        if new == old {
            return Ok(());
        }

        if self.share_of(id)?.readonly {
            return Err(Errno::ROFS.into());
        }
        if let Some(location) = &location {
            Layer::for_writes(location.entry.disposition)?;
        }
        self.view(view)?.set_owner(&meta, new)
    }

    /// Drops the set-id bits of a file that is about to be written or emptied.
    pub(super) fn drop_set_id(&mut self, id: NodeId) {
        let request = SetattrIn {
            valid: set::KILL_SET_ID,
            ..Default::default()
        };
        // The change that follows meets the same obstacle, and handles it.
        if let Err(error) = self.change_owner(id, &request) {
            debug!(%error, node = id, "cannot drop a file's set-id bits");
        }
    }

    /// Flushes the owners of the files in a node's share to disk.
    pub(super) fn sync_owners(&self, id: NodeId) -> io::Result<()> {
        match self.share_of(id)?.view {
            Some(view) => self.view(view)?.sync_owners(),
            None => Ok(()),
        }
    }
}

//! The FUSE requests for extended attributes. The broker makes the system calls.
//!
//! The guest's kernel asks for `security.capability` before its first cached write to a file, and
//! again only after it has refreshed the file's attributes. Such a name is refused without any lock.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::XattrFlags;
use rustix::io::Errno;
use tracing::debug;
use zerocopy::IntoBytes;

use super::nodes::NodeId;
use super::state::{Location, State};
use super::wire::{ROOT, XattrSize};
use crate::Reply;
use crate::common::disk::fail;
use crate::common::journal::Overwritten;
use crate::common::xattrs::{MAX_VALUE_BYTES, XattrCall, XattrChange, check_name};

/// Replies with `bytes`, or with their length if `wanted` is 0.
pub(super) fn send(reply: &mut impl Reply, wanted: XattrSize, bytes: &[u8]) -> io::Result<()> {
    let size = u32::try_from(bytes.len()).map_err(|_| Errno::TOOBIG)?;
    if wanted.size == 0 {
        reply.write_all(XattrSize { size, flags: 0 }.as_bytes())
    } else if size > wanted.size {
        fail(Errno::RANGE)
    } else {
        reply.write_all(bytes)
    }
}

impl State {
    /// Makes `call` for a node. `location` is `None` for an open file without a name.
    fn xattr_call(
        &mut self,
        id: NodeId,
        location: Option<&Location>,
        call: XattrCall,
    ) -> io::Result<Option<Vec<u8>>> {
        match location {
            Some(location) => self.broker.xattr(location.target(), call),
            None => {
                let open = self.descriptors.get(id).ok_or(Errno::STALE)?;
                self.broker.xattr_of_open(&open.file, call)
            }
        }
    }

    /// Like [`xattr_call`](Self::xattr_call), for a call that reads. A masked file shows nothing.
    fn read_xattrs(&mut self, id: NodeId, call: XattrCall) -> io::Result<Option<Vec<u8>>> {
        let location = self.locate_if_named(id)?;
        let is_masked = match &location {
            Some(at) => self.view(at.view)?.hides_xattrs(&at.path, &at.entry),
            None => self.was_masked(id)?,
        };
        if is_masked {
            return Ok(None);
        }
        self.xattr_call(id, location.as_ref(), call)
    }

    /// Returns the names of a node's attributes, each with a NUL after it.
    pub(super) fn list_xattrs(&mut self, id: NodeId) -> io::Result<Vec<u8>> {
        if id == ROOT {
            return Ok(Vec::new());
        }
        let names = self.read_xattrs(id, XattrCall::List);
        // Programs that copy a file would stop at an error.
        let names = names.inspect_err(|error| debug!(%error, node = id, "cannot list attributes"));
        Ok(names.unwrap_or_default().unwrap_or_default())
    }

    pub(super) fn get_xattr(&mut self, id: NodeId, name: &OsStr) -> io::Result<Option<Vec<u8>>> {
        self.read_xattrs(id, XattrCall::Get(name.as_bytes().into()))
    }

    /// Sets an attribute, or removes it if `value` is `None`. That is a write like any other, so a
    /// guarded file is copied first.
    pub(super) fn set_xattr(
        &mut self,
        id: NodeId,
        name: &OsStr,
        value: Option<&[u8]>,
        flags: u32,
    ) -> io::Result<()> {
        check_name(name.as_bytes())?;
        if self.nodes.get(id)?.writers == 0 {
            self.follow_file_volume(id, false)?;
        }
        let before = self.get_xattr(id, name)?;
        let flags = XattrFlags::from_bits_retain(flags);
        if before.is_some() && flags.contains(XattrFlags::CREATE) {
            return fail(Errno::EXIST);
        }
        if before.is_none() && (value.is_none() || flags.contains(XattrFlags::REPLACE)) {
            return fail(Errno::NODATA);
        }
        // Both values must fit in one record of the journal.
        let length = |value: Option<&[u8]>| value.map_or(0, <[u8]>::len);
        if length(value) > MAX_VALUE_BYTES || length(before.as_deref()) > 2 * MAX_VALUE_BYTES {
            return fail(Errno::NOSPC);
        }

        let location = self.make_writable(id, true)?;
        // The top of a held share has no copy, and nor has a masked file without a name.
        let is_guarded = match &location {
            Some(at) => at.entry.is_guarded_original(),
            None => self.was_masked(id)?,
        };
        if is_guarded {
            return fail(Errno::OPNOTSUPP);
        }
        let change = XattrChange {
            name: name.as_bytes().into(),
            before,
            after: value.map(Vec::from),
        };
        let call = XattrCall::Set(change.name.clone(), change.after.clone());
        self.record_change(id, location.as_ref(), Overwritten::Xattr(change))?;
        self.xattr_call(id, location.as_ref(), call)?;
        self.finish_writing(id);
        Ok(())
    }
}

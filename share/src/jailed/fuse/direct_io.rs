//! Lets a file that is opened only for writing bypass the guest's page cache.
//!
//! Before its first cached write to a file, the guest's kernel asks for the extended attribute
//! `security.capability`. A direct write saves that round trip, and a copy of the data. The cached
//! pages would be of no use, since the next open of a changed file drops them.
//!
//! A cached read that races with a direct write can keep an old page. So only a file that nobody
//! else has open is written directly, and whoever opens it meanwhile bypasses the cache too.

use std::io;

use rustix::fs::OFlags;

use super::files::{has_flag, is_write_open};
use super::nodes::NodeId;
use super::state::State;
use super::wire::{OPEN_DIRECT_IO, OpenOut};

impl State {
    /// Completes the reply to an open with `flags`, which the node `id` has already counted.
    pub(super) fn choose_io_mode(
        &mut self,
        id: NodeId,
        flags: u32,
        mut opened: OpenOut,
    ) -> io::Result<OpenOut> {
        let node = self.nodes.get_mut(id)?;
        let has_other_writers = node.writers > u64::from(is_write_open(flags));
        if !has_other_writers {
            // Only a cached write makes the guest notice at once that the set-id bits are gone.
            node.is_direct = self.can_map_direct_files
                && has_flag(flags, OFlags::WRONLY)
                && node.opens == 1
                && !node.has_set_id;
        }
        if node.is_direct {
            opened.flags |= OPEN_DIRECT_IO;
        }
        Ok(opened)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromBytes, IntoBytes};

    use super::super::wire::{OpenIn, op};
    use super::*;
    use crate::testing::Fixture;

    #[test]
    fn no_cached_read_meets_a_direct_write() {
        let fixture = Fixture::new(&[("read", ""), ("written", ""), ("edited", "")]);
        let guest = fixture.start();
        let is_direct = |path, flags: OFlags| {
            let request = OpenIn {
                flags: flags.bits(),
                open_flags: 0,
            };
            let reply = guest.call(op::OPEN, guest.node(path).unwrap(), &[request.as_bytes()]);
            OpenOut::read_from_bytes(&reply.unwrap()).unwrap().flags & OPEN_DIRECT_IO != 0
        };
        assert!(!is_direct("edited", OFlags::RDWR));
        assert!(!is_direct("read", OFlags::RDONLY));
        assert!(!is_direct("read", OFlags::WRONLY));

        let writer = guest.open("written", OFlags::WRONLY).unwrap();
        assert!(is_direct("written", OFlags::RDONLY));
        guest.close(writer);
        assert!(!is_direct("written", OFlags::RDONLY));
    }
}

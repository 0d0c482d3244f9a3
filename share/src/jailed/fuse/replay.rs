//! Answers the requests with which the guest agent replays the host's changes, so that the guest's
//! kernel raises their inotify events. `belljar_protocol::replay` describes the roles.
//!
//! No request here writes to a file or a store, so none is checked against the rules or recorded.
//! Only the node table changes. Whatever is untrue in a reply has a timeout of zero, so no other
//! thread of the guest sees it.
//!
//! A name's *former* node is the one that the guest had there before the host removed or replaced
//! the file. The guest's watchers are attached to that node. A *phantom* is a node id that stands
//! for no file, and is shown where there is no former node.
//!
//! The guest's root user can send these requests too, and can only confuse its own cache with them.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use belljar_policy::paths::{Disposition, Kind};
use belljar_protocol::replay::Role;
use rustix::io::Errno;

use super::args::{Args, FileName};
use super::locks::AGENT_HANDLE;
use super::nodes::{Backing, Name, NodeId};
use super::send;
use super::state::{Location, State};
use super::wire::{self, Attr, AttrOut, EntryOut, InHeader, OpenOut, ROOT, op};
use crate::common::disk::fail;
use crate::common::view::Layer;
use crate::{Reply, Request};

/// The ids from here up are phantoms. The odd ones are directories.
const FIRST_PHANTOM: NodeId = 1 << 62;
/// A modification time that no real file is likely to have.
const UNLIKELY_MTIME: (i64, u32) = (1, 424_242_424);

/// What the server remembers between the requests of one replayed system call.
#[derive(Debug, Default)]
pub(super) struct Replay {
    phantoms: u32,
    /// The last names that a remover looked up, with the node that it got for each. A rename has two.
    shown: [Option<(Name, NodeId)>; 2],
}

impl Replay {
    fn new_phantom(&mut self, is_dir: bool) -> NodeId {
        self.phantoms = self.phantoms.wrapping_add(1);
        FIRST_PHANTOM + 2 * u64::from(self.phantoms) + u64::from(is_dir)
    }

    fn note_shown(&mut self, name: Name, id: NodeId) {
        // The kernel looks a name up twice if the first answer differs from its cache.
        if self.shown[0].as_ref().is_none_or(|(last, _)| *last != name) {
            self.shown.swap(0, 1);
        }
        self.shown[0] = Some((name, id));
    }

    /// Returns the node that was just shown for each of `names`.
    ///
    /// Fails if the kernel has used its cache instead, which may have the present file. After
    /// `ESTALE` it looks the names up, and repeats the request.
    fn take_shown<const N: usize>(&mut self, names: [&Name; N]) -> io::Result<[NodeId; N]> {
        let shown = std::mem::take(&mut self.shown);
        let mut ids = [0; N];
        for (id, name) in ids.iter_mut().zip(names) {
            let found = shown.iter().flatten().find(|(other, _)| other == name);
            *id = found.ok_or(Errno::STALE)?.1;
        }
        Ok(ids)
    }
}

/// What a name leads to now.
enum Present {
    Nothing,
    Entry(Box<Location>),
    /// The host's changes do not decide what the guest has there, or a replay would do harm.
    Exempt,
}

/// Returns a reply that describes `node` as an empty file or directory, and expires at once.
fn placeholder(node: NodeId, ino: u64, file_type: u32) -> EntryOut {
    let attr = Attr {
        ino,
        mode: file_type | 0o600,
        nlink: 1,
        ..Default::default()
    };
    EntryOut {
        node,
        attr,
        ..Default::default()
    }
}

impl State {
    /// Handles a request from a thread that has `role`.
    pub(super) fn dispatch_replay(
        &mut self,
        role: Role,
        header: &InHeader,
        mut args: Args<'_, impl Request>,
        reply: &mut impl Reply,
    ) -> io::Result<()> {
        let node = header.node;
        match header.opcode {
            op::LOOKUP => {
                let name = (node, args.name()?);
                send(reply, self.lookup_as(role, name, header.pid)?)
            }
            op::GETATTR => send(reply, self.attributes_for_replay(node)?),
            op::SETATTR => {
                // The guest drops its cached pages when it sees the modification time change,
                // except in this reply. So it gets a wrong time that expires at once.
                let mut out = self.attributes_for_replay(node)?;
                out.valid = 0;
                (out.attr.mtime, out.attr.mtime_nsec) = UNLIKELY_MTIME;
                send(reply, out)
            }
            op::OPEN => {
                let opened = OpenOut {
                    handle: AGENT_HANDLE,
                    flags: wire::OPEN_NO_FLUSH,
                    padding: 0,
                };
                send(reply, opened)
            }
            op::FLUSH | op::RELEASE => Ok(()),
            op::MKNOD => {
                args.get::<wire::MknodIn>()?;
                let name = (node, args.name()?);
                send(reply, self.replay_creation(name, false, header.pid)?)
            }
            op::MKDIR => {
                args.get::<wire::MkdirIn>()?;
                let name = (node, args.name()?);
                send(reply, self.replay_creation(name, true, header.pid)?)
            }
            op::UNLINK | op::RMDIR => {
                let name = (node, args.name()?);
                let [id] = self.replay.take_shown([&name])?;
                self.retire(id, &name);
                Ok(())
            }
            op::RENAME => {
                let new_dir = args.get()?;
                let [from, to] = args.strings()?;
                self.replay_rename(
                    (node, FileName::new(&from)?),
                    (new_dir, FileName::new(&to)?),
                )
            }
            _ => fail(Errno::PERM),
        }
    }

    fn lookup_as(&mut self, role: Role, name: Name, pid: u32) -> io::Result<EntryOut> {
        let is_dir = match role {
            Role::Touch { is_dir } | Role::Remove { is_dir } => is_dir,
            Role::Create => {
                self.replay.shown = Default::default();
                false
            }
        };
        let present = match (self.present_at(&name), role) {
            (Present::Exempt, _) => return self.lookup(name.0, name.1, pid),
            (_, Role::Create) => return Ok(EntryOut::default()),
            (Present::Entry(at), Role::Touch { .. }) if at.entry.meta.is_dir() == is_dir => {
                return self.lookup(name.0, name.1, pid);
            }
            (Present::Entry(at), _) => Some(at),
            (Present::Nothing, _) => None,
        };

        let id = match self.former_node(&name, present.as_deref(), is_dir) {
            Some(id) => id,
            None => self.replay.new_phantom(is_dir),
        };
        let entry = self.describe_briefly(id)?;
        if let Ok(node) = self.nodes.get_mut(id) {
            node.lookups = node.lookups.saturating_add(1);
        }
        if matches!(role, Role::Remove { .. }) {
            self.replay.note_shown(name, id);
        }
        Ok(entry)
    }

    fn present_at(&mut self, name: &Name) -> Present {
        if name.0 == ROOT {
            let mut shares = self.shares.iter();
            if shares.any(|share| Path::new(&share.name) == name.1.as_ref()) {
                return Present::Exempt;
            }
            return Present::Nothing;
        }
        // This fails if the directory is a phantom, or is gone too.
        let Ok(dir) = self.locate_dir(name.0) else {
            return Present::Nothing;
        };
        match self.find(&dir, &name.1) {
            Ok(Some(at)) if at.entry.layer != Layer::Host || self.may_be_running(name, &at) => {
                Present::Exempt
            }
            Ok(Some(at)) => Present::Entry(at.into()),
            Ok(None) if matches!(self.is_concealed(&dir, &name.1), Ok(false)) => Present::Nothing,
            _ => Present::Exempt,
        }
    }

    /// Returns whether the guest has the program at `name` open. If its name left the cache, the
    /// program would find "(deleted)" in `/proc/self/exe`.
    fn may_be_running(&self, name: &Name, at: &Location) -> bool {
        let node = self.nodes.find_by_name(name).map(|id| self.nodes.get(id));
        let is_open = matches!(node, Some(Ok(it)) if it.opens > 0 && it.is_backed_by(&at.entry));
        is_open && at.entry.meta.mode() & 0o111 != 0
    }

    /// Returns whether the guest would miss a host's entry at `name`. For a hidden name, the answer
    /// does not depend on whether there is one.
    fn is_concealed(&self, dir: &Location, name: &FileName) -> io::Result<bool> {
        let view = self.view(dir.view)?;
        let path = dir.child(name)?;
        let is_hidden = |kind| view.disposition(&path, kind) == Disposition::Hide;
        Ok(is_hidden(Kind::File) || is_hidden(Kind::Directory) || view.host.stat(&path)?.is_some())
    }

    /// Returns the node at `name`, if it is of the wanted type and was made for another file than
    /// `present`.
    fn former_node(&self, name: &Name, present: Option<&Location>, is_dir: bool) -> Option<NodeId> {
        let id = self.nodes.find_by_name(name)?;
        let node = self.nodes.get(id).ok()?;
        let is_present = present.is_some_and(|at| {
            node.has_file_type(&at.entry) && node.watched_inode == Backing::of(&at.entry)
        });
        // The size of an open file must be right, or its mappings would be cut short.
        let has_size = node.opens == 0 || self.descriptors.has(id);
        (node.file_type.is_dir() == is_dir && !is_present && has_size).then_some(id)
    }

    /// Describes a former node or a phantom, in a reply that expires at once.
    fn describe_briefly(&mut self, id: NodeId) -> io::Result<EntryOut> {
        if id >= FIRST_PHANTOM {
            let is_dir = id % 2 == 1;
            let file_type = if is_dir { libc::S_IFDIR } else { libc::S_IFREG };
            return Ok(placeholder(id, id, file_type));
        }
        let node = self.nodes.get(id)?;
        let links = u32::try_from(node.names.len()).unwrap_or(u32::MAX);
        let mut entry = placeholder(id, node.ino, node.file_type.as_raw_mode());
        let own = |at: &Location| node.is_backed_by(&at.entry);
        let location = self.locations(id)?.flatten().find(own);
        if let Ok(known) = self.entry_out(id, location.as_ref()) {
            entry.attr = known.attr;
        }
        entry.attr.nlink = entry.attr.nlink.max(links).max(1);
        Ok(entry)
    }

    fn attributes_for_replay(&mut self, id: NodeId) -> io::Result<AttrOut> {
        self.getattr(id).or_else(|_| {
            Ok(AttrOut {
                attr: self.describe_briefly(id)?.attr,
                ..Default::default()
            })
        })
    }

    /// Returns the entry that the host has created, or a phantom if it is gone or of another type.
    fn replay_creation(&mut self, name: Name, is_dir: bool, pid: u32) -> io::Result<EntryOut> {
        let fits = |at: &Location| {
            let meta = &at.entry.meta;
            if is_dir {
                meta.is_dir()
            } else {
                meta.is_file()
            }
        };
        match self.present_at(&name) {
            Present::Exempt => fail(Errno::EXIST),
            Present::Entry(at) if fits(&at) => self.lookup(name.0, name.1, pid),
            _ => {
                let phantom = self.replay.new_phantom(is_dir);
                self.describe_briefly(phantom)
            }
        }
    }

    /// Returns whether the node `id` is backed by the file that has `name` now.
    fn is_present_node(&mut self, id: NodeId, name: &Name) -> bool {
        let Present::Entry(at) = self.present_at(name) else {
            return false;
        };
        self.nodes
            .get(id)
            .is_ok_and(|it| it.is_backed_by(&at.entry))
    }

    /// Takes `name` from the node `id`, which the guest's kernel is about to treat as deleted. A
    /// file keeps it if the node has been rebound to the present file meanwhile.
    fn retire(&mut self, id: NodeId, name: &Name) {
        if self.nodes.find_by_name(name) != Some(id) {
            return;
        }
        let is_present = self.is_present_node(id, name);
        let Ok(node) = self.nodes.get_mut(id) else {
            return;
        };
        node.watched_inode = node.backing;
        if node.file_type.is_dir() {
            // The kernel never uses a deleted directory's inode again.
            node.created = None;
        } else if is_present {
            return;
        }
        self.nodes.remove_name(name);
        if self.descriptors.check_room_to_pin().is_ok() {
            self.after_unlinking(Some(id));
        }
    }

    /// Gives the former node at `from` its new name, so that watches and open files follow it.
    fn replay_rename(&mut self, from: Name, to: Name) -> io::Result<()> {
        let [moved, displaced] = self.replay.take_shown([&from, &to])?;
        self.retire(displaced, &to);
        if self.nodes.find_by_name(&from) != Some(moved) {
            return Ok(());
        }
        let share_of = |id| self.nodes.get(id).ok().map(|node| node.share);
        let can_move = share_of(to.0) == share_of(moved) && self.nodes.find_by_name(&to).is_none();
        if self.is_present_node(moved, &from) {
            let node = self.nodes.get_mut(moved)?;
            node.watched_inode = node.backing;
        } else if can_move {
            self.nodes.add_name(moved, to);
            self.nodes.remove_name(&from);
            self.nodes.get_mut(moved)?.followed_at = None;
        } else {
            self.nodes.remove_name(&from);
        }
        Ok(())
    }

    /// Returns the node of the directory at `location`, if the host has moved it there and the guest
    /// looks it up before the replay. Takes its old name from it.
    pub(super) fn take_moved_dir(&mut self, location: &Location) -> Option<NodeId> {
        let entry = &location.entry;
        let created = entry.meta.created().ok().filter(|_| entry.meta.is_dir())?;
        let id = self
            .nodes
            .find_by_backing(location.share, Backing::of(entry))?;
        let node = self.nodes.get(id).ok()?;
        // Inode numbers are reused, and a bind mount can give a directory two names.
        let has_name = |at: Location| node.is_backed_by(&at.entry);
        if node.created != Some(created) || self.locations(id).ok()?.flatten().any(has_name) {
            return None;
        }
        for name in node.names.clone() {
            self.nodes.remove_name(&name);
        }
        self.nodes.get_mut(id).ok()?.followed_at = None;
        if entry.disposition != Disposition::Local {
            self.broker.watch(location.view, &location.path);
        }
        Some(id)
    }
}

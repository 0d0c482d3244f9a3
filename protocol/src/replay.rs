//! How the host's changes to shared files become inotify events in the guest.
//!
//! A guest's kernel raises events only for the guest's own system calls. So the guest agent
//! *replays* each change: it calls `unlink` for a file that the host has deleted, and so on. The
//! file server answers as if the change had not happened yet, and changes nothing.
//!
//! Every FUSE request carries its thread's group id. A thread that replays has the id of a
//! [`Role`], so the server needs no state to tell such a request from a real one.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// A name in the root of the shares that stands for every place outside them. Only a thread with a
/// [`Role`] finds it.
pub const OUTSIDE: &str = "outside";

/// An arbitrary group id, far above those of users and containers.
const FIRST_GROUP: u32 = 0xfffe_b110;

/// One change that the host has made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostChange {
    /// The share's name, followed by the path in that share.
    pub path: OsString,
    /// Whether the path is, or was, a directory.
    pub is_dir: bool,
    /// What happened there.
    pub kind: ChangeKind,
}

/// What happened at a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ChangeKind {
    /// `IN_CREATE`.
    Created,
    /// `IN_DELETE`.
    Deleted,
    /// `IN_MOVED_FROM` for the path given here, and then `IN_MOVED_TO`.
    RenamedFrom(OsString),
    /// `IN_MOVED_TO`, from a place that the guest does not see.
    MovedIn,
    /// `IN_MOVED_FROM`, to such a place.
    MovedOut,
    /// `IN_MODIFY`.
    Modified,
    /// `IN_ATTRIB`.
    AttributesChanged,
    /// `IN_CLOSE_WRITE`.
    Closed,
    /// No event. The guest only drops what it has cached.
    Outdated,
}

/// What a thread is replaying, and so what the file server shows it when it looks a name up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`is_dir` says which type of entry is shown")]
pub enum Role {
    /// The name is free.
    Create,
    /// The name has its present entry, or else its former one.
    Touch { is_dir: bool },
    /// The name has its former entry, and never its present one.
    Remove { is_dir: bool },
}

impl Role {
    const ALL: [Self; 5] = [
        Self::Create,
        Self::Touch { is_dir: false },
        Self::Touch { is_dir: true },
        Self::Remove { is_dir: false },
        Self::Remove { is_dir: true },
    ];

    /// Returns the group id of a thread with this role.
    pub fn group(self) -> u32 {
        match self {
            Self::Create => FIRST_GROUP,
            Self::Touch { is_dir } => FIRST_GROUP + 1 + u32::from(is_dir),
            Self::Remove { is_dir } => FIRST_GROUP + 3 + u32::from(is_dir),
        }
    }

    /// Returns the role of a thread with this group id, if it has one.
    pub fn of_group(group: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.group() == group)
    }
}

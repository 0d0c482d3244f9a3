//! The messages that the jailed file server sends to the supervisor: broker calls and write
//! notices.
//!
//! The *broker* is the supervisor's thread that makes the changes which the jail forbids. That
//! thread also watches for the host's edits, and a *write notice* tells it that an edit was the
//! guest's own. A *view* is one shared directory as the guest sees it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::disk::{NameEffect, raw_path};
use super::mask::MaskCall;
use super::view::Layer;
use super::xattrs::XattrCall;

/// The size limit of an encoded [`Call`]. It fits the longest path with every byte escaped.
pub(crate) const MAX_CALL_BYTES: usize = 32 << 10;

/// A request to the broker, sent as one packet of JSON. The reply is an errno, or 0 for success.
#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    /// Changes the mode or times of a file in a view.
    Change(Target, MetadataChange),
    /// Changes the mode or times of a file that has no name in any view. The file's descriptor is
    /// attached to the packet.
    ChangeOpen(MetadataChange),
    /// Reads or changes extended attributes. Without a target, the file's descriptor is attached.
    Xattr(Option<Target>, XattrCall),
    /// Gives the owner full access to a path for a moment. In a store, the path starts at the
    /// store's own directory.
    Lend {
        view: usize,
        layer: Layer,
        #[serde(with = "raw_path")]
        path: PathBuf,
        is_for_journal: bool,
    },
    /// Ends the latest loan.
    TakeBack,
    /// Opens the file that has the name of a single-file volume now, and attaches it to the reply.
    /// Attaches nothing if that is still the file with the device and inode number in `current`.
    OpenFileVolume {
        share: usize,
        write: bool,
        current: Option<(u64, u64)>,
    },
    /// Says that the server is about to refuse a request, to keep the reserve on the file system of
    /// the attached descriptor. Succeeds only if the supervisor has freed some space there.
    MakeRoom,
    /// Says that the journal has grown. Fails if its logs are over their limit even after thinning.
    ThinJournal,
    /// Attaches to the reply a list of the files that git tracks beneath a directory.
    ListTracked {
        view: usize,
        #[serde(with = "raw_path")]
        dir: PathBuf,
    },
    /// A request about a masked file.
    Mask(MaskCall),
    /// Says that the server has refused to change the file at this absolute path, because it belongs
    /// to a git checkout that the guest cannot see. This call has no reply.
    OtherCheckout(#[serde(with = "raw_path")] PathBuf),
    /// Says that the guest has used its `local` version of this path, although the host's is newer.
    /// This call has no reply.
    OutdatedLocal {
        view: usize,
        #[serde(with = "raw_path")]
        path: PathBuf,
    },
    /// Watches a directory, and succeeds only if every change in it will be reported.
    ConfirmWatch(Target),
    /// Watches a directory that the guest has looked up. This call has no reply.
    Watch {
        view: usize,
        #[serde(with = "raw_path")]
        dir: PathBuf,
    },
    /// Tells what has become of the guest's claim on an SQLite database in WAL mode. This call has
    /// no reply.
    Wal {
        view: usize,
        #[serde(with = "raw_path")]
        path: PathBuf,
        claim: WalClaim,
    },
}

/// A step in the guest's use of an SQLite database in WAL mode, which only one side can have open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum WalClaim {
    Granted,
    Released,
    /// The host or another sandbox has the database open.
    Refused,
}

/// A change to a file's metadata that the jail forbids the server to make itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum MetadataChange {
    Mode(u32),
    /// The access and modification times, in seconds and nanoseconds as `utimensat` takes them.
    Times([(i64, i64); 2]),
}

/// Identifies a file without a descriptor, so that the broker can open the file itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct Target {
    /// The index of the view.
    pub(crate) view: usize,
    pub(crate) layer: Layer,
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    /// The expected inode number. The call fails if another file has replaced this one.
    pub(crate) ino: u64,
}

impl Target {
    pub(crate) fn new(view: usize, layer: Layer, path: &Path, ino: u64) -> Self {
        Self {
            view,
            layer,
            path: path.into(),
            ino,
        }
    }
}

/// Tells the supervisor that the guest has just changed a path, so that the watcher does not report
/// the change back to the guest. It holds a [`path_key`] or a [`name_key`], and the time from
/// [`now_nanos`].
pub(crate) type WriteNotice = [[u8; 8]; 2];

/// Returns the notice for the change with this key.
pub(crate) fn write_notice(key: u64) -> WriteNotice {
    [key.to_ne_bytes(), now_nanos().to_ne_bytes()]
}

/// Returns the key of a change to the name `path`.
pub(crate) fn name_key(view: usize, path: &Path, effect: NameEffect) -> u64 {
    path_key(view, path).wrapping_add(1 + effect as u64)
}

/// Returns a hash of a path in a view. The server and the supervisor compute the same value,
/// because they are the same program and the hasher has no random seed.
pub(crate) fn path_key(view: usize, path: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    (view, path).hash(&mut hasher);
    hasher.finish()
}

/// Returns the time in nanoseconds since 1970, or 0 if the clock is set earlier than that.
pub(crate) fn now_nanos() -> i64 {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since.as_nanos().try_into().unwrap_or(i64::MAX)
}

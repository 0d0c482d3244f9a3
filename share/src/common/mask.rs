//! What the file server and the supervisor tell each other about *masked* files, which the guest
//! reads with a *placeholder* for each secret value.
//!
//! The server never parses such a file. It passes the file's descriptor to the supervisor, and
//! serves the copy that it gets back. The copy has the file's length, so the attributes need no
//! change.
//!
//! Every write to a masked name goes to the held store, except an append to one of git's logs. So
//! the guest has no way to the host's inode: no hard link, no rename, and no write that changes how
//! the text is parsed. If the host's file has nothing to mask, the server moves the held file to the
//! host as soon as the guest closes it.

use std::path::{Path, PathBuf};

use belljar_policy::paths::Format;
use serde::{Deserialize, Serialize};

use super::disk::raw_path;
use super::view::{Entry, Layer, View};

/// A name that the rules mask.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MaskedName {
    /// The absolute path on the host.
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    pub(crate) format: Format,
}

/// A request to the supervisor. All but `Moved` come with a file's descriptor.
#[derive(Serialize, Deserialize)]
pub(crate) enum MaskCall {
    /// Attaches the masked copy to the reply. Fails with `EACCES` if the file cannot be parsed.
    Read(MaskedName),
    /// Succeeds if the file has nothing to mask. Fails with `EPERM` if it has, and with `EACCES` if
    /// it cannot be parsed.
    Check(MaskedName),
    /// Records that the guest wrote the file, which is about to replace the host's. Fails with
    /// `EPERM` if the file has a placeholder in it.
    Adopt(MaskedName),
    /// Fails with `ESTALE` if the host has renamed the file to a masked name.
    CheckRenamed,
    /// Says that a masked file has moved with its directory. The paths are absolute.
    Moved {
        #[serde(with = "raw_path")]
        from: PathBuf,
        #[serde(with = "raw_path")]
        to: PathBuf,
    },
}

impl Entry {
    /// Returns the format if this is a host file that the guest may read only as a masked copy.
    pub(crate) fn host_mask(&self) -> Option<Format> {
        let is_host_file = self.layer == Layer::Host && self.meta.is_file();
        self.scope.mask().filter(|_| is_host_file)
    }
}

impl View {
    pub(crate) fn masked_name(&self, path: &Path, format: Format) -> MaskedName {
        let path = self.config.path.join(path);
        MaskedName { path, format }
    }
}

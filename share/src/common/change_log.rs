//! The format of the change log, which lists the shared files that the guest has changed. The
//! jailed file server writes the log, and the supervisor reads it for the summary at exit. A shared
//! file is one whose writes go straight to the host.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{RootDir, digest, raw_path};

/// The size at which the server stops writing the log. The summary then says "at least".
pub(crate) const MAX_LOG_BYTES: u64 = 64 << 20;

/// One line of the log. It describes a shared file as it was before the guest first changed it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ChangeLogEntry {
    #[serde(with = "raw_path")]
    pub(crate) path: PathBuf,
    /// False if the guest created the file.
    pub(crate) existed: bool,
    /// For a `package.json`, the digest of its scripts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) scripts: Option<String>,
}

/// Returns a digest of the `scripts` in a `package.json`. Returns `None` if `path` is not such a
/// file, or if the file has no scripts. For a file that cannot be read or parsed, returns a value
/// that changes whenever the file does.
pub(crate) fn scripts_digest(root: &RootDir, path: &Path) -> Option<String> {
    #[derive(Deserialize)]
    struct Package {
        scripts: Option<serde_json::Value>,
    }

    if !path.ends_with("package.json") {
        return None;
    }
    // A package manager cannot read a file that this user cannot stat.
    let Ok(Some(meta)) = root.stat(path) else {
        return None;
    };
    let Some(text) = root.read_small_file(path) else {
        // The file is too large or unreadable, so its ctime stands in for the digest.
        return Some(format!("{}.{}", meta.ctime(), meta.ctime_nsec()));
    };
    match serde_json::from_slice::<Package>(&text) {
        Ok(package) => Some(digest(package.scripts?.to_string().as_bytes())),
        // Package managers accept files that this parser rejects, so any change to one counts.
        Err(_) => Some(digest(&text)),
    }
}

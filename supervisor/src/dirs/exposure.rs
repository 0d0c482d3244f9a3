//! Remembers which of the host's directories guests have been able to write to.
//!
//! A share is a host directory or file that a guest sees. A guest may have left a program or a
//! symlink in a writable one, so the host must not trust what it finds there, even after the
//! sandbox is gone.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

use super::{Dirs, LOCAL, directory_key, real_path};
use crate::error::{Error, Result};

/// The directory of markers, in the state directory. Each writable share has an empty file there. A
/// workspace needs none, because its directory in [`LOCAL`] serves as its marker.
const SHARED: &str = "shared";
/// Used when no entry of `PATH` is safe. An empty `PATH` would mean the current directory.
const FALLBACK_PATH: &str = "/usr/bin:/bin";

/// Creates the marker for `share`, which is a real path. Call this before a guest can write there.
pub(super) fn record(dirs: &Dirs, share: &Path) -> Result<()> {
    let marker = dirs.private_dir(SHARED)?.join(directory_key(share));
    File::create(&marker).map_err(Error::file("create", &marker))?;
    Ok(())
}

/// Returns whether the real path `directory` is in the state directory, or in any share that has a
/// marker.
pub(super) fn was_ever_shared(dirs: &Dirs, directory: &Path) -> bool {
    directory.starts_with(real_path(&dirs.state))
        || directory.ancestors().any(|path| has_marker(dirs, path))
}

/// Returns whether `directory` itself has been shared. If that cannot be checked, assumes that it
/// has.
fn has_marker(dirs: &Dirs, directory: &Path) -> bool {
    let key = directory_key(directory);
    [LOCAL, SHARED].iter().any(|kind| {
        let marker = dirs.state.join(kind).join(&key);
        marker.try_exists().unwrap_or(true)
    })
}

/// Returns this process's `PATH` without the entries that are relative, or that lead through
/// `workspace` or a directory which a guest could ever write.
pub(super) fn search_path(dirs: &Dirs, workspace: &Path) -> OsString {
    // No guest will get a workspace that cannot be shared.
    let workspace = dirs.check_shareable(workspace).ok();
    let mut cache = HashMap::new();
    let mut is_exposed = |directory: &Path| {
        *cache.entry(directory.to_owned()).or_insert_with(|| {
            let real = real_path(directory);
            let in_workspace = workspace
                .as_ref()
                .is_some_and(|root| real.starts_with(root));
            in_workspace || was_ever_shared(dirs, &real)
        })
    };

    let path = env::var_os("PATH").unwrap_or_default();
    let safe_entries = env::split_paths(&path)
        .filter(|entry| entry.is_absolute() && !entry.ancestors().any(&mut is_exposed));
    match env::join_paths(safe_entries) {
        Ok(safe_path) if !safe_path.is_empty() => safe_path,
        _ => FALLBACK_PATH.into(),
    }
}

//! Remembers which of the host's directories guests have been able to write to.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

use super::{Dirs, LOCAL, directory_key, real_path};
use crate::error::{Error, Result};

/// An empty file for each share but a workspace, which is known by its `local` directory.
const SHARED: &str = "shared";

/// Call this with a real path, before a guest can write there.
pub(super) fn record(dirs: &Dirs, share: &Path) -> Result<()> {
    let marker = dirs.private(SHARED)?.join(directory_key(share));
    File::create(&marker).map_err(Error::file("create", &marker))?;
    Ok(())
}

/// Whether a guest, now or at any earlier time, could have made an entry of this real directory.
pub(super) fn was_ever_shared(dirs: &Dirs, directory: &Path) -> bool {
    let is_recorded = |key: String| {
        let markers = [LOCAL, SHARED].map(|kind| dirs.state.join(kind).join(&key));
        markers.iter().any(|it| it.try_exists().unwrap_or(true))
    };
    directory.starts_with(real_path(&dirs.state))
        || directory.ancestors().map(directory_key).any(is_recorded)
}

/// See [`Dirs::search_path`].
pub(super) fn search_path(dirs: &Dirs, workspace: &Path) -> OsString {
    let workspace = dirs.shareable(workspace).ok();
    let is_exposed = |step: &Path| {
        let step = real_path(step);
        workspace.as_ref().is_some_and(|it| step.starts_with(it)) || was_ever_shared(dirs, &step)
    };
    let mut judged = HashMap::new();
    let path = env::var_os("PATH").unwrap_or_default();
    let safe = env::split_paths(&path).filter(|entry| {
        let mut judge = |step: &Path| {
            *judged
                .entry(step.to_owned())
                .or_insert_with(|| is_exposed(step))
        };
        entry.is_absolute() && !entry.ancestors().any(&mut judge)
    });
    let safe = env::join_paths(safe).unwrap_or_default();
    // An empty one would mean the current directory.
    if safe.is_empty() {
        "/usr/bin:/bin".into()
    } else {
        safe
    }
}

//! Remembers which of the host's directories guests have been able to write to.

use std::fs::File;
use std::path::Path;

use super::{LOCAL, key};
use crate::{Dirs, Error, Result};

/// An empty file for each share but a workspace, which is known by its `local` directory.
const SHARED: &str = "shared";

/// Call this with a real path, before a guest can write there.
pub(super) fn record(dirs: &Dirs, share: &Path) -> Result<()> {
    let marker = dirs.private(SHARED)?.join(key(share));
    File::create(&marker).map_err(Error::file("create", &marker))?;
    Ok(())
}

/// Whether a guest, now or at any earlier time, could have made an entry of this real directory.
pub(crate) fn was_ever_shared(dirs: &Dirs, directory: &Path) -> bool {
    let is_recorded = |key: String| {
        let markers = [LOCAL, SHARED].map(|kind| dirs.state.join(kind).join(&key));
        markers.iter().any(|it| it.try_exists().unwrap_or(true))
    };
    directory.starts_with(crate::dirs::real(&dirs.state))
        || directory.ancestors().map(key).any(is_recorded)
}

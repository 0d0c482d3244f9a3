//! Facts about a shared directory that its rules depend on.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belljar_policy::paths::Followed;
use tracing::debug;

use crate::common::disk::{RootDir, TempFile};
use crate::common::survey::{Listing, with_other_case};

/// Returns those of the absolute paths in `followed` that are at or beneath `dir`, relative to it.
pub(super) fn paths_beneath(
    dir: &Path,
    followed: &[(PathBuf, Followed)],
) -> Vec<(OsString, Followed)> {
    let inside = followed
        .iter()
        .filter_map(|(target, what)| Some((target.strip_prefix(dir).ok()?.into(), *what)));
    inside.collect()
}

/// Returns whether the directory `dir` ignores case. If it has no name to try, creates one for a
/// moment.
pub(super) fn ignores_case(dir: &Path) -> bool {
    let top = Path::new("");
    let probe = || {
        let root = RootDir::new(dir)?;
        if let Some(answer) = Listing::of(&root, top).ignores_case(&root, top) {
            return Ok(answer);
        }
        let file = TempFile::new(&root, top);
        file.write(&[], 0o600)?;
        let other = with_other_case(file.path().as_os_str());
        std::io::Result::Ok(root.stat(Path::new(&other))?.is_some())
    };
    // The server looks again in each directory that the guest enters.
    probe().unwrap_or_else(|error| {
        debug!(%error, ?dir, "cannot tell whether the directory ignores case");
        false
    })
}

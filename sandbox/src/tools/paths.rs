//! Globs over the host's files.

use std::path::{Path, PathBuf};

use glob::{Pattern, glob};

/// Returns the paths in `directory` that match `pattern`, sorted. Directories that cannot be read,
/// or whose path is not UTF-8, have none.
pub(super) fn matches_in(directory: &Path, pattern: &str) -> Vec<PathBuf> {
    let Some(directory) = directory.to_str() else {
        return Vec::new();
    };
    // `Definition::check` has refused the patterns that are not valid.
    let found = glob(&format!("{}/{pattern}", Pattern::escape(directory)));
    found.into_iter().flatten().flatten().collect()
}

//! The summary's line for the changes that have reached the host and that the user might overlook.

use std::ffi::OsStr;

use belljar::printable;
use belljar::workspace::Notable;

/// The most paths that are named of one kind.
const MAX_NAMED: usize = 20;

/// Returns the line, or `None` if there is nothing to name.
pub fn line(notable: &Notable) -> Option<String> {
    let kinds = [
        ("guarded, but committed or staged", &notable.committed),
        ("instructions for agents", &notable.instructions),
        ("git's settings", &notable.git_settings),
        ("unfinished in git", &notable.unfinished),
        ("not shown by git status", &notable.not_in_status),
        ("new at the top", &notable.new_dot_entries),
    ];
    let mut parts = Vec::new();
    for (label, paths) in kinds.into_iter().filter(|(_, paths)| !paths.is_empty()) {
        parts.push(format!("{label}: {}", join(paths)));
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

/// Joins the first few `paths`, and counts the rest.
pub fn join(paths: &[impl AsRef<OsStr>]) -> String {
    let mut names: Vec<_> = paths.iter().take(MAX_NAMED).map(printable).collect();
    if paths.len() > MAX_NAMED {
        names.push(format!("and {} more", paths.len() - MAX_NAMED));
    }
    names.join(", ")
}

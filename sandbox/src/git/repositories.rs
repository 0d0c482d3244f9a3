//! Finds the workspace's repositories, without walking its files.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::recipe::Home;

/// The most directories that one search looks into.
const MAX_DIRS: usize = 400;
const MAX_POINTER_BYTES: u64 = 8 << 10;

/// Returns the git directories that have a `config`: that of the workspace, or if it is no checkout
/// those of the checkouts directly in it, and then those of their submodules.
pub(super) fn git_dirs(home: &Home, workspace: &Path) -> Vec<PathBuf> {
    let mut found = match common_dir(home, workspace) {
        Some(own) => vec![own],
        None => subdirectories(workspace)
            .filter_map(|dir| common_dir(home, &dir))
            .collect(),
    };
    let mut pending: Vec<_> = found.iter().map(|dir| dir.join("modules")).collect();
    for _ in 0..MAX_DIRS {
        let Some(dir) = pending.pop() else { break };
        if dir.join("config").is_file() {
            pending.push(dir.join("modules"));
            found.push(dir);
        } else {
            pending.extend(subdirectories(&dir));
        }
    }
    found
}

/// Returns the git directory that all worktrees of `checkout` share.
fn common_dir(home: &Home, checkout: &Path) -> Option<PathBuf> {
    let pointer = |file: &Path, prefix: &[u8]| {
        let text = home.read_bytes(file, MAX_POINTER_BYTES).ok()?;
        let target = OsStr::from_bytes(text.strip_prefix(prefix)?.trim_ascii_end());
        home.resolve(&file.with_file_name(target)).ok()
    };
    let dot_git = checkout.join(".git");
    dot_git.symlink_metadata().ok()?;
    let own = pointer(&dot_git, b"gitdir: ").unwrap_or(dot_git);
    let common = pointer(&own.join("commondir"), b"").unwrap_or(own);
    common.is_dir().then_some(common)
}

/// Lists the directories in `dir`, without symlinks. One that cannot be read has none.
fn subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .take(MAX_DIRS)
        .map(|entry| entry.path())
}

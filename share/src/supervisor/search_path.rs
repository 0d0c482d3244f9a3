//! Finds the directories of the user's `PATH` that are inside a shared directory. The user's shell
//! would run a guest's file there in place of any command, so they are held.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::paths::Followed;

/// The variable that has the user's `PATH`, in a process that has removed entries from its own.
pub const USER_PATH_VARIABLE: &str = "BELLJAR_USER_PATH";

/// Returns the entries of the user's `PATH` that are beneath the real directory `shared`. A relative
/// entry starts there. `shared` itself is left out, since every write would be held.
pub(super) fn entries_beneath(shared: &Path) -> Vec<(PathBuf, Followed)> {
    let path = env::var_os(USER_PATH_VARIABLE).or_else(|| env::var_os("PATH"));
    let mut found = Vec::new();
    for entry in env::split_paths(&path.unwrap_or_default()) {
        let written: PathBuf = shared.join(entry).components().collect();
        // The entry itself may be missing, or be a symlink that the guest could replace.
        let real = fs::canonicalize(&written).ok();
        for dir in real.into_iter().chain([written]) {
            if dir.starts_with(shared) && dir != shared {
                found.push((dir, Followed::Target));
            }
        }
    }
    found
}

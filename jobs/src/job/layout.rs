//! Finds the git repositories in a job's working copy, by the names of files alone.
//!
//! The host reads none of them. The paths only tell git, in a guest, where to look.

use std::path::{Path, PathBuf};

use ignore::{DirEntry, WalkBuilder};
use tracing::debug;

use super::Result;
use crate::blocking::spawn_blocking;

/// The limit on the paths in a [`Layout`].
const MAX_PATHS: usize = 500;

/// What may be a repository or a worktree. The paths are absolute, and a parent comes first.
#[derive(Default)]
pub(super) struct Layout {
    /// The directories below the top that have a `.git`.
    pub checkouts: Vec<PathBuf>,
    /// The git directories of submodules.
    pub modules: Vec<PathBuf>,
    /// The git directories of linked worktrees.
    pub worktrees: Vec<PathBuf>,
    /// Whether there are more than [`MAX_PATHS`].
    pub is_cut: bool,
}

impl Layout {
    /// Walks `workspace` on a blocking thread. Follows no symbolic link.
    pub async fn find(workspace: &Path) -> Result<Self> {
        let workspace = workspace.to_owned();
        let found = spawn_blocking(move || Self::walk(&workspace)).await;
        Ok(found.map_err(belljar_sandbox::Error::io("look for repositories"))?)
    }

    fn walk(workspace: &Path) -> Self {
        let top = workspace.to_owned();
        let walk = WalkBuilder::new(workspace)
            .standard_filters(false)
            .filter_entry(move |entry| !is_in_object_store(&top, entry))
            .build();
        let mut layout = Self::default();
        let mut count = 0;
        for entry in walk {
            let entry = match entry {
                Ok(entry) => entry,
                // The job may have removed a directory during the walk.
                Err(error) => {
                    debug!(%error, "skipped a directory that cannot be read");
                    continue;
                }
            };
            let Some(parent) = entry.path().parent() else {
                continue;
            };
            let list = match entry.file_name().as_encoded_bytes() {
                b".git" if parent != workspace => &mut layout.checkouts,
                b"objects" if is_in_git_dir(workspace, parent, "modules") => &mut layout.modules,
                b"gitdir" if is_in_git_dir(workspace, parent, "worktrees") => &mut layout.worktrees,
                _ => continue,
            };
            if count == MAX_PATHS {
                layout.is_cut = true;
                break;
            }
            count += 1;
            list.push(parent.into());
        }
        layout.checkouts.sort();
        layout.modules.sort();
        layout
    }
}

/// Returns whether `path` is in a `.git` beneath `top`, and there in a directory called `name`.
fn is_in_git_dir(top: &Path, path: &Path, name: &str) -> bool {
    let relative = path.strip_prefix(top).unwrap_or(path);
    let mut in_git_dir = relative.iter().skip_while(|part| *part != ".git");
    in_git_dir.any(|part| part == name)
}

/// Returns whether `entry` is directly in a repository's `objects`, which has no other repository.
fn is_in_object_store(top: &Path, entry: &DirEntry) -> bool {
    let parent = entry.path().parent().unwrap_or(top);
    parent.ends_with("objects") && is_in_git_dir(top, parent, ".git")
}

//! Finds the project that a directory belongs to, and applies the restrictions of the projects'
//! files around a workspace.
//!
//! A guest can create a repository in any directory, and so decide where a later search ends. That
//! is why the files above the workspace count too.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_policy::paths::FileRule;
use belljar_policy::{Layer, Layers, Policy};
use belljar_supervisor::real_path;

use super::{PROJECT_FILE, Project};
use crate::{Dirs, Error, Result};

/// Returns the workspace of a command that is run in `dir`: the nearest directory at or above it
/// that is the top of a git checkout or has a `belljar.toml`. Returns `dir` itself if there is none,
/// or if that one cannot be shared, like a home directory with a repository of dotfiles.
pub fn find_workspace(dirs: &Dirs, dir: &Path) -> PathBuf {
    let dir: PathBuf = real_path(dir).components().collect();
    let is_top = |it: &Path| is_checkout(it, &dir) || has_own(it, PROJECT_FILE, &dir);
    nearest_shareable(dirs, &dir, is_top).unwrap_or(dir)
}

/// Returns the top of the checkout that the real path `dir` is in, if that can be shared.
pub(crate) fn find_checkout(dirs: &Dirs, dir: &Path) -> Option<PathBuf> {
    nearest_shareable(dirs, dir, |it| is_checkout(it, dir))
}

/// Like git, this does not look past the top of `dir`'s file system.
fn nearest_shareable(dirs: &Dirs, dir: &Path, is_top: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let device = |path: &Path| fs::metadata(path).ok().map(|meta| meta.dev());
    let top = dir.ancestors().find(|it| is_top(it))?;
    let is_usable = top == dir || (device(top) == device(dir) && dirs.check_shareable(top).is_ok());
    is_usable.then(|| top.into())
}

fn is_checkout(top: &Path, start: &Path) -> bool {
    has_own(top, ".git", start) && (top.join(".git/HEAD").exists() || top.join(".git").is_file())
}

/// Returns whether `dir` has an entry `name` that belongs to the user or to the owner of `start`.
/// Anyone could have put another into `/tmp`.
fn has_own(dir: &Path, name: &str, start: &Path) -> bool {
    fs::symlink_metadata(dir.join(name)).is_ok_and(|entry| {
        entry.uid() == rustix::process::geteuid().as_raw()
            || fs::metadata(start).is_ok_and(|start| start.uid() == entry.uid())
    })
}

/// Adds to `policy` the restrictions of each `belljar.toml` at or above `start`, apart from the
/// workspace's own: its file rules, its deny rules, its review and its mode. Both paths are real, and
/// `start` is in `workspace`.
pub(crate) fn add_enclosing_restrictions(
    policy: &mut Policy,
    dirs: &Dirs,
    workspace: &Path,
    start: &Path,
) -> Result<()> {
    let others = start.ancestors().filter(|dir| *dir != workspace);
    for dir in others.filter(|dir| has_own(dir, PROJECT_FILE, start)) {
        let layers = Layers {
            project: Project::read(dirs, dir)?.map(|project| project.document),
            ..Layers::default()
        };
        // A file that is not trusted can only restrict.
        let (other, _) = Policy::resolve(&layers).map_err(super::Error::from)?;
        if let Ok(inside) = workspace.strip_prefix(dir) {
            let rules = FileRule::within(&other.files, inside).map_err(Error::other)?;
            policy.files.extend(rules);
        } else if let Ok(inside) = dir.strip_prefix(workspace) {
            let rules = other.files.into_iter();
            policy.files.extend(rules.map(|rule| rule.beneath(inside)));
        }
        policy.network.deny.extend(other.network.deny);

        // As with the workspace's own file, the flags and the files that they name come later.
        let mut takes_over = |key: &str| {
            let is_later = |layer| matches!(layer, Layer::File | Layer::Flags);
            let is_free = !policy.origins.get(key).is_some_and(|it| is_later(it.layer));
            let origin = other.origins.get(key).filter(|_| is_free);
            origin.is_some_and(|origin| {
                policy.origins.insert(key.into(), origin.clone());
                true
            })
        };
        if other.review && takes_over("files.review") {
            policy.review = true;
        }
        let mode = other.network.mode;
        if policy.network.mode.is_more_permissive_than(mode) && takes_over("network.mode") {
            policy.network.mode = mode;
        }
    }
    Ok(())
}

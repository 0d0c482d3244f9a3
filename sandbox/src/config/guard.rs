//! Keeps what a policy points at out of the guest's reach.
//!
//! `belljar.toml` is held by its name. But a `--policy` file, an `--env-file`, or the target of a
//! link among the user's dotfiles can have any name, and a guest that rewrote one would decide what
//! the next run may do.

use std::collections::BTreeSet;
use std::path::{self, Path, PathBuf};

use belljar_policy::import::exact_pattern;
use belljar_policy::paths::{Disposition, FileRule};
use belljar_policy::{Layer, Origin, Policy, SecretSource};
use belljar_supervisor::real_path;

/// As many as Linux follows in one path.
const MAX_LINKS: usize = 40;

/// Holds the file at `path` if it lies in the workspace, and likewise each symlink on the way to it.
pub fn hold_file(policy: &mut Policy, workspace: &Path, path: &Path, layer: Layer) {
    let origin = Origin {
        file: Some(path.to_string_lossy().into_owned()),
        ..layer.into()
    };
    policy.files.extend(rules(
        &real_path(workspace),
        path,
        Disposition::Hold,
        &origin,
    ));
}

/// Holds a local image that a file names, and hides each secret's file.
pub(super) fn what_policy_points_at(policy: &mut Policy, workspace: &Path) {
    if let Some(path) = policy.image.as_deref().and_then(belljar_images::local_path)
        && let Some(origin) = policy
            .origins
            .get("image")
            .filter(|origin| origin.file.is_some())
    {
        policy
            .files
            .extend(rules(workspace, path, Disposition::Hold, origin));
    }
    for secret in policy.secrets.values() {
        if let SecretSource::File(path) = &secret.source {
            policy
                .files
                .extend(rules(workspace, path, Disposition::Hide, &secret.origin));
        }
    }
}

fn rules(
    workspace: &Path,
    path: &Path,
    disposition: Disposition,
    origin: &Origin,
) -> Vec<FileRule> {
    let mut places = BTreeSet::new();
    let mut to_follow = Vec::from_iter(path::absolute(path));
    while let Some(path) = to_follow.pop().filter(|_| places.len() <= MAX_LINKS) {
        for link in path.ancestors().filter_map(link_itself) {
            if let (Ok(target), Some(directory)) = (link.read_link(), link.parent())
                && places.insert(link.clone())
            {
                to_follow.push(directory.join(target));
            }
        }
    }
    places.extend(path::absolute(path).map(|path| real_path(&path)));
    let inside = places
        .iter()
        .filter_map(|place| place.strip_prefix(workspace).ok())
        .filter(|place| !place.as_os_str().is_empty());
    inside
        .map(|place| FileRule {
            pattern: exact_pattern(place),
            disposition,
            origin: origin.clone(),
        })
        .collect()
}

/// `path` with every symlink resolved but its own last name.
pub(super) fn link_itself(path: &Path) -> Option<PathBuf> {
    Some(real_path(path.parent()?).join(path.file_name()?))
}

/// Where `path` leads in `workspace`, whether or not it exists, or `None` if it leads out.
pub fn in_workspace(workspace: &Path, path: &Path) -> Option<PathBuf> {
    let mut reached = workspace.to_owned();
    for part in path.components() {
        match part {
            path::Component::ParentDir => drop(reached.pop()),
            _ => reached = real_path(&reached.join(part)),
        }
    }
    Some(reached.strip_prefix(workspace).ok()?.components().collect())
}

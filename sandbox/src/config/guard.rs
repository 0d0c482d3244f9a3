//! Adds file rules that protect the files which a policy is made from or refers to. To hold a file
//! is to keep the guest's writes to it from the host until the user applies them. To hide a file is
//! to keep the guest from seeing it.
//!
//! `belljar.toml` is held by its name. But a policy file that the user names, an environment file,
//! or the target of a symlink among the user's dotfiles can have any name. A guest that rewrote one
//! would decide what the next run may do.

use std::collections::BTreeSet;
use std::path::{self, Path, PathBuf};

use belljar_policy::import::exact_pattern;
use belljar_policy::paths::{Disposition, FileRule};
use belljar_policy::{Layer, Origin, Policy, SecretSource};
use belljar_supervisor::real_path;

/// The number of symlinks that Linux follows in one path.
const MAX_LINKS: usize = 40;

/// Adds a hold rule to `policy` for the file at `path` if it lies in the workspace, and likewise
/// for each symlink on the way to it. The rules name `layer` as their origin.
pub fn hold_file(policy: &mut Policy, workspace: &Path, path: &Path, layer: Layer) {
    let origin = Origin {
        file: Some(path.to_string_lossy().into_owned()),
        ..layer.into()
    };
    policy.files.extend(rules_for_path(
        &real_path(workspace),
        path,
        Disposition::Hold,
        &origin,
    ));
}

/// Adds rules that hold a local image which a policy file names, and that hide each secret's file.
/// Files outside the workspace get no rule.
pub(super) fn protect_referenced_files(policy: &mut Policy, workspace: &Path) {
    if let Some(path) = policy.image.as_deref().and_then(belljar_images::local_path)
        && let Some(origin) = policy
            .origins
            .get("image")
            .filter(|origin| origin.file.is_some())
    {
        policy
            .files
            .extend(rules_for_path(workspace, path, Disposition::Hold, origin));
    }
    for secret in policy.secrets.values() {
        if let SecretSource::File(path) = &secret.source {
            policy.files.extend(rules_for_path(
                workspace,
                path,
                Disposition::Hide,
                &secret.origin,
            ));
        }
    }
}

/// Returns a rule for the real file at `path` and for each symlink that leads to it, as far as they
/// are in the workspace.
fn rules_for_path(
    workspace: &Path,
    path: &Path,
    disposition: Disposition,
    origin: &Origin,
) -> Vec<FileRule> {
    let mut paths = BTreeSet::new();
    let mut to_follow = Vec::from_iter(path::absolute(path));
    while paths.len() <= MAX_LINKS
        && let Some(path) = to_follow.pop()
    {
        for link in path.ancestors().filter_map(resolve_parent) {
            if let (Ok(target), Some(directory)) = (link.read_link(), link.parent())
                && paths.insert(link.clone())
            {
                to_follow.push(directory.join(target));
            }
        }
    }
    paths.extend(path::absolute(path).map(|path| real_path(&path)));

    let inside = paths
        .iter()
        .filter_map(|path| path.strip_prefix(workspace).ok())
        .filter(|path| !path.as_os_str().is_empty());
    inside
        .map(|path| FileRule {
            pattern: exact_pattern(path),
            disposition,
            origin: origin.clone(),
        })
        .collect()
}

/// Returns `path` with every symlink resolved, except in its last component.
pub(super) fn resolve_parent(path: &Path) -> Option<PathBuf> {
    Some(real_path(path.parent()?).join(path.file_name()?))
}

/// Resolves `path`, which need not exist, to a path relative to `workspace`. Returns `None` if it
/// leads out of the workspace.
pub fn in_workspace(workspace: &Path, path: &Path) -> Option<PathBuf> {
    let mut resolved = workspace.to_owned();
    for part in path.components() {
        match part {
            path::Component::ParentDir => {
                resolved.pop();
            }
            _ => resolved = real_path(&resolved.join(part)),
        }
    }
    Some(
        resolved
            .strip_prefix(workspace)
            .ok()?
            .components()
            .collect(),
    )
}

//! Keeps what a policy points at out of the guest's reach.
//!
//! `belljar.toml` is held by its name. But a `--policy` file, a secret's file or a local image
//! can have any name, and a guest that rewrote one would decide what the next run may do.

use std::path::{self, Path, PathBuf};

use belljar_policy::paths::{Disposition, FileRule};
use belljar_policy::{Layer, Origin, Policy, SecretSource};

use crate::dirs::real;

/// Adds a rule for each such path that lies in the workspace.
pub(super) fn what_policy_points_at(policy: &mut Policy, workspace: &Path, files: &[PathBuf]) {
    let mut rules = Vec::new();
    let mut guard = |path: &Path, disposition, origin: &Origin| {
        let patterns = places(path, workspace)
            .into_iter()
            .map(|place| belljar_policy::import::exact_pattern(&place));
        rules.extend(patterns.map(|pattern| FileRule {
            pattern,
            disposition,
            origin: origin.clone(),
        }));
    };
    for path in files {
        let file = Some(path.to_string_lossy().into_owned());
        guard(
            path,
            Disposition::Hold,
            &Origin {
                file,
                ..Layer::File.into()
            },
        );
    }
    if let Some(path) = policy.image.as_deref().and_then(belljar_images::local_path)
        && let Some(origin) = policy
            .origins
            .get("image")
            .filter(|origin| origin.file.is_some())
    {
        guard(path, Disposition::Hold, origin);
    }
    for secret in policy.secrets.values() {
        if let SecretSource::File(path) = &secret.source {
            guard(path, Disposition::Hide, &secret.origin);
        }
    }
    policy.files.extend(rules);
}

/// Where `path` is in the workspace: the file itself, and each symlink on the way to it.
fn places(path: &Path, workspace: &Path) -> Vec<PathBuf> {
    let Ok(path) = path::absolute(path) else {
        return Vec::new();
    };
    let links = path.ancestors().filter(|step| step.is_symlink());
    let links = links.filter_map(|link| Some(real(link.parent()?).join(link.file_name()?)));
    let inside = links
        .chain([real(&path)])
        .filter_map(|place| Some(place.strip_prefix(workspace).ok()?.to_owned()));
    inside
        .filter(|place| !place.as_os_str().is_empty())
        .collect()
}

/// Where `path` leads in `workspace`, whether or not it exists, or `None` if it leads out.
pub fn in_workspace(workspace: &Path, path: &Path) -> Option<PathBuf> {
    let mut reached = workspace.to_owned();
    for part in path.components() {
        match part {
            path::Component::ParentDir => drop(reached.pop()),
            _ => reached = real(&reached.join(part)),
        }
    }
    Some(reached.strip_prefix(workspace).ok()?.components().collect())
}

//! Decides whether to tell the user, once, that a policy could be proposed for a project.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_supervisor::directory_key;
use tracing::debug;

use super::compiled;
use super::survey::ECOSYSTEMS;
use super::tree::Tree;
use crate::Dirs;
use crate::config::PROJECT_FILE;
use crate::devcontainer::DevContainer;

/// Every start in a directory without a manifest repeats the search, so these keep it short.
const MAX_ENTRIES: usize = 500;
const MAX_SUBDIRECTORIES: usize = 20;

/// Returns a manifest of the project in `workspace`, if it has one and no policy file, and only the
/// first time for each directory. The path starts at `workspace`.
pub fn first_manifest_once(dirs: &Dirs, workspace: &Path) -> Option<PathBuf> {
    // The start reports a directory that cannot be shared.
    let workspace = dirs.check_shareable(workspace).ok()?;
    if workspace.ancestors().any(|dir| has(dir, PROJECT_FILE)) {
        return None;
    }
    let manifest = find_manifest(&workspace).or_else(|| {
        let path = DevContainer::find(&workspace).into_iter().next()?;
        Some(path.strip_prefix(&workspace).ok()?.into())
    })?;

    // Without a record the hint would come at every start, so it is then left out.
    let records = dirs.private_dir("suggested").ok()?;
    match File::create_new(records.join(directory_key(&workspace))) {
        Ok(_) => Some(manifest),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => None,
        Err(error) => {
            debug!(%error, "cannot record that a policy was suggested");
            None
        }
    }
}

/// Looks in `workspace`, and one directory deeper.
fn find_manifest(workspace: &Path) -> Option<PathBuf> {
    let manifest_in = |directory: &Path| {
        let mut manifests = ECOSYSTEMS.iter().flat_map(|it| it.manifests);
        manifests.find(|name| has(directory, name))
    };
    if let Some(name) = manifest_in(workspace) {
        return Some(name.into());
    }

    let tree = Tree::open(workspace).ok()?;
    let top = tree.list(PathBuf::new(), MAX_ENTRIES).ok()?;
    if let Some((_, makefile)) = compiled::c(&top).tools.first() {
        return Some(makefile.into());
    }
    let mut names = top.subdirectories().take(MAX_SUBDIRECTORIES);
    names.find_map(|name| {
        let directory = workspace.join(name);
        let manifest = manifest_in(&directory).filter(|_| !has(&directory, ".git"))?;
        Some(Path::new(name).join(manifest))
    })
}

fn has(directory: &Path, name: &str) -> bool {
    directory.join(name).symlink_metadata().is_ok()
}

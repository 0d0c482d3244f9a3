//! Decides whether to tell the user, once, that a policy could be proposed for a project.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use belljar_supervisor::{directory_key, real_path};
use tracing::debug;

use super::survey::ECOSYSTEMS;
use crate::Dirs;
use crate::config::PROJECT_FILE;

/// Returns the name of a manifest in `workspace`, if it has one and no policy file, and only the
/// first time for each directory. This costs a few `stat` calls, so every start can afford it.
pub fn first_manifest_once(dirs: &Dirs, workspace: &Path) -> Option<&'static str> {
    let workspace = real_path(workspace);
    let has = |directory: &Path, name: &str| directory.join(name).symlink_metadata().is_ok();
    if workspace.ancestors().any(|dir| has(dir, PROJECT_FILE)) {
        return None;
    }
    let mut manifests = ECOSYSTEMS.iter().flat_map(|it| it.manifests);
    let manifest = manifests.find(|name| has(&workspace, name))?;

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

//! What belljar keeps for the user, outside every workspace: saved allows and presets.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use belljar_policy::{Document, Layers, Policy, Rule, presets};
use belljar_supervisor::real_path;

use super::{Error, file};
use crate::Dirs;

pub(super) fn per_workspace(dirs: &Dirs, kind: &str, workspace: &Path) -> Result<PathBuf, Error> {
    let directory = dirs
        .private(kind)
        .map_err(|error| Error::State(error.into()))?;
    Ok(directory.join(belljar_supervisor::directory_key(workspace)))
}

fn allows_file(dirs: &Dirs, workspace: &Path) -> Result<PathBuf, Error> {
    Ok(per_workspace(dirs, "allowed", workspace)?.with_extension("toml"))
}

pub(super) fn saved_allows(dirs: &Dirs, workspace: &Path) -> Result<Option<Document>, Error> {
    // Looking is no reason to make the state directory.
    if !dirs.state.join("allowed").exists() {
        return Ok(None);
    }
    file::layer(&allows_file(dirs, workspace)?, &dirs.home)
}

/// Allows `rule` in later sandboxes in `workspace`, and says in which file it is kept.
pub fn save_allow(dirs: &Dirs, workspace: &Path, rule: &Rule) -> Result<PathBuf, Error> {
    let path = allows_file(dirs, &real_path(workspace))?;
    // Two answers may be saved at once, and neither may be lost.
    let lock = || {
        File::open(path.parent().unwrap_or(&path))
            .and_then(|directory| directory.lock().map(|()| directory))
    };
    let _lock = lock().map_err(|error| Error::Write(path.clone(), error))?;
    let mut flags = file::layer(&path, &dirs.home)?.unwrap_or_default();
    flags.allow(rule.clone());
    let (policy, _) = Policy::resolve(&Layers {
        flags,
        ..Layers::default()
    })?;
    replace(
        &path,
        &format!("# Saved for {workspace:?}.\n{}", policy.to_preset()),
    )?;
    Ok(path)
}

fn preset_file(dirs: &Dirs, name: &str) -> Result<PathBuf, Error> {
    presets::check_name(name)?;
    Ok(dirs.config.join("presets").join(format!("{name}.toml")))
}

/// Returns the files of the user's own presets.
pub(super) fn preset_files(dirs: &Dirs) -> impl Iterator<Item = PathBuf> {
    toml_files(dirs.config.join("presets"))
}

/// Returns the directory of the user's own recipes.
pub(crate) fn recipes_dir(dirs: &Dirs) -> PathBuf {
    dirs.config.join("recipes")
}

/// Returns the files of the user's own recipes.
pub(crate) fn recipe_files(dirs: &Dirs) -> impl Iterator<Item = PathBuf> {
    toml_files(recipes_dir(dirs))
}

/// Lists the `.toml` files in `directory`, which most users do not have.
fn toml_files(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == "toml"))
}

/// Those of `names` that are the user's own. If one is unknown, the names of the others come too,
/// so that the error can suggest the nearest.
pub(super) fn presets(dirs: &Dirs, names: &[String]) -> Result<BTreeMap<String, Document>, Error> {
    let mut found = BTreeMap::new();
    for name in names.iter().filter(|name| !presets::is_reserved(name)) {
        let path = preset_file(dirs, name)?;
        let Some(text) = file::read_if_present(&path)? else {
            let others =
                preset_files(dirs).filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned()));
            return Ok(others
                .filter(|other| other != name)
                .map(|other| (other, Document::default()))
                .collect());
        };
        found.insert(
            name.clone(),
            presets::parse(&path.to_string_lossy(), &text)?,
        );
    }
    Ok(found)
}

/// Keeps the network rules of `policy` as the user's preset `name`, and says in which file.
pub fn save_preset(
    dirs: &Dirs,
    name: &str,
    policy: &Policy,
    force: bool,
) -> Result<PathBuf, Error> {
    let path = preset_file(dirs, name)?;
    if presets::is_reserved(name) {
        return Err(Error::ReservedPreset(name.into()));
    }
    if path.exists()
        && !force
        && !policy
            .network
            .presets
            .iter()
            .any(|included| included == name)
    {
        return Err(Error::PresetExists(name.into()));
    }
    replace(&path, &policy.to_preset())?;
    Ok(path)
}

pub(super) fn replace(path: &Path, text: &str) -> Result<(), Error> {
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| crate::files::replace(path, text.as_bytes()))
        .map_err(|error| Error::Write(path.into(), error))
}

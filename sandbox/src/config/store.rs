//! The files that belljar keeps for the user outside every workspace: saved allow rules, presets
//! (named sets of network rules) and recipes (how to install and start a coding agent).

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_policy::{At, Document, Layers, Policy, Rule, presets};
use belljar_supervisor::real_path;
use tracing::{debug, warn};

use super::{Error, file};
use crate::Dirs;

/// Returns the path of the file for `workspace` in the state directory's subdirectory `kind`.
/// Creates that subdirectory if it is missing.
pub(super) fn workspace_state_file(
    dirs: &Dirs,
    kind: &str,
    workspace: &Path,
) -> Result<PathBuf, Error> {
    let directory = dirs
        .private_dir(kind)
        .map_err(|error| Error::State(error.into()))?;
    Ok(directory.join(belljar_supervisor::directory_key(workspace)))
}

/// Returns the path of the file with the saved allow rules of `workspace`. Creates its directory if
/// that is missing.
fn allows_file(dirs: &Dirs, workspace: &Path) -> Result<PathBuf, Error> {
    Ok(workspace_state_file(dirs, "allowed", workspace)?.with_extension("toml"))
}

/// Reads the allow rules that were saved for `workspace`.
pub(super) fn saved_allows(dirs: &Dirs, workspace: &Path) -> Result<Option<Document>, Error> {
    // A read must not create the state directory.
    if !dirs.state.join("allowed").exists() {
        return Ok(None);
    }
    file::read_layer(&allows_file(dirs, workspace)?, &dirs.home)
}

/// Adds `rule` to the allow rules that are saved for later sandboxes in `workspace`, and returns
/// their file. Waits while another process saves a rule.
pub fn save_allow(dirs: &Dirs, workspace: &Path, rule: &Rule) -> Result<PathBuf, Error> {
    edit_saved_allows(dirs, workspace, |rules| rules.push(rule.clone().into()))
}

/// Removes `rule` from the allow rules that are saved for `workspace`, and returns whether it was
/// one of them.
pub fn remove_saved_allow(dirs: &Dirs, workspace: &Path, rule: &Rule) -> Result<bool, Error> {
    let saved = saved_allows(dirs, &real_path(workspace))?.and_then(|saved| saved.network.allow);
    let was_found = saved.iter().flatten().any(|other| other.value == *rule);
    if was_found {
        edit_saved_allows(dirs, workspace, |rules| {
            rules.retain(|other| other.value != *rule);
        })?;
    }
    Ok(was_found)
}

/// Applies `edit` to the allow rules that are saved for `workspace`, and returns their file.
fn edit_saved_allows(
    dirs: &Dirs,
    workspace: &Path,
    edit: impl FnOnce(&mut Vec<At<Rule>>),
) -> Result<PathBuf, Error> {
    let path = allows_file(dirs, &real_path(workspace))?;
    // Two processes may edit the rules at once, and neither edit may be lost.
    let lock = || {
        File::open(path.parent().unwrap_or(&path))
            .and_then(|directory| directory.lock().map(|()| directory))
    };
    let _lock = lock().map_err(|error| Error::Write(path.clone(), error))?;

    let mut flags = file::read_layer(&path, &dirs.home)?.unwrap_or_default();
    edit(flags.network.allow.get_or_insert_default());
    let (policy, _) = Policy::resolve(&Layers {
        flags,
        ..Layers::default()
    })?;
    write_atomically(
        &path,
        &format!("# Saved for {workspace:?}.\n{}", policy.to_preset()),
    )?;
    Ok(path)
}

/// Returns the path of the user's preset `name`. Fails if the name is malformed.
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

/// Lists the `.toml` files in `directory`. The list is empty if the directory is missing, as it is
/// for most users, or cannot be read.
fn toml_files(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(&directory).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.unwrap_or_else(|error| {
        if error.kind() != ErrorKind::NotFound {
            warn!(%error, ?directory, "cannot list the directory");
        }
        Vec::new()
    });
    entries
        .into_iter()
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == "toml"))
}

/// Reads the user's own presets among `names`.
///
/// If one does not exist, this returns an empty document for each of the user's other presets, so
/// that the resolver's error can suggest the nearest name.
pub(super) fn read_presets(
    dirs: &Dirs,
    names: &[String],
) -> Result<BTreeMap<String, Document>, Error> {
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
        debug!(?path, "read a preset");
        found.insert(
            name.clone(),
            presets::parse(&path.to_string_lossy(), &text)?,
        );
    }
    Ok(found)
}

/// Saves the network rules of `policy` as the user's preset `name`, and returns its file.
///
/// Fails if a built-in preset has that name. Without `force`, also fails if the preset exists,
/// unless `policy` includes it, so that none of its rules is lost.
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
    let is_included = policy.network.presets.iter().any(|preset| preset == name);
    if path.exists() && !force && !is_included {
        return Err(Error::PresetExists(name.into()));
    }
    write_atomically(&path, &policy.to_preset())?;
    Ok(path)
}

/// Replaces the file at `path`, and creates its directory if necessary.
pub(super) fn write_atomically(path: &Path, text: &str) -> Result<(), Error> {
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| crate::files::replace(path, text.as_bytes()))
        .map_err(|error| Error::Write(path.into(), error))
}

//! Finds a recipe by its name, among those built in and the user's own.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::presets;

use super::Error;
use super::definition::Definition;
use crate::{Dirs, Result, config};

pub(super) const BUILT_IN: [(&str, &str); 3] = [
    (
        "claude",
        include_str!("../../../belljar/recipes/claude.toml"),
    ),
    ("codex", include_str!("../../../belljar/recipes/codex.toml")),
    (
        "gemini",
        include_str!("../../../belljar/recipes/gemini.toml"),
    ),
];

pub(super) fn find(dirs: &Dirs, name: &str) -> Result<Definition> {
    if presets::check_name(name).is_err() {
        return Err(unknown(dirs, name).into());
    }
    let built_in = BUILT_IN.iter().find(|(known, _)| *known == name);
    let built_in = built_in.map(|(_, text)| Definition::parse(Path::new(name), text));
    let file = directory(dirs).join(format!("{name}.toml"));
    let users = config::read_if_present(&file)?.map(|text| Definition::parse(&file, &text));
    if built_in.is_none() && users.is_none() {
        return Err(unknown(dirs, name).into());
    }
    let mut definition = Definition::default();
    for layer in built_in.into_iter().chain(users) {
        definition.overlay(layer?);
    }
    Ok(definition)
}

/// The user's own recipes.
pub(crate) fn files(dirs: &Dirs) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory(dirs)).into_iter().flatten();
    entries
        .filter_map(|entry| Some(entry.ok()?.path()))
        .filter(|path| path.extension().is_some_and(|end| end == "toml"))
}

fn directory(dirs: &Dirs) -> PathBuf {
    dirs.config.join("recipes")
}

fn unknown(dirs: &Dirs, name: &str) -> Error {
    let users = files(dirs).filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned()));
    let known: BTreeSet<String> = users
        .filter(|name| presets::check_name(name).is_ok())
        .chain(BUILT_IN.map(|(name, _)| name.to_owned()))
        .collect();
    let typed = name.to_lowercase();
    let is_near = |other: &&String| {
        typed.contains(other.as_str()) || strsim::damerau_levenshtein(other, &typed) <= 2
    };
    Error::Unknown {
        name: name.into(),
        near: known.iter().filter(is_near).cloned().collect(),
        known: known.into_iter().collect(),
    }
}

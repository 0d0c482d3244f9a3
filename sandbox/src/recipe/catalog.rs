//! Finds a recipe by its name, among those built in and the user's own. A recipe says how to
//! install, sign in and start a coding agent.

use std::collections::BTreeSet;
use std::path::Path;

use belljar_policy::presets;
use tracing::debug;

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

/// Returns the built-in recipe `name`, with the user's file of that name merged into it. One of the
/// two is enough. Fails if neither exists, or one cannot be parsed.
pub(super) fn find(dirs: &Dirs, name: &str) -> Result<Definition> {
    if presets::check_name(name).is_err() {
        return Err(not_found(dirs, name).into());
    }
    let built_in = BUILT_IN.iter().find(|(known, _)| *known == name);
    let built_in = built_in.map(|(_, text)| Definition::parse(Path::new(name), text));
    let file = config::recipes_dir(dirs).join(format!("{name}.toml"));
    let users = config::read_if_present(&file)?.map(|text| Definition::parse(&file, &text));
    if built_in.is_none() && users.is_none() {
        return Err(not_found(dirs, name).into());
    }
    debug!(
        name,
        built_in = built_in.is_some(),
        user_file = users.is_some(),
        "found a recipe"
    );

    let mut definition = Definition::default();
    for layer in built_in.into_iter().chain(users) {
        definition.overlay(layer?);
    }
    Ok(definition)
}

/// Returns the error for an unknown `name`, with the known and the similar names.
fn not_found(dirs: &Dirs, name: &str) -> Error {
    let users =
        config::recipe_files(dirs).filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned()));
    let known: BTreeSet<String> = users
        .filter(|name| presets::check_name(name).is_ok())
        .chain(BUILT_IN.map(|(name, _)| name.to_owned()))
        .collect();
    let typed = name.to_lowercase();
    let is_similar = |other: &&String| {
        typed.contains(other.as_str()) || strsim::damerau_levenshtein(other, &typed) <= 2
    };
    Error::Unknown {
        name: name.into(),
        near: known.iter().filter(is_similar).cloned().collect(),
        known: known.into_iter().collect(),
    }
}

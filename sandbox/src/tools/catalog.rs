//! Finds a tool by its name, among those built in and the user's own.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use belljar_policy::presets;

use super::Error;
use super::definition::Definition;
use super::paths::matches_in;
use super::setting::read_text;
use crate::{Dirs, Result, files};

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../belljar/tools/", $name, ".toml")))),*]
    };
}

const BUILT_IN: &[(&str, &str)] = &built_in![
    "node",
    "pnpm",
    "yarn",
    "python",
    "uv",
    "rust",
    "go",
    "java",
    "maven",
    "gradle",
    "cc",
    "cmake",
    "autotools",
    "meson"
];
/// What asdf and mise offer for every tool.
const COMMON: &str = include_str!("../../../belljar/tools/common.toml");

/// A tool's name with its definition.
#[derive(Clone, Debug)]
pub(crate) struct Tool {
    pub name: String,
    pub definition: Definition,
}

impl Tool {
    /// Returns the built-in tool `name`, with the user's file of that name added to it. One of the
    /// two is enough.
    pub fn load(dirs: &Dirs, name: &str) -> Result<Self> {
        if presets::check_name(name).is_err() {
            return Err(not_found(dirs, name).into());
        }
        let file = users_dir(dirs).join(format!("{name}.toml"));
        let users = read_if_present(&file)?;
        let mut definition = match BUILT_IN.iter().find(|(known, _)| *known == name) {
            Some((_, text)) => Definition::parse(Path::new(name), text)?,
            None if users.is_some() => Definition::default(),
            None => return Err(not_found(dirs, name).into()),
        };
        let users = users.map(|text| Definition::parse(&file, &text));
        let users = users.transpose()?.unwrap_or_default();

        let names = [&definition.names[..], &users.names, &[name.into()]].concat();
        for other in names.iter().filter(|it| presets::check_name(it).is_ok()) {
            let common = COMMON.replace("{name}", other);
            definition.overlay(Definition::parse(Path::new(name), &common)?);
        }
        definition.overlay(users);
        let name = name.to_owned();
        match definition.check() {
            Ok(()) => Ok(Self { name, definition }),
            Err(problem) => Err(Error::Invalid { name, problem }.into()),
        }
    }

    /// Returns the command that stands for the tool on a `PATH`.
    pub fn main_command(&self) -> &str {
        &self.definition.commands[0]
    }
}

/// Returns the names of all tools.
pub(super) fn names(dirs: &Dirs) -> BTreeSet<String> {
    let files = matches_in(&users_dir(dirs), "*.toml");
    files
        .iter()
        .filter_map(|path| path.file_stem()?.to_str())
        .filter(|name| presets::check_name(name).is_ok())
        .chain(BUILT_IN.iter().map(|(name, _)| *name))
        .map(String::from)
        .collect()
}

/// A command that a tool brings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownCommand {
    /// The command's name.
    pub command: String,
    /// The tool's name.
    pub tool: String,
}

/// Returns the commands of all tools that can be loaded. Each tool's main command comes first.
pub fn commands(dirs: &Dirs) -> Vec<KnownCommand> {
    let mut known = Vec::new();
    for tool in names(dirs).iter().flat_map(|name| Tool::load(dirs, name)) {
        known.extend(
            tool.definition
                .commands
                .into_iter()
                .map(|command| KnownCommand {
                    command,
                    tool: tool.name.clone(),
                }),
        );
    }
    known
}

/// Reads a user's tool file. A broken symlink is an error.
fn read_if_present(path: &Path) -> Result<Option<String>> {
    if (path.symlink_metadata()).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(None);
    }
    let text = files::open_regular(path).and_then(read_text);
    text.map(Some).map_err(crate::Error::file("read", path))
}

fn users_dir(dirs: &Dirs) -> PathBuf {
    dirs.config.join("tools")
}

/// Returns the error for an unknown `name`, with the known and the similar names.
fn not_found(dirs: &Dirs, name: &str) -> Error {
    let known = names(dirs);
    let typed = name.to_lowercase();
    let is_similar = |other: &&String| {
        typed.starts_with(other.as_str()) || strsim::damerau_levenshtein(other, &typed) <= 1
    };
    let near = match commands(dirs).into_iter().find(|it| it.command == typed) {
        Some(command) => vec![command.tool],
        None => known.iter().filter(is_similar).cloned().collect(),
    };
    Error::Unknown {
        name: name.into(),
        near,
        known: known.into_iter().collect(),
    }
}

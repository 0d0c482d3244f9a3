//! The format of a tool's file. docs/tools.md describes each key.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use super::Error;

/// How to recognise, find, copy and install one tool.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Definition {
    /// The commands that the tool brings. The first is looked for on the host's `PATH`.
    pub commands: Vec<String>,
    /// The tool's other names in asdf and mise.
    pub names: Vec<String>,
    /// Globs for the files that show that a project uses the tool.
    pub markers: Vec<String>,
    /// The tools that this one cannot work without.
    pub needs: Vec<String>,
    /// The tools that come along if the host has them or the project uses them.
    pub with: Vec<String>,
    /// Further directories for the guest's `PATH`. `~` is the guest user's home.
    pub path: Vec<String>,
    /// The guest's variables for a copy of the host's tool. `{prefix}` stands for its directory.
    pub env: BTreeMap<String, String>,
    /// Names for version ranges.
    pub aliases: BTreeMap<String, String>,
    /// Where a project states its version. The first that has one counts.
    pub version_files: Vec<Setting>,
    /// Where a project's environment names the directory of the program that it was made with.
    pub environments: Vec<Setting>,
    pub managers: Vec<Manager>,
    pub layouts: Vec<Layout>,
    pub install: Option<Install>,
}

/// A place that may hold one string.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Setting {
    pub file: Option<String>,
    /// A variable of the host, in place of a file.
    pub variable: Option<String>,
    /// A dotted key in a JSON or TOML file.
    pub key: Option<String>,
    /// A regular expression. The value is its groups, joined by dots.
    pub pattern: Option<String>,
    /// Whether the value is the oldest version that works.
    pub at_least: bool,
    /// Whether another version is used if this one cannot be had.
    pub advisory: bool,
}

/// A version manager, or any other directory of installations.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manager {
    pub name: String,
    /// The first of these that exists is the directory to which the other paths are relative.
    pub root: Vec<String>,
    /// Globs for the installations.
    pub installs: Vec<String>,
    /// The directories whose programs run the default version.
    #[serde(default)]
    pub shims: Vec<String>,
    /// Where the default version is set.
    #[serde(default)]
    pub default: Vec<Setting>,
}

/// The files of one kind of installation, as globs that are relative to its directory (the prefix).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Layout {
    /// The first must exist. Each becomes a command, without an extension such as `.js`.
    pub programs: Vec<String>,
    /// Further files that must exist.
    pub requires: Vec<String>,
    /// Whether the prefix may be `/usr`, where most tools belong to the distribution.
    pub in_usr: bool,
    /// The directory that goes on the guest's `PATH`.
    pub path: Option<String>,
    /// With neither a key nor a pattern, the version is the end of the file's name.
    pub version: Option<Setting>,
    /// The files and whole directories that are copied, beside the programs.
    pub files: Vec<String>,
    pub exclude: Vec<String>,
    /// Absolute globs for what a symlink may bring along from outside the prefix.
    pub links: Vec<String>,
}

/// How to install the tool in a build step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Install {
    /// Nothing is installed if the image has these commands. The default is the first command.
    pub provides: Vec<String>,
    /// A shell command that prints the version.
    pub version: Option<String>,
    /// The first package has the tool's version.
    pub apt: Vec<String>,
    /// A regular expression for the packages that can replace the first, with another version.
    pub apt_versions: Option<String>,
    pub apk: Vec<String>,
    pub dnf: Vec<String>,
    /// A shell script, in place of packages. `$VERSION` is the wanted version, or empty.
    pub run: Option<String>,
}

impl Definition {
    /// Parses `text`. Errors name `file`.
    pub fn parse(file: &Path, text: &str) -> Result<Self, Error> {
        toml::from_str(text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            Error::Syntax {
                file: file.into(),
                line: text.bytes().take(start).filter(|&b| b == b'\n').count() + 1,
                message: error.message().into(),
            }
        })
    }

    /// Adds `over` to this definition. What it says about versions and places comes first, and its
    /// `install` replaces ours.
    pub fn overlay(&mut self, over: Self) {
        self.commands.extend(over.commands);
        self.names.extend(over.names);
        self.markers.extend(over.markers);
        self.needs.extend(over.needs);
        self.with.extend(over.with);
        self.path.extend(over.path);
        self.env.extend(over.env);
        self.aliases.extend(over.aliases);
        self.version_files.splice(..0, over.version_files);
        self.environments.splice(..0, over.environments);
        self.managers.splice(..0, over.managers);
        self.layouts.splice(..0, over.layouts);
        self.install = over.install.or(self.install.take());
    }

    /// Returns the first mistake that parsing cannot find.
    pub fn check(&self) -> Result<(), String> {
        if self.commands.is_empty() {
            return Err("`commands` must name at least one command".into());
        }
        if self.layouts.is_empty() && self.install.is_none() {
            return Err("it needs [[layouts]] to copy, or [install]".into());
        }
        let mut relative = Vec::from_iter(&self.markers);
        let mut globs = Vec::from_iter(self.managers.iter().flat_map(|it| &it.installs));
        let mut settings = Vec::from_iter(self.version_files.iter().chain(&self.environments));
        settings.extend(self.managers.iter().flat_map(|it| &it.default));
        for layout in &self.layouts {
            if layout.programs.is_empty() {
                return Err("each layout's `programs` must name at least one program".into());
            }
            relative.extend(layout.programs.iter().chain(&layout.requires));
            relative.extend(layout.files.iter().chain(&layout.path));
            globs.extend(layout.exclude.iter().chain(&layout.links));
            settings.extend(&layout.version);
        }

        let is_name = |part: Component| matches!(part, Component::Normal(_));
        let leads_out = |path: &&&String| !Path::new(path).components().all(is_name);
        if let Some(path) = relative.iter().find(leads_out) {
            return Err(format!("`{path}` must be a relative path without `..`"));
        }
        for glob in relative.into_iter().chain(globs) {
            glob::Pattern::new(glob).map_err(|error| format!("`{glob}`: {}", error.msg))?;
        }
        if settings
            .iter()
            .any(|it| it.file.is_some() == it.variable.is_some())
        {
            return Err("each place for a version needs either `file` or `variable`".into());
        }
        Ok(())
    }
}

//! Decides which version of each tool a sandbox gets, as far as that needs no image.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::catalog::Tool;
use super::installations::{Finder, Installation, best_match};
use super::project::{Project, Unreadable};
use super::used::Obstacle;
use super::version::Requirement;
use super::{Error, contents};
use crate::host_info::HostInfo;
use crate::{Result, printable, real_path};

/// Part of the layers' cache keys. Increase it when layers of an older belljar would be wrong.
const FORMAT_VERSION: u32 = 1;

/// The tools of one sandbox, in the order of their layers.
#[derive(Clone, Debug)]
pub(crate) struct Toolset {
    pub choices: Vec<Choice>,
    /// The version files that were ignored.
    pub unreadable: Vec<Unreadable>,
}

/// One tool, and where it is to come from.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub tool: Tool,
    pub requirement: Option<Requirement>,
    /// The project's file that has the requirement.
    pub required_by: Option<PathBuf>,
    /// The host's installation to copy. Without one, the tool is installed in a build step.
    pub copy: Option<HostCopy>,
    /// Whether the tool is here only because the host has it, and so is never installed.
    pub is_optional: bool,
    /// Everything that the host has, for an error's message.
    on_host: Vec<Installation>,
}

/// An installation that can be copied.
#[derive(Clone, Debug)]
pub(crate) struct HostCopy {
    pub installation: Installation,
    /// The host's home directory, if the installation is in it. What is copied from there belongs
    /// to the guest's user.
    pub home: Option<PathBuf>,
    /// Changes when the installation is replaced or updated.
    stamp: String,
}

impl Toolset {
    /// Chooses for each `NAME[@VERSION]` in `wanted`, and for the tools that those bring.
    /// `writable` has the real paths that the guest can write.
    pub fn select(
        wanted: &[String],
        project: &Project,
        writable: Vec<PathBuf>,
        host: &HostInfo,
    ) -> Result<Self> {
        let versions = wanted.iter().map(|text| match text.split_once('@') {
            Some((name, version)) => (name, Some(version)),
            None => (text.as_str(), None),
        });
        let mut selector = Selector {
            host,
            project,
            finder: Finder::new(host, writable),
            versions: versions.collect(),
            seen: HashSet::new(),
            toolset: Self {
                choices: Vec::new(),
                unreadable: Vec::new(),
            },
        };
        for name in Vec::from_iter(selector.versions.keys().copied()) {
            selector.add(name, false)?;
        }

        // Packages come first, so that projects share these slow steps whatever else they copy. A
        // script comes last, because it may run any other tool.
        let mut toolset = selector.toolset;
        toolset.choices.sort_by_key(|choice| {
            let install = choice.tool.definition.install.as_ref();
            let has_script = install.is_some_and(|it| it.run.is_some());
            (has_script && choice.copy.is_none(), choice.copy.is_some())
        });
        Ok(toolset)
    }

    /// Returns everything that the layers depend on, apart from the image beneath them.
    pub fn cache_key(&self) -> Value {
        let choices = self.choices.iter().map(|it| {
            let requirement = it.requirement.as_ref().map(|it| &it.text);
            let copy = it.copy.as_ref().map(HostCopy::cache_key);
            json!([
                it.tool.name,
                it.tool.definition,
                requirement,
                copy,
                it.is_optional
            ])
        });
        json!([FORMAT_VERSION, Value::from_iter(choices)])
    }
}

impl HostCopy {
    /// Returns everything that the copy's layer depends on, apart from the image beneath it.
    pub fn cache_key(&self) -> String {
        let Self {
            installation,
            home,
            stamp,
        } = self;
        format!("{FORMAT_VERSION} {installation:?} {home:?} {stamp}")
    }
}

impl Choice {
    /// Returns the error for a requirement that cannot be met. `in_image` has the versions that the
    /// image or its distribution offers. `obstacle` says why the host's copy is of no use.
    pub fn unavailable(&self, in_image: &[String], obstacle: Option<Obstacle>) -> Error {
        let name = self.tool.name.clone();
        let mut wanted = name.clone();
        if let Some(requirement) = &self.requirement {
            wanted += &format!(" {}", requirement.text);
        }
        if let Some(file) = &self.required_by {
            wanted += &format!(", which {} asks for,", printable(file));
        }

        let chosen = self.copy.as_ref().map(|it| &it.installation.prefix);
        let others = self.on_host.iter().filter(|it| Some(&it.prefix) != chosen);
        let mut available = Vec::new();
        for installation in others.filter(|it| it.layout.is_some()) {
            let version = printable(installation.version.as_deref().unwrap_or("one"));
            available.push(format!("{version} in {}", printable(&installation.prefix)));
        }
        available.extend(
            in_image
                .iter()
                .map(|it| format!("{it} from the image's distribution")),
        );
        Error::Unavailable {
            name,
            wanted,
            obstacle,
            available,
        }
    }
}

struct Selector<'a> {
    host: &'a HostInfo,
    project: &'a Project,
    finder: Finder<'a>,
    /// The tools that the policy names, with their versions.
    versions: BTreeMap<&'a str, Option<&'a str>>,
    seen: HashSet<String>,
    toolset: Toolset,
}

impl Selector<'_> {
    /// Adds the tool `name` after those that it needs, and before its companions. A companion is
    /// left out if the project does not use it and the host does not have it.
    fn add(&mut self, name: &str, is_companion: bool) -> Result<()> {
        if self.seen.contains(name) {
            return Ok(());
        }
        let tool = Tool::load(&self.host.dirs, name)?;
        let mut choice = self.choose(tool)?;
        choice.is_optional = is_companion
            && !self.versions.contains_key(name)
            && choice.requirement.is_none()
            && self.project.marker(&choice.tool).is_none();
        if choice.is_optional && choice.copy.is_none() {
            return Ok(());
        }

        self.seen.insert(name.into());
        let companions = choice.tool.definition.with.clone();
        for needed in &choice.tool.definition.needs {
            self.add(needed, false)?;
        }
        self.toolset.choices.push(choice);
        companions.iter().try_for_each(|it| self.add(it, true))
    }

    fn choose(&mut self, tool: Tool) -> Result<Choice> {
        let mut on_host = self.finder.installations(&tool);
        self.prefer_environment(&tool, &mut on_host);

        let mut requirement = None;
        let mut required_by = None;
        if let Some(Some(version)) = self.versions.get(tool.name.as_str()) {
            let parsed = Requirement::parse(version, &tool.definition.aliases);
            requirement = Some(parsed.ok_or_else(|| Error::InvalidVersion {
                name: tool.name.clone(),
                version: (*version).into(),
            })?);
        } else if let Some(pin) = self.project.pin(&tool, &mut self.toolset.unreadable) {
            if !pin.is_advisory {
                requirement = Some(pin.requirement);
                required_by = Some(pin.file);
            } else if let Some(position) = best_match(&on_host, &pin.requirement) {
                on_host[..=position].rotate_right(1);
            }
        }

        if requirement.as_ref().is_some_and(Requirement::is_system) {
            on_host.retain(|it| !self.finder.is_managed(&tool, it));
        }
        let position = match &requirement {
            Some(requirement) => best_match(&on_host, requirement),
            None => Some(0),
        };
        let installation = position.and_then(|it| on_host.get(it));
        let home = real_path(&self.host.dirs.home);
        let copy = installation.and_then(|installation| {
            Some(HostCopy {
                stamp: contents::stamp(&installation.prefix, installation.layout.as_ref()?),
                installation: installation.clone(),
                home: installation.prefix.starts_with(&home).then_some(home),
            })
        });
        Ok(Choice {
            tool,
            requirement,
            required_by,
            copy,
            is_optional: false,
            on_host,
        })
    }

    /// Moves the installation that the project's environment was made with to the front. The path
    /// in the environment only picks among the installations that were found without it.
    fn prefer_environment(&self, tool: &Tool, on_host: &mut [Installation]) {
        let mut settings = tool.definition.environments.iter();
        let Some(directory) = settings.find_map(|it| self.project.value(it)) else {
            return;
        };
        let program = real_path(&Path::new(&directory).join(tool.main_command()));
        let prefix = program.ancestors().nth(2);
        if let Some(position) = on_host.iter().position(|it| Some(&*it.prefix) == prefix) {
            on_host[..=position].rotate_right(1);
        }
    }
}

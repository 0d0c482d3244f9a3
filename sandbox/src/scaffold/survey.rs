//! Finds the parts of a project, and collects what they need into one [`Proposal`].

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use belljar_policy::import::exact_pattern;
use belljar_policy::{Document, Layer, NetworkRules, PortMapping, Verdict, presets};

use super::findings::Findings;
use super::proposal::{Access, Commands, Key, Proposal, Setting};
use super::tree::{Directory, Tree};
use super::{compiled, dev_container, hosts, node, python};
use crate::devcontainer::DevContainer;
use crate::tools::{Unreadable, Wanted};
use crate::{Dirs, Error, Result, config, printable};

/// The most values that one list gets, so that the file and the questions stay short.
const MAX_VALUES: usize = 20;

/// A language with its build tools.
pub(super) struct Ecosystem {
    /// A directory with one of these is a project of this kind.
    pub manifests: &'static [&'static str],
    /// Beneath another project of this kind, a directory is a member of that one unless it has one
    /// of these.
    independent: &'static [&'static str],
    describe: fn(&Directory) -> Findings,
}

/// C comes last, because a Makefile beside another manifest is usually for that language.
pub(super) const ECOSYSTEMS: [Ecosystem; 7] = [
    Ecosystem {
        manifests: &["package.json"],
        independent: &node::LOCK_FILES,
        describe: node::describe,
    },
    Ecosystem {
        manifests: &["pyproject.toml", "setup.py", "requirements.txt", "Pipfile"],
        independent: &["uv.lock", "poetry.lock", "Pipfile.lock"],
        describe: python::describe,
    },
    Ecosystem {
        manifests: &["Cargo.toml"],
        independent: &["Cargo.lock"],
        describe: compiled::rust,
    },
    Ecosystem {
        manifests: &["go.mod"],
        independent: &["go.mod"],
        describe: compiled::go,
    },
    Ecosystem {
        manifests: &["pom.xml"],
        independent: &[],
        describe: compiled::maven,
    },
    Ecosystem {
        manifests: &compiled::GRADLE_FILES,
        independent: &["gradlew"],
        describe: compiled::gradle,
    },
    Ecosystem {
        manifests: &["CMakeLists.txt", "meson.build", "configure.ac"],
        independent: &[],
        describe: compiled::c,
    },
];

/// The manifests of other languages, each with the name that a user's own tool file would have.
const OTHER_MANIFESTS: [(&str, &str); 8] = [
    ("Gemfile", "ruby"),
    ("Package.swift", "swift"),
    ("build.sbt", "sbt"),
    ("build.zig", "zig"),
    ("composer.json", "php"),
    ("deno.json", "deno"),
    ("mix.exs", "elixir"),
    ("pubspec.yaml", "dart"),
];

/// Reads the project in `directory`, and returns a policy for it. The policy has no settings if
/// nothing was recognised. This asks the host's package managers for their indexes.
///
/// Fails if the directory must not be shared or cannot be listed, or if the user's own policy or
/// tool files have a mistake.
pub fn propose(dirs: &Dirs, directory: &Path) -> Result<Proposal> {
    let workspace = dirs.check_shareable(directory)?;
    let (mut proposal, downloads) = read_project(dirs, &workspace)?;
    if proposal.settings.is_empty() {
        return Ok(proposal);
    }

    let document = Document::parse("proposal", &proposal.to_toml());
    let document = document.map_err(config::Error::from)?;
    let (policy, _) = config::embedded::load(dirs, &workspace, document, &[], Document::default())?;
    let rules = policy.network.allow.iter();
    let from_preset = rules.filter(|rule| rule.origin.layer == Layer::File);
    let index_hosts = BTreeSet::from_iter(from_preset.map(|rule| rule.value.host.to_string()));
    proposal.index_hosts = index_hosts.into_iter().collect();

    let rules = NetworkRules::new(&policy);
    let is_needed = |(download, _): &(hosts::Download, String)| {
        rules.connect(&download.host, download.port) == Verdict::NoRule
    };
    for (download, file) in downloads.into_iter().filter(is_needed) {
        let setting = Setting::new(Key::Allow, download.rule, &file);
        add_limited(&mut proposal, setting.offered(Access::Host));
    }
    Ok(proposal)
}

/// Returns all that the project's files alone decide, and its downloads with the files that name
/// them.
pub(super) fn read_project(
    dirs: &Dirs,
    workspace: &Path,
) -> Result<(Proposal, Vec<(hosts::Download, String)>)> {
    let tree = Tree::open(workspace).map_err(Error::file("open", workspace))?;
    let directories = tree.directories().map_err(Error::file("list", workspace))?;
    let mut proposal = Proposal::default();
    let mut tools = Tools::default();
    let mut downloads = Vec::new();
    // The directory of each project so far, with the position of its kind in `ECOSYSTEMS`.
    let mut projects = HashSet::new();

    for directory in &directories {
        let is_top = directory.path.as_os_str().is_empty();
        let mut stands_alone = is_top;
        let mut further_tools = Vec::new();
        for (kind, ecosystem) in ECOSYSTEMS.iter().enumerate() {
            let is_within = |kind| {
                let mut ancestors = directory.path.ancestors();
                ancestors.any(|path| projects.contains(&(path, kind)))
            };
            let has_manifest = directory.first(ecosystem.manifests).is_some();
            let is_project = if kind + 1 == ECOSYSTEMS.len() {
                // Inside another project, that project's build is what compiles the C.
                (is_top && has_manifest) || !(0..ECOSYSTEMS.len()).any(is_within)
            } else {
                has_manifest
            };
            if !is_project {
                continue;
            }
            let mut found = (ecosystem.describe)(directory);
            if found.commands.is_empty() {
                continue;
            }
            if is_within(kind) && directory.first(ecosystem.independent).is_none() {
                found.commands.clear();
                found.tools.retain(|(tool, _)| tool == "cc");
            } else {
                stands_alone = true;
            }
            projects.insert((directory.path.as_path(), kind));
            further_tools.append(&mut found.tools);
            add_findings(&mut proposal, directory, found);
        }

        if stands_alone {
            for wanted in directory.wanted_tools(dirs)? {
                tools.add_wanted(directory, wanted);
            }
            for download in hosts::downloads(directory) {
                let file = directory.display(download.file);
                downloads.push((download, file));
            }
        }
        for (tool, file) in further_tools {
            let (name, version) = match tool.split_once('@') {
                Some((name, version)) => (name, Some(version.to_owned())),
                None => (tool.as_str(), None),
            };
            tools.add(name, version, directory.display(file), is_top);
        }
    }

    proposal.ignored = tree.unreadable();
    add_dev_container(&mut proposal, &mut tools, workspace);
    for (manifest, name) in OTHER_MANIFESTS {
        if tools.0.iter().all(|tool| tool.name != name)
            && let Some(directory) = directories.iter().find(|it| it.has(manifest))
        {
            let file = directory.path.join(manifest);
            proposal.missing_tools.push((name, file));
        }
    }
    for tool in tools.0 {
        proposal.add(tool.into_setting());
    }
    if !proposal.settings.is_empty() || proposal.dev_container.is_some() {
        proposal.add(Setting::new(Key::Presets, presets::PACKAGES, ""));
    }
    Ok((proposal, downloads))
}

/// Adds the commands, local patterns and ports of the project in `directory`.
fn add_findings(proposal: &mut Proposal, directory: &Directory, found: Findings) {
    if !found.commands.is_empty() {
        proposal.commands.push(Commands {
            directory: directory.path.clone(),
            lines: found.commands,
        });
    }
    for mut pattern in found.local {
        if pattern.starts_with('/') && !directory.path.as_os_str().is_empty() {
            pattern.insert_str(0, &exact_pattern(&directory.path));
        }
        add_limited(proposal, Setting::new(Key::Local, pattern, ""));
    }
    for (port, file) in found.ports {
        let ports = PortMapping {
            host: port,
            guest: port,
        };
        add_limited(
            proposal,
            Setting::published(ports, &directory.display(file)),
        );
    }
}

/// Adds the settings of the project's main `devcontainer.json`, if it has one.
fn add_dev_container(proposal: &mut Proposal, tools: &mut Tools, workspace: &Path) {
    let Some(path) = DevContainer::find(workspace).into_iter().next() else {
        return;
    };
    let file = path.strip_prefix(workspace).unwrap_or(&path);
    let name = printable(file);
    let causes = match dev_container::read(workspace, &path, &name) {
        Ok(settings) => {
            for tool in settings.tools {
                tools.add(tool, None, name.clone(), false);
            }
            for setting in settings.others {
                add_limited(proposal, setting);
            }
            proposal.dev_container = Some(file.into());
            settings.left_out
        }
        Err(error) => vec![error.with_causes()],
    };
    for cause in causes.into_iter().take(MAX_VALUES) {
        let file = file.into();
        proposal.ignored.push(Unreadable { file, cause });
    }
}

/// Adds `setting`, unless its list is full.
fn add_limited(proposal: &mut Proposal, setting: Setting) {
    let settings = proposal.settings.iter();
    if settings.filter(|other| other.key == setting.key).count() < MAX_VALUES {
        proposal.add(setting);
    } else if !proposal.has(&setting) {
        proposal.full_lists.insert(setting.key.name());
    }
}

/// The tools that the parts of a project use, in the order in which they were found.
#[derive(Default)]
struct Tools(Vec<ToolUse>);

struct ToolUse {
    name: String,
    /// The versions that the project's directories require.
    versions: BTreeSet<String>,
    /// Whether the top of the project uses the tool, in which case its own files choose the version.
    is_top: bool,
    reason: String,
}

impl Tools {
    fn add_wanted(&mut self, directory: &Directory, wanted: Wanted) {
        let mut reason = directory.display(&wanted.file.to_string_lossy());
        if let Some(version) = &wanted.version {
            reason += &format!(": {version}");
        }
        let required = wanted.version.filter(|_| !wanted.is_advisory);
        let is_top = directory.path.as_os_str().is_empty();
        self.add(&wanted.tool, required, reason, is_top);
    }

    fn add(&mut self, name: &str, version: Option<String>, reason: String, is_top: bool) {
        match self.0.iter_mut().find(|tool| tool.name == name) {
            Some(tool) => tool.versions.extend(version),
            None => self.0.push(ToolUse {
                name: name.into(),
                versions: version.into_iter().collect(),
                is_top,
                reason,
            }),
        }
    }
}

impl ToolUse {
    /// A start at the top of the project reads no subdirectory's version, so that is written out.
    fn into_setting(mut self) -> Setting {
        if self.versions.len() > 1 {
            self.reason += ", but other directories ask for other versions";
        } else if let Some(version) = self.versions.first()
            && !self.is_top
        {
            self.name += &format!("@{version}");
            self.reason += ", which this overrides";
        }
        Setting::new(Key::Tools, self.name, &self.reason)
    }
}

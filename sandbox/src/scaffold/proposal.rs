//! The settings that are proposed for a project, and their text as a policy file.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use belljar_policy::{InlineValue, PortMapping};
use serde::Serialize;

use crate::tools::Unreadable;

/// Comments line up at this column, unless a line is longer.
const COMMENT_COLUMN: usize = 32;

/// The ports at which people expect a development server, and no other service of the host's.
const DEVELOPMENT_PORTS: [RangeInclusive<u16>; 8] = [
    1234..=1234,
    3000..=3009,
    4200..=4200,
    4321..=4321,
    5000..=5000,
    5173..=5179,
    8000..=8000,
    8080..=8080,
];

/// A policy for a project, and what else its files showed.
#[derive(Debug, Default)]
pub struct Proposal {
    /// The settings, in the order in which they were found.
    pub settings: Vec<Setting>,
    /// The commands that install and test each part of the project.
    pub commands: Vec<Commands>,
    /// The hosts of the user's own package indexes, which the preset `packages` allows.
    pub index_hosts: Vec<String>,
    /// The `devcontainer.json` that was read, from the project's directory.
    pub dev_container: Option<PathBuf>,
    /// The files, or parts of files, that were ignored.
    pub ignored: Vec<Unreadable>,
    /// The tools that the project uses and that have no tool file, each with its manifest.
    pub missing_tools: Vec<(&'static str, PathBuf)>,
    /// The keys for which the project names more values than are proposed.
    pub full_lists: BTreeSet<&'static str>,
}

/// The commands for one part of a project.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commands {
    /// Where they run, from the project's directory.
    pub directory: PathBuf,
    /// The words of each command. They have no control characters.
    pub lines: Vec<Vec<String>>,
}

/// What a setting would give the guest at the project's own choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Downloads from a host.
    Host,
    /// A port on the host's loopback, where another program may be expected.
    Port,
    /// A directory or file of the host's.
    Mount,
    /// The value of one of the host's variables.
    HostVariable,
    /// A variable in every process, a coding agent included.
    Variable,
}

/// One value of the proposed file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub(super) key: Key,
    /// The value as TOML on one line, which is safe to print.
    pub value: String,
    /// The file that calls for it, which is safe to print. Empty if there is no single one.
    pub reason: String,
    /// Set until the user has accepted the setting. Until then it is written as a comment.
    pub offer: Option<Access>,
}

/// The policy's keys, in the order in which they are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Tools,
    Volumes,
    Env,
    Local,
    Presets,
    Publish,
    Allow,
}

impl Key {
    /// Returns the key's name, or its table's if the table is the list.
    pub(super) fn name(self) -> &'static str {
        let (table, name, _) = self.parts();
        if name.is_empty() { table } else { name }
    }

    /// Returns the key's table, its name and the comment above it.
    fn parts(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Tools => (
                "",
                "tools",
                "Toolchains. Without an @VERSION, the version files beside this one choose it.",
            ),
            Self::Volumes => (
                "",
                "volumes",
                "Your files that the guest sees besides the project.",
            ),
            Self::Env => ("env", "", "Variables for every process in the guest."),
            Self::Local => (
                "files",
                "local",
                "Build files that are kept between runs, and never written to your directory.",
            ),
            Self::Presets => (
                "network",
                "presets",
                "Downloads from the indexes that your own package managers use.",
            ),
            Self::Publish => (
                "network",
                "publish",
                "Servers in the guest that you can open on localhost.",
            ),
            Self::Allow => (
                "network",
                "allow",
                "Further hosts that the project downloads from.",
            ),
        }
    }
}

impl Setting {
    /// `reason` must be safe to print.
    pub(super) fn new(key: Key, value: impl Serialize, reason: &str) -> Self {
        Self {
            key,
            value: InlineValue(value).to_string(),
            reason: reason.into(),
            offer: None,
        }
    }

    /// Returns the setting that publishes a port. At a port such as a database's, the guest could
    /// pose as that service to the user's programs, so any but the usual ones is an offer.
    pub(super) fn published(ports: PortMapping, reason: &str) -> Self {
        let setting = if ports.host == ports.guest {
            Self::new(Key::Publish, ports.guest, reason)
        } else {
            Self::new(Key::Publish, ports, reason)
        };
        let is_usual = DEVELOPMENT_PORTS.iter().any(|it| it.contains(&ports.host));
        if is_usual || ports.host == 0 {
            setting
        } else {
            setting.offered(Access::Port)
        }
    }

    /// Makes this a setting that the user has to accept.
    pub(super) fn offered(self, access: Access) -> Self {
        Self {
            offer: Some(access),
            ..self
        }
    }

    /// Returns the line that starts with `indent` and holds `text`.
    fn line(&self, indent: &str, text: &str) -> String {
        let mark = if self.offer.is_some() { "# " } else { "" };
        let line = format!("{indent}{mark}{text}");
        if self.reason.is_empty() {
            format!("{line}\n")
        } else {
            format!("{line:COMMENT_COLUMN$} # {}\n", self.reason)
        }
    }
}

impl Proposal {
    /// Returns the settings that give `access`, and that the user has not accepted.
    pub fn offers(&self, access: Access) -> Vec<&Setting> {
        let settings = self.settings.iter();
        settings.filter(|it| it.offer == Some(access)).collect()
    }

    /// Puts the settings that give `access` into effect.
    pub fn accept(&mut self, access: Access) {
        for setting in &mut self.settings {
            setting.offer.take_if(|offer| *offer == access);
        }
    }

    /// Returns the text of the policy file.
    pub fn to_toml(&self) -> String {
        let mut settings = Vec::from_iter(&self.settings);
        settings.sort_by_key(|setting| setting.key);
        let mut text = String::new();
        let mut current_table = "";
        for group in settings.chunk_by(|a, b| a.key == b.key) {
            let (table, name, comment) = group[0].key.parts();
            if table != current_table {
                text += &format!("\n[{table}]\n");
                current_table = table;
            } else if table.is_empty() {
                text.push('\n');
            }
            text += &format!("# {comment}\n");
            if group[0].key == Key::Env {
                text.extend(group.iter().map(|item| item.line("", &item.value)));
            } else {
                text += &list(name, group);
            }
        }
        text
    }

    /// Adds `setting`, unless its key has that value already.
    pub(super) fn add(&mut self, setting: Setting) {
        if !self.has(&setting) {
            self.settings.push(setting);
        }
    }

    /// Whether the setting's key has that value.
    pub(super) fn has(&self, setting: &Setting) -> bool {
        let is_same = |other: &Setting| other.key == setting.key && other.value == setting.value;
        self.settings.iter().any(is_same)
    }
}

/// Returns a list on one line if its items need no comments, and otherwise one item on each line.
fn list(name: &str, items: &[&Setting]) -> String {
    let values = Vec::from_iter(items.iter().map(|item| item.value.as_str()));
    let short = format!("{name} = [{}]\n", values.join(", "));
    let is_plain = |item: &&Setting| item.reason.is_empty() && item.offer.is_none();
    if items.iter().all(is_plain) && short.len() <= 100 {
        return short;
    }
    let lines = items
        .iter()
        .map(|item| item.line("  ", &format!("{},", item.value)));
    format!("{name} = [\n{}]\n", String::from_iter(lines))
}

//! What a project's `devcontainer.json` adds to a proposal: its features as tools, and its ports,
//! variables and mounts.

use std::collections::BTreeMap;
use std::path::Path;

use belljar_policy::{EnvValue, InlineValue, Mount, PortMapping};
use belljar_supervisor::spec::{Publish, Volume};

use super::proposal::{Access, Key, Setting};
use crate::devcontainer::DevContainer;
use crate::{Result, printable};

/// The features that have the name of a tool.
const TOOL_FEATURES: [&str; 5] = ["go", "java", "node", "python", "rust"];

/// Stands on both sides of a host variable's name, in place of its value. No value can contain it.
const MARK: char = '\0';

/// The settings of one file.
pub(super) struct Settings {
    pub tools: Vec<&'static str>,
    /// The ports, variables and mounts.
    pub others: Vec<Setting>,
    /// A cause for each setting that belljar ignores, or that a policy cannot express.
    pub left_out: Vec<String>,
}

/// Reads the file at `path`, which the user knows as `name`. This reads none of the host's variables.
pub(super) fn read(workspace: &Path, path: &Path, name: &str) -> Result<Settings> {
    let plain = DevContainer::read(workspace, path)?;
    // Files for both Windows and Linux write the home directory as `HOME` and `USERPROFILE` in a row.
    let mark = |name: &str| (name != "USERPROFILE").then(|| format!("{MARK}{name}{MARK}"));
    let marked = DevContainer::read_with(workspace, path, &mark)?;

    let features = plain.features.iter();
    let features = Vec::from_iter(features.filter_map(|id| Some((id, tool_of_feature(id)?))));
    // A feature that becomes a tool is not left out.
    let is_left_out = |text: &String| features.iter().all(|(id, _)| !text.contains(*id));
    let unsupported = plain.unsupported.iter().map(|it| it.text.to_string());
    let mut settings = Settings {
        tools: features.iter().map(|&(_, tool)| tool).collect(),
        others: Vec::new(),
        left_out: unsupported.filter(is_left_out).collect(),
    };
    for &Publish { host, guest } in &plain.ports {
        let setting = Setting::published(PortMapping { host, guest }, name);
        settings.others.push(setting);
    }

    let variables = marked.container_env.iter().chain(&marked.remote_env);
    for (variable, value) in BTreeMap::from_iter(variables) {
        match env_value(value).filter(|_| is_variable_name(variable)) {
            Some(value) => settings.others.push(env_setting(variable, value, name)),
            None => settings.left_out.push(format!(
                "a policy cannot express the variable {}",
                printable(variable)
            )),
        }
    }
    for volume in &marked.mounts {
        match mount(volume, workspace) {
            Some(mount) => {
                let setting = Setting::new(Key::Volumes, mount, name);
                settings.others.push(setting.offered(Access::Mount));
            }
            None => settings.left_out.push(format!(
                "a policy cannot express the mount on {}",
                printable(&volume.target)
            )),
        }
    }
    Ok(settings)
}

/// Returns the tool that a feature such as `HOST/features/node:1` installs.
fn tool_of_feature(id: &str) -> Option<&'static str> {
    let name = id.rsplit('/').next()?.split(':').next()?;
    TOOL_FEATURES.into_iter().find(|&tool| tool == name)
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Returns `None` for a value that is put together from other variables.
fn env_value(value: &str) -> Option<EnvValue> {
    match Vec::from_iter(value.split(MARK))[..] {
        [text] if !text.contains("${containerEnv:") => Some(EnvValue::Text(text.into())),
        ["", name, ""] if is_variable_name(name) => Some(EnvValue::Host {
            variable: name.into(),
        }),
        _ => None,
    }
}

/// Plain text is an offer too, since a variable such as `NODE_OPTIONS` makes programs run the
/// project's code.
fn env_setting(variable: &str, value: EnvValue, reason: &str) -> Setting {
    let access = match value {
        EnvValue::Text(_) => Access::Variable,
        EnvValue::Host { .. } => Access::HostVariable,
    };
    Setting {
        key: Key::Env,
        value: format!("{variable} = {}", InlineValue(value)),
        reason: reason.into(),
        offer: Some(access),
    }
}

/// Returns `volume` with a source that starts at the project or the home directory, where it can.
/// Returns `None` if it depends on another variable, or if its text would mean something else.
fn mount(volume: &Volume, workspace: &Path) -> Option<Mount> {
    let source = match volume.source.strip_prefix(workspace) {
        Ok(inside) => match inside.strip_prefix(format!("{MARK}HOME{MARK}")) {
            Ok(in_home) => Path::new("~").join(in_home),
            Err(_) => Path::new(".").join(inside),
        },
        Err(_) => volume.source.clone(),
    };
    let mount = Mount {
        source: source.to_str()?.into(),
        target: volume.target.to_str()?.into(),
        readonly: volume.readonly,
    };
    let parsed: Mount = mount.to_string().parse().ok()?;
    (parsed == mount).then_some(mount)
}

//! Finds pip's `index-url`, `extra-index-url` and `find-links`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use belljar_policy::packages::IndexKind;
use url::Url;

use super::built_in::{BuiltIn, pip_program};
use super::collector::MirrorCollector;
use super::ini;
use super::installed::Setting;
use crate::host_tools::{HostTools, ToolResult};

const URL_KEYS: [&str; 3] = ["index-url", "extra-index-url", "find-links"];

/// The guest's URLs, by the key of pip's setting.
pub(super) type Urls = BTreeMap<&'static str, Vec<Url>>;

/// The user's settings.
pub(super) struct Settings {
    /// The values that `pip install` would use, by key.
    values: BTreeMap<String, String>,
    /// Whether `index-url` is pip's built-in one.
    is_built_in: bool,
    /// The host of the built-in index's files, if that index is used.
    files_url: Option<String>,
}

impl Settings {
    /// Reads the settings from `pip config list`, or from the user's files if the host has no pip.
    pub fn query(host: &HostTools, built_in: &BuiltIn) -> ToolResult<Self> {
        let mut values = match pip_program(host) {
            Some(pip) => ask_pip(host, pip)?,
            None => read_user_settings(host)?,
        };
        if !values.contains_key("index-url")
            && let Some(url) = built_in.get(Setting::PipIndex)
        {
            values.insert("index-url".into(), url);
        }
        let is_default = |url: &str| built_in.is_built_in(Setting::PipIndex, url);
        let is_built_in = values.get("index-url").is_none_or(|url| is_default(url));
        let extra = values.get("extra-index-url").map_or("", String::as_str);
        let uses_built_in = is_built_in || extra.split_whitespace().any(is_default);
        Ok(Self {
            files_url: uses_built_in
                .then(|| built_in.get(Setting::PipFiles))
                .flatten(),
            is_built_in,
            values,
        })
    }

    /// Allows the indexes, and writes the guest's `pip.conf`. Returns the guest's URLs, without the
    /// built-in index.
    pub fn apply(self, collector: &mut MirrorCollector) -> Urls {
        let words = |key| {
            self.values
                .get(key)
                .map_or("", String::as_str)
                .split_whitespace()
        };
        let mut trusted: Vec<String> = words("trusted-host").map(str::to_owned).collect();
        let mut chosen = Urls::new();
        let mut text = String::from("[global]\n");
        for key in URL_KEYS {
            let urls: Vec<_> = words(key)
                .filter_map(|url| collector.add(IndexKind::Pip, url))
                .collect();
            // pip accepts plain HTTP from loopback. The guest reaches the host's loopback under
            // another name, so that name has to be marked as trusted.
            let renamed = urls.iter().filter(|url| collector.mirrors.is_loopback(url));
            trusted.extend(renamed.filter_map(|url| url.host_str().map(str::to_owned)));
            if !urls.is_empty() {
                let words: Vec<_> = urls.iter().map(Url::as_str).collect();
                text += &format!("{key} = {}\n", words.join(" "));
                chosen.insert(key, urls);
            }
        }
        if !trusted.is_empty() {
            text += &format!("trusted-host = {}\n", trusted.join(" "));
        }
        if !chosen.is_empty() {
            collector.write("/etc/pip.conf", text);
        }
        if let Some(url) = &self.files_url {
            collector.add(IndexKind::Redirects, url);
        }
        if self.is_built_in {
            chosen.remove("index-url");
        }
        chosen
    }
}

fn ask_pip(host: &HostTools, pip: &str) -> ToolResult<BTreeMap<String, String>> {
    let text = host.stdout(&[pip, "config", "list"])?;
    let mut values = BTreeMap::new();
    // From the weakest section to the strongest. Each line is `section.key='value'`.
    for section in ["global.", "install.", ":env:."] {
        for (key, value) in text
            .lines()
            .filter_map(|line| line.strip_prefix(section)?.split_once('='))
        {
            values.insert(
                key.to_owned(),
                value.trim_matches(['\'', '"']).replace("\\n", " "),
            );
        }
    }
    Ok(values)
}

/// Returns the values that pip would take from its files and variables.
fn read_user_settings(host: &HostTools) -> ToolResult<BTreeMap<String, String>> {
    // From the weakest to the strongest.
    let mut paths = vec![
        PathBuf::from("/etc/xdg/pip/pip.conf"),
        PathBuf::from("/etc/pip.conf"),
        host.home.join(".pip/pip.conf"),
        host.config_home().join("pip/pip.conf"),
    ];
    paths.extend(host.variable("PIP_CONFIG_FILE").map(PathBuf::from));
    let mut files = Vec::new();
    for path in paths {
        let sections = ini::python(&host.read_settings(&path)?);
        files.push(sections.ok_or_else(|| format!("{path:?} is not a valid configuration"))?);
    }

    let mut values = BTreeMap::new();
    for section in ["global", "install"] {
        for (key, value) in files.iter().filter_map(|it| it.get(section)).flatten() {
            values.insert(key.replace('_', "-"), value.clone());
        }
    }
    for key in URL_KEYS.into_iter().chain(["trusted-host"]) {
        let variable = format!("PIP_{}", key.replace('-', "_").to_uppercase());
        values.extend(host.text(&variable).map(|value| (key.into(), value)));
    }
    Ok(values)
}

//! Finds uv's indexes. uv ignores pip's settings, and has the same built-in index.

use std::path::PathBuf;

use belljar_policy::packages::IndexKind;
use toml::{Table, Value};
use url::Url;

use super::built_in::BuiltIn;
use super::collector::MirrorCollector;
use super::installed::Setting;
use super::pip;
use crate::host_tools::{HostTools, ToolResult};

/// uv's weakest configuration file.
const SYSTEM_FILE: &str = "/etc/uv/uv.toml";
/// The variables that replace the built-in index.
const DEFAULT_VARIABLES: [&str; 2] = ["UV_DEFAULT_INDEX", "UV_INDEX_URL"];
const EXTRA_VARIABLES: [&str; 2] = ["UV_INDEX", "UV_EXTRA_INDEX_URL"];
/// The keys that name an index, at the top, under `[pip]` or in an `[[index]]`.
const URL_KEYS: [&str; 4] = ["url", "index-url", "extra-index-url", "find-links"];
/// The other keys that the guest gets. None holds a secret.
const PLAIN_KEYS: [&str; 6] = [
    "name",
    "default",
    "explicit",
    "format",
    "index-strategy",
    "allow-insecure-host",
];

/// The user's settings.
#[derive(Default)]
pub(super) struct Settings {
    file: Table,
    variables: Vec<(&'static str, String)>,
    /// The built-in index and the host of its files, if no setting replaces them.
    built_in: Vec<(IndexKind, String)>,
    /// pip's indexes, if uv is to follow them.
    of_pip: pip::Urls,
}

impl Settings {
    /// Reads uv's files and variables. A user who has neither uv nor settings for it gets the
    /// indexes `of_pip`.
    pub fn query(host: &HostTools, built_in: &BuiltIn, of_pip: pip::Urls) -> ToolResult<Self> {
        let paths = match host.variable("UV_CONFIG_FILE") {
            Some(path) => vec![PathBuf::from(path)],
            None => vec![host.config_home().join("uv/uv.toml"), SYSTEM_FILE.into()],
        };
        let mut settings = Self::default();
        for path in paths {
            // The parser's message would quote a line, which may hold a token.
            let table = toml::from_str(&host.read_settings(&path)?)
                .map_err(|_| format!("{path:?} is not a valid configuration"))?;
            merge(&mut settings.file, table);
        }
        for name in DEFAULT_VARIABLES.into_iter().chain(EXTRA_VARIABLES) {
            let value = host.text(name).map(|value| (name, value));
            settings.variables.extend(value);
        }

        if settings.file.is_empty() && settings.variables.is_empty() && !host.has("uv") {
            settings.of_pip = of_pip;
        } else if !settings.replaces_built_in() {
            for setting in [Setting::PipIndex, Setting::PipFiles] {
                let indexes = built_in.get(setting).map(|url| setting.indexes(&url));
                settings.built_in.extend(indexes.unwrap_or_default());
            }
        }
        Ok(settings)
    }

    fn replaces_built_in(&self) -> bool {
        let indexes = self.file.get("index").and_then(Value::as_array);
        let is_default = |index: &Value| index.get("default") == Some(&Value::Boolean(true));
        let mut variables = self.variables.iter();
        self.file.contains_key("index-url")
            || indexes.is_some_and(|indexes| indexes.iter().any(is_default))
            || variables.any(|(name, _)| DEFAULT_VARIABLES.contains(name))
    }

    /// Allows the indexes, and writes the guest's configuration.
    pub fn apply(self, collector: &mut MirrorCollector) {
        for (kind, url) in &self.built_in {
            collector.add(*kind, url);
        }
        let mut file = for_guest(&self.file, collector);
        for (key, urls) in &self.of_pip {
            let urls: Vec<_> = urls.iter().map(Url::as_str).collect();
            let value = match urls[..] {
                [url] if *key == "index-url" => url.into(),
                _ => urls.into(),
            };
            file.insert((*key).into(), value);
        }
        if !file.is_empty() {
            collector.write(SYSTEM_FILE, file.to_string());
        }

        for (name, value) in &self.variables {
            let indexes = value.split_whitespace().filter_map(|index| {
                // An index is `URL` or `NAME=URL`.
                let named = index
                    .split_once('=')
                    .filter(|(name, _)| !name.contains(':'));
                Some(match named {
                    Some((name, url)) => format!("{name}={}", collector.add(IndexKind::Pip, url)?),
                    None => collector.add(IndexKind::Pip, index)?.into(),
                })
            });
            let indexes: Vec<_> = indexes.collect();
            if !indexes.is_empty() {
                collector.set_variable(name, indexes.join(" "));
            }
        }
    }
}

/// Adds the `weaker` file's settings to `table`, as uv does: arrays are joined.
fn merge(table: &mut Table, weaker: Table) {
    for (key, value) in weaker {
        match (table.get_mut(&key), value) {
            (Some(Value::Array(first)), Value::Array(rest)) => first.extend(rest),
            (Some(Value::Table(first)), Value::Table(rest)) => merge(first, rest),
            (Some(_), _) => {}
            (None, value) => drop(table.insert(key, value)),
        }
    }
}

/// Allows the indexes in `table`, and returns its settings about them, with the guest's URLs.
fn for_guest(table: &Table, collector: &mut MirrorCollector) -> Table {
    let mut result = Table::new();
    for (key, value) in table {
        let mut allow = |url: &Value| {
            let url = collector.add(IndexKind::Pip, url.as_str()?)?;
            Some(Value::from(url.as_str()))
        };
        let value = match (key.as_str(), value) {
            (key, _) if PLAIN_KEYS.contains(&key) => Some(value.clone()),
            (key, Value::Array(urls)) if URL_KEYS.contains(&key) => {
                Some(Value::Array(urls.iter().filter_map(allow).collect()))
            }
            (key, url) if URL_KEYS.contains(&key) => allow(url),
            ("pip", Value::Table(pip)) => Some(for_guest(pip, collector).into()),
            ("index", Value::Array(indexes)) => {
                let indexes = indexes.iter().filter_map(Value::as_table);
                let mut indexes: Vec<_> = indexes.map(|it| for_guest(it, collector)).collect();
                // An index may be a directory of the host.
                indexes.retain(|index| index.contains_key("url"));
                Some(indexes.into())
            }
            _ => None,
        };
        result.extend(value.map(|value| (key.clone(), value)));
    }
    result
}

//! Finds cargo's sparse registries. Stable cargo cannot print its configuration, so this reads the
//! file.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use belljar_policy::packages::IndexKind;
use serde::Deserialize;

use super::built_in::BuiltIn;
use super::collector::MirrorCollector;
use super::installed::Setting;
use crate::host_tools::{HostTools, ToolResult};

/// cargo looks in every directory above a project, so this file applies to any user and any
/// `CARGO_HOME`.
const GUEST_FILE: &str = "/.cargo/config.toml";
const DEFAULT_SOURCE: &str = "crates-io";

/// The parts of cargo's configuration that name indexes.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    source: BTreeMap<String, Entry>,
    registries: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Entry {
    replace_with: Option<String>,
    #[serde(alias = "registry")]
    index: Option<String>,
}

/// The host's cargo registries, as index URLs.
pub(super) struct Registries {
    /// The index for dependencies without a `registry` key, if it is known.
    default: Option<String>,
    /// Whether the configuration replaces crates.io with `default`.
    is_replaced: bool,
    /// The other indexes, by registry name.
    named: BTreeMap<String, String>,
}

impl Registries {
    /// Reads the indexes from cargo's configuration and variables. If those do not replace
    /// crates.io, this runs the host's cargo, if it has one, to learn its built-in index.
    pub fn query(host: &HostTools, built_in: &BuiltIn) -> ToolResult<Self> {
        let config = read_config(host)?;
        let indexes = config
            .registries
            .into_iter()
            .filter_map(|(name, entry)| Some((name, entry.index?)));
        let mut named: BTreeMap<_, _> = indexes.collect();
        for (variable, value) in &host.variables {
            if let Some(name) = variable.to_str().and_then(registry_name)
                && let Some(index) = value.to_str()
            {
                named.insert(name, index.to_owned());
            }
        }

        // Follow `replace-with` from crates.io. The limit on the steps ends a cycle.
        let replacement = |name: &&str| config.source.get(*name)?.replace_with.as_deref();
        let chain =
            std::iter::successors(Some(DEFAULT_SOURCE), replacement).take(config.source.len() + 1);
        let source = chain.last().unwrap_or(DEFAULT_SOURCE);
        let is_replaced = source != DEFAULT_SOURCE;
        let default = if is_replaced {
            let index = config
                .source
                .get(source)
                .and_then(|entry| entry.index.as_ref());
            let index = index.or(named.get(source)).cloned();
            Some(index.ok_or_else(|| format!("its source `{source}` is not a registry"))?)
        } else if host.has("cargo") {
            Some(built_in_index(host)?)
        } else {
            built_in.get(Setting::CargoIndex)
        };
        Ok(Self {
            default,
            is_replaced,
            named,
        })
    }

    /// Allows the sparse indexes, and writes the guest's cargo configuration. Any other index is
    /// skipped, with a warning.
    pub fn apply(self, collector: &mut MirrorCollector) {
        let mut for_guest = |name: &str, index: &str| {
            let url = index
                .strip_prefix("sparse+")
                .and_then(|url| collector.add(IndexKind::Cargo, url));
            if url.is_none() {
                collector.warn(format!("cargo's registry `{name}` is not a sparse one, and git needs more than GET: allow it by name"));
            }
            url.map(|url| toml::Value::from(format!("sparse+{url}")))
        };
        let mut text = String::new();
        if let Some(default) = &self.default
            && let Some(index) = for_guest(DEFAULT_SOURCE, default)
            && self.is_replaced
        {
            text += &format!(
                "source.{DEFAULT_SOURCE}.replace-with = \"host-mirror\"\nsource.host-mirror.registry = {index}\n"
            );
        }
        for (name, index) in &self.named {
            if let Some(index) = for_guest(name, index) {
                text += &format!(
                    "registries.{}.index = {index}\n",
                    toml::Value::from(name.as_str())
                );
            }
        }
        if !text.is_empty() {
            collector.mirrors.files.insert(GUEST_FILE.into(), text);
        }
    }
}

/// Reads the configuration in `CARGO_HOME`. If there is no file, the configuration is empty.
fn read_config(host: &HostTools) -> ToolResult<Config> {
    let home = host
        .variable("CARGO_HOME")
        .map_or_else(|| host.home.join(".cargo"), PathBuf::from);
    // If both files exist, cargo reads the one with the older name.
    for path in ["config", "config.toml"].map(|name| home.join(name)) {
        let text = host.read_settings(&path)?;
        if !text.is_empty() {
            // The parser's message would quote a line, which may hold a token.
            return toml::from_str(&text)
                .map_err(|_| format!("{path:?} is not a valid configuration"));
        }
    }
    Ok(Config::default())
}

/// Returns cargo's built-in index, which is not in any file, by running `cargo fetch` on a dummy
/// package in the tools' directory.
///
/// Given a proxy with an unknown scheme, cargo fails before it opens any connection, and its error
/// names the URL that it was about to fetch.
fn built_in_index(host: &HostTools) -> ToolResult<String> {
    const MANIFEST: &str =
        "package.name = 'ask'\nlib.path = 'lib.rs'\ndependencies.any = '1'\n[workspace]\n";
    let directory = host.directory.path().join("cargo");
    let prepare = || {
        fs::create_dir(&directory).and_then(|()| fs::write(directory.join("Cargo.toml"), MANIFEST))
    };
    prepare().map_err(|error| format!("cannot write in {directory:?}: {error}"))?;

    let mut command = host.command(&["cargo", "fetch"]);
    command
        .current_dir(&directory)
        .env("CARGO_HOME", &directory)
        .envs([
            ("CARGO_HTTP_PROXY", "none://none"),
            ("no_proxy", ""),
            ("NO_PROXY", ""),
            ("CARGO_NET_OFFLINE", "false"),
            ("CARGO_NET_RETRY", "0"),
            ("CARGO_REGISTRIES_CRATES_IO_PROTOCOL", "sparse"),
            ("CARGO_TERM_COLOR", "never"),
        ]);
    let messages = host.run(command)?.stderr;
    let url = messages.split('`').find_map(|quoted| {
        quoted
            .strip_suffix("config.json")
            .filter(|url| url.starts_with("http"))
    });
    Ok(format!(
        "sparse+{}",
        url.ok_or("`cargo fetch` on the host does not say where its index is")?
    ))
}

/// Returns the registry's name if `variable` has the form `CARGO_REGISTRIES_<NAME>_INDEX`.
fn registry_name(variable: &str) -> Option<String> {
    let name = variable
        .strip_prefix("CARGO_REGISTRIES_")?
        .strip_suffix("_INDEX")?;
    Some(name.to_lowercase().replace('_', "-"))
}

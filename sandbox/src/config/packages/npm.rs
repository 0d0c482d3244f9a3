//! Finds the registries of npm, pnpm and Corepack: the default one, and that of each scope.

use std::collections::BTreeMap;
use std::path::Path;

use belljar_policy::packages::IndexKind;
use serde_json::Value;

use super::built_in::BuiltIn;
use super::collector::MirrorCollector;
use super::ini;
use super::installed::{Installed, Setting};
use crate::host_tools::{HostTools, ToolResult};

/// npm's weakest configuration file, so that a project's `.npmrc` and a secret's `~/.npmrc`
/// override it.
const GUEST_FILE: &str = "/etc/npmrc";
/// pnpm's own settings, in the user's configuration directory. Older versions use `rc`.
const PNPM_FILES: [&str; 2] = ["pnpm/rc", "pnpm/auth.ini"];

/// URLs by the name of their setting: `registry` or `@scope:registry`.
pub(super) type Urls = BTreeMap<String, String>;

/// The user's settings.
pub(super) struct Registries {
    urls: Urls,
    /// Whether `registry` is npm's built-in one.
    is_built_in: bool,
    /// The text of each of [`PNPM_FILES`], reduced to its registries.
    of_pnpm: Vec<(&'static str, Urls)>,
    of_corepack: Option<String>,
    /// The public keys with which Corepack checks a registry's signatures.
    corepack_keys: Option<String>,
}

impl Registries {
    /// Reads the registries from `npm config list`, or from the user's files if the host has no
    /// npm. Fails if npm does not show its default registry.
    pub fn query(host: &HostTools, built_in: &BuiltIn) -> ToolResult<Self> {
        let mut own_registry = None;
        let mut urls = if host.has("npm") {
            let (urls, prefix) = ask_npm(host)?;
            // The `npm` on the `PATH` may be a version manager's script.
            let installed = Installed::on_host(vec![Path::new(&prefix).join("bin")]);
            own_registry = installed.read_setting(Setting::NpmRegistry);
            urls
        } else {
            read_user_settings(host)?
        };
        if !urls.contains_key("registry")
            && let Some(url) = built_in.get(Setting::NpmRegistry)
        {
            urls.insert("registry".into(), url);
        }
        let is_built_in = urls.get("registry").is_none_or(|url| {
            own_registry.as_ref() == Some(url) || built_in.is_built_in(Setting::NpmRegistry, url)
        });

        let mut of_pnpm = Vec::new();
        for name in PNPM_FILES {
            of_pnpm.push((name, read_npmrc(host, &host.config_home().join(name))?));
        }
        Ok(Self {
            urls,
            is_built_in,
            of_pnpm,
            of_corepack: host.text("COREPACK_NPM_REGISTRY"),
            corepack_keys: host.text("COREPACK_INTEGRITY_KEYS"),
        })
    }

    /// Allows the registries, and writes the guest's configuration. Returns the guest's URLs, without
    /// the built-in registry.
    pub fn apply(self, collector: &mut MirrorCollector) -> Urls {
        let mut urls = allow(&self.urls, collector);
        if !urls.is_empty() {
            collector.write(GUEST_FILE, npmrc_text(&urls));
            collector.set_variable("NPM_CONFIG_GLOBALCONFIG", GUEST_FILE);
        }

        // Corepack reads no `.npmrc`. With this variable it gets Yarn from that registry too.
        let of_corepack = self
            .of_corepack
            .and_then(|url| collector.add(IndexKind::Npm, &url));
        let of_corepack = of_corepack.map(String::from);
        if let Some(url) = of_corepack.as_ref().or(urls.get("registry")) {
            collector.set_variable("COREPACK_NPM_REGISTRY", url.trim_end_matches('/'));
        }
        if let Some(keys) = self.corepack_keys {
            collector.set_variable("COREPACK_INTEGRITY_KEYS", keys);
        }

        for (name, of_pnpm) in &self.of_pnpm {
            let of_pnpm = allow(of_pnpm, collector);
            if !of_pnpm.is_empty() {
                collector.write(&format!("~/.config/{name}"), npmrc_text(&of_pnpm));
            }
        }
        if self.is_built_in {
            urls.remove("registry");
        }
        // Yarn 1 and newer versions of pnpm ignore npm's variable.
        if !urls.is_empty() {
            collector.write("~/.npmrc", npmrc_text(&urls));
        }
        urls
    }
}

/// Returns whether the setting `key` names a registry.
pub(super) fn is_registry(key: &str) -> bool {
    key == "registry" || (key.starts_with('@') && key.ends_with(":registry"))
}

/// Allows the registries at `urls`, and returns the guest's URLs for them.
pub(super) fn allow(urls: &Urls, collector: &mut MirrorCollector) -> Urls {
    let allowed = urls
        .iter()
        .filter_map(|(key, url)| Some((key.clone(), collector.add(IndexKind::Npm, url)?.into())));
    allowed.collect()
}

fn npmrc_text(urls: &Urls) -> String {
    let lines: Vec<_> = urls
        .iter()
        .map(|(key, url)| format!("{key}={url}\n"))
        .collect();
    lines.concat()
}

/// Returns the registries that the host's npm uses, and the prefix in which it is installed.
fn ask_npm(host: &HostTools) -> ToolResult<(Urls, String)> {
    let text = host.stdout(&["npm", "config", "list", "--json", "--logs-max=0"])?;
    let settings: BTreeMap<String, Value> =
        serde_json::from_str(&text).map_err(|_| "`npm config list --json` prints no JSON")?;
    if !settings.contains_key("registry") {
        return Err(
            "it hides a registry whose URL holds a password. Move the password to `_auth`".into(),
        );
    }
    let prefix = settings.get("prefix").and_then(Value::as_str);
    let registries = settings.iter().filter(|(key, _)| is_registry(key));
    let urls = registries.filter_map(|(key, url)| Some((key.clone(), url.as_str()?.into())));
    Ok((urls.collect(), prefix.unwrap_or_default().into()))
}

/// Returns the registries that npm would take from the user's `.npmrc` and variables.
fn read_user_settings(host: &HostTools) -> ToolResult<Urls> {
    let variable = |key: &str| {
        let name = format!("npm_config_{key}");
        host.text(&name).or_else(|| host.text(&name.to_uppercase()))
    };
    let file = variable("userconfig").map_or_else(|| host.home.join(".npmrc"), Into::into);
    let mut urls = read_npmrc(host, &file)?;
    urls.extend(variable("registry").map(|url| ("registry".into(), url)));
    Ok(urls)
}

fn read_npmrc(host: &HostTools, path: &Path) -> ToolResult<Urls> {
    let text = host.read_settings(path)?;
    let mut settings =
        ini::npmrc(&text).ok_or_else(|| format!("{path:?} is not a valid .npmrc"))?;
    settings.retain(|key, _| is_registry(key));
    Ok(settings)
}

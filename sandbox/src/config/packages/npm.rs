//! Finds npm's default registry, and the registry of each scope.

use std::collections::BTreeMap;

use belljar_policy::packages::IndexKind;
use serde_json::Value;

use super::MirrorCollector;
use crate::host_tools::{HostTools, ToolResult};

/// npm's weakest configuration file, so that a project's `.npmrc` and a secret's `~/.npmrc`
/// override it.
const GUEST_FILE: &str = "/etc/npmrc";

/// The settings `registry` and `@scope:registry`.
pub(super) struct Registries(BTreeMap<String, Value>);

impl Registries {
    /// Reads the registries from `npm config list`. Fails if npm does not show its default
    /// registry.
    pub fn query(host: &HostTools) -> ToolResult<Self> {
        let text = host.stdout(&["npm", "config", "list", "--json", "--logs-max=0"])?;
        let mut settings: BTreeMap<String, Value> =
            serde_json::from_str(&text).map_err(|_| "`npm config list --json` prints no JSON")?;
        settings.retain(|key, _| {
            key == "registry" || (key.starts_with('@') && key.ends_with(":registry"))
        });
        if !settings.contains_key("registry") {
            return Err(
                "it hides a registry whose URL holds a password. Move the password to `_auth`"
                    .into(),
            );
        }
        Ok(Self(settings))
    }

    /// Allows the registries, and writes the guest's npm configuration.
    pub fn apply(self, collector: &mut MirrorCollector) {
        let mut text = String::new();
        for (key, value) in &self.0 {
            if let Some(url) = value.as_str()
                && let Some(url) = collector.add(IndexKind::Npm, url)
            {
                text += &format!("{key}={url}\n");
            }
        }
        collector.mirrors.files.insert(GUEST_FILE.into(), text);
        collector
            .mirrors
            .env
            .insert("NPM_CONFIG_GLOBALCONFIG".into(), GUEST_FILE.into());
    }
}

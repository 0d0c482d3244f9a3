//! npm's registry, and those of its scopes.

use std::collections::BTreeMap;

use belljar_policy::packages::IndexKind;
use serde_json::Value;

use super::Found;
use crate::host_tools::{Answer, HostTools};

/// npm's lowest layer, so that a project's `.npmrc` and a secret's `~/.npmrc` still count.
const GUEST_FILE: &str = "/etc/npmrc";

/// The settings `registry` and `@scope:registry`.
pub(super) struct Registries(BTreeMap<String, Value>);

impl Registries {
    pub fn ask(host: &HostTools) -> Answer<Self> {
        let text = host.ask(&["npm", "config", "list", "--json", "--logs-max=0"])?;
        let mut settings: BTreeMap<String, Value> =
            serde_json::from_str(&text).map_err(|_| "`npm config list --json` prints no JSON")?;
        settings.retain(|key, _| {
            key == "registry" || (key.starts_with('@') && key.ends_with(":registry"))
        });
        if !settings.contains_key("registry") {
            return Err(
                "it does not tell a registry whose URL holds a password. Move that to `_auth`"
                    .into(),
            );
        }
        Ok(Self(settings))
    }

    pub fn apply(self, found: &mut Found) {
        let line = |(key, url): (&String, &Value)| {
            Some(format!(
                "{key}={}\n",
                found.add(IndexKind::Npm, url.as_str()?)?
            ))
        };
        let text = self.0.iter().filter_map(line).collect();
        found.mirrors.files.insert(GUEST_FILE.into(), text);
        found
            .mirrors
            .env
            .insert("NPM_CONFIG_GLOBALCONFIG".into(), GUEST_FILE.into());
    }
}

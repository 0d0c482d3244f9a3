//! Finds pip's `index-url`, `extra-index-url` and `find-links`.

use std::collections::BTreeMap;

use belljar_policy::packages::IndexKind;

use super::MirrorCollector;
use crate::host_tools::{HostTools, ToolResult};

const URL_KEYS: [&str; 3] = ["index-url", "extra-index-url", "find-links"];

/// The values that `pip install` would use, by key.
pub(super) struct Settings(BTreeMap<String, String>);

impl Settings {
    /// Reads the settings from `pip config list`. If they name no index, takes the default one from
    /// pip's help.
    pub fn query(host: &HostTools) -> ToolResult<Self> {
        let list = |pip| {
            host.stdout(&[pip, "config", "list"])
                .map(|text| (pip, text))
        };
        let (pip, text) = list("pip3").or_else(|_| list("pip"))?;
        let mut settings = BTreeMap::new();
        // From the weakest section to the strongest. Each line is `section.key='value'`.
        for section in ["global.", "install.", ":env:."] {
            for (key, value) in text
                .lines()
                .filter_map(|line| line.strip_prefix(section)?.split_once('='))
            {
                settings.insert(
                    key.to_owned(),
                    value.trim_matches(['\'', '"']).replace("\\n", " "),
                );
            }
        }
        if !settings.contains_key("index-url") {
            let help = host.stdout(&[pip, "install", "--help"])?;
            let url = default_index(&help).ok_or("`pip install --help` names no default index")?;
            settings.insert("index-url".into(), url.into());
        }
        Ok(Self(settings))
    }

    /// Allows the indexes, and writes the guest's `pip.conf`.
    pub fn apply(self, collector: &mut MirrorCollector) {
        let values = |key| {
            self.0
                .get(key)
                .into_iter()
                .flat_map(|value| value.split_whitespace())
        };
        let mut trusted: Vec<String> = values("trusted-host").map(str::to_owned).collect();
        let mut text = String::from("[global]\n");
        for key in URL_KEYS {
            let urls: Vec<_> = values(key)
                .filter_map(|url| collector.add(IndexKind::Pip, url))
                .collect();
            // pip accepts plain HTTP from loopback. The guest reaches the host's loopback under
            // another name, so that name has to be marked as trusted.
            let renamed = urls.iter().filter(|url| collector.mirrors.is_loopback(url));
            trusted.extend(renamed.filter_map(|url| url.host_str().map(str::to_owned)));
            if !urls.is_empty() {
                text += &format!(
                    "{key} = {}\n",
                    urls.iter()
                        .map(url::Url::as_str)
                        .collect::<Vec<_>>()
                        .join(" ")
                );
            }
        }
        if !trusted.is_empty() {
            text += &format!("trusted-host = {}\n", trusted.join(" "));
        }
        collector.mirrors.files.insert("/etc/pip.conf".into(), text);
    }
}

/// Extracts pip's default index from its help: `--index-url <url>  Base URL ... (default URL).`
fn default_index(help: &str) -> Option<&str> {
    let (_, option) = help.split_once("--index-url <url>")?;
    let (_, rest) = option.split_once("(default")?;
    Some(rest.split_once(')')?.0.trim())
}

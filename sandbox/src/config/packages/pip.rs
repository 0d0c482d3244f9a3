//! pip's index, its further indexes and its pages of links.

use std::collections::BTreeMap;

use belljar_policy::packages::IndexKind;

use super::Found;
use crate::host_tools::{Answer, HostTools};

const URL_KEYS: [&str; 3] = ["index-url", "extra-index-url", "find-links"];

/// The values that `pip install` would use, by key.
pub(super) struct Settings(BTreeMap<String, String>);

impl Settings {
    pub fn ask(host: &HostTools) -> Answer<Self> {
        let list = |pip| host.ask(&[pip, "config", "list"]).map(|text| (pip, text));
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
            let help = host.ask(&[pip, "install", "--help"])?;
            let url = default_index(&help).ok_or("`pip install --help` names no default index")?;
            settings.insert("index-url".into(), url.into());
        }
        Ok(Self(settings))
    }

    pub fn apply(self, found: &mut Found) {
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
                .filter_map(|url| found.add(IndexKind::Pip, url))
                .collect();
            // pip takes plain HTTP from loopback, but cannot tell that the new name leads there.
            let renamed = urls.iter().filter(|url| found.mirrors.is_loopback(url));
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
        found.mirrors.files.insert("/etc/pip.conf".into(), text);
    }
}

/// pip tells its default only in its help: `--index-url <url>  Base URL ... (default URL).`
fn default_index(help: &str) -> Option<&str> {
    let (_, option) = help.split_once("--index-url <url>")?;
    let (_, rest) = option.split_once("(default")?;
    Some(rest.split_once(')')?.0.trim())
}

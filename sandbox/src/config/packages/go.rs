//! Finds Go's module proxies and its checksum database. `go help environment` describes the
//! variables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use belljar_policy::packages::IndexKind;

use super::built_in::BuiltIn;
use super::collector::MirrorCollector;
use super::installed::{Setting, go_proxy_url, go_sumdb_url};
use crate::host_tools::{HostTools, ToolResult};

/// The last four are patterns of module paths. They keep private modules' names from public servers.
const VARIABLES: [&str; 6] = [
    "GOPROXY",
    "GOSUMDB",
    "GOPRIVATE",
    "GONOPROXY",
    "GONOSUMDB",
    "GOINSECURE",
];

/// The values of those of [`VARIABLES`] that are set.
pub(super) struct Settings(BTreeMap<String, String>);

impl Settings {
    /// Reads the values from `go env`, or from the user's file and variables if the host has no Go.
    pub fn query(host: &HostTools, built_in: &BuiltIn) -> ToolResult<Self> {
        let mut values: BTreeMap<String, String> = if host.has("go") {
            let json = host.stdout(&[&["go", "env", "-json"], &VARIABLES[..]].concat())?;
            serde_json::from_str(&json).map_err(|_| "`go env -json` prints no JSON")?
        } else {
            read_user_settings(host)?
        };
        values.retain(|name, value| VARIABLES.contains(&name.as_str()) && !value.is_empty());
        for (name, setting) in [("GOPROXY", Setting::GoProxy), ("GOSUMDB", Setting::GoSumDb)] {
            if !values.contains_key(name) {
                values.extend(built_in.get(setting).map(|value| (name.into(), value)));
            }
        }
        Ok(Self(values))
    }

    /// Allows the servers, and sets the guest's variables.
    pub fn apply(self, collector: &mut MirrorCollector) {
        for (name, value) in self.0 {
            let value = match name.as_str() {
                "GOPROXY" => allow_proxies(&value, collector),
                "GOSUMDB" => allow_sumdb(&value, collector),
                _ => value,
            };
            collector.set_variable(&name, value);
        }
    }
}

/// Allows each proxy in a list, and returns the guest's list. Each entry ends with the `,` or `|`
/// that says when Go tries the next.
fn allow_proxies(list: &str, collector: &mut MirrorCollector) -> String {
    let mut result = String::new();
    for piece in list.split_inclusive([',', '|']) {
        let entry = piece.trim_end_matches([',', '|']);
        match go_proxy_url(entry) {
            None => result += piece,
            Some(url) => {
                if let Some(url) = collector.add(IndexKind::Redirects, &url) {
                    result += url.as_str().trim_end_matches('/');
                    result += &piece[entry.len()..];
                }
            }
        }
    }
    result
}

/// Allows the database `NAME[+KEY] [URL]`, and returns the guest's setting.
fn allow_sumdb(setting: &str, collector: &mut MirrorCollector) -> String {
    let url = go_sumdb_url(setting).and_then(|url| collector.add(IndexKind::Redirects, &url));
    let mut words = setting.split_whitespace();
    let database = words.next().unwrap_or_default();
    match words.next().and(url) {
        Some(url) => format!("{database} {}", url.as_str().trim_end_matches('/')),
        None => database.into(),
    }
}

/// Returns what `go env -w` has saved, overridden by the variables.
fn read_user_settings(host: &HostTools) -> ToolResult<BTreeMap<String, String>> {
    let file = host.variable("GOENV").map(PathBuf::from);
    let text = host.read_settings(&file.unwrap_or_else(|| host.config_home().join("go/env")))?;
    let saved = text.lines().filter_map(|line| line.split_once('='));
    let mut values: BTreeMap<String, String> = saved
        .map(|(name, value)| (name.into(), value.trim().into()))
        .collect();
    for name in VARIABLES {
        values.extend(host.text(name).map(|value| (name.into(), value)));
    }
    Ok(values)
}

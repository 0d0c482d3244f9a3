//! The rules and guest configuration for the user's package mirrors.
//!
//! A mirror is a package index (for npm, pip or apt, for example) that the host is configured to use.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use url::Url;

use super::{IndexKind, download_only_rule, http_endpoint};
use crate::{HostName, PathPattern, Rule};

/// The user's package indexes, and the guest's configuration for them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mirrors {
    /// The rules that allow `GET` and `HEAD` on each index's host.
    #[serde(skip)]
    pub(crate) rules: Vec<Rule>,
    /// Environment variables for the guest.
    pub env: BTreeMap<String, String>,
    /// The text of files for the guest, by path.
    pub files: BTreeMap<String, String>,
    /// The text of files in the guest user's home, by path. A file that is there already stays.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub default_files: BTreeMap<String, String>,
    /// The host's files to copy to the same path in the guest: apt's public keys.
    pub copies: BTreeSet<PathBuf>,
    /// Generated names for the indexes on the host's loopback, which the guest cannot reach as
    /// `localhost`. Each name maps to one address and port.
    pub loopback: BTreeMap<HostName, SocketAddr>,
    /// Whether an image that may name further indexes has yet to be fetched or built.
    #[serde(skip)]
    pub awaits_image: bool,
}

impl Mirrors {
    /// Allows `GET` and `HEAD` on the whole host of the index at `url`, and has the responses under
    /// the URL's path scanned for download links. Returns the URL that the guest should use,
    /// without credentials or a query, or `None` if `url` is not a usable HTTP or HTTPS URL.
    ///
    /// A loopback address is replaced with a generated name, which is added to `loopback`.
    pub fn add(&mut self, kind: IndexKind, url: &Url) -> Option<Url> {
        let mut url = url.clone();
        let (mut host, port) = http_endpoint(&url)?;
        let paths = paths_under(&url)?;
        url.set_username("").and(url.set_password(None)).ok()?;
        url.set_query(None);

        if let Some(ip) = loopback_address(&host) {
            let label = format!("host-{ip}-{port}").replace(['.', ':'], "-");
            host = format!("{label}.belljar.internal").parse().ok()?;
            url.set_host(Some(host.as_str())).ok()?;
            self.loopback.insert(host.clone(), (ip, port).into());
        }

        self.add_rules(download_only_rule(&host, port), kind, paths);
        Some(url)
    }

    /// Like [`add`](Self::add), for an index that an image names. The user did not choose it, so it
    /// is never on the host's loopback, and it may not have a private address.
    pub fn add_public(&mut self, kind: IndexKind, url: &Url) {
        if let Some((host, port)) = http_endpoint(url)
            && let Some(paths) = paths_under(url)
            && loopback_address(&host).is_none()
        {
            let rule = Rule {
                private: false,
                ..download_only_rule(&host, port)
            };
            self.add_rules(rule, kind, paths);
        }
    }

    /// Adds `rule`, and one that marks its `paths` as an index, unless they are there already.
    fn add_rules(&mut self, rule: Rule, kind: IndexKind, paths: PathPattern) {
        // Only responses under the index's path are scanned for downloads. The host's other pages
        // contain text from package authors, whose links must not be allowed.
        let index = Rule {
            paths: Some(vec![paths]),
            index: Some(kind),
            ..rule.clone()
        };
        for rule in [rule, index] {
            if !self.rules.contains(&rule) {
                self.rules.push(rule);
            }
        }
    }

    /// Returns the rules that allow the indexes.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Returns whether an index has been added on the host and port of `url`.
    pub fn has_host(&self, url: &Url) -> bool {
        http_endpoint(url).is_some_and(|(host, port)| {
            self.rules.iter().any(|rule| rule.host.matches(&host, port))
        })
    }

    /// Returns whether `url`, which [`Mirrors::add`] returned, refers to the host's loopback.
    pub fn is_loopback(&self, url: &Url) -> bool {
        http_endpoint(url).is_some_and(|(host, _)| self.loopback.contains_key(&host))
    }
}

/// Returns the pattern for the path of `url` and everything beneath it.
fn paths_under(url: &Url) -> Option<PathPattern> {
    let pattern = format!("{}/**", url.path().trim_end_matches('/'));
    pattern.parse().ok()
}

/// Returns the address of `host`, if that is `localhost` or a loopback address.
fn loopback_address(host: &HostName) -> Option<IpAddr> {
    if host.as_str() == "localhost" {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    host.ip().filter(IpAddr::is_loopback)
}

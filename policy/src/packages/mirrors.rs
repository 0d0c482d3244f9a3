//! What the guest needs in order to use the user's package mirrors.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use url::Url;

use super::{IndexKind, downloads_from, endpoint};
use crate::{HostName, PathPattern, Rule};

/// The user's package indexes, and the guest's configuration for them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mirrors {
    /// `GET` and `HEAD` on each index's host.
    #[serde(skip)]
    pub(crate) rules: Vec<Rule>,
    /// Variables for the guest.
    pub env: BTreeMap<String, String>,
    /// The text of files for the guest, by path.
    pub files: BTreeMap<String, String>,
    /// The host's files that the guest needs at the same path: apt's public keys.
    pub copies: BTreeSet<PathBuf>,
    /// Names for indexes on the host's loopback, since the guest has its own. Each leads to one port.
    pub loopback: BTreeMap<HostName, SocketAddr>,
}

impl Mirrors {
    /// Allows the index at `url`, and gives the URL by which the guest reaches it, which holds no
    /// password. What is not HTTP or HTTPS gives `None`.
    pub fn add(&mut self, kind: IndexKind, url: &Url) -> Option<Url> {
        let mut url = url.clone();
        let (mut host, port) = endpoint(&url)?;
        let paths: PathPattern = format!("{}/**", url.path().trim_end_matches('/'))
            .parse()
            .ok()?;
        url.set_username("").and(url.set_password(None)).ok()?;
        url.set_query(None);
        let localhost = (host.as_str() == "localhost").then_some(Ipv4Addr::LOCALHOST.into());
        if let Some(ip) = host.ip().filter(|ip| ip.is_loopback()).or(localhost) {
            let label = format!("host-{ip}-{port}").replace(['.', ':'], "-");
            host = format!("{label}.belljar.internal").parse().ok()?;
            url.set_host(Some(host.as_str())).ok()?;
            self.loopback.insert(host.clone(), (ip, port).into());
        }
        let rule = downloads_from(&host, port);
        // Elsewhere on the host are pages that a package's author wrote, which name no downloads.
        self.rules.extend([
            rule.clone(),
            Rule {
                paths: Some(vec![paths]),
                index: Some(kind),
                ..rule
            },
        ]);
        Some(url)
    }

    /// Whether `url`, which [`Mirrors::add`] gave, leads to the host's loopback.
    pub fn is_loopback(&self, url: &Url) -> bool {
        endpoint(url).is_some_and(|(host, _)| self.loopback.contains_key(&host))
    }
}

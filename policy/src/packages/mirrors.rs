//! The rules and guest configuration for the user's package mirrors.
//!
//! A mirror is a package index (for npm, pip, Cargo or apt) that the host is configured to use.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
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
    /// The host's files to copy to the same path in the guest: apt's public keys.
    pub copies: BTreeSet<PathBuf>,
    /// Generated names for the indexes on the host's loopback, which the guest cannot reach as
    /// `localhost`. Each name maps to one address and port.
    pub loopback: BTreeMap<HostName, SocketAddr>,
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
        let paths: PathPattern = format!("{}/**", url.path().trim_end_matches('/'))
            .parse()
            .ok()?;
        url.set_username("").and(url.set_password(None)).ok()?;
        url.set_query(None);

        let ip = if host.as_str() == "localhost" {
            Some(Ipv4Addr::LOCALHOST.into())
        } else {
            host.ip()
        };
        if let Some(ip) = ip
            && ip.is_loopback()
        {
            let label = format!("host-{ip}-{port}").replace(['.', ':'], "-");
            host = format!("{label}.belljar.internal").parse().ok()?;
            url.set_host(Some(host.as_str())).ok()?;
            self.loopback.insert(host.clone(), (ip, port).into());
        }

        let rule = download_only_rule(&host, port);
        // Only responses under the index's path are scanned for downloads. The host's other pages
        // contain text from package authors, whose links must not be allowed.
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

    /// Returns whether `url`, which [`Mirrors::add`] returned, refers to the host's loopback.
    pub fn is_loopback(&self, url: &Url) -> bool {
        http_endpoint(url).is_some_and(|(host, _)| self.loopback.contains_key(&host))
    }
}

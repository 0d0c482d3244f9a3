//! Support for the `packages` preset, the set of network rules that lets a guest install packages.
//! It has no fixed list of hosts, because users' mirrors differ.
//!
//! The caller asks the user's package managers for their index URLs, and [`Mirrors`] turns those
//! into rules. An index often stores its files on another host, which appears only in the index's
//! responses. So the proxy passes those responses through a [`LinkScanner`], and allows each
//! [`Download`] that the scanner finds.

mod mirrors;
mod scanner;

pub use mirrors::Mirrors;
pub use scanner::LinkScanner;
use serde::{Deserialize, Serialize};
use url::Url;

pub use crate::network::IndexKind;
use crate::{HostName, HostPattern, Method, PathPattern, Rule};

/// A download location that a package index has listed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Download {
    pub(crate) host: HostName,
    pub(crate) port: u16,
    /// Everything under the link's first directory, or the top-level files if the link has no
    /// directory. On a host that many users share, that directory is the bucket or the account.
    paths: PathPattern,
}

impl Download {
    /// Parses a link or a `Location` header. Returns `None` for a relative link, which stays on the
    /// same host, and for a link that is not a valid HTTP or HTTPS URL. Also returns `None` if the
    /// first directory has a `*`, which the rule would read as a wildcard.
    pub fn from_link(link: &str) -> Option<Self> {
        let url = match link.trim().strip_prefix("//") {
            Some(rest) => Url::parse(&format!("https://{rest}")),
            None => Url::parse(link),
        };
        let url = url.ok()?;
        let (host, port) = http_endpoint(&url)?;
        let first = url
            .path()
            .strip_prefix('/')?
            .split_once('/')
            .map(|(first, _)| first);
        let paths = match first {
            Some(first) if first.contains('*') => return None,
            Some(first) => format!("/{first}/**"),
            None if url.path() == "/" => "/**".to_owned(),
            None => "/*".to_owned(),
        };
        Some(Self {
            host,
            port,
            paths: paths.parse().ok()?,
        })
    }

    /// Returns the rule that allows `GET` and `HEAD` at this location. With `follows_redirects`,
    /// the targets of its redirects get allowed too. The user did not name the host, so the rule
    /// does not let the host have a private address.
    pub(crate) fn rule(&self, follows_redirects: bool) -> Rule {
        Rule {
            paths: Some(vec![self.paths.clone()]),
            index: follows_redirects.then_some(IndexKind::Redirects),
            private: false,
            ..download_only_rule(&self.host, self.port)
        }
    }
}

/// Returns the host and port of `url`, or `None` if it is not an HTTP or HTTPS URL.
fn http_endpoint(url: &Url) -> Option<(HostName, u16)> {
    if !matches!(url.scheme(), "http" | "https") {
        return None;
    }
    Some((url.host_str()?.parse().ok()?, url.port_or_known_default()?))
}

/// Returns a rule that allows only `GET` and `HEAD` on `host` and `port`.
fn download_only_rule(host: &HostName, port: u16) -> Rule {
    Rule {
        methods: Some(Method::get_and_head()),
        ..HostPattern::for_connection(host, port).into()
    }
}

#[cfg(test)]
mod packages_test;

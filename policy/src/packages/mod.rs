//! The `packages` preset, which has no list of hosts: users' mirrors differ.
//!
//! The caller asks the user's package managers where their indexes are, and [`Mirrors`] turns the
//! answers into rules. An index often keeps its files on another host, which only its answers
//! name. So the proxy puts those through a [`LinkScanner`] and allows what it finds.

mod mirrors;
mod scanner;

pub use mirrors::Mirrors;
pub use scanner::LinkScanner;
use url::Url;

pub use crate::network::IndexKind;
use crate::{HostName, HostPattern, Method, PathPattern, Rule};

/// A place from which an index says to download.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Download {
    pub(crate) host: HostName,
    pub(crate) port: u16,
    /// Everything under the link's first directory. On a host that strangers share, that is the
    /// bucket or the account.
    paths: PathPattern,
}

impl Download {
    /// Reads a link or a `Location` header. One that stays on its own host gives `None`.
    pub fn from_link(link: &str) -> Option<Self> {
        let url = match link.trim().strip_prefix("//") {
            Some(rest) => Url::parse(&format!("https://{rest}")),
            None => Url::parse(link),
        };
        let url = url.ok()?;
        let (host, port) = endpoint(&url)?;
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

    /// No user has named this host, so it gets no private address.
    pub(crate) fn rule(&self, follows_redirects: bool) -> Rule {
        Rule {
            paths: Some(vec![self.paths.clone()]),
            index: follows_redirects.then_some(IndexKind::Redirects),
            private: false,
            ..downloads_from(&self.host, self.port)
        }
    }
}

fn endpoint(url: &Url) -> Option<(HostName, u16)> {
    let port = url
        .port_or_known_default()
        .filter(|_| matches!(url.scheme(), "http" | "https"))?;
    Some((url.host_str()?.parse().ok()?, port))
}

fn downloads_from(host: &HostName, port: u16) -> Rule {
    Rule {
        methods: Some(Method::get_and_head()),
        ..HostPattern::for_connection(host, port).into()
    }
}

#[cfg(test)]
mod packages_test;

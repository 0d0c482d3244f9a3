//! Patterns for the hosts and ports that a rule applies to.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use super::HostName;
use crate::ValueError;
use crate::syntax::impl_string_serde;

/// The ports that an allow rule opens when it names no port.
pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

/// The host part of a [`HostPattern`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hosts {
    /// `a.com`
    Exact(HostName),
    /// `*.a.com`: subdomains at any depth, but not `a.com` itself.
    Subdomains(HostName),
    /// `192.0.2.0/24`: more than one address, with the host bits clear.
    Range(IpNet),
    /// `*`
    Any,
}

/// The port part of a [`HostPattern`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Ports {
    /// No port was written. An allow rule then opens 80 and 443, and any other use matches every
    /// port.
    Unstated,
    /// `:5432`
    One(u16),
    /// `:8000-8099`, both ends included.
    Range(u16, u16),
    /// `:*`
    Any,
}

/// `a.com`, `*.a.com`, an address, a range or `*`, with an optional `:PORT`, `:FIRST-LAST` or `:*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPattern {
    /// The hosts.
    pub hosts: Hosts,
    /// The ports.
    pub ports: Ports,
}

impl Hosts {
    /// Returns whether `host` is one of these hosts.
    pub fn matches(&self, host: &HostName) -> bool {
        match self {
            Self::Exact(name) => name == host,
            Self::Subdomains(name) => host.parents().any(|parent| parent == name.as_str()),
            Self::Range(range) => host.ip().is_some_and(|ip| range.contains(&ip)),
            Self::Any => true,
        }
    }

    /// Returns whether every host that `other` matches is one of these hosts.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        match other {
            Self::Exact(name) => self.matches(name),
            Self::Subdomains(name) => {
                self == other || (!matches!(self, Self::Exact(_)) && self.matches(name))
            }
            Self::Range(inner) => match self {
                Self::Range(outer) => outer.contains(inner),
                _ => *self == Self::Any,
            },
            Self::Any => *self == Self::Any,
        }
    }

    /// Returns whether some host matches both patterns.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

impl HostPattern {
    /// Returns the pattern that a user would write to allow `host` on `port`. For port 80 or 443
    /// the pattern names no port, so it allows both.
    pub fn for_connection(host: &HostName, port: u16) -> Self {
        let ports = if WEB_PORTS.contains(&port) {
            Ports::Unstated
        } else {
            Ports::One(port)
        };
        Self {
            hosts: Hosts::Exact(host.clone()),
            ports,
        }
    }

    /// Returns the host, if the pattern names exactly one.
    pub fn exact(&self) -> Option<&HostName> {
        match &self.hosts {
            Hosts::Exact(name) => Some(name),
            Hosts::Subdomains(_) | Hosts::Range(_) | Hosts::Any => None,
        }
    }

    /// Returns whether the pattern matches `host` on `port`. A pattern without a port matches every
    /// port, which is the meaning for denies, tunnels and secrets.
    pub fn matches(&self, host: &HostName, port: u16) -> bool {
        self.hosts.matches(host)
            && match self.ports {
                Ports::One(only) => port == only,
                Ports::Range(first, last) => (first..=last).contains(&port),
                Ports::Unstated | Ports::Any => true,
            }
    }
}

/// Normalises a range as [`HostName`] does an address: an IPv4-mapped IPv6 range becomes IPv4. The
/// host bits are cleared, and a range of one address becomes [`Hosts::Exact`].
impl From<IpNet> for Hosts {
    fn from(range: IpNet) -> Self {
        const MAPPED_PREFIX_BITS: u8 = 96;
        let range = match (range.trunc(), range.network().to_canonical()) {
            (IpNet::V6(range), IpAddr::V4(start)) => {
                Ipv4Net::new_assert(start, range.prefix_len() - MAPPED_PREFIX_BITS).into()
            }
            (range, _) => range,
        };
        if range.prefix_len() == range.max_prefix_len() {
            Self::Exact(range.addr().into())
        } else {
            Self::Range(range)
        }
    }
}

impl Ports {
    /// Returns the ports from `first` to `last`, or `None` if that range is empty or includes 0.
    pub(crate) fn between(first: u16, last: u16) -> Option<Self> {
        if first == 0 || first > last {
            None
        } else if first == last {
            Some(Self::One(first))
        } else {
            Some(Self::Range(first, last))
        }
    }

    /// Parses `PORT`, `FIRST-LAST` or `*`.
    fn parse(text: &str) -> Option<Self> {
        if text == "*" {
            return Some(Self::Any);
        }
        // Rust's integer parser would accept a leading `+`.
        if text.contains('+') {
            return None;
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Self::between(first.parse().ok()?, last.parse().ok()?)
    }
}

impl From<Hosts> for HostPattern {
    fn from(hosts: Hosts) -> Self {
        Self {
            hosts,
            ports: Ports::Unstated,
        }
    }
}

impl FromStr for HostPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = |reason| ValueError::new(text, "a host", reason);
        // Accept a URL without a path, because people paste URLs.
        let trimmed = text.trim();
        let rest = match trimmed.split_once("://") {
            Some((scheme, rest)) => match scheme.to_ascii_lowercase().as_str() {
                "http" | "https" | "ws" | "wss" => rest,
                _ => return Err(invalid("write it as HOST:PORT, without the scheme")),
            },
            None => trimmed,
        };
        let has_scheme = rest != trimmed;

        let authority = rest.strip_suffix('/').unwrap_or(rest);
        let is_address =
            authority.parse::<Ipv6Addr>().is_ok() || authority.parse::<IpNet>().is_ok();
        let (name, port) = match authority.rsplit_once(':') {
            Some((name, port)) if !port.ends_with(']') && !is_address => (name, Some(port)),
            _ => (authority, None),
        };
        let unbracketed = name
            .strip_prefix('[')
            .and_then(|name| name.strip_suffix(']'));
        // After a scheme, `/8` is a URL's path and not a prefix length.
        let range = if has_scheme {
            None
        } else {
            unbracketed.unwrap_or(name).parse::<IpNet>().ok()
        };
        if authority.contains('/') && range.is_none() {
            return Err(invalid(
                "write only the host. To limit paths, put { host = \"...\", paths = [\"/...\"] } \
                 in a policy file",
            ));
        }

        let ports = match port {
            None => Ports::Unstated,
            Some(port) => Ports::parse(port).ok_or_else(|| {
                invalid("a port is a number from 1 to 65535, a range of them, or `*`")
            })?,
        };
        if let Some(range) = range {
            return Ok(Self {
                hosts: range.into(),
                ports,
            });
        }

        let hosts = match name.strip_prefix("*.") {
            _ if name == "*" => Hosts::Any,
            parent if parent.unwrap_or(name).contains('*') || name.starts_with('.') => {
                return Err(invalid(
                    "the only wildcard is a leading `*.`, as in *.example.com",
                ));
            }
            Some(parent) => match parent.parse::<HostName>()? {
                parent if parent.ip().is_none() => Hosts::Subdomains(parent),
                _ => return Err(invalid("a wildcard goes before a name, not an address")),
            },
            None => Hosts::Exact(name.parse()?),
        };
        Ok(Self { hosts, ports })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Exact(name) => f.write_str(&name.bracketed())?,
            Hosts::Subdomains(name) => write!(f, "*.{name}")?,
            Hosts::Range(IpNet::V4(range)) => write!(f, "{range}")?,
            Hosts::Range(IpNet::V6(range)) => write!(f, "[{range}]")?,
            Hosts::Any => f.write_str("*")?,
        }
        match self.ports {
            Ports::Unstated => Ok(()),
            Ports::One(port) => write!(f, ":{port}"),
            Ports::Range(first, last) => write!(f, ":{first}-{last}"),
            Ports::Any => f.write_str(":*"),
        }
    }
}

impl_string_serde!(HostPattern, {
    "type": "string",
    "description": "A name, `*.name` for its subdomains at any depth, an address or a range of addresses, with an optional `:PORT`, `:FIRST-LAST` or `:*`.",
    "examples": ["example.com", "*.example.com", "db.example.com:5432"]
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_normalized() {
        for (typed, clean) in [
            (" A.Example. ", "a.example"),
            ("https://a.example/", "a.example"),
            ("HTTP://A.example:8080/", "a.example:8080"),
            ("a.example.:443", "a.example:443"),
            ("https://*.Bücher.example", "*.xn--bcher-kva.example"),
            ("2001:db8::1", "[2001:db8::1]"),
            ("[2001:db8::1]:22", "[2001:db8::1]:22"),
            ("*:*", "*:*"),
            ("10.1.2.3/8:8000-8099", "10.0.0.0/8:8000-8099"),
            ("10.1.2.3/32:1-1", "10.1.2.3:1"),
            ("2001:db8::/32", "[2001:db8::/32]"),
            ("[::ffff:10.0.0.0/104]:22", "10.0.0.0/8:22"),
        ] {
            let pattern: HostPattern = typed.parse().unwrap();
            assert_eq!(pattern.to_string(), clean);
            assert_eq!(clean.parse(), Ok(pattern));
        }
    }

    /// Includes the patterns that would match more than they appear to.
    #[test]
    fn invalid_patterns() {
        for text in [
            "",
            "https://a.example/v1",
            "https://10.0.0.1/8",
            "10.0.0.0/33",
            "a.example:9-1",
            "a.example:0",
            "a.example:65536",
            "a.example:",
            "a.example:+1",
            "*a.example",
            "a.*.example",
            "**.example",
            ".example",
            "*.",
            "*.10.0.0.1",
            "u:p@a.example",
            "ssh://a.example",
            "a.example,b.example",
        ] {
            assert!(text.parse::<HostPattern>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn wildcard_matches_subdomains_only() {
        let pattern: HostPattern = "*.a.example".parse().unwrap();
        let matches = |host: &str| pattern.matches(&host.parse().unwrap(), 443);
        assert!(matches("b.a.example") && matches("c.b.a.example"));
        assert!(!matches("a.example") && !matches("ba.example") && !matches("b.a.example.org"));
    }
}

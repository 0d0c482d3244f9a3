//! The hosts and ports that a rule is about.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use super::HostName;
use crate::ValueError;
use crate::syntax::text_value;

/// What an allow rule opens when it names no port.
pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

/// The host part of a [`HostPattern`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hosts {
    /// `a.com`
    Exact(HostName),
    /// `*.a.com`: any depth below, without `a.com` itself.
    Below(HostName),
    /// `*`
    Any,
}

/// The port part of a [`HostPattern`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Ports {
    /// None is written. An allow rule opens 80 and 443; anything else covers every port.
    Unstated,
    /// `:5432`
    One(u16),
    /// `:*`
    Any,
}

/// `a.com`, `*.a.com` or `*`, with an optional `:PORT` or `:*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPattern {
    /// The hosts.
    pub hosts: Hosts,
    /// The ports.
    pub ports: Ports,
}

impl Hosts {
    /// Whether `host` is one of these.
    pub fn matches(&self, host: &HostName) -> bool {
        match self {
            Self::Exact(name) => name == host,
            Self::Below(name) => host.parents().any(|parent| parent == name.as_str()),
            Self::Any => true,
        }
    }

    /// Whether every host of `other` is one of these.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        match other {
            Self::Exact(name) => self.matches(name),
            Self::Below(name) => {
                self == other || (!matches!(self, Self::Exact(_)) && self.matches(name))
            }
            Self::Any => *self == Self::Any,
        }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

impl HostPattern {
    /// The narrowest pattern, as a user would write it, that allows `host` on `port`.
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

    /// The host, if the pattern names just one.
    pub fn exact(&self) -> Option<&HostName> {
        match &self.hosts {
            Hosts::Exact(name) => Some(name),
            Hosts::Below(_) | Hosts::Any => None,
        }
    }

    /// Matches as a deny, a tunnel or a secret's binding does: no port means every port.
    pub fn matches(&self, host: &HostName, port: u16) -> bool {
        self.hosts.matches(host) && !matches!(self.ports, Ports::One(only) if only != port)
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
        let refuse = |reason| ValueError::new(text, "a host", reason);
        // People paste URLs.
        let trimmed = text.trim();
        let rest = match trimmed.split_once("://") {
            Some((scheme, rest)) => match scheme.to_ascii_lowercase().as_str() {
                "http" | "https" | "ws" | "wss" => rest,
                _ => return Err(refuse("write it as HOST:PORT, without the scheme")),
            },
            None => trimmed,
        };
        let authority = rest.strip_suffix('/').unwrap_or(rest);
        if authority.contains('/') {
            return Err(refuse(
                "write the host alone. To limit paths, use { host = \"...\", paths = [\"/...\"] } \
                 in a policy file; address ranges are not supported",
            ));
        }
        let (name, port) = match authority.rsplit_once(':') {
            Some((name, port))
                if !port.ends_with(']') && authority.parse::<Ipv6Addr>().is_err() =>
            {
                (name, Some(port))
            }
            _ => (authority, None),
        };
        let ports = match port {
            None => Ports::Unstated,
            Some("*") => Ports::Any,
            Some(digits) => match digits.parse() {
                Ok(port @ 1..) if !digits.starts_with('+') => Ports::One(port),
                _ => return Err(refuse("a port is a number from 1 to 65535, or `*`")),
            },
        };
        let hosts = match name.strip_prefix("*.") {
            _ if name == "*" => Hosts::Any,
            below if below.unwrap_or(name).contains('*') || name.starts_with('.') => {
                return Err(refuse(
                    "the only wildcard is a leading `*.`, as in *.example.com",
                ));
            }
            Some(parent) => match parent.parse::<HostName>()? {
                parent if parent.ip().is_none() => Hosts::Below(parent),
                _ => return Err(refuse("a wildcard goes before a name, not an address")),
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
            Hosts::Below(name) => write!(f, "*.{name}")?,
            Hosts::Any => f.write_str("*")?,
        }
        match self.ports {
            Ports::Unstated => Ok(()),
            Ports::One(port) => write!(f, ":{port}"),
            Ports::Any => f.write_str(":*"),
        }
    }
}

text_value!(HostPattern, {
    "type": "string",
    "description": "A name, `*.name` for any depth below it, or an IP address, with an optional `:PORT` or `:*`.",
    "examples": ["example.com", "*.example.com", "db.example.com:5432"]
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_as_people_type_them_come_out_clean() {
        for (typed, clean) in [
            (" A.Example. ", "a.example"),
            ("https://a.example/", "a.example"),
            ("HTTP://A.example:8080/", "a.example:8080"),
            ("a.example.:443", "a.example:443"),
            ("https://*.Bücher.example", "*.xn--bcher-kva.example"),
            ("2001:db8::1", "[2001:db8::1]"),
            ("[2001:db8::1]:22", "[2001:db8::1]:22"),
            ("*:*", "*:*"),
        ] {
            let pattern: HostPattern = typed.parse().unwrap();
            assert_eq!(pattern.to_string(), clean);
            assert_eq!(clean.parse(), Ok(pattern));
        }
    }

    #[test]
    fn what_would_be_wider_than_it_looks_is_refused() {
        for text in [
            "",
            "https://a.example/v1",
            "10.0.0.0/8",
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
    fn a_wildcard_covers_any_depth_but_not_the_name_itself() {
        let pattern: HostPattern = "*.a.example".parse().unwrap();
        let matches = |host: &str| pattern.matches(&host.parse().unwrap(), 443);
        assert!(matches("b.a.example") && matches("c.b.a.example"));
        assert!(!matches("a.example") && !matches("ba.example") && !matches("b.a.example.org"));
    }
}

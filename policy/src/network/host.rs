//! Normalises host names and IP addresses. This module parses bytes from the guest.
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::ValueError;
use crate::syntax::impl_string_serde;

// RFC 1035, section 2.3.4.
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;
/// The limit before conversion to ASCII, when each character may take up to four bytes.
const MAX_INPUT_BYTES: usize = 4 * (MAX_NAME_BYTES + 1);

/// A DNS name or an IP address. Two spellings of the same host compare equal.
///
/// A name is lower-case ASCII (Punycode for an international name) without a trailing dot. Every
/// numeric form of an IPv4 address becomes dotted decimal, as does an IPv4-mapped IPv6 address. An
/// IPv6 address is compressed and has no brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName {
    text: String,
    ip: Option<IpAddr>,
}

impl HostName {
    /// Returns the canonical spelling.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Returns the IP address, or `None` for a DNS name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }

    /// Returns the spelling for a URL or for `host:port`, in which an IPv6 address has brackets.
    pub fn bracketed(&self) -> String {
        match self.ip {
            Some(IpAddr::V6(_)) => format!("[{self}]"),
            _ => self.text.clone(),
        }
    }

    /// Returns the parent domains, nearest first: `b.c` and `c` for `a.b.c`. An address has none.
    pub(crate) fn parents(&self) -> impl Iterator<Item = &str> {
        let name = if self.ip.is_some() { "" } else { self.as_str() };
        name.match_indices('.')
            .filter_map(|(dot, _)| name.get(dot + 1..))
    }
}

impl From<IpAddr> for HostName {
    fn from(ip: IpAddr) -> Self {
        let ip = ip.to_canonical();
        Self {
            text: ip.to_string(),
            ip: Some(ip),
        }
    }
}

impl FromStr for HostName {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = |reason: &str| ValueError::new(text, "a host name", reason);
        if text.len() > MAX_INPUT_BYTES {
            return Err(invalid("it is over 253 characters"));
        }
        // A URL's host may be percent-encoded, but no resolver would read it that way.
        if text.contains('%') {
            return Err(invalid("it contains `%`"));
        }
        if let Ok(ip) = text.parse::<Ipv6Addr>() {
            return Ok(IpAddr::V6(ip).into());
        }
        let mut name = match url::Host::parse(text) {
            Ok(url::Host::Ipv4(ip)) => return Ok(IpAddr::V4(ip).into()),
            Ok(url::Host::Ipv6(ip)) => return Ok(IpAddr::V6(ip).into()),
            Ok(url::Host::Domain(name)) => name,
            Err(url::ParseError::EmptyHost) => return Err(invalid("it is empty")),
            Err(url::ParseError::InvalidIpv4Address | url::ParseError::InvalidIpv6Address) => {
                return Err(invalid(
                    "it looks like an IP address, but is not a valid one",
                ));
            }
            Err(_) => return Err(invalid(INVALID_CHARACTERS)),
        };

        if name.ends_with('.') {
            name.pop();
        }
        if !name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        {
            Err(invalid(INVALID_CHARACTERS))
        } else if name.len() > MAX_NAME_BYTES {
            Err(invalid("it is over 253 characters"))
        } else if name
            .split('.')
            .any(|label| label.is_empty() || label.len() > MAX_LABEL_BYTES)
        {
            Err(invalid(
                "each part between dots must have 1 to 63 characters",
            ))
        } else {
            Ok(Self {
                text: name,
                ip: None,
            })
        }
    }
}

const INVALID_CHARACTERS: &str = "a name can contain only letters, digits, `-`, `_` and dots";

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl_string_serde!(HostName, { "type": "string" });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_spellings() {
        for (canonical, spellings) in [
            (
                "a.example",
                &["A.Example", "a.example.", "a。example", "ａ.example"][..],
            ),
            (
                "xn--bcher-kva.example",
                &["bücher.example", "BÜCHER.example.", "bu\u{308}cher.example"],
            ),
            (
                "127.0.0.1",
                &[
                    "127.1",
                    "0x7f.0.0.1",
                    "0177.0.0.1",
                    "2130706433",
                    "127.0.0.1.",
                ],
            ),
            ("127.0.0.1", &["::ffff:127.0.0.1", "[::FFFF:7f00:1]"]),
            (
                "2001:db8::1",
                &["[2001:DB8:0:0:0:0:0:1]", "2001:0db8::0001"],
            ),
            ("r3---sn_a.example", &[]),
        ] {
            let expected: HostName = canonical.parse().unwrap();
            assert_eq!(expected.as_str(), canonical);
            assert_eq!(expected.ip(), canonical.parse().ok());
            for spelling in spellings {
                assert_eq!(spelling.parse().as_ref(), Ok(&expected), "{spelling}");
            }
        }
    }

    #[test]
    fn ambiguous_names_are_invalid() {
        let long_label = format!("{}.example", "a".repeat(64));
        let long_name = "a.".repeat(127) + "b";
        for text in [
            "",
            ".",
            "a..example",
            ".a.example",
            "a.example..",
            "a.example\0.b.example",
            "%61.example",
            "u@a.example",
            "a.example:80",
            "a.example/",
            "a example",
            "a.example\n",
            "a\t.example",
            "*.example",
            "a.example#",
            "a\\b",
            "1.2.3.4.5",
            "256.0.0.1",
            "a.1",
            "1.2.3.4..",
            "fe80::1%eth0",
            "[::1",
            "[a.example]",
            &long_label,
            &long_name,
        ] {
            assert!(text.parse::<HostName>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn error_is_escaped_and_truncated() {
        let text = format!("\x1b]52;c;{}", "A".repeat(5000));
        let message = text.parse::<HostName>().unwrap_err().to_string();
        assert!(
            message.len() < 300 && !message.contains('\x1b'),
            "{message:?}"
        );
    }
}

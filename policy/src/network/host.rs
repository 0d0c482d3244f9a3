//! A host's name or address, in its one canonical spelling. Parses guest bytes.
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
use crate::syntax::text_value;

// RFC 1035, section 2.3.4.
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;
/// A character takes up to four bytes before it is turned into ASCII.
const MAX_INPUT_BYTES: usize = 4 * (MAX_NAME_BYTES + 1);

/// A DNS name or an IP address. Two that mean the same host are equal.
///
/// A name is lower-case ASCII (Punycode for an international one) without a trailing dot. Every
/// numeric form of an IPv4 address becomes dotted decimal, as does one mapped into IPv6. An IPv6
/// address is compressed and has no brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName {
    text: String,
    ip: Option<IpAddr>,
}

impl HostName {
    /// The canonical spelling.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The address, if this is one and not a name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }

    /// The spelling for a URL or for `host:port`: an IPv6 address gets its brackets.
    pub fn bracketed(&self) -> String {
        match self.ip {
            Some(IpAddr::V6(_)) => format!("[{self}]"),
            _ => self.text.clone(),
        }
    }

    /// The names that this one is below, nearest first. An address is below none.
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
        let refuse = |reason: &str| ValueError::new(text, "a host name", reason);
        if text.len() > MAX_INPUT_BYTES {
            return Err(refuse("it is over 253 characters"));
        }
        // A URL's host may be percent-encoded, but no resolver would read it that way.
        if text.contains('%') {
            return Err(refuse("it holds `%`"));
        }
        if let Ok(ip) = text.parse::<Ipv6Addr>() {
            return Ok(IpAddr::V6(ip).into());
        }
        let mut name = match url::Host::parse(text) {
            Ok(url::Host::Ipv4(ip)) => return Ok(IpAddr::V4(ip).into()),
            Ok(url::Host::Ipv6(ip)) => return Ok(IpAddr::V6(ip).into()),
            Ok(url::Host::Domain(name)) => name,
            Err(url::ParseError::EmptyHost) => return Err(refuse("it is empty")),
            Err(url::ParseError::InvalidIpv4Address | url::ParseError::InvalidIpv6Address) => {
                return Err(refuse(
                    "it looks like an IP address, but is not a valid one",
                ));
            }
            Err(_) => return Err(refuse(CHARACTERS)),
        };
        if name.ends_with('.') {
            name.pop();
        }
        if !name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        {
            Err(refuse(CHARACTERS))
        } else if name.len() > MAX_NAME_BYTES {
            Err(refuse("it is over 253 characters"))
        } else if name
            .split('.')
            .any(|label| label.is_empty() || label.len() > MAX_LABEL_BYTES)
        {
            Err(refuse("each part between dots has 1 to 63 characters"))
        } else {
            Ok(Self {
                text: name,
                ip: None,
            })
        }
    }
}

const CHARACTERS: &str = "a name holds only letters, digits, `-`, `_` and dots";

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

text_value!(HostName, { "type": "string" });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_host_are_equal() {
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
    fn what_could_be_read_in_two_ways_is_refused() {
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
    fn an_error_does_not_pass_on_escapes_or_bulk() {
        let text = format!("\x1b]52;c;{}", "A".repeat(5000));
        let message = text.parse::<HostName>().unwrap_err().to_string();
        assert!(
            message.len() < 300 && !message.contains('\x1b'),
            "{message:?}"
        );
    }
}

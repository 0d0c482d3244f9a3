//! A request's path, and the patterns that match it. Parses guest bytes.
//!
//! Servers differ on whether `%2F` and `\` separate segments, and on `//`, `;parameters` and case.
//! Refusing all of those would break npm's scoped packages and GitLab's API. So a path keeps two
//! readings, the strictest and the loosest: an allow must match both, and a deny either.
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use percent_encoding::{
    AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode, percent_encode_byte,
};

use crate::ValueError;
use crate::syntax::text_value;

const MAX_PATH_BYTES: usize = 16 * 1024;
/// How many times a chain of servers might decode one path.
const MAX_DECODINGS: usize = 4;

/// What RFC 3986, section 3.3, does not allow in a path. It includes all glob syntax but `*`.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'!')
    .remove(b'$')
    .remove(b'&')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')')
    .remove(b'*')
    .remove(b'+')
    .remove(b',')
    .remove(b';')
    .remove(b'=')
    .remove(b':')
    .remove(b'@')
    .remove(b'/');

/// The canonical path of a request, without its query.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestPath {
    strict: String,
    loose: String,
}

impl RequestPath {
    /// Reads a request's target, such as `/a/b?c`. A path with a `..` segment is refused,
    /// however that is encoded, and so is one with a NUL.
    pub fn parse(target: &str) -> Result<Self, ValueError> {
        let path = target.split_once('?').map_or(target, |(path, _query)| path);
        let refuse = |reason| ValueError::new(path, "a path with one meaning", reason);
        if !path.starts_with('/') {
            return Err(refuse("it must start with `/`"));
        }
        if path.len() > MAX_PATH_BYTES {
            return Err(refuse("it is over 16 KiB"));
        }
        if path.contains(|c: char| c == '#' || c.is_ascii_control()) {
            return Err(refuse("it holds `#` or a control character"));
        }
        Ok(Self {
            strict: strict_reading(path).map_err(refuse)?,
            loose: loose_reading(path).map_err(refuse)?,
        })
    }

    /// The path, normalised as in RFC 3986, section 6.2.2.
    pub fn as_str(&self) -> &str {
        &self.strict
    }

    /// The path as the most forgiving server would read it: decoded, in lower case, and without
    /// parameters, `.` or empty segments. The root is the empty string.
    pub fn loosest_reading(&self) -> &str {
        &self.loose
    }
}

fn strict_reading(path: &str) -> Result<String, &'static str> {
    const BAD_ESCAPE: &str = "a `%` is not followed by two hex digits";
    let mut pieces = path.split('%');
    let mut reading =
        percent_encode(pieces.next().unwrap_or_default().as_bytes(), ESCAPED).to_string();
    for piece in pieces {
        let (hex, rest) = piece.split_at_checked(2).ok_or(BAD_ESCAPE)?;
        match u8::from_str_radix(hex, 16) {
            Ok(_) if hex.starts_with('+') => return Err(BAD_ESCAPE),
            Ok(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                reading.push(byte.into())
            }
            Ok(byte) => reading.push_str(percent_encode_byte(byte)),
            Err(_) => return Err(BAD_ESCAPE),
        }
        reading.extend(percent_encode(rest.as_bytes(), ESCAPED));
    }
    Ok(reading)
}

fn loose_reading(path: &str) -> Result<String, &'static str> {
    let mut bytes = path.as_bytes().to_vec();
    for round in 0.. {
        let Cow::Owned(decoded) = percent_decode(&bytes).into() else {
            break;
        };
        if round == MAX_DECODINGS {
            return Err("it is percent-encoded too many times over");
        }
        bytes = decoded;
    }
    if bytes.contains(&0) {
        return Err("it holds a NUL");
    }
    bytes.make_ascii_lowercase();
    let mut reading = String::new();
    for segment in bytes.split(|byte| b"/\\".contains(byte)) {
        match segment
            .split(|&byte| byte == b';')
            .next()
            .unwrap_or_default()
        {
            // apt asks flat repositories for `/./Packages`.
            b"" | b"." => {}
            b".." => return Err("it holds a `..` segment"),
            name => {
                reading.push('/');
                reading.extend(percent_encode(name, ESCAPED));
            }
        }
    }
    Ok(reading)
}

impl FromStr for RequestPath {
    type Err = ValueError;

    fn from_str(target: &str) -> Result<Self, ValueError> {
        Self::parse(target)
    }
}

impl fmt::Display for RequestPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.strict)
    }
}

/// A path in which `*` stands for part of one segment, and `**` for any number of segments.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathPattern(RequestPath);

impl PathPattern {
    /// Whether `path` matches however a server reads it. This is the test for an allow.
    pub fn matches(&self, path: &RequestPath) -> bool {
        glob(&self.0.strict, &path.strict) && glob(&self.0.loose, &path.loose)
    }

    /// Whether some server could read `path` as a match. This is the test for a deny.
    pub(crate) fn may_match(&self, path: &RequestPath) -> bool {
        glob(&self.0.strict, &path.strict) || glob(&self.0.loose, &path.loose)
    }

    /// Whole segments with which the loosest reading of every match starts.
    pub(crate) fn literal_prefix(&self) -> &str {
        match self.0.loose.split_once('*') {
            Some((before, _)) => before.rsplit_once('/').map_or("", |(whole, _)| whole),
            None => &self.0.loose,
        }
    }
}

/// `/a/**` covers `/a` too, since servers treat that and `/a/` alike.
fn glob(pattern: &str, text: &str) -> bool {
    fast_glob::glob_match(pattern, text)
        || pattern
            .strip_suffix("/**")
            .is_some_and(|parent| fast_glob::glob_match(parent, text))
}

impl FromStr for PathPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let refuse = |reason| Err(ValueError::new(text, "a path pattern", reason));
        if text.contains('?') {
            refuse("rules do not look at the query, and `?` is no wildcard")
        } else if text.contains(['{', '[']) {
            refuse(
                "the only wildcards are `*` and `**`. Percent-encode a bracket that is meant as it stands",
            )
        } else {
            RequestPath::parse(text.trim()).map(Self)
        }
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

text_value!(PathPattern, { "type": "string", "pattern": "^/", "examples": ["/v1/**"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_are_equal() {
        for (typed, clean) in [
            ("/a/b?token=1", "/a/b"),
            ("/%61/%7e", "/a/~"),
            ("/@scope%2fname", "/@scope%2Fname"),
            ("/é {", "/%C3%A9%20%7B"),
            ("/a..b/...", "/a..b/..."),
        ] {
            assert_eq!(RequestPath::parse(typed).unwrap().as_str(), clean);
            assert_eq!(RequestPath::parse(typed), RequestPath::parse(clean));
        }
    }

    #[test]
    fn parent_segments_are_refused_in_every_disguise() {
        for path in [
            "/a/../b",
            "/a/..",
            "/a/%2e%2E/b",
            "/a/.%2e/b",
            "/a%2f..%2fb",
            "/a/..;x/b",
            "/a\\..\\b",
            "/a/%252e%252e/b",
            "/a/%252525252e/b",
            "/a%00",
            "/a%",
            "/a%+1",
            "/a%é",
            "/a#b",
            "/a\r\n",
            "a",
            "",
        ] {
            assert!(RequestPath::parse(path).is_err(), "{path:?}");
        }
    }

    #[test]
    fn an_error_leaves_out_the_query() {
        let error = RequestPath::parse("/../a?token=canary").unwrap_err();
        assert!(!error.to_string().contains("canary"));
    }

    #[test]
    fn an_allow_needs_both_readings_and_a_deny_either() {
        for (pattern, path, allows, denies) in [
            ("/v1/**", "/v1/a/b", true, true),
            ("/v1/**", "/v1", true, true),
            ("/v1/**", "/v1/", true, true),
            ("/v1/**", "/v1/a%2Fb", true, true),
            ("/v1/**", "/v1/./a", true, true),
            ("/v1/*/a", "/v1/%2e/a", false, true),
            ("/admin/**", "/./admin", false, true),
            ("/v1/**", "/v10", false, false),
            ("/**", "/", true, true),
            ("/", "/", true, true),
            ("/", "/a", false, false),
            ("/v1/*", "/v1/a/b", false, false),
            ("/v1/*", "/v1/a%2Fb", false, true),
            ("/v1/*/logs", "/v1//logs", false, true),
            ("/**/*.tgz", "/a/b/c.tgz", true, true),
            ("/**/*.tgz", "/admin;.tgz", false, true),
            ("/p/me%2Fapp/**", "/p/me%2fapp/issues", true, true),
            ("/admin/**", "/ADMIN/x", false, true),
            ("/admin/**", "//admin;a/x", false, true),
            ("/admin", "/admin/", false, true),
        ] {
            let pattern: PathPattern = pattern.parse().unwrap();
            let path = RequestPath::parse(path).unwrap();
            let found = (pattern.matches(&path), pattern.may_match(&path));
            assert_eq!(found, (allows, denies), "{pattern} on {path}");
        }
    }
}

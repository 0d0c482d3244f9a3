//! Normalises request paths and matches them against patterns. This module parses bytes from the
//! guest.
//!
//! Servers disagree on whether `%2F` and `\` separate segments, and on how to treat `//`,
//! `;parameters` and case. Refusing all such paths would break npm's scoped packages and GitLab's
//! API. So a path is stored in two normal forms: the strict form changes as little as possible, and
//! the loose form applies every such rewrite. An allow rule must match both forms, and a deny rule
//! only needs to match one.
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
use crate::syntax::impl_string_serde;

const MAX_PATH_BYTES: usize = 16 * 1024;
/// The maximum levels of percent-encoding. Each server in a chain might decode the path once.
const MAX_DECODINGS: usize = 4;

/// The bytes that RFC 3986, section 3.3, does not allow in a path. They include all glob syntax
/// except `*`.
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
    /// Parses a request target, such as `/a/b?c`, and drops the query. Fails if the path has a `..`
    /// segment or a NUL, in any encoding. Also fails if the path is relative or too long, or has
    /// `#`, a control character or a malformed escape.
    pub fn parse(target: &str) -> Result<Self, ValueError> {
        let path = target.split_once('?').map_or(target, |(path, _query)| path);
        let invalid = |reason| ValueError::new(path, "an unambiguous path", reason);
        if !path.starts_with('/') {
            return Err(invalid("it must start with `/`"));
        }
        if path.len() > MAX_PATH_BYTES {
            return Err(invalid("it is over 16 KiB"));
        }
        if path.contains(|c: char| c == '#' || c.is_ascii_control()) {
            return Err(invalid("it contains `#` or a control character"));
        }
        Ok(Self {
            strict: normalize_strict(path).map_err(invalid)?,
            loose: normalize_loose(path).map_err(invalid)?,
        })
    }

    /// Returns the strict form: the path normalised as in RFC 3986, section 6.2.2.
    pub fn as_str(&self) -> &str {
        &self.strict
    }

    /// Returns the loose form, which is how the most lenient server would read the path: decoded,
    /// in lower case, and without parameters, `.` or empty segments. The root is the empty string.
    pub fn loose_form(&self) -> &str {
        &self.loose
    }
}

/// Decodes unreserved characters, upper-cases the other escapes, and encodes bytes that a path may
/// not contain. Fails on a malformed `%` escape.
fn normalize_strict(path: &str) -> Result<String, &'static str> {
    const BAD_ESCAPE: &str = "a `%` is not followed by two hex digits";
    let mut pieces = path.split('%');
    let mut normalized =
        percent_encode(pieces.next().unwrap_or_default().as_bytes(), ESCAPED).to_string();
    for piece in pieces {
        let (hex, rest) = piece.split_at_checked(2).ok_or(BAD_ESCAPE)?;
        match u8::from_str_radix(hex, 16) {
            Ok(_) if hex.starts_with('+') => return Err(BAD_ESCAPE),
            Ok(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                normalized.push(byte.into())
            }
            Ok(byte) => normalized.push_str(percent_encode_byte(byte)),
            Err(_) => return Err(BAD_ESCAPE),
        }
        normalized.extend(percent_encode(rest.as_bytes(), ESCAPED));
    }
    Ok(normalized)
}

/// Computes the form that [`RequestPath::loose_form`] describes. Fails on a `..` segment, a NUL, or
/// more than [`MAX_DECODINGS`] levels of encoding.
fn normalize_loose(path: &str) -> Result<String, &'static str> {
    let mut bytes = path.as_bytes().to_vec();
    for round in 0.. {
        let Cow::Owned(decoded) = percent_decode(&bytes).into() else {
            break;
        };
        if round == MAX_DECODINGS {
            return Err("it is percent-encoded too many times");
        }
        bytes = decoded;
    }
    if bytes.contains(&0) {
        return Err("it contains a NUL");
    }

    bytes.make_ascii_lowercase();
    let mut normalized = String::new();
    for segment in bytes.split(|byte| b"/\\".contains(byte)) {
        let without_parameters = segment
            .split(|&byte| byte == b';')
            .next()
            .unwrap_or_default();
        match without_parameters {
            // apt asks flat repositories for `/./Packages`.
            b"" | b"." => {}
            b".." => return Err("it contains a `..` segment"),
            name => {
                normalized.push('/');
                normalized.extend(percent_encode(name, ESCAPED));
            }
        }
    }
    Ok(normalized)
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
    /// Returns whether both forms of `path` match. Allow rules use this test.
    pub fn matches(&self, path: &RequestPath) -> bool {
        glob_matches(&self.0.strict, &path.strict) && glob_matches(&self.0.loose, &path.loose)
    }

    /// Returns whether at least one form of `path` matches. Deny rules use this test.
    pub(crate) fn matches_either_form(&self, path: &RequestPath) -> bool {
        glob_matches(&self.0.strict, &path.strict) || glob_matches(&self.0.loose, &path.loose)
    }

    /// Returns a pattern that matches `path`, if this one fails only because `path` has a `%2F`.
    /// Where it can, it keeps this pattern's other segments.
    pub(crate) fn with_encoded_slashes_of(&self, path: &RequestPath) -> Option<Self> {
        // In a pattern, a `*` from the guest's path would become a wildcard.
        if !path.strict.contains("%2F")
            || path.loose.contains('*')
            || !glob_matches(&self.0.strict, &path.strict)
        {
            return None;
        }
        let mut requested = path.strict.split('/');
        let replace = |segment| match requested.next() {
            Some(encoded) if encoded.contains("%2F") && segment != "**" => encoded,
            _ => segment,
        };
        let segments: Vec<&str> = self.0.strict.split('/').map(replace).collect();
        let similar = segments.join("/").parse::<Self>().ok();
        let similar = similar.filter(|similar| similar.matches(path));
        Some(similar.unwrap_or_else(|| Self(path.clone())))
    }

    /// Returns the whole segments that the loose form of every matching path starts with: `/a` for
    /// the pattern `/a/b*`. The rule index uses them as a key.
    pub(crate) fn literal_prefix(&self) -> &str {
        match self.0.loose.split_once('*') {
            Some((before, _)) => before.rsplit_once('/').map_or("", |(whole, _)| whole),
            None => &self.0.loose,
        }
    }
}

/// Matches `text` against a glob. `/a/**` also matches `/a`, because servers treat `/a` and `/a/`
/// alike.
fn glob_matches(pattern: &str, text: &str) -> bool {
    fast_glob::glob_match(pattern, text)
        || pattern
            .strip_suffix("/**")
            .is_some_and(|parent| fast_glob::glob_match(parent, text))
}

impl FromStr for PathPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = |reason| Err(ValueError::new(text, "a path pattern", reason));
        if text.contains('?') {
            invalid("rules ignore the query, and `?` is not a wildcard")
        } else if text.contains(['{', '[']) {
            invalid("the only wildcards are `*` and `**`. Percent-encode a literal bracket")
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

impl_string_serde!(PathPattern, { "type": "string", "pattern": "^/", "examples": ["/v1/**"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_spellings() {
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

    /// Covers `..` in every encoding, NULs, bad escapes and control characters.
    #[test]
    fn unsafe_paths_are_invalid() {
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
    fn error_omits_the_query() {
        let error = RequestPath::parse("/../a?token=canary").unwrap_err();
        assert!(!error.to_string().contains("canary"));
    }

    /// An allow rule must match both forms of a path, and a deny rule either form.
    #[test]
    fn strict_and_loose_matching() {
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
            let found = (pattern.matches(&path), pattern.matches_either_form(&path));
            assert_eq!(found, (allows, denies), "{pattern} on {path}");
        }
    }
}

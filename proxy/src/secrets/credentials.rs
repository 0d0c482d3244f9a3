//! Where in a request credentials travel, and whose they are.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderName;

use super::shape::prefix;

/// A run of token characters this long, beside our placeholder, is taken for another credential.
const MIN_FOREIGN_BYTES: usize = 20;

/// What a header is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It always carries a credential, so a value without our placeholder is someone else's.
    Credential,
    /// It may carry one, so our placeholder is swapped; other values are not judged.
    Possible,
    /// The server might store or show it, so the real value never goes there.
    Other,
}

pub(super) fn role(name: &HeaderName) -> Role {
    const TOKENS: [&str; 9] = [
        "access", "api", "auth", "deploy", "job", "private", "security", "session", "vault",
    ];
    let name = name.as_str().replace('_', "-");
    let words: Vec<_> = name.split('-').collect();
    match words.as_slice() {
        // Object stores keep these with the object, whatever they are called.
        ["x", "amz" | "goog" | "ms", "meta", ..] => Role::Other,
        [.., "authorization" | "apikey"]
        | [.., "api" | "auth" | "access" | "subscription", "key"] => Role::Credential,
        [.., kind, "token"] if TOKENS.contains(kind) => Role::Credential,
        [.., "idempotency", "key"] => Role::Other,
        [.., "token" | "key" | "secret" | "auth" | "password"]
        | ["sec", "websocket", "protocol"] => Role::Possible,
        _ => Role::Other,
    }
}

/// The first parameter of `query` that is a credential: its name and its value.
pub(super) fn in_query(query: &str) -> Option<(String, String)> {
    const NAMES: [&str; 10] = [
        "access_token",
        "api-key",
        "api_key",
        "apikey",
        "awsaccesskeyid",
        "job_token",
        "oauth_token",
        "private_token",
        "x-amz-credential",
        "x-goog-credential",
    ];
    let (name, value) = form_urlencoded::parse(query.as_bytes()).find(|(name, value)| {
        let name = name.to_ascii_lowercase();
        // `key` means many things, but a Google API key is known by its prefix.
        !value.is_empty()
            && (NAMES.contains(&name.as_str()) || (name == "key" && value.starts_with("AIza")))
    })?;
    Some((name.into_owned(), value.into_owned()))
}

/// A header's value, with `Basic` unwrapped.
pub(super) struct Presented {
    pub text: String,
    pub basic: bool,
}

impl Presented {
    pub fn new(value: &[u8]) -> Self {
        let text = String::from_utf8_lossy(value);
        let decoded = text
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        match decoded.and_then(|(_, encoded)| {
            String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()
        }) {
            Some(text) => Self { text, basic: true },
            None => Self {
                text: text.into_owned(),
                basic: false,
            },
        }
    }

    /// Whether something beside our `placeholders` looks like a credential of its own.
    pub fn has_more_than(&self, placeholders: &[&str]) -> bool {
        let rest = placeholders
            .iter()
            .fold(self.text.clone(), |text, ours| text.replace(ours, " "));
        let (user, rest) = rest
            .split_once(':')
            .filter(|_| self.basic)
            .unwrap_or(("", &rest));
        let mut runs = rest.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.+/~".contains(c));
        // A user name may be long, as an account's id is. It counts only if labelled as a token.
        runs.any(|run| run.len() >= MIN_FOREIGN_BYTES) || !prefix(user).is_empty()
    }

    /// The Base64 of `text`, for a value that came as `Basic`.
    pub fn encoded(&self) -> String {
        BASE64_STANDARD.encode(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_their_roles() {
        for (expected, names) in [
            (
                Role::Credential,
                "authorization x-api-key x-goog-api-key private-token private_token job-token x-amz-security-token apikey",
            ),
            (
                Role::Possible,
                "x-figma-token x-ms-continuation-token x-client-secret sec-websocket-protocol",
            ),
            (
                Role::Other,
                "user-agent referer idempotency-key x-amz-meta-api-key anthropic-beta",
            ),
        ] {
            for name in names.split(' ') {
                assert_eq!(role(&name.parse().unwrap()), expected, "{name}");
            }
        }
    }

    #[test]
    fn a_second_credential_beside_ours_is_noticed() {
        let basic = |pair| format!("basic {}", BASE64_STANDARD.encode(pair));
        for (value, more) in [
            ("Bearer OURS".to_owned(), false),
            ("Token token=\"OURS\"".to_owned(), false),
            (basic("x-access-token:OURS"), false),
            (basic("someone.with.a.long.name@example.com:OURS"), false),
            (basic("OURS:x-oauth-basic"), false),
            ("Bearer theirsTheirsTheirsTheirs, OURS".to_owned(), true),
            (basic("OURS:theirsTheirsTheirsTheirs"), true),
            (basic("ghp_theirsTheirsTheirsTheirs:OURS"), true),
        ] {
            assert_eq!(
                Presented::new(value.as_bytes()).has_more_than(&["OURS"]),
                more,
                "{value}"
            );
        }
    }
}

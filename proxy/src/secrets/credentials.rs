//! Recognises credentials in a request's headers and query.
//!
//! The guest should send only placeholders: fake values, which the proxy swaps for its secrets. Any
//! other credential may belong to someone else's account.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use belljar_mask::placeholder::prefix;
use hyper::header::HeaderName;

/// A run of this many token characters next to a placeholder counts as another credential.
const MIN_CREDENTIAL_BYTES: usize = 20;

/// Whether a header carries credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// The header always carries a credential, so a value without a placeholder is someone else's.
    Credential,
    /// The header may carry a credential. A placeholder is swapped, and other values pass
    /// unchecked.
    Possible,
    /// The server might store or show the header, so it never gets a real value.
    Other,
}

/// Guesses a header's role from the words in its name.
pub(super) fn role(name: &HeaderName) -> Role {
    const TOKEN_KINDS: [&str; 9] = [
        "access", "api", "auth", "deploy", "job", "private", "security", "session", "vault",
    ];
    let name = name.as_str().replace('_', "-");
    let words: Vec<_> = name.split('-').collect();
    match words.as_slice() {
        // Object stores keep these with the object, whatever they are called.
        ["x", "amz" | "goog" | "ms", "meta", ..] => Role::Other,
        [.., "authorization" | "apikey"]
        | [.., "api" | "auth" | "access" | "subscription", "key"] => Role::Credential,
        [.., kind, "token"] if TOKEN_KINDS.contains(kind) => Role::Credential,
        [.., "idempotency", "key"] => Role::Other,
        [.., "token" | "key" | "secret" | "auth" | "password"]
        | ["sec", "websocket", "protocol"] => Role::Possible,
        _ => Role::Other,
    }
}

/// Returns the name and value of the first parameter in `query` that has a well-known credential's
/// name, and is not empty.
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

/// A header's value as text. `Basic` credentials are decoded to `user:password`.
pub(super) struct DecodedHeader {
    pub text: String,
    /// Whether the value was `Basic` credentials.
    pub basic: bool,
}

impl DecodedHeader {
    /// Decodes a header's value. Malformed `Basic` credentials are kept as plain text.
    pub fn new(value: &[u8]) -> Self {
        let text = String::from_utf8_lossy(value);
        match decode_basic(&text) {
            Some(text) => Self { text, basic: true },
            None => Self {
                text: text.into_owned(),
                basic: false,
            },
        }
    }

    /// Returns whether the text holds something besides `placeholders` that looks like a
    /// credential: a long run of token characters, or a `Basic` user name with a token's prefix.
    pub fn has_other_credential(&self, placeholders: &[&str]) -> bool {
        let mut others = self.text.clone();
        for placeholder in placeholders {
            others = others.replace(placeholder, " ");
        }
        let (user, rest) = match others.split_once(':') {
            Some(pair) if self.basic => pair,
            _ => ("", others.as_str()),
        };
        let mut runs = rest.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.+/~".contains(c));
        // A user name may be long, such as an account id. It counts only if it has a token's
        // prefix.
        runs.any(|run| run.len() >= MIN_CREDENTIAL_BYTES) || !prefix(user).is_empty()
    }

    /// Returns `text` in Base64, as `Basic` needs it.
    pub fn encoded(&self) -> String {
        BASE64_STANDARD.encode(&self.text)
    }
}

/// Returns the `user:password` of a `Basic` header value, or `None` for any other value.
fn decode_basic(value: &str) -> Option<String> {
    let (scheme, encoded) = value.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let bytes = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    String::from_utf8(bytes).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_roles() {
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
    fn detects_second_credential() {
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
                DecodedHeader::new(value.as_bytes()).has_other_credential(&["OURS"]),
                more,
                "{value}"
            );
        }
    }
}

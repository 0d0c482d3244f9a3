//! Makes placeholders: random, but of the real value's shape, so that clients accept them.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64_URL;
use ring::hmac;
use serde_json::{Value, json};

pub(super) const ALPHANUMERIC: &[u8] =
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
pub(super) const UPPER: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
pub(super) const HEX: &[u8] = b"0123456789abcdef";

/// Prefixes that the general rule in [`prefix`] would miss or cut short. Longer ones come first.
const PREFIXES: [&str; 12] = [
    "sk-ant-api03-",
    "sk-ant-oat01-",
    "github_pat_",
    "sk-svcacct-",
    "dckr_pat_",
    "sk_live_",
    "sk_test_",
    "sk-proj-",
    "sk-ant-",
    "ya29.",
    "AKIA",
    "AIza",
];
/// What must follow a prefix, for it to be a label and not a part of the secret.
const MIN_AFTER_PREFIX: usize = 12;
/// The first day of 2100. A client that sees its token expire would try to refresh it.
const NEVER_EXPIRES: u64 = 4_102_444_800;

/// A stream of random characters that the sandbox's seed and a label determine.
pub(super) struct Random {
    key: hmac::Key,
    drawn: u64,
}

impl Random {
    pub fn new(seed: &[u8], label: &str) -> Self {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, seed), label.as_bytes());
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()),
            drawn: 0,
        }
    }

    pub fn text(&mut self, alphabet: &[u8], len: usize) -> String {
        let blocks = std::iter::repeat_with(|| {
            self.drawn += 1;
            hmac::sign(&self.key, &self.drawn.to_be_bytes())
                .as_ref()
                .to_vec()
        });
        let picks = blocks
            .flatten()
            .filter_map(|byte| alphabet.get(usize::from(byte) % alphabet.len()));
        picks.take(len).map(|&byte| char::from(byte)).collect()
    }
}

/// Has the length, the prefix and the alphabet of `real`, and nothing else of it.
pub(super) fn placeholder(real: &str, random: &mut Random) -> String {
    if let Some(token) = jwt(real, random) {
        return token;
    }
    let (prefix, rest) = real.split_at(prefix(real).len());
    let is_uuid = rest.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    // `user:password` has to stay a pair.
    let is_pair = rest.matches(':').count() == 1;
    let kept = |byte| (byte == b'-' && is_uuid) || (byte == b':' && is_pair);
    let all = |test: fn(&u8) -> bool| rest.bytes().all(|byte| kept(byte) || test(&byte));
    let alphabet = if all(|byte| HEX.contains(byte)) {
        HEX
    } else if all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit()) {
        UPPER
    } else {
        ALPHANUMERIC
    };
    let fill = random.text(alphabet, rest.len());
    let rest = rest
        .bytes()
        .zip(fill.chars())
        .map(|(real, fill)| if kept(real) { real.into() } else { fill });
    prefix.chars().chain(rest).collect()
}

/// The label that says what kind of token this is, such as `ghp_`. It may be empty.
pub(super) fn prefix(token: &str) -> &str {
    let known = PREFIXES
        .into_iter()
        .find(|prefix| token.starts_with(prefix));
    let general = || {
        let (label, rest) = token.split_at_checked(token.find(['_', '-'])? + 1)?;
        let is_word = (3..=6).contains(&label.len())
            && label
                .bytes()
                .rev()
                .skip(1)
                .all(|byte| byte.is_ascii_lowercase());
        // The first word of a passphrase is no label. What follows a label is a long random run.
        let is_random = rest
            .split(['_', '-'])
            .any(|run| run.len() >= MIN_AFTER_PREFIX);
        (is_word && is_random).then_some(label)
    };
    known
        .or_else(general)
        .filter(|prefix| token.len() - prefix.len() >= MIN_AFTER_PREFIX)
        .unwrap_or("")
}

/// One of a JWT's first two parts.
pub(super) fn jwt_part(token: &str, index: usize) -> Option<Value> {
    let part = token
        .split('.')
        .nth(index)
        .filter(|_| token.matches('.').count() == 2)?;
    serde_json::from_slice(&BASE64_URL.decode(part.trim_end_matches('=')).ok()?).ok()
}

/// A well-formed JWT with the algorithm of `real` and none of its claims.
fn jwt(real: &str, random: &mut Random) -> Option<String> {
    let header = json!({ "alg": jwt_part(real, 0)?.get("alg")?.as_str()?, "typ": "JWT" });
    let signature_len = real.rsplit('.').next()?.len().max(MIN_AFTER_PREFIX);
    let header = BASE64_URL.encode(header.to_string());
    let claims =
        |id: &str| BASE64_URL.encode(json!({ "exp": NEVER_EXPIRES, "jti": id }).to_string());
    let room = real
        .len()
        .saturating_sub(header.len() + claims("").len() + signature_len + 2);
    let id = random.text(ALPHANUMERIC, room + 2);
    // Base64 has no text of some lengths, so the two random parts share out the room between them.
    (0..=room * 3 / 4 + 2)
        .rev()
        .find_map(|id_len| {
            let signed = format!("{header}.{}.", claims(id.get(..id_len)?));
            let len = real
                .len()
                .checked_sub(signed.len())
                .filter(|len| len % 4 != 1 && *len >= MIN_AFTER_PREFIX)?;
            // A last character of `A` leaves no stray bits for a strict decoder to refuse.
            Some(format!("{signed}{}A", random.text(ALPHANUMERIC, len - 1)))
        })
        // A tiny token has no room for claims, and its placeholder is longer than it is.
        .or_else(|| {
            Some(format!(
                "{header}.{}.{}",
                claims(""),
                random.text(ALPHANUMERIC, 44)
            ))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(real: &str) -> String {
        placeholder(real, &mut Random::new(b"seed", "NAME"))
    }

    #[test]
    fn a_placeholder_keeps_the_label_and_the_length_and_no_more() {
        for (label, rest) in [
            ("ghp_", "madeUpMadeUpMadeUpMadeUp0123456789ab"),
            ("sk-ant-api03-", "made_up-madeUpMadeUpMadeUp"),
            ("xoxb-", "1234-5678-madeUpMadeUpMadeUp"),
            ("AKIA", "MADEUPMADEUP2345"),
            ("", "horse-battery-staple-correct"),
            ("", "pässwörd 'quoted' $x"),
        ] {
            let real = format!("{label}{rest}");
            let placeholder = of(&real);
            assert_eq!((prefix(&real), placeholder.len()), (label, real.len()));
            let made_up = placeholder.strip_prefix(label).unwrap();
            assert!(
                made_up.bytes().all(|byte| byte.is_ascii_alphanumeric()),
                "{placeholder}"
            );
            assert!(!rest.contains(&made_up[..4]), "{placeholder}");
        }
    }

    #[test]
    fn a_uuid_stays_a_uuid_and_a_pair_a_pair() {
        let uuid = of("01234567-89ab-cdef-0123-456789abcdef");
        assert!(uuid.split('-').map(str::len).eq([8, 4, 4, 4, 12]));
        assert!(uuid.bytes().all(|byte| byte == b'-' || HEX.contains(&byte)));
        assert_eq!(of("someone:Password").find(':'), Some(7));
    }

    #[test]
    fn a_jwt_of_any_length_stays_one_without_its_claims() {
        let header = BASE64_URL.encode(r#"{"alg":"RS256","typ":"JWT"}"#);
        for len in 0..200 {
            let claims = BASE64_URL.encode(json!({ "email": "x".repeat(len) }).to_string());
            let real = format!("{header}.{claims}.{}", "s".repeat(43));
            let token = of(&real);
            assert_eq!(token.len(), real.len());
            assert_eq!(jwt_part(&token, 0).unwrap()["alg"], "RS256");
            let claims = jwt_part(&token, 1).unwrap();
            assert!(claims["exp"] == NEVER_EXPIRES && claims.get("email").is_none());
            BASE64_URL
                .decode(token.rsplit('.').next().unwrap())
                .unwrap();
        }
    }

    #[test]
    fn each_seed_and_each_name_has_its_own_placeholder() {
        let with = |seed: &[u8], name| placeholder("madeUpMadeUp", &mut Random::new(seed, name));
        assert_eq!(with(b"a", "A"), with(b"a", "A"));
        assert_ne!(with(b"a", "A"), with(b"b", "A"));
        assert_ne!(with(b"a", "A"), with(b"a", "B"));
    }
}

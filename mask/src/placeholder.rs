//! Generates placeholders, the fake values that the guest has in place of secrets. They are random,
//! but have the real value's format, so that clients accept them.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64_URL;
use ring::hmac;
use serde_json::{Value, json};

/// The letters in both cases, and the digits.
pub const ALPHANUMERIC: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
/// The Base32 alphabet, which AWS's key ids use.
pub const UPPER: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
/// The hexadecimal digits, in lower case.
pub const HEX: &[u8] = b"0123456789abcdef";

/// Token prefixes that [`guess_prefix`] would miss or cut short. Longer ones come first.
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
/// A prefix counts as a public label, and not as part of the secret, only if this many bytes follow
/// it.
const MIN_AFTER_PREFIX: usize = 12;
/// The first day of 2100. A client that sees its token expire would try to refresh it.
const NEVER_EXPIRES: u64 = 4_102_444_800;

/// A generator of random text, whose output is determined by the sandbox's seed and a label.
pub struct SeededRandom {
    key: hmac::Key,
    /// The number of HMAC blocks generated so far.
    counter: u64,
}

impl SeededRandom {
    /// Returns the generator for `label`, such as a secret's name. Each label gives different text.
    pub fn new(seed: &[u8], label: &str) -> Self {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, seed), label.as_bytes());
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()),
            counter: 0,
        }
    }

    /// Returns the next `len` random characters from `alphabet`.
    pub fn text(&mut self, alphabet: &[u8], len: usize) -> String {
        let blocks = std::iter::repeat_with(|| {
            self.counter += 1;
            hmac::sign(&self.key, &self.counter.to_be_bytes())
                .as_ref()
                .to_vec()
        });
        let picks = blocks
            .flatten()
            .filter_map(|byte| alphabet.get(usize::from(byte) % alphabet.len()));
        picks.take(len).map(|&byte| char::from(byte)).collect()
    }
}

/// Returns a placeholder with the length, prefix and alphabet of `real`, and nothing else from it.
/// A UUID keeps its dashes, and `user:password` its colon. A JWT gives a well-formed JWT, which is
/// longer than `real` if that is tiny.
pub fn generate(real: &str, random: &mut SeededRandom) -> String {
    if let Some(token) = jwt_placeholder(real, random) {
        return token;
    }

    let (prefix, rest) = real.split_at(prefix(real).len());
    let is_uuid = rest.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    // `user:password` has to stay a pair.
    let is_pair = rest.matches(':').count() == 1;
    let is_separator = |byte| (byte == b'-' && is_uuid) || (byte == b':' && is_pair);
    let all_bytes =
        |test: fn(&u8) -> bool| rest.bytes().all(|byte| is_separator(byte) || test(&byte));
    let alphabet = if all_bytes(|byte| HEX.contains(byte)) {
        HEX
    } else if all_bytes(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit()) {
        UPPER
    } else {
        ALPHANUMERIC
    };

    let fill = random.text(alphabet, rest.len());
    let rest = rest.bytes().zip(fill.chars()).map(|(real, fill)| {
        if is_separator(real) {
            real.into()
        } else {
            fill
        }
    });
    prefix.chars().chain(rest).collect()
}

/// Returns the label that says what kind of token this is, such as `ghp_`. It may be empty.
pub fn prefix(token: &str) -> &str {
    let known = PREFIXES
        .into_iter()
        .find(|prefix| token.starts_with(prefix));
    match known.or_else(|| guess_prefix(token)) {
        Some(prefix) if token.len() - prefix.len() >= MIN_AFTER_PREFIX => prefix,
        _ => "",
    }
}

/// Returns the token's first word and its `_` or `-`, if that word is short and in lower case.
fn guess_prefix(token: &str) -> Option<&str> {
    let separator = token.find(['_', '-'])?;
    let word = token.get(..separator)?;
    let (label, rest) = token.split_at_checked(separator + 1)?;
    let is_word =
        (2..=5).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_lowercase());
    // The first word of a passphrase is not a label. A label is followed by a long random run.
    let is_random = rest
        .split(['_', '-'])
        .any(|run| run.len() >= MIN_AFTER_PREFIX);
    (is_word && is_random).then_some(label)
}

/// Decodes a JWT's header (`index` 0) or claims (1). Returns `None` if `token` is not a JWT.
pub fn jwt_part(token: &str, index: usize) -> Option<Value> {
    if token.matches('.').count() != 2 {
        return None;
    }
    let part = token.split('.').nth(index)?;
    let json = BASE64_URL.decode(part.trim_end_matches('=')).ok()?;
    serde_json::from_slice(&json).ok()
}

/// If `real` is a JWT, returns a well-formed JWT with the same algorithm and none of its claims. It
/// does not expire before 2100, and has the length of `real` unless that is too short.
fn jwt_placeholder(real: &str, random: &mut SeededRandom) -> Option<String> {
    let header = json!({ "alg": jwt_part(real, 0)?.get("alg")?.as_str()?, "typ": "JWT" });
    let signature_len = real.rsplit('.').next()?.len().max(MIN_AFTER_PREFIX);
    let header = BASE64_URL.encode(header.to_string());
    let claims =
        |id: &str| BASE64_URL.encode(json!({ "exp": NEVER_EXPIRES, "jti": id }).to_string());
    // `room` is the length left for the id, after the other parts and the two dots. Base64 needs
    // four characters for three bytes, and the other `+ 2`s leave slack for its rounding.
    let room = real
        .len()
        .saturating_sub(header.len() + claims("").len() + signature_len + 2);
    let id = random.text(ALPHANUMERIC, room + 2);
    // Some lengths are not valid Base64, so try each split of the room between id and signature.
    for id_len in (0..=room * 3 / 4 + 2).rev() {
        let Some(id) = id.get(..id_len) else { continue };
        let signed = format!("{header}.{}.", claims(id));
        let len = real.len().saturating_sub(signed.len());
        if len % 4 != 1 && len >= MIN_AFTER_PREFIX {
            // A last character of `A` leaves no stray bits for a strict decoder to refuse.
            return Some(format!("{signed}{}A", random.text(ALPHANUMERIC, len - 1)));
        }
    }

    // A tiny token has no room for claims, so its placeholder is longer than the token.
    let signature = random.text(ALPHANUMERIC, 44);
    Some(format!("{header}.{}.{signature}", claims("")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placeholder_for(real: &str) -> String {
        generate(real, &mut SeededRandom::new(b"seed", "NAME"))
    }

    #[test]
    fn keeps_only_prefix_and_length() {
        for (label, rest) in [
            ("ghp_", "madeUpMadeUpMadeUpMadeUp0123456789ab"),
            ("sk-ant-api03-", "made_up-madeUpMadeUpMadeUp"),
            ("xoxb-", "1234-5678-madeUpMadeUpMadeUp"),
            ("AKIA", "MADEUPMADEUP2345"),
            ("", "horse-battery-staple-correct"),
            ("", "pässwörd 'quoted' $x"),
        ] {
            let real = format!("{label}{rest}");
            let placeholder = placeholder_for(&real);
            assert_eq!((prefix(&real), placeholder.len()), (label, real.len()));
            let random_part = placeholder.strip_prefix(label).unwrap();
            assert!(
                random_part.bytes().all(|byte| byte.is_ascii_alphanumeric()),
                "{placeholder}"
            );
            assert!(!rest.contains(&random_part[..4]), "{placeholder}");
        }
    }

    #[test]
    fn keeps_uuid_and_pair_formats() {
        let uuid = placeholder_for("01234567-89ab-cdef-0123-456789abcdef");
        assert!(uuid.split('-').map(str::len).eq([8, 4, 4, 4, 12]));
        assert!(uuid.bytes().all(|byte| byte == b'-' || HEX.contains(&byte)));
        assert_eq!(placeholder_for("someone:Password").find(':'), Some(7));
    }

    #[test]
    fn jwt_keeps_length_not_claims() {
        let header = BASE64_URL.encode(r#"{"alg":"RS256","typ":"JWT"}"#);
        for len in 0..200 {
            let claims = BASE64_URL.encode(json!({ "email": "x".repeat(len) }).to_string());
            let real = format!("{header}.{claims}.{}", "s".repeat(43));
            let token = placeholder_for(&real);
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
    fn depends_on_seed_and_name() {
        let placeholder_with =
            |seed: &[u8], name| generate("madeUpMadeUp", &mut SeededRandom::new(seed, name));
        assert_eq!(placeholder_with(b"a", "A"), placeholder_with(b"a", "A"));
        assert_ne!(placeholder_with(b"a", "A"), placeholder_with(b"b", "A"));
        assert_ne!(placeholder_with(b"a", "A"), placeholder_with(b"a", "B"));
    }
}

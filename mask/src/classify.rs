//! Judges whether a value is a secret, by the name of its key and by its looks.

use std::net::IpAddr;

use regex::bytes::Regex;

use crate::pattern;

/// A word that ends in one of these names a secret.
const SECRET_ENDINGS: [&str; 14] = [
    "accesskey",
    "apikey",
    "authkey",
    "credential",
    "masterkey",
    "passcode",
    "passphrase",
    "passwd",
    "password",
    "privatekey",
    "secret",
    "secretkey",
    "seedphrase",
    "token",
];

/// These name a secret as whole words.
const SECRET_WORDS: [&str; 11] = [
    "cred", "key", "mnemonic", "pass", "pat", "pepper", "pin", "psk", "pw", "pwd", "salt",
];

/// These name a secret only as the last word: `BASIC_AUTH` does, and `AUTH_PROVIDER` does not.
const SECRET_LAST_WORDS: [&str; 15] = [
    "auth",
    "authorization",
    "bearer",
    "cookie",
    "dsn",
    "extraheader",
    "hmac",
    "ident",
    "jwt",
    "license",
    "private",
    "seed",
    "sig",
    "signature",
    "sk",
];

/// As the last word, these name a setting or an identifier, which can look random.
const PUBLIC_LAST_WORDS: &str = "address alg algorithm arn audience bucket commit digest dir \
    directory domain driver email enabled endpoint expiration expire expiry file header host \
    hostname id image in issuer length lifetime method mode model name path port prefix provider \
    region revision scope sha size timeout ttl type uri url user username version";

/// As the last word, these name a setting about a secret, as in `TOKEN_MAX_AGE`.
const SETTING_LAST_WORDS: &str = "age count day format hasher helper hour len limit location \
    minute ms policy round route seconds storage strategy var";

/// These end in `pass` or `key`, and name no secret.
const ORDINARY_WORDS: [&str; 6] = ["bypass", "compass", "hotkey", "monkey", "turkey", "valkey"];

/// What the name of a key says about its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NameKind {
    /// The value is a secret, unless it is plainly a setting.
    Secret,
    /// The value is a secret if it looks random.
    Unknown,
    /// The value is no secret, even if it looks random.
    Public,
}

/// Classifies a key's name, in any of the usual spellings: `API_KEY`, `apiKey` or `api-key`.
pub(crate) fn name_kind(name: &[u8]) -> NameKind {
    let found = pattern!(r"[A-Z]?[a-z]+|[A-Z]+").find_iter(name);
    let words: Vec<_> = found
        .map(|word| String::from_utf8_lossy(word.as_bytes()).to_ascii_lowercase())
        .collect();
    let spellings = |word: &'_ str| [word.to_owned(), word.trim_end_matches('s').to_owned()];
    let last = spellings(words.last().map_or("", String::as_str));

    let has_secret_word = words.iter().flat_map(|word| spellings(word)).any(|word| {
        SECRET_WORDS.contains(&&*word) || SECRET_ENDINGS.iter().any(|end| word.ends_with(end))
    });
    let mut public_words = PUBLIC_LAST_WORDS.split_whitespace();
    let ends_public = public_words.any(|word| last.iter().any(|it| it == word));
    let ends_secret = last.iter().any(|word| SECRET_LAST_WORDS.contains(&&**word));

    // People also run words together, as in `DBPASS`, and some pairs mean more than their words.
    let joined = words.concat();
    let has = |pattern: &Regex| pattern.is_match(joined.as_bytes());
    if has(pattern!(r"^(?:cache|foreign|partition|sort)key$")) {
        return NameKind::Unknown;
    }
    let is_compound = has(pattern!(
        r"(?:pass|pwd|key|(?:recovery|seed)phrase|password\w*user)$"
    ));
    if is_compound && !last.iter().any(|word| ORDINARY_WORDS.contains(&&**word)) {
        return NameKind::Secret;
    }
    // A password need not look random, so few words may excuse it: `PASSWORD_MS` could be one.
    let mut setting_words = SETTING_LAST_WORDS.split_whitespace();
    let ends_setting = setting_words.any(|word| last.iter().any(|it| it == word))
        && (!has(pattern!(r"pass|pw")) || has(pattern!(r"(?:hasher|len|policy|route)$")));
    match (has_secret_word || ends_secret, ends_public) {
        (true, false) if !ends_setting => NameKind::Secret,
        (false, true) => NameKind::Public,
        _ => NameKind::Unknown,
    }
}

/// Returns whether a bundler compiles this variable into the pages that every visitor gets, and its
/// name says that the value is meant for that. People also give these prefixes to real API keys.
pub(crate) fn is_published(name: &[u8]) -> bool {
    let prefix = pattern!(r"^(?:(?:EXPO_|NEXT_|NUXT_)?PUBLIC|GATSBY|REACT_APP|VITE|VUE_APP)_");
    let is_for_browsers = pattern!(
        r"ANON|CLIENT_(?:KEY|TOKEN)|DSN|FIREBASE|MAPS|MAPBOX|POSTHOG|PUBLISHABLE|SEARCH_KEY|SITE_?KEY|._PUBLIC_KEY"
    );
    let is_private = pattern!(r"ACCOUNT|ADMIN|PASS|PERSONAL|PRIVATE|ROLE|SECRET");
    prefix.is_match(name) && is_for_browsers.is_match(name) && !is_private.is_match(name)
}

/// Returns whether the value of a key that is named like a secret is plainly a setting: a switch,
/// a small number, a count of tokens, a path or a variable's name. Any number can be a password.
pub(crate) fn is_setting(name: &[u8], value: &[u8]) -> bool {
    let is_switch =
        pattern!(r"(?i)^(?:true|false|none|null|enabled|disabled|undefined)$").is_match(value);
    let is_number = pattern!(r"^\d{1,6}(?:\.\d+|[a-z]{1,2})?$").is_match(value);
    let is_path =
        pattern!(r"^(?:[.~]{0,2}/[\w.-]+/[\w./-]+|[.~]{1,2}/[\w./-]+|[\w./-]+\.(?:json|key|pem))$")
            .is_match(value);
    let is_password = pattern!(r"(?i)pass|pin|pw").is_match(name);
    let is_count = pattern!(r"(?i)tokens").is_match(name) && pattern!(r"^\d{1,9}$").is_match(value);
    let is_variable = pattern!(r"(?i)^env_?key$").is_match(name)
        && pattern!(r"^(?:[A-Z]+_)+(?:KEY|TOKEN)$").is_match(value);
    is_switch
        || is_count
        || is_variable
        || (is_number && !is_password)
        || (is_path && !looks_random(value))
}

/// Returns whether `run` looks like a generated key: long hexadecimal, or frequent changes between
/// lower case, upper case and digits.
pub(crate) fn looks_random(run: &[u8]) -> bool {
    if pattern!(r"[0-9a-fA-F]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}").is_match(run) {
        return true;
    }
    let is_change = |(a, b): &(&u8, &u8)| {
        let are_alphanumeric = a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric();
        (a.is_ascii_lowercase() && b.is_ascii_uppercase())
            || (are_alphanumeric && a.is_ascii_digit() != b.is_ascii_digit())
    };
    let changes = run.iter().zip(run.iter().skip(1)).filter(is_change).count();
    run.len() >= 16 && changes >= 5 && changes * 5 >= run.len()
}

/// Returns whether `value` is one word with every class of character that sites ask of a password.
pub(crate) fn looks_like_password(value: &[u8]) -> bool {
    let has = |test: fn(&u8) -> bool| value.iter().any(test);
    value.len() >= 8
        && has(u8::is_ascii_lowercase)
        && has(u8::is_ascii_uppercase)
        && has(u8::is_ascii_digit)
        && has(|byte| b"!#%^&*".contains(byte))
        && !has(|byte| b" \t\n{\"=".contains(byte))
        // A coding agent's permission rule, such as `Bash(python3:*)`.
        && !pattern!(r"^[A-Z][A-Za-z]+\(.*\)$").is_match(value)
}

/// Returns whether `host`, which may have a port, is the computer that the file is on. A password
/// for it is useless anywhere else.
pub(crate) fn is_loopback(host: &[u8]) -> bool {
    let host = String::from_utf8_lossy(host).to_ascii_lowercase();
    let name = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None if host == "::1" => Some(&*host),
        None => host.split(':').next(),
    };
    let name = name.unwrap_or_default();
    ["localhost", "0.0.0.0", "host.docker.internal"].contains(&name)
        || name.ends_with(".localhost")
        || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

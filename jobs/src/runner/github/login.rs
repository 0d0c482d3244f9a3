//! The host's credentials for GitHub. They never enter a guest.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::runner::{Error, Result};

/// GitHub advises backdating a JSON Web Token by this much, in case the clocks differ.
const CLOCK_DRIFT_SECONDS: i64 = 60;
/// GitHub accepts up to ten minutes.
const JWT_LIFETIME_SECONDS: i64 = 9 * 60;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Returns the token in the environment variable `name`. Fails unless its value is one word.
pub(super) fn token_from_variable(name: &str) -> Result<String> {
    // A variable that is unset gives the same error as one that is empty.
    let value = std::env::var(name).unwrap_or_default();
    parse_token(&value).ok_or_else(|| Error::NoToken(name.into()))
}

/// Returns the token in the file at `path`. Fails unless the file holds exactly one word.
pub(super) fn token_from_file(path: &Path) -> Result<String> {
    parse_token(&read_text(path)?).ok_or_else(|| Error::InvalidTokenFile(path.into()))
}

/// Trims `text`, and returns it if it is one word of printable ASCII.
fn parse_token(text: &str) -> Option<String> {
    let token = text.trim();
    let is_token = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    is_token.then(|| token.into())
}

/// Reads a small text file, without its byte order mark.
fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::File::open(path)
        .and_then(|file| belljar_sandbox::files::read_with_limit(file, MAX_FILE_BYTES))
        .map_err(belljar_sandbox::Error::file("read", path))?;
    Ok(String::from_utf8_lossy(&bytes)
        .trim_start_matches('\u{feff}')
        .into())
}

/// Returns the JSON Web Token, signed with RS256, with which the GitHub App `id` requests tokens.
pub(super) fn app_jwt(id: u64, key_file: &Path) -> Result<String> {
    let bad_key = || Error::InvalidAppKey(key_file.into());
    let key = match PrivateKeyDer::from_pem_slice(read_text(key_file)?.as_bytes()) {
        Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()),
        Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()),
        _ => return Err(bad_key()),
    };
    let key = key.map_err(|_| bad_key())?;

    let now = Timestamp::now().as_second();
    let header = serde_json::json!({ "alg": "RS256", "typ": "JWT" });
    let claims = serde_json::json!({
        "iss": id,
        "iat": now - CLOCK_DRIFT_SECONDS,
        "exp": now + JWT_LIFETIME_SECONDS,
    });
    let signed = [header, claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");

    let random = SystemRandom::new();
    let mut signature = vec![0; key.public().modulus_len()];
    key.sign(
        &RSA_PKCS1_SHA256,
        &random,
        signed.as_bytes(),
        &mut signature,
    )
    .map_err(|_| bad_key())?;
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
}

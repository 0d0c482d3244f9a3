//! What the host signs in to GitHub with. None of it enters a guest.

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

/// GitHub advises dating a claim back, in case the clocks differ.
const CLOCK_DRIFT: i64 = 60;
/// GitHub accepts up to ten minutes.
const CLAIM_SECONDS: i64 = 9 * 60;

pub(super) fn token_from_variable(name: &str) -> Result<String> {
    token(&std::env::var(name).unwrap_or_default()).ok_or_else(|| {
        Error::Setting(format!(
            "{name} holds no GitHub token. Set it, or give `token_file` or `app` in [github]"
        ))
    })
}

pub(super) fn token_from_file(path: &Path) -> Result<String> {
    token(&read(path)?)
        .ok_or_else(|| Error::Setting(format!("{path:?} must hold a token, and nothing else")))
}

fn token(text: &str) -> Option<String> {
    let token = text.trim();
    let is_token = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    is_token.then(|| token.into())
}

fn read(path: &Path) -> Result<String> {
    let bytes =
        fs::File::open(path).and_then(|file| belljar_sandbox::files::read_within(file, 1 << 20));
    let bytes = bytes.map_err(belljar_sandbox::Error::file("read", path))?;
    Ok(String::from_utf8_lossy(&bytes)
        .trim_start_matches('\u{feff}')
        .into())
}

/// The signed claim with which an App asks for its tokens: a JSON Web Token, by RS256.
pub(super) fn app_claim(id: u64, key_file: &Path) -> Result<String> {
    let bad_key = || Error::BadKey(key_file.into());
    let key = match PrivateKeyDer::from_pem_slice(read(key_file)?.as_bytes()) {
        Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()),
        Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()),
        _ => return Err(bad_key()),
    };
    let key = key.map_err(|_| bad_key())?;
    let now = Timestamp::now().as_second();
    let parts = [
        serde_json::json!({ "alg": "RS256", "typ": "JWT" }),
        serde_json::json!({ "iss": id, "iat": now - CLOCK_DRIFT, "exp": now + CLAIM_SECONDS }),
    ];
    let signed = parts
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let (random, mut signature) = (SystemRandom::new(), vec![0; key.public().modulus_len()]);
    key.sign(
        &RSA_PKCS1_SHA256,
        &random,
        signed.as_bytes(),
        &mut signature,
    )
    .map_err(|_| bad_key())?;
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
}

//! Google service accounts and refresh tokens. The guest's library gets a made-up credentials
//! file, and the proxy answers its token requests with placeholders. The real exchange is the
//! host's.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64_URL;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rsa::pkcs8::{EncodePrivateKey, LineEnding};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};

use super::shape::{ALPHANUMERIC, HEX, Random, jwt_part};
use super::source::{Sensitive, Source};
use crate::error::SecretFault;
use crate::lock;
use crate::refusal::Refusal;

/// Where Google's libraries ask for tokens. Some ignore the file's `token_uri`.
pub(super) const ENDPOINTS: [(&str, &str); 2] = [
    ("oauth2.googleapis.com", "/token"),
    ("www.googleapis.com", "/oauth2/v4/token"),
];
const TOKEN_URI: &str = "https://oauth2.googleapis.com/token";
/// For a library that skips the exchange and signs its own token, which names no scope.
const CLOUD_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const JWT_GRANT: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
/// Fields of the real file that say whose it is, and open nothing.
const PUBLIC_FIELDS: [&str; 6] = [
    "type",
    "project_id",
    "quota_project_id",
    "client_email",
    "client_id",
    "universe_domain",
];
const MAX_SCOPES: usize = 64;
const LIFETIME_SECONDS: u64 = 3600;
/// A real token is replaced this long before it ends.
const MARGIN: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Account {
    ServiceAccount {
        client_email: String,
        private_key: Sensitive,
        private_key_id: Option<String>,
        token_uri: Option<String>,
    },
    AuthorizedUser {
        client_id: String,
        client_secret: Sensitive,
        refresh_token: Sensitive,
        token_uri: Option<String>,
    },
}

const NOT_AN_ACCOUNT: SecretFault =
    SecretFault::Malformed("it is not the JSON of a Google service_account or authorized_user");

impl Account {
    pub async fn read(source: &Source) -> Result<Self, SecretFault> {
        serde_json::from_str(source.read().await?.expose()).map_err(|_| NOT_AN_ACCOUNT)
    }

    pub fn token_uri(&self) -> &str {
        let (Self::ServiceAccount { token_uri, .. } | Self::AuthorizedUser { token_uri, .. }) =
            self;
        token_uri.as_deref().unwrap_or(TOKEN_URI)
    }

    /// The form that asks for an access token (RFC 7523, section 2.1; RFC 6749, section 6).
    pub fn grant(&self, scope: &str) -> Result<String, SecretFault> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        match self {
            Self::ServiceAccount {
                client_email,
                private_key,
                private_key_id,
                ..
            } => {
                let now = jiff::Timestamp::now().as_second().unsigned_abs();
                let header = json!({ "alg": "RS256", "typ": "JWT", "kid": private_key_id });
                let claims = json!({
                    "iss": client_email, "scope": scope, "aud": TOKEN_URI, "iat": now, "exp": now + LIFETIME_SECONDS,
                });
                let assertion = signed_jwt(&header, &claims, private_key);
                let assertion = assertion.ok_or(SecretFault::Malformed(
                    "its private_key is not an RSA key in PKCS #8",
                ))?;
                form.extend_pairs([("grant_type", JWT_GRANT), ("assertion", &assertion)]);
            }
            Self::AuthorizedUser {
                client_id,
                client_secret,
                refresh_token,
                ..
            } => {
                form.extend_pairs([
                    ("grant_type", "refresh_token"),
                    ("client_id", client_id),
                    ("client_secret", client_secret.expose()),
                    ("refresh_token", refresh_token.expose()),
                ]);
                form.extend_pairs((!scope.is_empty()).then_some(("scope", scope)));
            }
        }
        Ok(form.finish())
    }
}

fn signed_jwt(header: &Value, claims: &Value, key: &Sensitive) -> Option<String> {
    let key = PrivatePkcs8KeyDer::from_pem_slice(key.expose().as_bytes()).ok()?;
    let key = RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok()?;
    let message = [header, claims]
        .map(|part| BASE64_URL.encode(part.to_string()))
        .join(".");
    let mut signature = vec![0; key.public().modulus_len()];
    key.sign(
        &RSA_PKCS1_SHA256,
        &SystemRandom::new(),
        message.as_bytes(),
        &mut signature,
    )
    .ok()?;
    Some(format!("{message}.{}", BASE64_URL.encode(signature)))
}

/// The made-up account that the guest has, and the real tokens behind its placeholders.
pub(super) struct Google {
    pub guest_json: String,
    /// What of `guest_json` and of the placeholders should never leave.
    pub markers: Vec<String>,
    email: Option<String>,
    refresh_token: String,
    /// A placeholder is this, and then its scope's place in `grants` as two digits.
    stem: String,
    grants: Mutex<Vec<Grant>>,
    /// Held over an exchange, so that a burst of requests makes one.
    pub exchanging: tokio::sync::Mutex<()>,
}

struct Grant {
    scope: String,
    /// By the wall clock, which goes on while the host sleeps.
    real: Option<(Sensitive, SystemTime)>,
}

impl Google {
    pub async fn new(source: &Source, random: &mut Random) -> Result<Self, SecretFault> {
        let real: Value =
            serde_json::from_str(source.read().await?.expose()).map_err(|_| NOT_AN_ACCOUNT)?;
        let account = Account::deserialize(&real).map_err(|_| NOT_AN_ACCOUNT)?;
        // A bad key should stop the start, and not the first request.
        account.grant(CLOUD_SCOPE)?;

        let stem = format!("ya29.{}", random.text(ALPHANUMERIC, 120));
        let refresh_token = format!("1//0{}", random.text(ALPHANUMERIC, 99));
        let mut markers = vec![stem.clone()];
        let (email, made_up) = match account {
            Account::ServiceAccount { client_email, .. } => {
                let (id, key) = (random.text(HEX, 40), worthless_key().await?);
                markers.extend(
                    [id.as_str()]
                        .into_iter()
                        .chain(key.lines().nth(10))
                        .map(str::to_owned),
                );
                (
                    Some(client_email),
                    [("private_key_id", id), ("private_key", key)],
                )
            }
            Account::AuthorizedUser { .. } => {
                markers.push(refresh_token.clone());
                (
                    None,
                    [
                        ("client_secret", random.text(ALPHANUMERIC, 24)),
                        ("refresh_token", refresh_token.clone()),
                    ],
                )
            }
        };
        let public = PUBLIC_FIELDS
            .into_iter()
            .filter_map(|name| Some((name, real.get(name)?.as_str()?.to_owned())));
        let guest: Value = public
            .chain(made_up)
            .chain([("token_uri", TOKEN_URI.to_owned())])
            .collect();
        Ok(Self {
            guest_json: format!("{guest:#}"),
            markers,
            email,
            refresh_token,
            stem,
            grants: Mutex::new(vec![Grant {
                scope: CLOUD_SCOPE.to_owned(),
                real: None,
            }]),
            exchanging: tokio::sync::Mutex::default(),
        })
    }

    /// The grant that a token request's `form` asks for, if the request is for this account.
    pub fn requested(&self, form: &[u8]) -> Result<Option<usize>, Refusal> {
        let field = |name| {
            form_urlencoded::parse(form)
                .find(|(key, _)| key == name)
                .map(|(_, value)| value.into_owned())
        };
        let scope = if field("refresh_token").as_ref() == Some(&self.refresh_token) {
            field("scope").unwrap_or_default()
        } else if let Some(claims) = field("assertion").and_then(|token| self.claims(&token)) {
            if claims.get("target_audience").is_some() {
                return Err(Refusal::forbidden(
                    "a Google ID token would be a real credential in the guest",
                ));
            }
            if claims
                .get("sub")
                .is_some_and(|user| !user.is_null() && user.as_str() != self.email.as_deref())
            {
                return Err(Refusal::forbidden(
                    "the proxy does not act as another user (domain-wide delegation)",
                ));
            }
            claims
                .get("scope")
                .and_then(Value::as_str)
                .unwrap_or(CLOUD_SCOPE)
                .to_owned()
        } else {
            return Ok(None);
        };
        self.grant_for(scope).map(Some)
    }

    /// The placeholder in a header's `text`, or the token that the library signed itself, with
    /// the grant that it stands for.
    pub fn presented<'a>(&self, text: &'a str) -> Option<(&'a str, usize)> {
        let token = text.rsplit(' ').next()?;
        let grant = match token.strip_prefix(&self.stem) {
            Some(digits) => digits
                .parse()
                .ok()
                .filter(|&grant| grant < lock(&self.grants).len())?,
            None => {
                let claims = self.claims(token)?;
                let scope = claims
                    .get("scope")
                    .and_then(Value::as_str)
                    .unwrap_or(CLOUD_SCOPE);
                self.grant_for(scope.to_owned()).ok()?
            }
        };
        Some((token, grant))
    }

    /// The signature is not checked: the guest has the key that made it.
    fn claims(&self, token: &str) -> Option<Value> {
        let email = self.email.as_deref()?;
        jwt_part(token, 1).filter(|claims| claims.get("iss").is_some_and(|issuer| issuer == email))
    }

    fn grant_for(&self, scope: String) -> Result<usize, Refusal> {
        let mut grants = lock(&self.grants);
        if let Some(known) = grants.iter().position(|grant| grant.scope == scope) {
            return Ok(known);
        }
        if grants.len() == MAX_SCOPES {
            return Err(Refusal::over_limit(format!(
                "{MAX_SCOPES} sets of scopes are in use already"
            )));
        }
        grants.push(Grant { scope, real: None });
        Ok(grants.len() - 1)
    }

    pub fn placeholder(&self, grant: usize) -> String {
        format!("{}{grant:02}", self.stem)
    }

    /// The answer to the guest's token request.
    pub fn token_response(&self, grant: usize) -> String {
        json!({ "access_token": self.placeholder(grant), "token_type": "Bearer", "expires_in": LIFETIME_SECONDS }).to_string()
    }

    pub fn scope(&self, grant: usize) -> String {
        lock(&self.grants)
            .get(grant)
            .map(|grant| grant.scope.clone())
            .unwrap_or_default()
    }

    /// The real token of a grant, while it is good.
    pub fn token(&self, grant: usize) -> Option<Sensitive> {
        let (token, ends) = lock(&self.grants).get(grant)?.real.clone()?;
        (SystemTime::now() + MARGIN < ends).then_some(token)
    }

    pub fn keep(&self, grant: usize, token: Sensitive, lifetime: Option<u64>) {
        let lifetime =
            Duration::from_secs(lifetime.unwrap_or(LIFETIME_SECONDS).min(LIFETIME_SECONDS));
        if let Some(grant) = lock(&self.grants).get_mut(grant) {
            grant.real = Some((token, SystemTime::now() + lifetime));
        }
    }

    pub fn expire(&self) {
        lock(&self.grants)
            .iter_mut()
            .for_each(|grant| grant.real = None);
    }
}

/// Libraries load the key and sign with it, so it has to be a true one. Nothing trusts it.
async fn worthless_key() -> Result<String, SecretFault> {
    let made = tokio::task::spawn_blocking(|| {
        let key = rsa::RsaPrivateKey::new(&mut rsa::rand_core::OsRng, 2048).ok()?;
        Some(key.to_pkcs8_pem(LineEnding::LF).ok()?.to_string())
    });
    made.await
        .ok()
        .flatten()
        .ok_or(SecretFault::Malformed("no key could be made for the guest"))
}

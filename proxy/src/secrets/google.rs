//! Google service accounts and refresh tokens.
//!
//! A Google client library does not send its credentials file to an API. It first exchanges the
//! file's key or refresh token for a short-lived access token. So the guest gets a fake credentials
//! file, and the proxy answers its token requests with placeholders (fake access tokens). The proxy
//! does the real exchange itself, and swaps the real access token into API requests.
//!
//! Each set of OAuth scopes that the guest asks for is called a grant, and has its own placeholder
//! and real token.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64_URL;
use belljar_mask::placeholder::{ALPHANUMERIC, HEX, SeededRandom, jwt_part};
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rsa::pkcs8::{EncodePrivateKey, LineEnding};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};

use super::source::{Sensitive, Source};
use crate::error::SecretError;
use crate::lock;
use crate::refusal::Refusal;

/// Where Google's libraries ask for tokens. Some ignore the file's `token_uri`.
pub(super) const ENDPOINTS: [(&str, &str); 2] = [
    ("oauth2.googleapis.com", "/token"),
    ("www.googleapis.com", "/oauth2/v4/token"),
];
const TOKEN_URI: &str = "https://oauth2.googleapis.com/token";
/// The default scope, for a library that skips the exchange and signs its own token without a
/// scope.
const CLOUD_SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const JWT_GRANT: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
/// The fields that are copied from the real file. They identify the account, and grant no access.
const PUBLIC_FIELDS: [&str; 6] = [
    "type",
    "project_id",
    "quota_project_id",
    "client_email",
    "client_id",
    "universe_domain",
];
/// The limit on grants. A grant's index must fit in a placeholder's two digits.
const MAX_SCOPES: usize = 64;
/// One hour, the usual lifetime of a Google access token.
const LIFETIME_SECONDS: u64 = 3600;
/// A real token is replaced this long before it expires.
const EXPIRY_MARGIN: Duration = Duration::from_secs(120);

/// The real credentials file.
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

const NOT_AN_ACCOUNT: SecretError =
    SecretError::Malformed("it is not the JSON of a Google service_account or authorized_user");

impl Account {
    /// Reads and parses the real credentials file.
    pub async fn read(source: &Source) -> Result<Self, SecretError> {
        serde_json::from_str(source.read().await?.expose()).map_err(|_| NOT_AN_ACCOUNT)
    }

    /// Returns the URL of the account's token endpoint, which is Google's own by default.
    pub fn token_uri(&self) -> &str {
        let (Self::ServiceAccount { token_uri, .. } | Self::AuthorizedUser { token_uri, .. }) =
            self;
        token_uri.as_deref().unwrap_or(TOKEN_URI)
    }

    /// Returns the form body that asks for an access token (RFC 7523, section 2.1; RFC 6749,
    /// section 6). For a service account, this signs a JWT with the real key, and fails if the key
    /// is unusable.
    pub fn token_request(&self, scope: &str) -> Result<String, SecretError> {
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
                    "iss": client_email,
                    "scope": scope,
                    "aud": TOKEN_URI,
                    "iat": now,
                    "exp": now + LIFETIME_SECONDS,
                });
                let assertion = signed_jwt(&header, &claims, private_key);
                let assertion = assertion.ok_or(SecretError::Malformed(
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
                if !scope.is_empty() {
                    form.append_pair("scope", scope);
                }
            }
        }
        Ok(form.finish())
    }
}

/// Returns a JWT signed with RS256, or `None` if `key` is not an RSA key in PKCS #8.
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

/// The guest's fake account, and the real tokens that its placeholders stand for.
pub(super) struct Google {
    /// The fake credentials file.
    pub guest_json: String,
    /// The parts of `guest_json` and of the placeholders that the leak scanner looks for.
    pub markers: Vec<String>,
    email: Option<String>,
    refresh_token: String,
    /// A placeholder is this prefix, followed by its index in `grants` as two digits.
    placeholder_prefix: String,
    grants: Mutex<Vec<Grant>>,
    /// Locked during a token exchange, so that a burst of requests causes only one.
    pub exchange_lock: tokio::sync::Mutex<()>,
}

/// One set of scopes that the guest has asked for.
struct Grant {
    scope: String,
    /// The cached real token and its expiry. That is a wall clock time, because the monotonic clock
    /// stops while the host sleeps.
    real: Option<(Sensitive, SystemTime)>,
}

impl Google {
    /// Reads and checks the real account, and makes the fake one. For a service account this
    /// generates an RSA key, which takes a moment. No server is contacted.
    pub async fn new(source: &Source, random: &mut SeededRandom) -> Result<Self, SecretError> {
        let real: Value =
            serde_json::from_str(source.read().await?.expose()).map_err(|_| NOT_AN_ACCOUNT)?;
        let account = Account::deserialize(&real).map_err(|_| NOT_AN_ACCOUNT)?;
        // A bad key should stop the start, and not the first request.
        account.token_request(CLOUD_SCOPE)?;

        let placeholder_prefix = format!("ya29.{}", random.text(ALPHANUMERIC, 120));
        let refresh_token = format!("1//0{}", random.text(ALPHANUMERIC, 99));
        let mut markers = vec![placeholder_prefix.clone()];
        let (email, fake_fields) = match account {
            Account::ServiceAccount { client_email, .. } => {
                let id = random.text(HEX, 40);
                let key = generate_fake_key().await?;
                markers.push(id.clone());
                // One line from the middle identifies the key.
                if let Some(line) = key.lines().nth(10) {
                    markers.push(line.to_owned());
                }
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
            .chain(fake_fields)
            .chain([("token_uri", TOKEN_URI.to_owned())])
            .collect();
        Ok(Self {
            guest_json: format!("{guest:#}"),
            markers,
            email,
            refresh_token,
            placeholder_prefix,
            grants: Mutex::new(vec![Grant {
                scope: CLOUD_SCOPE.to_owned(),
                real: None,
            }]),
            exchange_lock: tokio::sync::Mutex::default(),
        })
    }

    /// Returns the index of the grant that a token request's `form` asks for, and adds the grant if
    /// it is new. Returns `None` if the request is for another account. Fails if it asks for an ID
    /// token or to act as another user, or if there are too many grants.
    pub fn requested_grant(&self, form: &[u8]) -> Result<Option<usize>, Refusal> {
        let field = |name| {
            form_urlencoded::parse(form)
                .find(|(key, _)| key == name)
                .map(|(_, value)| value.into_owned())
        };
        if field("refresh_token").as_ref() == Some(&self.refresh_token) {
            return self.grant_for(field("scope").unwrap_or_default()).map(Some);
        }

        let Some(claims) = field("assertion").and_then(|token| self.claims(&token)) else {
            return Ok(None);
        };
        if claims.get("target_audience").is_some() {
            return Err(Refusal::forbidden(
                "a Google ID token would be a real credential in the guest",
            ));
        }
        if let Some(user) = claims.get("sub")
            && !user.is_null()
            && user.as_str() != self.email.as_deref()
        {
            return Err(Refusal::forbidden(
                "the proxy does not act as another user (domain-wide delegation)",
            ));
        }
        self.grant_for(scope_of(&claims)).map(Some)
    }

    /// Finds a placeholder, or a JWT that the guest's library signed itself, in a header's `text`.
    /// Returns that token and the index of its grant. A JWT with new scopes adds a grant.
    pub fn find_placeholder<'a>(&self, text: &'a str) -> Option<(&'a str, usize)> {
        let token = text.rsplit(' ').next()?;
        if let Some(digits) = token.strip_prefix(&self.placeholder_prefix) {
            let grant: usize = digits.parse().ok()?;
            return (grant < lock(&self.grants).len()).then_some((token, grant));
        }

        // With too many scopes, the token counts as someone else's credential.
        let grant = self.grant_for(scope_of(&self.claims(token)?)).ok()?;
        Some((token, grant))
    }

    /// Returns the claims of `token`, if it is a JWT that names this service account as its issuer.
    /// The signature is not verified: the guest has the key, so a signature would prove nothing.
    fn claims(&self, token: &str) -> Option<Value> {
        let email = self.email.as_deref()?;
        jwt_part(token, 1).filter(|claims| claims.get("iss").is_some_and(|issuer| issuer == email))
    }

    /// Returns the index of the grant for `scope`, and adds the grant if it is new. Fails if there
    /// are already [`MAX_SCOPES`].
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

    /// Returns the fake access token for the grant with this index.
    pub fn placeholder(&self, grant: usize) -> String {
        format!("{}{grant:02}", self.placeholder_prefix)
    }

    /// Returns the JSON that answers the guest's token request.
    pub fn token_response(&self, grant: usize) -> String {
        let response = json!({
            "access_token": self.placeholder(grant),
            "token_type": "Bearer",
            "expires_in": LIFETIME_SECONDS,
        });
        response.to_string()
    }

    /// Returns a grant's scopes, separated by spaces.
    pub fn scope(&self, grant: usize) -> String {
        lock(&self.grants)
            .get(grant)
            .map(|grant| grant.scope.clone())
            .unwrap_or_default()
    }

    /// Returns a grant's cached real token, unless it is about to expire.
    pub fn cached_token(&self, grant: usize) -> Option<Sensitive> {
        let (token, expires) = lock(&self.grants).get(grant)?.real.clone()?;
        (SystemTime::now() + EXPIRY_MARGIN < expires).then_some(token)
    }

    /// Caches a grant's real token for `lifetime` seconds, or for an hour at most.
    pub fn cache_token(&self, grant: usize, token: Sensitive, lifetime: Option<u64>) {
        let lifetime =
            Duration::from_secs(lifetime.unwrap_or(LIFETIME_SECONDS).min(LIFETIME_SECONDS));
        if let Some(grant) = lock(&self.grants).get_mut(grant) {
            grant.real = Some((token, SystemTime::now() + lifetime));
        }
    }

    /// Drops all cached real tokens.
    pub fn invalidate(&self) {
        for grant in lock(&self.grants).iter_mut() {
            grant.real = None;
        }
    }
}

/// Returns the scope that a JWT's claims ask for, or [`CLOUD_SCOPE`] if they name none.
fn scope_of(claims: &Value) -> String {
    let scope = claims.get("scope").and_then(Value::as_str);
    scope.unwrap_or(CLOUD_SCOPE).to_owned()
}

/// Generates a private key for the guest. Libraries load it and sign with it, so it must be a valid
/// key, but no server trusts it.
async fn generate_fake_key() -> Result<String, SecretError> {
    // The closure logs nothing, so it needs no span.
    let generated = tokio::task::spawn_blocking(|| {
        let key = rsa::RsaPrivateKey::new(&mut rsa::rand_core::OsRng, 2048).ok()?;
        Some(key.to_pkcs8_pem(LineEnding::LF).ok()?.to_string())
    });
    match generated.await {
        Ok(Some(key)) => Ok(key),
        Ok(None) | Err(_) => Err(SecretError::Malformed("no key could be made for the guest")),
    }
}

//! One secret: its placeholder (the fake value that the guest has), and the source of its real
//! value.
//!
//! Each real value is registered for scrubbing before it is used, so that the proxy replaces it if
//! a server sends it back.

use std::sync::Arc;
use std::time::Duration;

use belljar_mask::placeholder::{self, SeededRandom};
use belljar_policy::{SecretKind, SecretSource, SecretSpec};
use tracing::{debug, warn};

use super::aws::{self, FakeKeys, Keys};
use super::cookies::IssuedCookies;
use super::google::{Account, Google};
use super::leak::Canary;
use super::masked::MaskedKey;
use super::oauth::TokenClient;
use super::source::{Env, Sensitive, Source};
use crate::config::Config;
use crate::error::SecretError;
use crate::guest::GuestSetup;
use crate::refusal::Refusal;
use crate::scrub::Redactions;

/// A shorter value would match ordinary text in responses, and scrubbing that text would reveal the
/// value.
const MIN_VALUE_BYTES: usize = 8;
const MAX_VALUE_BYTES: usize = 16 << 10;
const GOOGLE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";

pub(super) struct Secret {
    pub name: String,
    pub spec: SecretSpec,
    pub placeholder: Placeholder,
    pub cookies: IssuedCookies,
    source: Source,
    redactions: Arc<Redactions>,
    token_client: Arc<TokenClient>,
}

/// What the guest has in place of a secret.
pub(super) enum Placeholder {
    Token(String),
    Aws(FakeKeys),
    Google(Box<Google>),
    Masked(MaskedKey),
}

/// A placeholder that was found in a request.
pub(super) struct FoundPlaceholder<'a> {
    pub secret: &'a Secret,
    pub placeholder: String,
    /// For a Google account, the index of the grant that the placeholder stands for.
    grant: usize,
}

impl Secret {
    /// Reads the secret, makes its placeholder, and registers its value for scrubbing. A Google
    /// account has no value to register until its first token exchange.
    pub async fn load(
        name: &str,
        spec: &SecretSpec,
        config: &Config,
        env: Env,
        redactions: Arc<Redactions>,
        token_client: Arc<TokenClient>,
    ) -> Result<Self, SecretError> {
        let source = Source::new(spec, env, config.limits.secret_command);
        let random = &mut SeededRandom::new(&config.seed, name);
        let placeholder = match spec.kind {
            SecretKind::Token => {
                let real = validate(source.read().await?)?;
                Placeholder::Token(placeholder::generate(real.expose(), random))
            }
            SecretKind::Aws => Placeholder::Aws(FakeKeys::new(random)),
            SecretKind::Google => {
                Placeholder::Google(Box::new(Google::new(&source, random).await?))
            }
            _ => return Err(SecretError::Malformed("the proxy does not know its kind")),
        };
        let secret = Self {
            name: name.to_owned(),
            spec: spec.clone(),
            placeholder,
            cookies: IssuedCookies::default(),
            source,
            redactions,
            token_client,
        };

        // Register the value now, because a server may echo it before this sandbox has sent it.
        match &secret.placeholder {
            Placeholder::Token(placeholder) => {
                secret.register(secret.source.read().await?, placeholder)?;
            }
            Placeholder::Aws(aws) => {
                secret.read_aws_keys(aws).await?;
            }
            Placeholder::Google(_) | Placeholder::Masked(_) => {}
        }
        Ok(secret)
    }

    /// Makes the secret for a key of the masked files, and registers its values for scrubbing. Fails
    /// if the key has values, and none of them can be used.
    pub fn masked(
        name: &str,
        spec: SecretSpec,
        key: MaskedKey,
        redactions: Arc<Redactions>,
        token_client: Arc<TokenClient>,
    ) -> Result<Self, SecretError> {
        let values = key.values.current(&key.key);
        let secret = Self {
            name: name.to_owned(),
            source: Source::new(&spec, Env::default(), Duration::ZERO),
            spec,
            placeholder: Placeholder::Masked(key),
            cookies: IssuedCookies::default(),
            redactions,
            token_client,
        };
        let results = values.iter();
        let results = results.map(|it| secret.register(Sensitive::new(&it.value), &it.placeholder));
        results.reduce(Result::or).transpose()?;
        Ok(secret)
    }

    /// Gives the guest this secret's placeholder, in variables and in the secret's `guest_file`. A
    /// Google account also gets a fake credentials file in `/etc/belljar`. If another secret has
    /// the same `guest_file`, this one's text is appended.
    pub fn add_to_guest(&self, guest: &mut GuestSetup) {
        let text_for_file = match &self.placeholder {
            Placeholder::Masked(MaskedKey { exported: None, .. }) => return,
            Placeholder::Token(placeholder)
            | Placeholder::Masked(MaskedKey {
                exported: Some(placeholder),
                ..
            }) => {
                guest.set_env(&self.name, placeholder);
                placeholder.clone()
            }
            Placeholder::Aws(FakeKeys { id, key }) => {
                guest.set_env(aws::ID_VARIABLE, id);
                guest.set_env(aws::KEY_VARIABLE, key);
                aws::credentials_file(id, key)
            }
            Placeholder::Google(google) => {
                let path = format!("/etc/belljar/{}.json", self.name);
                let is_inline = matches!(self.source.from, SecretSource::Variable(_));
                guest.set_env(
                    &self.name,
                    if is_inline { &google.guest_json } else { &path },
                );
                guest.set_env(GOOGLE_VARIABLE, &path);
                guest.add_file(&path, google.guest_json.clone());
                google.guest_json.clone()
            }
        };

        let Some(guest_file) = &self.spec.guest_file else {
            return;
        };
        let path = guest_file.path.as_str();
        let contents = guest_file.template.replace("{}", &text_for_file);
        // Several secrets can share one file, such as `.netrc`.
        match guest.files.iter_mut().find(|file| file.path == path) {
            Some(file) => {
                file.contents.push(b'\n');
                file.contents.extend(contents.as_bytes());
            }
            None => guest.add_file(path, contents),
        }
    }

    /// Returns the strings by which the leak scanner recognises this secret's placeholder, and the
    /// hosts that may be sent them.
    pub fn canary(&self) -> Canary {
        Canary {
            name: self.name.clone(),
            description: format!("the placeholder of {}", self.name),
            hosts: self.spec.hosts.clone(),
            markers: match &self.placeholder {
                Placeholder::Token(placeholder) => vec![placeholder.clone()],
                Placeholder::Aws(FakeKeys { id, key }) => vec![id.clone(), key.clone()],
                Placeholder::Google(google) => google.markers.clone(),
                Placeholder::Masked(_) => Vec::new(),
            },
        }
    }

    /// Returns this secret's placeholder, if `text` holds it. For AWS, that is the fake key id. For
    /// Google, it is a fake access token or a JWT that the guest signed.
    pub fn find(&self, text: &str) -> Option<FoundPlaceholder<'_>> {
        let masked;
        let (placeholder, grant) = match &self.placeholder {
            Placeholder::Masked(MaskedKey { values, key, .. }) => {
                masked = values
                    .in_text(text)
                    .into_iter()
                    .find(|it| it.name == *key)?;
                (masked.placeholder.as_str(), 0)
            }
            Placeholder::Token(placeholder)
            | Placeholder::Aws(FakeKeys {
                id: placeholder, ..
            }) => {
                if !text.contains(placeholder) {
                    return None;
                }
                (placeholder.as_str(), 0)
            }
            Placeholder::Google(google) => google.find_placeholder(text)?,
        };
        Some(FoundPlaceholder {
            secret: self,
            placeholder: placeholder.to_owned(),
            grant,
        })
    }

    /// Returns the current real AWS keys, which it reads from the source and registers for
    /// scrubbing. `aws` has their placeholders.
    pub async fn aws_keys(&self, aws: &FakeKeys) -> Result<Keys, Refusal> {
        self.read_aws_keys(aws)
            .await
            .map_err(|error| self.unavailable(&error))
    }

    /// Reads the real AWS keys, and registers them for scrubbing.
    async fn read_aws_keys(&self, aws: &FakeKeys) -> Result<Keys, SecretError> {
        let keys = Keys::read(&self.source).await?;
        let register_key = |key| self.register(key, &aws.key);
        Ok(Keys {
            access_key_id: self.register(keys.access_key_id, &aws.id)?,
            secret_access_key: register_key(keys.secret_access_key)?,
            session_token: keys.session_token.map(register_key).transpose()?,
        })
    }

    /// Returns the real access token for a Google account's `grant` (a set of scopes). Unless one
    /// is cached, this asks the token endpoint, and registers and caches the new token. The account
    /// does one exchange at a time.
    pub async fn access_token(&self, google: &Google, grant: usize) -> Result<Sensitive, Refusal> {
        if let Some(token) = google.cached_token(grant) {
            return Ok(token);
        }
        let _guard = google.exchange_lock.lock().await;
        // Another request may have done the exchange while this one waited.
        if let Some(token) = google.cached_token(grant) {
            return Ok(token);
        }

        let unavailable = |error| self.unavailable(&error);
        let account = Account::read(&self.source).await.map_err(unavailable)?;
        let form = account
            .token_request(&google.scope(grant))
            .map_err(unavailable)?;
        let (token, lifetime) = self
            .token_client
            .exchange(&self.name, account.token_uri(), form)
            .await?;
        let token = self
            .register(token, &google.placeholder(grant))
            .map_err(unavailable)?;
        google.cache_token(grant, token.clone(), lifetime);
        Ok(token)
    }

    /// Drops the cached values, after a server has rejected one.
    pub fn invalidate(&self) {
        debug!(
            secret = self.name,
            "a server rejected a secret, so its cache is dropped"
        );
        self.source.invalidate();
        if let Placeholder::Google(google) = &self.placeholder {
            google.invalidate();
        }
    }

    /// Validates a real value, registers it for scrubbing, and returns it. Every real value passes
    /// through here before use, so none is sent that would not be scrubbed from the response.
    fn register(&self, real: Sensitive, placeholder: &str) -> Result<Sensitive, SecretError> {
        let real = validate(real)?;
        if !self.redactions.add(&self.name, real.expose(), placeholder) {
            return Err(SecretError::TooManyValues);
        }
        Ok(real)
    }

    /// Logs the code of `error`, and returns the refusal that the guest gets.
    fn unavailable(&self, error: &SecretError) -> Refusal {
        warn!(
            secret = self.name,
            code = error.code(),
            "cannot read a secret"
        );
        let reason = format!("the secret {} is not available: {error}", self.name);
        match error {
            SecretError::TimedOut(_) => Refusal::timed_out(reason),
            _ => Refusal::bad_gateway(reason),
        }
    }
}

impl FoundPlaceholder<'_> {
    /// Returns the real value that replaces the placeholder in a header. This may read a file, run
    /// the secret's command or ask a token endpoint. It always fails for AWS keys, which only sign
    /// requests.
    pub async fn real_value(&self) -> Result<Sensitive, Refusal> {
        let secret = self.secret;
        match &secret.placeholder {
            Placeholder::Token(placeholder) => {
                let real = secret
                    .source
                    .read()
                    .await
                    .and_then(|real| secret.register(real, placeholder));
                real.map_err(|error| secret.unavailable(&error))
            }
            Placeholder::Masked(MaskedKey { values, key, .. }) => {
                let mut current = values.current(key).into_iter();
                let found = current.find(|it| it.placeholder == self.placeholder);
                let real = found.ok_or(SecretError::NotMasked);
                real.and_then(|it| secret.register(Sensitive::new(&it.value), &it.placeholder))
                    .map_err(|error| secret.unavailable(&error))
            }
            Placeholder::Google(google) => secret.access_token(google, self.grant).await,
            Placeholder::Aws(_) => Err(aws::unsignable(
                "a request with its key outside Authorization",
            )),
        }
    }
}

/// Returns `real`, or fails if it is too short, too long or has a control character.
fn validate(real: Sensitive) -> Result<Sensitive, SecretError> {
    let text = real.expose();
    if text.len() < MIN_VALUE_BYTES {
        Err(SecretError::Malformed(
            "it is shorter than 8 bytes, so it cannot be told from ordinary text",
        ))
    } else if text.len() > MAX_VALUE_BYTES {
        Err(SecretError::Malformed("it is longer than 16 KiB"))
    } else if text.contains(char::is_control) {
        Err(SecretError::Malformed(
            "it has several lines or a control character; for JSON, name the value with `field`",
        ))
    } else {
        Ok(real)
    }
}

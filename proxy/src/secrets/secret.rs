//! One secret: what the guest has in its place, and how to get the real value.

use std::sync::Arc;

use belljar_policy::{SecretKind, SecretSource, SecretSpec};

use super::aws::{self, Aws, Keys};
use super::cookies::Issued;
use super::google::{Account, Google};
use super::leak::Canary;
use super::oauth::TokenClient;
use super::shape::{self, Random};
use super::source::{Env, Sensitive, Source};
use crate::config::Config;
use crate::error::SecretFault;
use crate::guest::GuestSetup;
use crate::refusal::Refusal;
use crate::scrub::Redactions;

/// A shorter value would match ordinary text in responses, and give itself away by being swapped.
const MIN_VALUE_BYTES: usize = 8;
const MAX_VALUE_BYTES: usize = 16 << 10;
const GOOGLE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";

pub(super) struct Secret {
    pub name: String,
    pub spec: SecretSpec,
    pub form: Form,
    pub cookies: Issued,
    source: Source,
    redactions: Arc<Redactions>,
    token_client: Arc<TokenClient>,
}

/// What the guest has.
pub(super) enum Form {
    Token(String),
    Aws(Aws),
    Google(Box<Google>),
}

/// A placeholder that was found in a request.
pub(super) struct Found<'a> {
    pub secret: &'a Secret,
    pub placeholder: String,
    /// Which of a Google account's tokens it stands for.
    grant: usize,
}

impl Secret {
    pub async fn load(
        name: &str,
        spec: &SecretSpec,
        config: &Config,
        env: Env,
        redactions: Arc<Redactions>,
        token_client: Arc<TokenClient>,
    ) -> Result<Self, SecretFault> {
        let source = Source::new(spec, env, config.limits.secret_command);
        let random = &mut Random::new(&config.seed, name);
        let form = match spec.kind {
            SecretKind::Token => Form::Token(shape::placeholder(
                usable(source.read().await?)?.expose(),
                random,
            )),
            SecretKind::Aws => Form::Aws(Aws::new(random)),
            SecretKind::Google => Form::Google(Box::new(Google::new(&source, random).await?)),
            _ => return Err(SecretFault::Malformed("the proxy does not know its kind")),
        };
        let secret = Self {
            name: name.to_owned(),
            spec: spec.clone(),
            form,
            cookies: Issued::default(),
            source,
            redactions,
            token_client,
        };
        // A server may echo a value that it had before this sandbox ever sent it.
        match &secret.form {
            Form::Token(placeholder) => {
                drop(secret.admit(secret.source.read().await?, placeholder)?)
            }
            Form::Aws(aws) => drop(secret.read_keys(aws).await?),
            Form::Google(_) => {}
        }
        Ok(secret)
    }

    /// Gives the guest this secret's placeholder, in variables and in the secret's `guest_file`.
    pub fn add_to_guest(&self, guest: &mut GuestSetup) {
        let text_for_file = match &self.form {
            Form::Token(placeholder) => {
                guest.set_env(&self.name, placeholder);
                placeholder.clone()
            }
            Form::Aws(Aws { id, key }) => {
                guest.set_env(aws::ID_VARIABLE, id);
                guest.set_env(aws::KEY_VARIABLE, key);
                aws::credentials_file(id, key)
            }
            Form::Google(google) => {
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

    pub fn canary(&self) -> Canary {
        Canary {
            name: self.name.clone(),
            description: format!("the placeholder of {}", self.name),
            hosts: self.spec.hosts.clone(),
            markers: match &self.form {
                Form::Token(placeholder) => vec![placeholder.clone()],
                Form::Aws(Aws { id, key }) => vec![id.clone(), key.clone()],
                Form::Google(google) => google.markers.clone(),
            },
        }
    }

    /// This secret's placeholder, if `text` holds it.
    pub fn find(&self, text: &str) -> Option<Found<'_>> {
        let (placeholder, grant) = match &self.form {
            Form::Token(placeholder)
            | Form::Aws(Aws {
                id: placeholder, ..
            }) => text
                .contains(placeholder)
                .then_some((placeholder.as_str(), 0))?,
            Form::Google(google) => google.presented(text)?,
        };
        Some(Found {
            secret: self,
            placeholder: placeholder.to_owned(),
            grant,
        })
    }

    pub async fn keys(&self, aws: &Aws) -> Result<Keys, Refusal> {
        self.read_keys(aws)
            .await
            .map_err(|fault| self.unavailable(&fault))
    }

    async fn read_keys(&self, aws: &Aws) -> Result<Keys, SecretFault> {
        let keys = Keys::read(&self.source).await?;
        let admit_key = |key| self.admit(key, &aws.key);
        Ok(Keys {
            access_key_id: self.admit(keys.access_key_id, &aws.id)?,
            secret_access_key: admit_key(keys.secret_access_key)?,
            session_token: keys.session_token.map(admit_key).transpose()?,
        })
    }

    /// The real access token for one of a Google account's grants.
    pub async fn access_token(&self, google: &Google, grant: usize) -> Result<Sensitive, Refusal> {
        if let Some(token) = google.token(grant) {
            return Ok(token);
        }
        let _turn = google.exchanging.lock().await;
        if let Some(token) = google.token(grant) {
            return Ok(token);
        }
        let unavailable = |fault| self.unavailable(&fault);
        let account = Account::read(&self.source).await.map_err(unavailable)?;
        let form = account.grant(&google.scope(grant)).map_err(unavailable)?;
        let (token, lifetime) = self
            .token_client
            .exchange(&self.name, account.token_uri(), form)
            .await?;
        let token = self
            .admit(token, &google.placeholder(grant))
            .map_err(unavailable)?;
        google.keep(grant, token.clone(), lifetime);
        Ok(token)
    }

    /// A server has rejected the value, so nothing kept of it is used again.
    pub fn expire(&self) {
        self.source.expire();
        if let Form::Google(google) = &self.form {
            google.expire();
        }
    }

    /// Every real value passes through here before it is used, so none is sent that would not be
    /// swapped out of the answer.
    fn admit(&self, real: Sensitive, placeholder: &str) -> Result<Sensitive, SecretFault> {
        let real = usable(real)?;
        let added = self.redactions.add(&self.name, real.expose(), placeholder);
        added.then_some(real).ok_or(SecretFault::Churning)
    }

    fn unavailable(&self, fault: &SecretFault) -> Refusal {
        let reason = format!("the secret {} is not available: {fault}", self.name);
        match fault {
            SecretFault::TimedOut(_) => Refusal::timed_out(reason),
            _ => Refusal::bad_gateway(reason),
        }
    }
}

impl Found<'_> {
    /// What takes the placeholder's place in a header.
    pub async fn real(&self) -> Result<Sensitive, Refusal> {
        let secret = self.secret;
        match &secret.form {
            Form::Token(placeholder) => {
                let real = secret
                    .source
                    .read()
                    .await
                    .and_then(|real| secret.admit(real, placeholder));
                real.map_err(|fault| secret.unavailable(&fault))
            }
            Form::Google(google) => secret.access_token(google, self.grant).await,
            Form::Aws(_) => Err(aws::unsignable(
                "a request with its key outside Authorization",
            )),
        }
    }
}

fn usable(real: Sensitive) -> Result<Sensitive, SecretFault> {
    let text = real.expose();
    if text.len() < MIN_VALUE_BYTES {
        Err(SecretFault::Malformed(
            "it is shorter than 8 bytes, so it cannot be told from ordinary text",
        ))
    } else if text.len() > MAX_VALUE_BYTES {
        Err(SecretFault::Malformed("it is longer than 16 KiB"))
    } else if text.contains(char::is_control) {
        Err(SecretFault::Malformed(
            "it has several lines or a control character; for JSON, name the value with `field`",
        ))
    } else {
        Ok(real)
    }
}

//! Secrets that the guest can use, but never sees.
//!
//! The guest has placeholders, which are fake values in the real ones' format. It may also have
//! decoys: files of fake credentials that stand for nothing. `swap` puts the real values into
//! requests to a secret's own hosts, the `scrub` module takes them back out of responses, and
//! `leak` looks for placeholders and decoys in the traffic to every other host.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

mod aws;
mod cookies;
mod credentials;
mod decoy;
mod google;
mod leak;
mod masked;
mod oauth;
mod secret;
mod source;
mod swap;

use std::sync::Arc;
use std::time::Instant;

use belljar_mask::placeholder::SeededRandom;
use belljar_policy::HostName;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::{request, response};
use hyper::{Method, Response};
use tracing::{debug, warn};

use crate::audit::{AuditLog, Record};
use crate::config::Config;
use crate::error::{Error, SecretError};
use crate::guest::{GuestFile, GuestSetup};
use crate::http::{Body, BufferBudget, full};
use crate::refusal::Refusal;
use crate::scrub::{self, Redactions};
use crate::target::{HTTPS_PORT, Target};
use leak::Canaries;
pub(crate) use leak::LeakScanner;
use masked::MaskedSecrets;
pub(crate) use oauth::TokenClient;
use secret::{Placeholder, Secret};
pub use source::secret_file;
pub(crate) use swap::TargetSecrets;

const MAX_TOKEN_REQUEST_BYTES: usize = 64 << 10;

/// All of a sandbox's secrets and decoys.
pub(crate) struct SecretStore {
    secrets: Vec<Secret>,
    masked: Option<MaskedSecrets>,
    decoys: Vec<GuestFile>,
    canaries: Arc<Canaries>,
    redactions: Arc<Redactions>,
    log: Arc<AuditLog>,
}

impl SecretStore {
    /// Reads every secret once, and generates the placeholders and decoys. An optional secret that
    /// the host does not have is skipped. Any other secret that cannot be read fails the start,
    /// with an error that names all such secrets.
    pub async fn open(
        config: &Config,
        redactions: Arc<Redactions>,
        log: Arc<AuditLog>,
        token_client: Arc<TokenClient>,
    ) -> Result<Self, Error> {
        let env = Arc::new(config.env.clone());
        let masked = MaskedSecrets::new(config, &token_client);
        let mut secrets = Vec::new();
        let mut errors = Vec::new();
        for (name, spec) in &config.policy.secrets {
            let started = Instant::now();
            let loading = Secret::load(
                name,
                spec,
                config,
                Arc::clone(&env),
                Arc::clone(&redactions),
                Arc::clone(&token_client),
            );
            let mut loaded = loading.await;
            if let Some(key) = masked.as_ref().and_then(|it| it.key_for(spec, &loaded)) {
                secrets.extend(loaded.ok());
                let redactions = Arc::clone(&redactions);
                let token_client = Arc::clone(&token_client);
                loaded = Secret::masked(name, spec.clone(), key, redactions, token_client);
            }
            match loaded {
                Ok(secret) => {
                    debug!(
                        secret = %name,
                        elapsed = ?started.elapsed(),
                        "read a secret"
                    );
                    secrets.push(secret);
                }
                Err(error) if spec.optional && error.is_missing() => {
                    debug!(
                        secret = %name,
                        code = error.code(),
                        "skipping an optional secret"
                    );
                }
                Err(error) => {
                    warn!(secret = %name, code = error.code(), "cannot read a secret");
                    errors.push((name.clone(), error));
                }
            }
        }

        let mut errors = errors.into_iter();
        if let Some((name, error)) = errors.next() {
            let source = match errors.len() {
                0 => error,
                _ => SecretError::WithOthers(errors.map(|(name, _)| name).collect(), error.into()),
            };
            return Err(Error::Secret { name, source });
        }

        let generated = config
            .policy
            .decoys
            .iter()
            .map(|path| decoy::generate(path, &mut SeededRandom::new(&config.seed, path)));
        let (decoys, mut canaries): (Vec<_>, Vec<_>) = generated.unzip();
        canaries.extend(secrets.iter().map(Secret::canary));
        let canaries =
            Arc::new(Canaries::new(canaries).map_err(|error| Error::LeakScanner(error.into()))?);
        Ok(Self {
            secrets,
            masked,
            decoys,
            canaries,
            redactions,
            log,
        })
    }

    /// Returns the policy's secrets, and the masked keys that have been bound since the start.
    fn all(&self) -> impl Iterator<Item = &Secret> {
        let bound = self.masked.iter().flat_map(MaskedSecrets::bound);
        self.secrets.iter().chain(bound)
    }

    /// Gives the guest the placeholders and decoys. Fails if a decoy has the path of a secret's
    /// file.
    pub fn add_to_guest(&self, guest: &mut GuestSetup) -> Result<(), Error> {
        for secret in &self.secrets {
            secret.add_to_guest(guest);
        }
        for decoy in &self.decoys {
            if guest.files.iter().any(|file| file.path == decoy.path) {
                return Err(Error::DecoyConflict(decoy.path.clone()));
            }
        }
        guest.files.extend(self.decoys.iter().cloned());
        Ok(())
    }

    /// Returns the placeholder that git should send as its password to `host`: that of the first
    /// plain token for the host's port 443, if there is one.
    pub fn git_password(&self, host: &HostName) -> Option<&str> {
        self.secrets
            .iter()
            .find_map(|secret| match &secret.placeholder {
                Placeholder::Token(placeholder) if secret.spec.is_for_host(host, HTTPS_PORT) => {
                    Some(placeholder.as_str())
                }
                _ => None,
            })
    }

    /// Returns the secrets whose hosts include `target`, or `None` if there is none.
    pub fn for_target(&self, target: &Target) -> Option<TargetSecrets<'_>> {
        let secrets: Vec<_> = self
            .all()
            .filter(|secret| secret.spec.is_for_host(&target.host, target.port))
            .collect();
        if secrets.is_empty() {
            return None;
        }
        Some(TargetSecrets {
            secrets,
            redactions: &self.redactions,
        })
    }

    /// Prepares a plain HTTP request that will carry `credentials` for the host's own proxy
    /// (`HTTP_PROXY`). Registers the credentials for scrubbing, and asks for an uncompressed
    /// response.
    ///
    /// That proxy's error pages may quote the credentials, so the response must go through
    /// [`scrub_response`](Self::scrub_response).
    pub fn hide_proxy_credentials(
        &self,
        credentials: &HeaderValue,
        head: &mut request::Parts,
    ) -> Result<(), Refusal> {
        // A value that is not text leaves `encoded` empty, which is refused below.
        let text = credentials.to_str().unwrap_or_default();
        let encoded = text.rsplit(' ').next().unwrap_or_default();
        if encoded.is_empty() || !self.redactions.add("the host's proxy", encoded, "x") {
            return Err(Refusal::bad_gateway(
                "the password of the host's proxy cannot be kept from the guest",
            ));
        }
        scrub::prepare_request(&mut head.headers);
        Ok(())
    }

    /// Swaps all known real values out of a response.
    pub fn scrub_response(&self, head: &mut response::Parts, body: Body) -> Result<Body, Refusal> {
        scrub::scrub_response(head, body, &self.redactions)
    }

    /// Returns a leak scanner for the traffic that `attempt` sends to `target`.
    pub fn leak_scanner(&self, target: &Target, attempt: Record) -> LeakScanner {
        LeakScanner::new(
            Arc::clone(&self.canaries),
            Arc::clone(&self.log),
            target,
            attempt,
        )
    }

    /// Answers a Google library's token request for one of the sandbox's accounts, with a
    /// placeholder. Returns `None` for any other request.
    ///
    /// This buffers the request's body, and waits for the proxy's own exchange with the real token
    /// endpoint unless a token is cached. The guest's request never leaves the host, so it needs no
    /// allow rule.
    pub async fn answer_token_request(
        &self,
        target: &Target,
        head: &request::Parts,
        body: &mut Body,
        budget: &BufferBudget,
    ) -> Result<Option<Response<Body>>, Refusal> {
        if head.method != Method::POST
            || !google::ENDPOINTS.contains(&(target.host.as_str(), head.uri.path()))
        {
            return Ok(None);
        }
        for secret in &self.secrets {
            let Placeholder::Google(google) = &secret.placeholder else {
                continue;
            };
            let form = budget
                .peek(body, "a token request", MAX_TOKEN_REQUEST_BYTES, |_| {
                    Ok(false)
                })
                .await?;
            if let Some(grant) = google.requested_grant(&form)? {
                // Do the real exchange now, so that a bad account fails where the library expects
                // it to.
                secret.access_token(google, grant).await?;
                let mut response = Response::new(full(google.token_response(grant)));
                response
                    .headers_mut()
                    .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                return Ok(Some(response));
            }
        }
        Ok(None)
    }
}

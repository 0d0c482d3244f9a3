//! Secrets that the guest uses and never has.
//!
//! The guest holds placeholders. `bound` swaps the real values into requests to a secret's own
//! hosts, `scrub` swaps them back out of responses, and `leak` watches every other host.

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
mod bound;
mod cookies;
mod credentials;
mod decoy;
mod google;
mod leak;
mod oauth;
mod secret;
mod shape;
mod source;

use std::sync::Arc;

use belljar_policy::HostName;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::{request, response};
use hyper::{Method, Response};

use crate::audit::{Log, Record};
use crate::config::Config;
use crate::error::{Error, SecretFault};
use crate::guest::{GuestFile, GuestSetup};
use crate::http::{Body, Budget, full};
use crate::refusal::Refusal;
use crate::scrub::{self, Redactions};
use crate::target::{HTTPS_PORT, Target};
pub(crate) use bound::Bound;
use leak::Canaries;
pub(crate) use leak::Watch;
pub(crate) use oauth::TokenClient;
use secret::{Form, Secret};
use shape::Random;
pub use source::secret_file;

const MAX_TOKEN_REQUEST_BYTES: usize = 64 << 10;

/// All of a sandbox's secrets and decoys.
pub(crate) struct Vault {
    secrets: Vec<Secret>,
    decoys: Vec<GuestFile>,
    canaries: Arc<Canaries>,
    redactions: Arc<Redactions>,
    log: Arc<Log>,
}

impl Vault {
    /// Reads every secret once, so that one which is missing stops the start.
    pub async fn open(
        config: &Config,
        redactions: Arc<Redactions>,
        log: Arc<Log>,
        token_client: Arc<TokenClient>,
    ) -> Result<Self, Error> {
        let env = Arc::new(config.env.clone());
        let (mut secrets, mut faults) = (Vec::new(), Vec::new());
        for (name, spec) in &config.policy.secrets {
            match Secret::load(
                name,
                spec,
                config,
                Arc::clone(&env),
                Arc::clone(&redactions),
                Arc::clone(&token_client),
            )
            .await
            {
                Ok(secret) => secrets.push(secret),
                Err(fault) if spec.optional && fault.is_absence() => {}
                Err(fault) => faults.push((name.clone(), fault)),
            }
        }
        let mut faults = faults.into_iter();
        if let Some((name, fault)) = faults.next() {
            let source = match faults.len() {
                0 => fault,
                _ => SecretFault::WithOthers(faults.map(|(name, _)| name).collect(), fault.into()),
            };
            return Err(Error::Secret { name, source });
        }
        let planted = config
            .policy
            .decoys
            .iter()
            .map(|path| decoy::plant(path, &mut Random::new(&config.seed, path)));
        let (decoys, mut canaries): (Vec<_>, Vec<_>) = planted.unzip();
        canaries.extend(secrets.iter().map(Secret::canary));
        let canaries =
            Arc::new(Canaries::new(canaries).map_err(|error| Error::Canaries(error.into()))?);
        Ok(Self {
            secrets,
            decoys,
            canaries,
            redactions,
            log,
        })
    }

    /// Gives the guest the placeholders and decoys. Fails if a decoy has the path of a secret's file.
    pub fn add_to_guest(&self, guest: &mut GuestSetup) -> Result<(), Error> {
        for secret in &self.secrets {
            secret.add_to_guest(guest);
        }
        for decoy in &self.decoys {
            if guest.files.iter().any(|file| file.path == decoy.path) {
                return Err(Error::DecoyClash(decoy.path.clone()));
            }
        }
        guest.files.extend(self.decoys.iter().cloned());
        Ok(())
    }

    /// The placeholder that git should give as its password on `host`.
    pub fn git_password(&self, host: &HostName) -> Option<&str> {
        self.secrets.iter().find_map(|secret| match &secret.form {
            Form::Token(placeholder) if secret.spec.binds(host, HTTPS_PORT) => {
                Some(placeholder.as_str())
            }
            _ => None,
        })
    }

    pub fn bound(&self, target: &Target) -> Option<Bound<'_>> {
        let secrets = self
            .secrets
            .iter()
            .filter(|secret| secret.spec.binds(&target.host, target.port));
        let secrets: Vec<_> = secrets.collect();
        (!secrets.is_empty()).then_some(Bound {
            secrets,
            redactions: &self.redactions,
        })
    }

    /// Readies a request that the host's proxy reads, and that carries its `credentials`. Its error
    /// pages may quote them, so the response must go through [`scrub`](Self::scrub).
    pub fn conceal(
        &self,
        credentials: &HeaderValue,
        head: &mut request::Parts,
    ) -> Result<(), Refusal> {
        let encoded = credentials
            .to_str()
            .unwrap_or_default()
            .rsplit(' ')
            .next()
            .unwrap_or_default();
        if encoded.is_empty() || !self.redactions.add("the host's proxy", encoded, "x") {
            return Err(Refusal::bad_gateway(
                "the password of the host's proxy cannot be kept from the guest",
            ));
        }
        scrub::prepare_request(&mut head.headers);
        Ok(())
    }

    pub fn scrub(&self, head: &mut response::Parts, body: Body) -> Result<Body, Refusal> {
        scrub::scrub_response(head, body, &self.redactions)
    }

    /// Starts to look for leaks in what `attempt` sends to `target`.
    pub fn watch(&self, target: &Target, attempt: Record) -> Watch {
        Watch::new(
            Arc::clone(&self.canaries),
            Arc::clone(&self.log),
            target,
            attempt,
        )
    }

    /// Answers a Google library's request for a token to one of our accounts. Nothing of such a
    /// request leaves the host, so no rule has to allow it.
    pub async fn issue_token(
        &self,
        target: &Target,
        head: &request::Parts,
        body: &mut Body,
        budget: &Budget,
    ) -> Result<Option<Response<Body>>, Refusal> {
        if head.method != Method::POST
            || !google::ENDPOINTS.contains(&(target.host.as_str(), head.uri.path()))
        {
            return Ok(None);
        }
        for secret in &self.secrets {
            let Form::Google(google) = &secret.form else {
                continue;
            };
            let form = budget
                .peek(body, "a token request", MAX_TOKEN_REQUEST_BYTES, |_| {
                    Ok(false)
                })
                .await?;
            if let Some(grant) = google.requested(&form)? {
                // Now, so that a bad account fails where the library expects it to.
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

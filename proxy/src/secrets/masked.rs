//! The values of masked files, which the guest reads with a placeholder for each.
//!
//! Such a value is bound to no host until the user binds its key to one. A placeholder in a body is
//! not reported, since a coding agent sends its model every file that it reads.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use belljar_mask::MaskedValues;
use belljar_policy::{HostPattern, Layer, SecretKind, SecretSource, SecretSpec};
use hyper::http::request;

use super::SecretStore;
use super::credentials::{self, DecodedHeader, Role};
use super::oauth::TokenClient;
use super::secret::{Placeholder, Secret};
use crate::config::Config;
use crate::error::{Error, SecretError};
use crate::target::Target;

/// The limit on the keys that are bound while the sandbox runs.
const MAX_BINDINGS: usize = 256;

/// A key of the masked files. It stands for that key's value in each of them.
pub(super) struct MaskedKey {
    pub values: Arc<dyn MaskedValues>,
    pub key: String,
    /// The placeholder for the guest's variable, if the guest is to have one.
    pub exported: Option<String>,
}

/// A masked value's placeholder in an authentication header, for a host that it is not bound to.
pub(crate) struct UnboundUse {
    pub key: String,
    /// How the user can bind it, if that would be sensible.
    pub hint: Option<String>,
}

/// The masked values of one sandbox, and the keys that were bound after its start.
pub(super) struct MaskedSecrets {
    values: Arc<dyn MaskedValues>,
    sandbox: String,
    recipe_hosts: Vec<HostPattern>,
    token_client: Arc<TokenClient>,
    /// The slots fill in order, and never change, so requests can borrow from them.
    bound: Vec<OnceLock<Box<Secret>>>,
}

impl MaskedSecrets {
    pub fn new(config: &Config, token_client: &Arc<TokenClient>) -> Option<Self> {
        let policy = &config.policy;
        let allowed = policy.network.allow.iter();
        let allowed = allowed.map(|rule| (&rule.value.host, &rule.origin));
        let secrets = policy.secrets.values();
        let with_secret = secrets.flat_map(|it| it.hosts.iter().map(|host| (host, &it.origin)));
        let of_recipe = allowed.chain(with_secret).filter(|(_, it)| it.is_recipe());
        Some(Self {
            values: config.masked.clone()?,
            sandbox: config.sandbox.clone(),
            recipe_hosts: of_recipe.map(|(host, _)| host.clone()).collect(),
            token_client: Arc::clone(token_client),
            bound: (0..MAX_BINDINGS).map(|_| OnceLock::new()).collect(),
        })
    }

    pub fn bound(&self) -> impl Iterator<Item = &Secret> {
        self.bound.iter().map_while(|slot| Some(&**slot.get()?))
    }

    /// Returns the masked key that the policy's secret `spec` stands for. `loaded` is the result of
    /// reading its variable.
    ///
    /// A secret stands for the key if the host has no such variable. One from the flags does in any
    /// case. A recipe's or an optional secret never does: the user did not ask for that.
    pub fn key_for(
        &self,
        spec: &SecretSpec,
        loaded: &Result<Secret, SecretError>,
    ) -> Option<MaskedKey> {
        let SecretSource::Variable(key) = &spec.source else {
            return None;
        };
        let is_plain = spec.kind == SecretKind::Token && spec.field.is_none();
        if !is_plain || spec.optional || spec.origin.is_recipe() {
            return None;
        }
        let exported = match loaded {
            Ok(_) if spec.origin.layer == Layer::Flags => None,
            Err(SecretError::Unset(_)) => match self.values.search(key).as_slice() {
                [] => return None,
                [only] => Some(only.placeholder.clone()),
                // A variable would override the order in which the project loads its files.
                _ => None,
            },
            _ => return None,
        };
        Some(MaskedKey {
            values: Arc::clone(&self.values),
            key: key.clone(),
            exported,
        })
    }
}

impl SecretStore {
    /// Binds the masked values named `key` as `spec` says. This may search the shares, and so block.
    pub fn bind_masked(&self, key: &str, spec: SecretSpec) -> Result<(), Error> {
        let failed = |source| Error::Secret {
            name: key.into(),
            source,
        };
        let masked = self.masked.as_ref();
        let masked = masked.filter(|masked| !masked.values.search(key).is_empty());
        let masked = masked.ok_or_else(|| failed(SecretError::NotMasked))?;
        let masked_key = MaskedKey {
            values: Arc::clone(&masked.values),
            key: key.into(),
            exported: None,
        };
        let redactions = Arc::clone(&self.redactions);
        let token_client = Arc::clone(&masked.token_client);
        let secret = Secret::masked(key, spec, masked_key, redactions, token_client);
        let mut secret = Box::new(secret.map_err(failed)?);
        if masked
            .bound()
            .any(|it| it.name == key && it.spec == secret.spec)
        {
            return Ok(());
        }
        for slot in &masked.bound {
            match slot.set(secret) {
                Ok(()) => return Ok(()),
                Err(unplaced) => secret = unplaced,
            }
        }
        Err(failed(SecretError::TooManyValues))
    }

    /// Returns the masked keys whose placeholders are in the authentication headers of a request to
    /// `target`, and that are not bound to it. `is_tls` is false for plain HTTP.
    pub fn unbound_uses(
        &self,
        target: &Target,
        head: &request::Parts,
        is_tls: bool,
    ) -> Vec<UnboundUse> {
        let Some(masked) = &self.masked else {
            return Vec::new();
        };
        let mut keys = BTreeSet::new();
        let mut is_signed = false;
        for (name, value) in &head.headers {
            if credentials::role(name) != Role::Other {
                let text = DecodedHeader::new(value.as_bytes()).text;
                // The fake key has gone into the signature, so no swap could mend the request.
                is_signed |= text.starts_with("AWS4-");
                keys.extend(masked.values.in_text(&text).into_iter().map(|it| it.name));
            }
        }
        for secret in self.all() {
            if let Placeholder::Masked(bound) = &secret.placeholder
                && secret.spec.is_for_host(&target.host, target.port)
            {
                keys.remove(&bound.key);
            }
        }

        let mut recipe_hosts = masked.recipe_hosts.iter();
        let is_recipe_host = recipe_hosts.any(|host| host.matches(&target.host, target.port));
        let can_bind = is_tls && !is_signed && !is_recipe_host;
        let uses = keys.into_iter().map(|key| {
            let sandbox = &masked.sandbox;
            let host = target.pattern();
            let hint = can_bind.then(|| {
                format!("belljar allow {sandbox} {host} --secret {key}, or start with --secret {key}@{host}")
            });
            UnboundUse { key, hint }
        });
        uses.collect()
    }
}

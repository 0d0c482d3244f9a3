//! Answers a registry's demand for a login: Basic, or a token from the service that it names.
//!
//! Credentials are Docker's, from its `config.json` or a helper named there. They are looked up
//! only once a registry asks.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use http_auth::ChallengeRef;
use serde::Deserialize;
use ureq::Body;
use ureq::http::{Response, Uri, header};

use super::manifest::read_document;
use super::registry::{Registry, is_loopback};
use crate::Result;
use crate::error::printable;

/// The key under which Docker files the login for its Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// The `Authorization` that meets the challenge in `response`, if we have one.
pub(super) fn answer(registry: &Registry, response: &Response<Body>) -> Result<Option<String>> {
    let headers = response.headers().get_all(header::WWW_AUTHENTICATE).iter();
    let challenges: Vec<ChallengeRef> = headers
        .filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok())
        .flatten()
        .collect();
    let offered = |scheme| {
        challenges
            .iter()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme))
    };

    let credential = credential(registry)?;
    match (offered("bearer"), offered("basic"), credential) {
        (Some(challenge), _, credential) => Ok(Some(format!(
            "Bearer {}",
            token(registry, challenge, credential)?
        ))),
        (_, Some(_), Some(DockerCredential::UsernamePassword(user, password))) => {
            Ok(Some(basic(&user, &password)))
        }
        _ => Ok(None),
    }
}

fn credential(registry: &Registry) -> Result<Option<DockerCredential>> {
    use CredentialRetrievalError::{
        ConfigNotFound, ConfigReadError, HelperFailure, NoCredentialConfigured,
    };

    let server = registry.reference.registry();
    match docker_credential::get_credential(if server == "docker.io" { DOCKER_HUB_KEY } else { server }) {
        Ok(credential) => Ok(Some(credential)),
        Err(ConfigNotFound | ConfigReadError | NoCredentialConfigured) => Ok(None),
        // The protocol's way to say that there is no login for this server.
        Err(HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => Ok(None),
        Err(error) => Err(registry.problem(format!(
            "cannot get its login from Docker's configuration ({}). Check credsStore and credHelpers there",
            printable(&error.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
        ))),
    }
}

fn token(
    registry: &Registry,
    challenge: &ChallengeRef,
    credential: Option<DockerCredential>,
) -> Result<String> {
    #[derive(Deserialize)]
    struct Grant {
        token: Option<String>,
        access_token: Option<String>,
    }

    let parameter = |wanted| {
        let found = challenge
            .params
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(_, value)| value.to_unescaped())
    };
    let realm = parameter("realm").unwrap_or_default();
    let is_private =
        |uri: Uri| uri.scheme_str() == Some("https") || registry.is_plain && is_loopback(&uri);
    if !realm.parse().is_ok_and(is_private) {
        return Err(registry.problem(format!(
            "its token service {realm:?} does not use HTTPS, so no login is sent"
        )));
    }
    let mut fields = vec![(
        "scope",
        format!("repository:{}:pull", registry.reference.repository()),
    )];
    fields.extend(parameter("service").map(|service| ("service", service)));

    let get = |fields: Vec<(&str, String)>| registry.agent.get(&realm).query_pairs(fields);
    let response = match credential {
        None => get(fields).call(),
        Some(DockerCredential::UsernamePassword(user, password)) => get(fields)
            .header(header::AUTHORIZATION, basic(&user, &password))
            .call(),
        Some(DockerCredential::IdentityToken(refresh_token)) => {
            fields.extend([
                ("grant_type", "refresh_token".into()),
                ("client_id", "belljar".into()),
                ("refresh_token", refresh_token),
            ]);
            registry.agent.post(&realm).send_form(fields)
        }
    };
    let response = response.map_err(|error| registry.unreachable(error.into_io()))?;
    let grant =
        serde_json::from_slice::<Grant>(&read_document(registry.body(response)?, "the token")?)
            .ok();
    let token = grant.and_then(|grant| {
        grant
            .token
            .filter(|token| !token.is_empty())
            .or(grant.access_token)
    });
    token.ok_or_else(|| registry.problem("its token service gave no token. Try again later".into()))
}

fn basic(user: &str, password: &str) -> String {
    format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    )
}

//! Authenticates to a registry.
//!
//! A registry that needs a login answers 401, with a challenge in `WWW-Authenticate`. A `Basic`
//! challenge asks for the user name and password. A `Bearer` challenge names a token service (the
//! "realm"), which issues a token, with or without credentials.
//!
//! The credentials are Docker's, from its `config.json` or from a helper program named there. They
//! are looked up only after a registry has sent a challenge. Never log a credential, a token or the
//! realm.

use std::time::Instant;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use http_auth::ChallengeRef;
use serde::Deserialize;
use tracing::debug;
use ureq::Body;
use ureq::http::{Response, Uri, header};

use super::manifest::read_document;
use super::registry::{Registry, is_loopback};
use crate::Result;
use crate::error::{printable, redact_urls};

/// The key under which Docker stores the credentials for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// The body of a token service's response. Services use either field.
#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

/// Returns the `Authorization` header value that answers the challenge in `response`, or `None` if
/// the scheme is unsupported or needs credentials that the user does not have. This looks up the
/// user's credentials, and for a `Bearer` challenge requests a token over the network.
pub(super) fn answer_challenge(
    registry: &Registry,
    response: &Response<Body>,
) -> Result<Option<String>> {
    let challenges = parse_challenges(response);
    let find_challenge = |scheme| {
        challenges
            .iter()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme))
    };
    let credential = find_credential(registry)?;
    debug!(
        registry = registry.reference.registry(),
        bearer = find_challenge("bearer").is_some(),
        basic = find_challenge("basic").is_some(),
        has_credentials = credential.is_some(),
        "the registry requires authentication"
    );

    if let Some(challenge) = find_challenge("bearer") {
        let token = request_token(registry, challenge, credential)?;
        return Ok(Some(format!("Bearer {token}")));
    }
    if find_challenge("basic").is_some()
        && let Some(DockerCredential::UsernamePassword(user, password)) = credential
    {
        return Ok(Some(basic_authorization(&user, &password)));
    }
    Ok(None)
}

/// Returns the challenges in all the well-formed `WWW-Authenticate` headers.
fn parse_challenges(response: &Response<Body>) -> Vec<ChallengeRef<'_>> {
    let mut challenges = Vec::new();
    for value in response.headers().get_all(header::WWW_AUTHENTICATE) {
        if let Ok(text) = value.to_str()
            && let Ok(parsed) = http_auth::parse_challenges(text)
        {
            challenges.extend(parsed);
        } else {
            debug!("ignoring a malformed WWW-Authenticate header");
        }
    }
    challenges
}

/// Returns Docker's credential for the registry, which may run a credential helper program. Returns
/// `None` if Docker has no credential or its configuration is unreadable. Fails on any other error,
/// such as a helper's failure.
fn find_credential(registry: &Registry) -> Result<Option<DockerCredential>> {
    use CredentialRetrievalError::{
        ConfigNotFound, ConfigReadError, HelperFailure, NoCredentialConfigured,
    };

    let key = match registry.reference.registry() {
        "docker.io" => DOCKER_HUB_KEY,
        server => server,
    };
    match docker_credential::get_credential(key) {
        Ok(credential) => Ok(Some(credential)),
        Err(ConfigNotFound | NoCredentialConfigured) => Ok(None),
        Err(ConfigReadError) => {
            debug!("cannot read Docker's config.json; continuing without credentials");
            Ok(None)
        }
        // This is how a credential helper says that it has no login for the server.
        Err(HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => Ok(None),
        Err(error) => {
            let one_line = error
                .to_string()
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            Err(registry.error(format!(
                "cannot get its login from Docker's configuration ({}). \
                 Check credsStore and credHelpers there",
                printable(&one_line)
            )))
        }
    }
}

/// Asks the token service that `challenge` names for a token to pull the repository, and sends that
/// service the `credential`, if there is one.
///
/// Fails unless the service uses HTTPS, or both it and a plain HTTP registry are on loopback.
fn request_token(
    registry: &Registry,
    challenge: &ChallengeRef,
    credential: Option<DockerCredential>,
) -> Result<String> {
    let realm = challenge_parameter(challenge, "realm").unwrap_or_default();
    let is_secure = |uri: Uri| {
        uri.scheme_str() == Some("https") || (registry.uses_plain_http && is_loopback(&uri))
    };
    if !realm.parse().is_ok_and(is_secure) {
        return Err(registry.error(format!(
            "its token service {:?} does not use HTTPS, so no login is sent",
            redact_urls(&realm)
        )));
    }

    let scope = format!("repository:{}:pull", registry.reference.repository());
    let mut fields = vec![("scope", scope)];
    if let Some(service) = challenge_parameter(challenge, "service") {
        fields.push(("service", service));
    }

    let started = Instant::now();
    let client = &registry.client;
    let response = match credential {
        None => client.get(&realm).query_pairs(fields).call(),
        Some(DockerCredential::UsernamePassword(user, password)) => client
            .get(&realm)
            .query_pairs(fields)
            .header(header::AUTHORIZATION, basic_authorization(&user, &password))
            .call(),
        Some(DockerCredential::IdentityToken(refresh_token)) => {
            fields.extend([
                ("grant_type", "refresh_token".into()),
                ("client_id", "belljar".into()),
                ("refresh_token", refresh_token),
            ]);
            client.post(&realm).send_form(fields)
        }
    };
    let response = response.map_err(|error| registry.network_error(error.into_io()))?;
    debug!(status = %response.status(), elapsed = ?started.elapsed(), "the token service answered");

    let body = read_document(registry.success_body(response)?, "the token")?;
    parse_token(&body)
        .ok_or_else(|| registry.error("its token service gave no token. Try again later".into()))
}

/// Returns the token in a token service's response, or `None` if there is none. A parse error is
/// dropped, because its message may quote the token.
fn parse_token(body: &[u8]) -> Option<String> {
    let response: TokenResponse = serde_json::from_slice(body).ok()?;
    match response.token {
        Some(token) if !token.is_empty() => Some(token),
        _ => response.access_token,
    }
}

fn challenge_parameter(challenge: &ChallengeRef, wanted: &str) -> Option<String> {
    let (_, value) = challenge
        .params
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
    Some(value.to_unescaped())
}

/// Returns the `Authorization` header value for HTTP Basic authentication.
fn basic_authorization(user: &str, password: &str) -> String {
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    format!("Basic {encoded}")
}

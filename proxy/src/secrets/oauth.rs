//! The proxy's own request to an OAuth token endpoint, which it makes with a secret's real
//! credentials.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Uri};
use serde::Deserialize;
use tracing::{debug, warn};

use super::source::Sensitive;
use crate::access::AccessControl;
use crate::audit::{AuditLog, Record};
use crate::buffers::BufferSizes;
use crate::http::full;
use crate::refusal::Refusal;
use crate::target::{AddressScope, HTTPS_PORT, Target};
use crate::upstream::{Client, Dialer, Scheme};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// A token endpoint's response, on success or failure (RFC 6749, sections 5.1 and 5.2).
#[derive(Default, Deserialize)]
struct TokenResponse {
    access_token: Option<Sensitive>,
    expires_in: Option<u64>,
    error: Option<String>,
}

/// Exchanges a secret's long-lived credentials for an access token.
pub(crate) struct TokenClient {
    pub access: Arc<AccessControl>,
    pub dialer: Arc<Dialer>,
    pub log: Arc<AuditLog>,
    /// The time limit for one whole exchange.
    pub timeout: Duration,
}

impl TokenClient {
    /// Posts `form` to `endpoint` for the secret `name`, and returns the access token with its
    /// lifetime in seconds. The request is recorded in the audit log. Fails unless `endpoint` is an
    /// `https` URL that answers in time with a token.
    ///
    /// The endpoint comes from the user's credentials, so it needs no allow rule. Deny rules still
    /// apply.
    pub(super) async fn exchange(
        &self,
        name: &str,
        endpoint: &str,
        form: String,
    ) -> Result<(Sensitive, Option<u64>), Refusal> {
        let failed = |cause: &str| {
            // The cause is not logged, since it may quote the endpoint's URL or its reply.
            warn!(secret = name, "a token exchange failed");
            Refusal::bad_gateway(format!("the token exchange for {name} failed: {cause}"))
        };
        let target =
            https_target(endpoint).ok_or_else(|| failed("token_uri is not an https URL"))?;
        let (head, body) = Request::post(endpoint)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(full(form))
            .map_err(|error| failed(&error.to_string()))?
            .into_parts();

        if let Some(denial) = self.access.request_denial(&target, &head) {
            return Err(failed(&denial.reason));
        }
        self.log.record_or_refuse(Record {
            rule: Some(format!("the token exchange for {name}")),
            secrets: vec![name.to_owned()],
            by_host: true,
            ..Record::request(&target, &head)
        })?;

        let dialer = Arc::clone(&self.dialer);
        let client = Client::new(dialer, target, Scheme::Https, false, BufferSizes::SMALL);
        let round_trip = async {
            let (head, body) = client
                .send(Request::from_parts(head, body), AddressScope::Private)
                .await
                .map_err(|refusal| failed(&refusal.reason))?
                .into_parts();
            let body = Limited::new(body, MAX_RESPONSE_BYTES)
                .collect()
                .await
                .map_err(|error| failed(&error.to_string()))?;
            Ok::<_, Refusal>((head.status, body.to_bytes()))
        };
        let Ok(result) = tokio::time::timeout(self.timeout, round_trip).await else {
            return Err(failed("no answer came in time"));
        };
        let (status, body) = result?;
        debug!(
            secret = name,
            status = status.as_u16(),
            "a token endpoint answered"
        );

        // A body that does not parse has no token, which is reported below.
        let response: TokenResponse = serde_json::from_slice(&body).unwrap_or_default();
        if status.is_success()
            && let Some(token) = response.access_token
        {
            return Ok((token, response.expires_in));
        }
        // Only the error's code is passed on. Its description may quote the credentials.
        let code = response.error.filter(|code| is_error_code(code));
        let code = code.as_deref().unwrap_or("with no token");
        Err(failed(&format!("{status}, {code}")))
    }
}

/// Returns whether `text` looks like an OAuth error code, such as `invalid_grant`.
fn is_error_code(text: &str) -> bool {
    text.len() < 40
        && text
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte == b'_')
}

/// Returns the host and port of `url`, or `None` if it is not an `https` URL.
fn https_target(url: &str) -> Option<Target> {
    let uri: Uri = url.parse().ok()?;
    if uri.scheme_str() != Some("https") {
        return None;
    }
    Some(Target {
        host: uri.host()?.parse().ok()?,
        port: uri.port_u16().unwrap_or(HTTPS_PORT),
    })
}

//! The host's own request to an OAuth token endpoint.

use std::sync::Arc;

use http_body_util::{BodyExt, Limited};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Uri};
use serde::Deserialize;

use super::source::Sensitive;
use crate::audit::Record;
use crate::buffers::Buffers;
use crate::http::full;
use crate::proxy::Shared;
use crate::refusal::Refusal;
use crate::target::{HTTPS_PORT, Target};
use crate::upstream::{Client, Reach, Scheme};

const MAX_ANSWER_BYTES: usize = 64 << 10;

/// RFC 6749, sections 5.1 and 5.2.
#[derive(Default, Deserialize)]
struct Answer {
    access_token: Option<Sensitive>,
    expires_in: Option<u64>,
    error: Option<String>,
}

/// Posts `form` for the secret `name`, and returns the token with its lifetime in seconds.
///
/// The endpoint comes from the user's credentials, so it needs no allow rule; denies still hold.
pub(super) async fn exchange(
    shared: &Shared,
    name: &str,
    endpoint: &str,
    form: String,
) -> Result<(Sensitive, Option<u64>), Refusal> {
    let failed = |cause: &str| {
        Refusal::bad_gateway(format!("the token exchange for {name} failed: {cause}"))
    };
    let target = endpoint
        .parse()
        .ok()
        .as_ref()
        .and_then(target_of)
        .ok_or_else(|| failed("token_uri is not an https URL"))?;
    let request = Request::post(endpoint)
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(full(form));
    let (head, body) = request
        .map_err(|error| failed(&error.to_string()))?
        .into_parts();
    if let Some(denial) = shared.gate.denial(&target, &head) {
        return Err(failed(&denial.reason));
    }
    shared.log.permit(Record {
        rule: Some(format!("the token exchange for {name}")),
        secrets: vec![name.to_owned()],
        by_host: true,
        ..Record::request(&target, &head)
    })?;

    let client = Client::new(
        Arc::clone(&shared.dialer),
        target,
        Scheme::Https,
        false,
        Buffers::SMALL,
    );
    let round_trip = async {
        let response = client
            .send(Request::from_parts(head, body), Reach::Private)
            .await;
        let (head, body) = response
            .map_err(|refusal| failed(&refusal.reason))?
            .into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES)
            .collect()
            .await
            .map_err(|error| failed(&error.to_string()))?;
        Ok::<_, Refusal>((head.status, body.to_bytes()))
    };
    let outcome = tokio::time::timeout(shared.limits.secret_command, round_trip).await;
    let (status, body) = outcome.map_err(|_| failed("no answer came in time"))??;
    match serde_json::from_slice(&body).unwrap_or_default() {
        Answer {
            access_token: Some(token),
            expires_in,
            ..
        } if status.is_success() => Ok((token, expires_in)),
        // Only the error's code is passed on. Its description may quote what was sent.
        Answer { error, .. } => {
            let code = error.filter(|code| {
                code.len() < 40
                    && code
                        .bytes()
                        .all(|byte| byte.is_ascii_lowercase() || byte == b'_')
            });
            Err(failed(&format!(
                "{status}, {}",
                code.as_deref().unwrap_or("with no token")
            )))
        }
    }
}

fn target_of(uri: &Uri) -> Option<Target> {
    let host = uri.host().filter(|_| uri.scheme_str() == Some("https"))?;
    Some(Target {
        host: host.parse().ok()?,
        port: uri.port_u16().unwrap_or(HTTPS_PORT),
    })
}

//! The proxy's own responses.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};

use crate::audit::Record;
use crate::http::{Body, full};
use crate::refusal::Refusal;

/// How much of a refused request's body is read before it is answered, and for how long.
const DRAIN_BYTES: usize = 1 << 20;
const DRAIN_WAIT: Duration = Duration::from_secs(2);

/// Tells the guest what the user is told of `record`.
pub(super) fn refusal(refusal: &Refusal, record: &Record) -> Response<Body> {
    let text = format!("belljar: {}", record.notice().unwrap_or_default());
    let mut response = Response::new(full(format!("{text}\n")));
    *response.status_mut() = refusal.status;
    let headers = response.headers_mut();
    headers.insert(
        CONTENT_TYPE,
        HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    // For `HEAD`, and for clients that show a failure's headers but not its body.
    if let Ok(text) = HeaderValue::try_from(text) {
        headers.insert("x-belljar-refusal", text);
    }
    response
}

/// Reads the start of a body that goes nowhere, so that a leak in it is known before the answer.
/// Returns what reads the rest: many clients take no response until they have sent it all.
pub(super) async fn drain(mut body: Body) -> Option<impl Future<Output = ()>> {
    let start = async {
        let mut bytes = 0;
        while bytes < DRAIN_BYTES {
            bytes += body
                .frame()
                .await?
                .ok()?
                .data_ref()
                .map_or(0, bytes::Bytes::len);
        }
        Some(())
    };
    tokio::time::timeout(DRAIN_WAIT, start)
        .await
        .unwrap_or(Some(()))?;
    Some(async move { while let Some(Ok(_)) = body.frame().await {} })
}

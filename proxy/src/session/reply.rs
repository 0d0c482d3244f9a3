//! The responses with which the proxy refuses a request.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use tokio::time::{Instant, timeout_at};

use crate::audit::Record;
use crate::http::{Body, full};
use crate::refusal::Refusal;

/// The limits on reading a refused request's body before the refusal is sent.
const MAX_DRAIN_BYTES: usize = 1 << 20;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns a response with the status of `refusal`. Its body and its `x-belljar-refusal` header
/// both hold the notice that the user sees for `record`.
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

/// Reads and discards the start of a refused request's body, for at most [`DRAIN_TIMEOUT`]. Reading
/// runs the leak scanner, so a fake credential in the body is reported before the refusal is sent.
///
/// If the body has not ended, returns a future that discards the rest. Many clients read no
/// response until they have sent their whole body.
pub(super) async fn drain(mut body: Body) -> Option<impl Future<Output = ()>> {
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    let mut bytes = 0;
    while bytes < MAX_DRAIN_BYTES {
        match timeout_at(deadline, body.frame()).await {
            Ok(Some(Ok(frame))) => bytes += frame.data_ref().map_or(0, bytes::Bytes::len),
            // The request is refused anyway, so an error only means that there is no more to read.
            Ok(Some(Err(_)) | None) => return None,
            Err(_) => break,
        }
    }
    Some(async move { while let Some(Ok(_)) = body.frame().await {} })
}

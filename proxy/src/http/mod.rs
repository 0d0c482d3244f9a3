//! The HTTP types, limits and helpers that the proxy's client and server sides share.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod budget;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{HeaderMap, HeaderName};
use tracing::Instrument;

use crate::BoxError;
pub(crate) use budget::BufferBudget;

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

/// The names with which a TLS handshake negotiates the HTTP version (ALPN).
pub(crate) const ALPN_HTTP1: &[u8] = b"http/1.1";
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";

/// The limit on a request's or response's first line and headers together.
pub(crate) const MAX_HEAD_BYTES: u32 = 64 << 10;
pub(crate) const MAX_HEADERS: usize = 256;
/// The bytes that one HTTP/2 stream buffers for a peer that is not reading.
pub(crate) const SEND_BUFFER_BYTES: usize = 16 << 10;

/// Returns a body that consists of `bytes`.
pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(BoxError::from)
        .boxed_unsync()
}

/// Returns the items of a comma-separated header, over all of its lines.
pub(crate) fn header_tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let items = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    items
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

/// Spawns hyper's background tasks in the current span, so that their events reach the right
/// sandbox's log.
#[derive(Clone, Copy)]
pub(crate) struct SpanExecutor;

impl<F> hyper::rt::Executor<F> for SpanExecutor
where
    F: Future + Send + 'static,
    F::Output: Send + 'static,
{
    fn execute(&self, future: F) {
        tokio::spawn(future.in_current_span());
    }
}

/// Returns `method` for a `tracing` event, or `other` if it is not a standard method. The guest
/// can send any word as a method.
pub(crate) fn loggable_method(method: &str) -> &'static str {
    const STANDARD: [&str; 9] = [
        "CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE",
    ];
    STANDARD
        .into_iter()
        .find(|known| *known == method)
        .unwrap_or("other")
}

/// Returns the kind of `error` for a `tracing` event. The error's own text must not be logged,
/// since it could quote a peer.
pub(crate) fn error_kind(error: &hyper::Error) -> &'static str {
    if error.is_parse() {
        "malformed message"
    } else if error.is_incomplete_message() {
        "incomplete message"
    } else if error.is_timeout() {
        "timeout"
    } else if error.is_canceled() || error.is_closed() {
        "connection closed"
    } else if error.is_user() {
        "body failed"
    } else {
        "connection failed"
    }
}

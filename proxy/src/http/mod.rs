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

use crate::BoxError;
pub(crate) use budget::BufferBudget;

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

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

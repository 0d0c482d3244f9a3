//! HTTP/1.1 and HTTP/2 between the guest and one server. Each request is judged on its own, and
//! bodies are streamed.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod buffer;
mod downloads;
mod exchange;
mod head;
mod pace;
mod reply;
mod session;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use crate::BoxError;
pub(crate) use buffer::Budget;
pub(crate) use head::tokens;
pub(crate) use session::Session;

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

pub(crate) const ALPN_HTTP1: &[u8] = b"http/1.1";
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";

/// The limit on a request's or response's first line and headers together.
pub(crate) const MAX_HEAD_BYTES: u32 = 64 << 10;
pub(crate) const MAX_HEADERS: usize = 256;
/// What one HTTP/2 stream keeps for a peer that is not reading.
pub(crate) const SEND_BUFFER_BYTES: usize = 16 << 10;

pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(BoxError::from)
        .boxed_unsync()
}

//! Scrubs an HTTP response: replaces secrets' real values in its head, its body and its trailers
//! with fake values of the same length.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flate2::Compression;
use flate2::write::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response;
use tracing::debug;

use super::Redactions;
use super::grpc::GrpcFraming;
use super::stream::Scrubber;
use crate::BoxError;
use crate::http::{Body, header_tokens};
use crate::refusal::Refusal;

/// The prefixes of headers that describe a body's exact bytes. Compressing the body again
/// invalidates them.
const DIGEST_HEADERS: [&str; 6] = [
    "content-length",
    "content-md5",
    "content-digest",
    "digest",
    "x-goog-hash",
    "x-amz-checksum-",
];

/// Asks the server not to compress its response, so that the body can be searched directly.
pub(crate) fn prepare_request(headers: &mut HeaderMap) {
    let identity = HeaderValue::from_static("identity");
    for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
        if let Some(value) = headers.get_mut(name) {
            *value = identity.clone();
        }
    }
    headers.insert(header::ACCEPT_ENCODING, identity);
}

/// Scrubs `head`, and returns a body that scrubs itself as it is read. Drops the status line's
/// reason phrase, and the length and checksum headers of a compressed body. Fails if the body has
/// an unsupported compression.
pub(crate) fn scrub_response(
    head: &mut response::Parts,
    body: Body,
    redactions: &Arc<Redactions>,
) -> Result<Body, Refusal> {
    head.extensions.remove::<ReasonPhrase>();
    scrub_headers(&mut head.headers, redactions);
    if body.is_end_stream() {
        return Ok(body);
    }

    let coding = Codec::from_headers(&head.headers)?;
    if coding.is_some() {
        let names = head.headers.keys().filter(|name| {
            DIGEST_HEADERS
                .iter()
                .any(|digest| name.as_str().starts_with(digest))
        });
        for name in names.cloned().collect::<Vec<_>>() {
            head.headers.remove(name);
        }
    }

    let is_grpc = head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| GrpcFraming::applies_to(kind.as_bytes()));
    let scrubbed = ScrubbedBody {
        inner: body,
        redactions: Arc::clone(redactions),
        scrubber: Scrubber::new(Arc::clone(redactions)),
        messages: is_grpc.then(GrpcFraming::default),
        coding,
        input: Bytes::new(),
        trailers: None,
        ended: false,
    };
    Ok(scrubbed.boxed_unsync())
}

/// Swaps real values out of header values, and removes a header whose name holds one.
fn scrub_headers(headers: &mut HeaderMap, redactions: &Redactions) {
    let with_secret = headers
        .keys()
        .filter(|name| redactions.apply(name.as_ref()) != name.as_str().as_bytes());
    for name in with_secret.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        // If a substitute is not valid in a header, an empty value is the safe result.
        *value = HeaderValue::from_bytes(&redactions.apply(value.as_bytes()))
            .unwrap_or(HeaderValue::from_static(""));
    }
}

/// The decoder and encoder for a body that the server compressed although it was asked not to. The
/// body is compressed again after scrubbing, because a client may expect a stored file in its
/// stored encoding.
enum Codec {
    Gzip(MultiGzDecoder<Vec<u8>>, GzEncoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>, ZlibEncoder<Vec<u8>>),
}

impl Codec {
    /// Returns the codec for the `Content-Encoding`, or `None` if the body is not compressed. Fails
    /// on anything but one gzip or deflate coding.
    fn from_headers(headers: &HeaderMap) -> Result<Option<Box<Self>>, Refusal> {
        let names =
            header_tokens(headers, header::CONTENT_ENCODING).map(<[u8]>::to_ascii_lowercase);
        // S3 hands back `aws-chunked`, which described the upload and not the object.
        let names: Vec<_> = names
            .filter(|name| name != b"identity" && name != b"aws-chunked")
            .collect();
        let level = Compression::fast();
        Ok(Some(Box::new(match names.join(&b", "[..]).as_slice() {
            b"" => return Ok(None),
            b"gzip" | b"x-gzip" => Self::Gzip(
                MultiGzDecoder::new(Vec::new()),
                GzEncoder::new(Vec::new(), level),
            ),
            b"deflate" => Self::Deflate(
                ZlibDecoder::new(Vec::new()),
                ZlibEncoder::new(Vec::new(), level),
            ),
            other => {
                debug!("refusing a response with an unsupported compression");
                let coding = other.escape_ascii();
                return Err(Refusal::bad_gateway(format!(
                    "a response coded as {coding} cannot be searched for secrets"
                )));
            }
        })))
    }

    /// Decompresses some of `input`, and advances `input` past those bytes. One call fills at most
    /// the decoder's own small buffer, so a compression bomb comes out in chunks like any other
    /// body.
    fn decompress(&mut self, input: &mut Bytes) -> io::Result<Vec<u8>> {
        let mut step = |decoder: &mut dyn Write| match decoder.write(input)? {
            0 => Err(io::Error::other(
                "bytes follow the end of the compressed body",
            )),
            used => {
                input.advance(used);
                decoder.flush()
            }
        };
        Ok(std::mem::take(match self {
            Self::Gzip(decoder, _) => step(decoder).map(|()| decoder.get_mut())?,
            Self::Deflate(decoder, _) => step(decoder).map(|()| decoder.get_mut())?,
        }))
    }

    /// Compresses `plain`, and returns the new output. `last` ends the compressed stream, and
    /// fails if the server's stream was incomplete or damaged, which must not get a fresh checksum.
    fn compress(&mut self, plain: &[u8], last: bool) -> io::Result<Vec<u8>> {
        let step =
            |encoder: &mut dyn Write| encoder.write_all(plain).and_then(|()| encoder.flush());
        Ok(std::mem::take(match self {
            Self::Gzip(decoder, encoder) => {
                step(encoder)?;
                if last {
                    decoder.try_finish()?;
                    encoder.try_finish()?;
                }
                encoder.get_mut()
            }
            Self::Deflate(decoder, encoder) => {
                step(encoder)?;
                if last {
                    // This decoder's `try_finish` accepts an incomplete stream. But it takes
                    // another byte only if its stream has not ended.
                    if decoder.write(&[0])? != 0 {
                        return Err(io::Error::other("the compressed body is incomplete"));
                    }
                    encoder.try_finish()?;
                }
                encoder.get_mut()
            }
        }))
    }
}

/// A response body that is scrubbed as it is read.
struct ScrubbedBody {
    inner: Body,
    redactions: Arc<Redactions>,
    scrubber: Scrubber,
    /// The message framing, if the body is gRPC.
    messages: Option<GrpcFraming>,
    coding: Option<Box<Codec>>,
    /// The bytes from the server that have not been scrubbed yet.
    input: Bytes,
    trailers: Option<HeaderMap>,
    ended: bool,
}

impl ScrubbedBody {
    /// Consumes some of `input`, and returns the scrubbed bytes for the guest. There may be none
    /// yet, since a tail that could start a secret is held back.
    fn scrub_input(&mut self) -> io::Result<Vec<u8>> {
        let plain = match &mut self.coding {
            Some(coding) => coding.decompress(&mut self.input)?.into(),
            None => std::mem::take(&mut self.input),
        };
        let clean = match &mut self.messages {
            Some(messages) => messages.feed(&plain, &mut self.scrubber)?,
            None => self.scrubber.feed(&plain, false),
        };
        self.recompress(clean, false)
    }

    /// Ends the body: scrubs the trailers, and returns the bytes that were held back.
    fn finish(&mut self, trailers: Option<HeaderMap>) -> io::Result<Vec<u8>> {
        self.ended = true;
        self.trailers = trailers;
        if let Some(trailers) = &mut self.trailers {
            scrub_headers(trailers, &self.redactions);
        }
        let rest = self.scrubber.feed(&[], true);
        self.recompress(rest, true)
    }

    /// Compresses `clean` if the original body was compressed.
    fn recompress(&mut self, clean: Vec<u8>, last: bool) -> io::Result<Vec<u8>> {
        match &mut self.coding {
            Some(coding) => coding.compress(&clean, last),
            None => Ok(clean),
        }
    }
}

fn log_unsearchable(error: &io::Error) {
    debug!(
        kind = ?error.kind(),
        "ending a response that cannot be searched for secrets"
    );
}

impl hyper::body::Body for ScrubbedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        loop {
            if self.ended {
                return Poll::Ready(self.trailers.take().map(Frame::trailers).map(Ok));
            }

            let out = if self.input.is_empty() {
                let frame = ready!(Pin::new(&mut self.inner).poll_frame(cx)).transpose()?;
                match frame.map(Frame::into_data) {
                    Some(Ok(data)) => {
                        self.input = data;
                        continue;
                    }
                    // A frame without data holds the trailers, which end the body.
                    Some(Err(frame)) => self
                        .finish(frame.into_trailers().ok())
                        .inspect_err(log_unsearchable)?,
                    None => self.finish(None).inspect_err(log_unsearchable)?,
                }
            } else {
                self.scrub_input().inspect_err(log_unsearchable)?
            };
            if !out.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(out.into()))));
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        // Scrubbing keeps the length, so a `Content-Length` header stays correct, and hyper uses
        // that.
        SizeHint::new()
    }
}

//! Swaps values out of an HTTP response: its head, its body and its trailers.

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

use super::Redactions;
use super::grpc::Messages;
use super::stream::Scrubber;
use crate::BoxError;
use crate::http::{Body, tokens};
use crate::refusal::Refusal;

/// Headers that vouch for the exact bytes of a body, which compressing it again changes.
const DIGESTS: [&str; 6] = [
    "content-length",
    "content-md5",
    "content-digest",
    "digest",
    "x-goog-hash",
    "x-amz-checksum-",
];

/// Asks for a response that can be searched as it is.
pub(crate) fn prepare_request(headers: &mut HeaderMap) {
    let identity = HeaderValue::from_static("identity");
    for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
        if let Some(value) = headers.get_mut(name) {
            *value = identity.clone();
        }
    }
    headers.insert(header::ACCEPT_ENCODING, identity);
}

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
    let coding = Coding::of(&head.headers)?;
    if coding.is_some() {
        let names = head.headers.keys().filter(|name| {
            DIGESTS
                .iter()
                .any(|digest| name.as_str().starts_with(digest))
        });
        for name in names.cloned().collect::<Vec<_>>() {
            head.headers.remove(name);
        }
    }
    let framed = head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| Messages::frames(kind.as_bytes()));
    let scrubbed = Scrubbed {
        inner: body,
        redactions: Arc::clone(redactions),
        scrubber: Scrubber::new(Arc::clone(redactions)),
        messages: framed.then(Messages::default),
        coding,
        input: Bytes::new(),
        trailers: None,
        ended: false,
    };
    Ok(scrubbed.boxed_unsync())
}

fn scrub_headers(headers: &mut HeaderMap, redactions: &Redactions) {
    let tainted = headers
        .keys()
        .filter(|name| redactions.apply(name.as_ref()) != name.as_str().as_bytes());
    for name in tainted.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&redactions.apply(value.as_bytes()))
            .unwrap_or(HeaderValue::from_static(""));
    }
}

/// A compression that the server applied although it was asked not to. The body is unpacked to be
/// searched, and packed again, because a stored file's coding is part of what it is.
enum Coding {
    Gzip(MultiGzDecoder<Vec<u8>>, GzEncoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>, ZlibEncoder<Vec<u8>>),
}

impl Coding {
    fn of(headers: &HeaderMap) -> Result<Option<Box<Self>>, Refusal> {
        let names = tokens(headers, header::CONTENT_ENCODING).map(<[u8]>::to_ascii_lowercase);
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
                let coding = other.escape_ascii();
                return Err(Refusal::bad_gateway(format!(
                    "a response coded as {coding} cannot be searched for secrets"
                )));
            }
        })))
    }

    /// Unpacks some of `input`. One write fills at most the decoder's own small buffer, so a
    /// compression bomb comes out in pieces like any other body.
    fn unpack(&mut self, input: &mut Bytes) -> io::Result<Vec<u8>> {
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

    fn pack(&mut self, plain: &[u8], last: bool) -> io::Result<Vec<u8>> {
        let step =
            |encoder: &mut dyn Write| encoder.write_all(plain).and_then(|()| encoder.flush());
        Ok(std::mem::take(match self {
            Self::Gzip(decoder, encoder) => {
                step(encoder)?;
                if last {
                    // A damaged body must not get a fresh checksum.
                    decoder.try_finish()?;
                    encoder.try_finish()?;
                }
                encoder.get_mut()
            }
            Self::Deflate(_, encoder) => {
                step(encoder)?;
                if last {
                    encoder.try_finish()?;
                }
                encoder.get_mut()
            }
        }))
    }
}

struct Scrubbed {
    inner: Body,
    redactions: Arc<Redactions>,
    scrubber: Scrubber,
    messages: Option<Messages>,
    coding: Option<Box<Coding>>,
    /// What has come from the server and is not searched yet.
    input: Bytes,
    trailers: Option<HeaderMap>,
    ended: bool,
}

impl Scrubbed {
    fn step(&mut self) -> io::Result<Vec<u8>> {
        let plain = match &mut self.coding {
            Some(coding) => coding.unpack(&mut self.input)?.into(),
            None => std::mem::take(&mut self.input),
        };
        let clean = match &mut self.messages {
            Some(messages) => messages.feed(&plain, &mut self.scrubber)?,
            None => self.scrubber.feed(&plain, false),
        };
        self.packed(clean, false)
    }

    fn finish(&mut self, trailers: Option<HeaderMap>) -> io::Result<Vec<u8>> {
        self.ended = true;
        self.trailers = trailers;
        if let Some(trailers) = &mut self.trailers {
            scrub_headers(trailers, &self.redactions);
        }
        let rest = self.scrubber.feed(&[], true);
        self.packed(rest, true)
    }

    fn packed(&mut self, clean: Vec<u8>, last: bool) -> io::Result<Vec<u8>> {
        match &mut self.coding {
            Some(coding) => coding.pack(&clean, last),
            None => Ok(clean),
        }
    }
}

impl hyper::body::Body for Scrubbed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        loop {
            let out = if self.ended {
                return Poll::Ready(
                    self.trailers
                        .take()
                        .map(|trailers| Ok(Frame::trailers(trailers))),
                );
            } else if self.input.is_empty() {
                match ready!(Pin::new(&mut self.inner).poll_frame(cx))
                    .transpose()?
                    .map(Frame::into_data)
                {
                    Some(Ok(data)) => {
                        self.input = data;
                        continue;
                    }
                    last => {
                        self.finish(last.and_then(|frame| frame.err()?.into_trailers().ok()))?
                    }
                }
            } else {
                self.step()?
            };
            if !out.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(out.into()))));
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        // The `Content-Length` header, where there is one, still holds and is what hyper goes by.
        SizeHint::new()
    }
}

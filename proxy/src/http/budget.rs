//! Buffers the start of a body, for the few requests that cannot be checked from their headers
//! alone.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use hyper::{HeaderMap, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Body;
use crate::BoxError;
use crate::refusal::Refusal;

/// The limit on all of a sandbox's buffered bodies together.
const MAX_BUFFERED_BYTES: usize = 32 << 20;

/// The memory that is left for buffered bodies, as one permit per byte.
pub(crate) struct BufferBudget(Arc<Semaphore>);

impl BufferBudget {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BUFFERED_BYTES)))
    }

    /// Reads `body` until `is_enough` returns true for the bytes so far, or to its end, and returns
    /// those bytes. `body` then yields them again.
    ///
    /// Fails after more than `limit` bytes, with a refusal that calls the body `what`. Also fails
    /// if the body breaks off, or if the sandbox's budget is used up.
    pub async fn peek(
        &self,
        body: &mut Body,
        what: &str,
        limit: usize,
        mut is_enough: impl FnMut(&[u8]) -> Result<bool, Refusal>,
    ) -> Result<Bytes, Refusal> {
        let mut read = Buffered::default();
        let mut trailers = None;
        let mut ended = false;
        while !ended && !is_enough(&read.bytes)? {
            let frame = body.frame().await.transpose().map_err(unreadable_body)?;
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => read.push(&data, self.reserve(data.len())?),
                Some(Err(frame)) => {
                    // A frame without data holds the trailers, which end the body.
                    trailers = frame.into_trailers().ok();
                    ended = true;
                }
                None => ended = true,
            }
            if read.bytes.len() > limit {
                let reason = format!("{what} is over the limit of {limit} bytes");
                return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, reason));
            }
        }

        let start = Bytes::from_owner(read);
        let rest = if ended {
            Body::default()
        } else {
            std::mem::take(body)
        };
        *body = Replay {
            start: start.clone(),
            trailers,
            rest,
        }
        .boxed_unsync();
        Ok(start)
    }

    /// Takes `bytes` from the budget, until the permit is dropped. Fails if too few are left, and
    /// does not wait.
    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        let exhausted = || {
            Refusal::over_limit(format!(
                "{MAX_BUFFERED_BYTES} bytes of requests are buffered already"
            ))
        };
        let bytes = u32::try_from(bytes).map_err(|_| exhausted())?;
        Arc::clone(&self.0)
            .try_acquire_many_owned(bytes)
            .map_err(|_| exhausted())
    }
}

/// Returns the 400 for a request whose body broke off.
fn unreadable_body(error: BoxError) -> Refusal {
    Refusal::new(
        StatusCode::BAD_REQUEST,
        format!("the request's body broke off: {error}"),
    )
}

/// Bytes that count against the budget until the last reference to them is dropped.
#[derive(Default)]
struct Buffered {
    bytes: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Buffered {
    /// Appends `data`, and keeps the `permit` that pays for it.
    fn push(&mut self, data: &[u8], permit: OwnedSemaphorePermit) {
        self.bytes.extend_from_slice(data);
        match &mut self.permit {
            Some(held) => held.merge(permit),
            None => self.permit = Some(permit),
        }
    }
}

impl AsRef<[u8]> for Buffered {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A body that yields what `peek` has read, and then the rest.
struct Replay {
    start: Bytes,
    trailers: Option<HeaderMap>,
    rest: Body,
}

impl hyper::body::Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.start.is_empty() {
            Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))))
        } else if let Some(trailers) = self.trailers.take() {
            Poll::Ready(Some(Ok(Frame::trailers(trailers))))
        } else {
            Pin::new(&mut self.rest).poll_frame(cx)
        }
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.trailers.is_none() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.trailers.is_none()
            && let Some(rest) = self.rest.size_hint().exact()
            && let Some(total) = rest.checked_add(self.start.len() as u64)
        {
            return SizeHint::with_exact(total);
        }
        SizeHint::new()
    }
}

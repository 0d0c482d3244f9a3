//! Reads the start of a body, for the few requests that cannot be judged by their heads.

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

/// What all of a sandbox's buffered bodies may hold together.
const BUDGET_BYTES: usize = 32 << 20;

pub(crate) struct Budget(Arc<Semaphore>);

impl Budget {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET_BYTES)))
    }

    /// Reads `body` until `enough` accepts what has come, or to its end, and returns those bytes.
    /// `body` then yields them again. `what` names the body in the refusal of one past `limit`.
    pub async fn peek(
        &self,
        body: &mut Body,
        what: &str,
        limit: usize,
        mut enough: impl FnMut(&[u8]) -> Result<bool, Refusal>,
    ) -> Result<Bytes, Refusal> {
        let mut read = Buffered::default();
        let mut trailers = None;
        let mut ended = false;
        while !ended && !enough(&read.bytes)? {
            match body
                .frame()
                .await
                .transpose()
                .map_err(broken)?
                .map(Frame::into_data)
            {
                Some(Ok(data)) => read.push(&data, self.reserve(data.len())?),
                last => {
                    trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    ended = true;
                }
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

    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        let permit = u32::try_from(bytes)
            .ok()
            .and_then(|bytes| Arc::clone(&self.0).try_acquire_many_owned(bytes).ok());
        permit.ok_or_else(|| {
            Refusal::over_limit(format!("{BUDGET_BYTES} bytes of requests are held already"))
        })
    }
}

fn broken(error: BoxError) -> Refusal {
    Refusal::new(
        StatusCode::BAD_REQUEST,
        format!("the request's body broke off: {error}"),
    )
}

/// Bytes that count against the budget until the last reference to them has gone.
#[derive(Default)]
struct Buffered {
    bytes: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Buffered {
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
        let rest = self
            .rest
            .size_hint()
            .exact()
            .filter(|_| self.trailers.is_none());
        let total = rest.and_then(|rest| rest.checked_add(self.start.len() as u64));
        total.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

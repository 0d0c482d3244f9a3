//! Yields a body one chunk at a time: the next chunk is read only when the previous one has been
//! written.
//!
//! By default, hyper queues up to the header size limit for a peer that is not reading. With
//! hundreds of stalled connections, those queues would be most of the proxy's memory.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::BoxError;
use crate::buffers::BufferSizes;
use crate::http::Body;

/// Wraps `body` to yield one chunk at a time. `slot` is the request's permit under the limit on
/// requests in progress, and is held until the body is dropped.
pub(super) fn paced(body: Body, slot: Arc<OwnedSemaphorePermit>) -> Body {
    Paced {
        body,
        written: None,
        _slot: slot,
    }
    .boxed_unsync()
}

struct Paced {
    body: Body,
    /// Resolves when hyper has dropped the previous chunk.
    written: Option<oneshot::Receiver<()>>,
    _slot: Arc<OwnedSemaphorePermit>,
}

/// A chunk that signals when it is dropped.
struct Chunk {
    data: Bytes,
    _written: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl hyper::body::Body for Paced {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(written) = &mut self.written {
            let _dropped = ready!(Pin::new(written).poll(cx));
            self.written = None;
        }
        Pin::new(&mut self.body).poll_frame(cx).map_ok(|frame| {
            frame.map_data(|data| {
                let (sender, receiver) = oneshot::channel();
                self.written = Some(receiver);
                // Copy a small chunk, or it would keep hyper's whole read buffer from being reused.
                let data = if data.len() <= BufferSizes::SMALL.chunk_bytes {
                    Bytes::copy_from_slice(&data)
                } else {
                    data
                };
                Bytes::from_owner(Chunk {
                    data,
                    _written: sender,
                })
            })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

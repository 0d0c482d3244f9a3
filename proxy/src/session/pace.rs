//! Hands a body on one piece at a time.
//!
//! Left alone, hyper queues as much for a peer that is not reading as a head may take. Over
//! hundreds of stalled connections that is most of the proxy's memory.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::BoxError;
use crate::buffers::Buffers;
use crate::http::Body;

/// `slot` is held for as long as the body lives.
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
    /// Resolves when the last piece has been dropped.
    written: Option<oneshot::Receiver<()>>,
    _slot: Arc<OwnedSemaphorePermit>,
}

struct Piece {
    data: Bytes,
    _written: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Piece {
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
                // A small piece would keep the whole of hyper's read buffer from being used again.
                let data = match data.len() <= Buffers::SMALL.piece {
                    true => Bytes::copy_from_slice(&data),
                    false => data,
                };
                Bytes::from_owner(Piece {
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

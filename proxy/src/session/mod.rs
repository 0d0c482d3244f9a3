//! Serves HTTP/1.1 or HTTP/2 on one connection from the guest. Each request is checked separately,
//! and bodies are streamed.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod downloads;
mod exchange;
mod head;
mod pace;
mod reply;

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use hyper::Version;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tracing::debug;

use crate::buffers::BufferSizes;
use crate::http::{MAX_HEAD_BYTES, MAX_HEADERS, SEND_BUFFER_BYTES, SpanExecutor};
use crate::refusal::Refusal;
use crate::shared::Shared;
use crate::stream::BoxStream;
use crate::target::Target;
use crate::upstream::{Client, Scheme};
use crate::{BoxFuture, lock};

/// The limit on concurrent requests on one HTTP/2 connection.
const MAX_STREAMS: u32 = 128;
/// The latency to the guest is tiny, so small HTTP/2 windows cost no speed.
const STREAM_WINDOW_BYTES: u32 = 128 << 10;
const CONNECTION_WINDOW_BYTES: u32 = 4 * STREAM_WINDOW_BYTES;

/// The state that the requests of one connection share.
pub(crate) struct Session {
    shared: Arc<Shared>,
    target: Target,
    scheme: Scheme,
    /// The answer to every request, if the connection was refused and recorded as a whole.
    refused: Option<Refusal>,
    /// Whether the user allowed this connection, in `ask` mode.
    granted: AtomicBool,
    buffers: BufferSizes,
    had_request: AtomicBool,
    client: OnceLock<Client>,
    /// The future that takes over the connection after `101 Switching Protocols`.
    upgrade: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl Session {
    pub fn new(
        shared: Arc<Shared>,
        target: Target,
        scheme: Scheme,
        refused: Option<Refusal>,
        buffers: BufferSizes,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared,
            target,
            scheme,
            refused,
            buffers,
            granted: false.into(),
            had_request: false.into(),
            client: OnceLock::new(),
            upgrade: Mutex::default(),
        })
    }

    /// Returns whether the guest has sent any request on this connection.
    pub fn had_request(&self) -> bool {
        self.had_request.load(Relaxed)
    }

    /// Serves requests until the connection ends, and then runs the upgraded protocol, if any.
    pub async fn serve(self: &Arc<Self>, guest: BoxStream) -> hyper::Result<()> {
        let service = service_fn(|request| {
            self.had_request.store(true, Relaxed);
            let session = Arc::clone(self);
            Box::pin(async move {
                Ok::<_, Infallible>(exchange::handle_request(&session, request).await)
            })
        });

        let mut server = auto::Builder::new(SpanExecutor);
        server
            .http1()
            // `nc` half-closes after its request. Over TLS, the end of input means that the client
            // has gone, so its request should be cancelled.
            .half_close(self.scheme == Scheme::Http)
            .auto_date_header(false)
            .preserve_header_case(true)
            .max_buf_size(MAX_HEAD_BYTES as usize)
            .max_headers(MAX_HEADERS)
            .http2()
            .auto_date_header(false)
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .max_send_buf_size(SEND_BUFFER_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);

        let served = server
            .serve_connection_with_upgrades(TokioIo::new(guest), service)
            .await;
        if let Err(error) = served {
            match error.downcast::<hyper::Error>() {
                Ok(error) => return Err(*error),
                // This is an I/O error from hyper-util, which could not detect the HTTP version.
                Err(_) => debug!(
                    host = self.shared.log.redacted_host(&self.target),
                    port = self.target.port,
                    "the connection ended before its first request"
                ),
            }
        }

        let upgrade = lock(&self.upgrade).take();
        if let Some(upgrade) = upgrade {
            upgrade.await;
        }
        Ok(())
    }

    /// Returns the pool of connections to the server, which is created on first use and dropped
    /// with the session. `version` is the guest's HTTP version, and only the first call's counts.
    fn client(&self, version: Version) -> &Client {
        self.client.get_or_init(|| {
            let dialer = Arc::clone(&self.shared.dialer);
            Client::new(
                dialer,
                self.target.clone(),
                self.scheme,
                version == Version::HTTP_2,
                self.buffers,
            )
        })
    }

    /// Sets the future that takes over the connection once HTTP has ended.
    fn continue_with(&self, upgrade: BoxFuture<'static, ()>) {
        *lock(&self.upgrade) = Some(upgrade);
    }
}

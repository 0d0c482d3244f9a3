//! Sends requests to one server, over connections that only the [`Dialer`] makes.
//!
//! "The host's proxy" is an HTTP proxy that the user's computer is itself configured to use, such
//! as a company's.

use std::error::Error as _;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{HeaderValue, PROXY_AUTHORIZATION};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::{self, connect::Connected};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, BufReader, ReadBuf};
use tracing::debug;

use super::Dialer;
use super::low_memory_tls::{LowMemoryTls, by_record};
use crate::BoxFuture;
use crate::buffers::BufferSizes;
use crate::error::full_message;
use crate::http::{
    ALPN_HTTP1, ALPN_HTTP2, Body, MAX_HEAD_BYTES, MAX_HEADERS, SEND_BUFFER_BYTES, SpanExecutor,
    error_kind,
};
use crate::refusal::Refusal;
use crate::stream::BoxStream;
use crate::target::{AddressScope, Target};

/// An HTTP/2 connection's window is this many stream windows, so that one stalled response does not
/// stall the others.
const WINDOWS_PER_CONNECTION: u32 = 8;
const READ_AHEAD_BYTES: usize = 64 << 10;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }
}

/// A pool of connections to one target. A request's URI has no effect on where the request is sent.
pub(crate) struct Client {
    pool: legacy::Client<Connector, Body>,
    route: Arc<Route>,
}

/// The settings with which the pool opens a new connection.
struct Route {
    dialer: Arc<Dialer>,
    target: Target,
    scheme: Scheme,
    http2: bool,
    /// The host's proxy, if it is sent whole requests (plain HTTP/1.1) and not asked for a tunnel.
    host_proxy: Option<Intercept>,
    /// Whether private addresses are allowed. Rules are never removed, so this never goes back to
    /// false.
    allows_private: AtomicBool,
    chunk_bytes: usize,
}

impl Client {
    /// Returns an empty pool, which connects on the first request. `http2` says that the guest
    /// speaks HTTP/2. Over TLS, the server may still choose HTTP/1.1.
    pub fn new(
        dialer: Arc<Dialer>,
        target: Target,
        scheme: Scheme,
        http2: bool,
        buffers: BufferSizes,
    ) -> Self {
        let is_plain = scheme == Scheme::Http;
        let host_proxy = if is_plain && !http2 {
            dialer.host_proxy_for("http", &target)
        } else {
            None
        };
        let route = Arc::new(Route {
            dialer,
            target,
            scheme,
            http2,
            host_proxy,
            chunk_bytes: buffers.chunk_bytes,
            allows_private: false.into(),
        });

        let pool = legacy::Client::builder(SpanExecutor)
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_preserve_header_case(true)
            .http1_max_buf_size(MAX_HEAD_BYTES as usize)
            .http1_max_headers(MAX_HEADERS)
            .http2_only(is_plain && http2)
            .http2_max_header_list_size(MAX_HEAD_BYTES)
            .http2_max_send_buf_size(SEND_BUFFER_BYTES)
            .http2_initial_stream_window_size(buffers.window_bytes)
            .http2_initial_connection_window_size(buffers.window_bytes * WINDOWS_PER_CONNECTION)
            .build(Connector(Arc::clone(&route)));
        Self { pool, route }
    }

    /// Returns the `Proxy-Authorization` value that each request carries for the host's proxy, if
    /// any.
    pub fn host_proxy_credentials(&self) -> Option<&HeaderValue> {
        self.route.host_proxy.as_ref()?.basic_auth()
    }

    /// Sends `request`, and returns once the response's head has arrived. Fails if the server is
    /// silent for too long. Adds the credentials for the host's proxy, if it needs them. Once
    /// `scope` has allowed private addresses, the pool's later connections may use them too.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        scope: AddressScope,
    ) -> Result<Response<Incoming>, Refusal> {
        self.route
            .allows_private
            .fetch_or(scope == AddressScope::Private, Relaxed);
        if let Some(credentials) = self.host_proxy_credentials() {
            request
                .headers_mut()
                .insert(PROXY_AUTHORIZATION, credentials.clone());
        }

        // A long upload does not mean a slow server, so each chunk of it restarts the timeout.
        let (progress, mut progressed) = tokio::sync::watch::channel(());
        let request = request.map(|body| {
            let watched = body.inspect_frame(move |_| progress.send_replace(()));
            watched.boxed_unsync()
        });

        let timeout = self.route.dialer.limits.response;
        let mut response = self.pool.request(request);
        loop {
            tokio::select! {
                response = &mut response => return response.map_err(|error| to_refusal(&error)),
                Ok(()) = progressed.changed() => {}
                () = tokio::time::sleep(timeout) => {
                    let reason = format!("the server sent no response in {timeout:?}");
                    return Err(Refusal::timed_out(reason));
                }
            }
        }
    }
}

/// Returns the dialler's own refusal if connecting failed, or else a 502.
fn to_refusal(error: &legacy::Error) -> Refusal {
    let cause = error.source().unwrap_or(error);
    match cause.downcast_ref::<Refusal>() {
        Some(refusal) => refusal.clone(),
        None => {
            let kind = cause.downcast_ref().map(error_kind);
            debug!(kind, "a server gave no response");
            Refusal::bad_gateway(format!(
                "the server gave no response: {}",
                full_message(cause)
            ))
        }
    }
}

impl Route {
    /// Opens a connection to the target, directly or through the host's proxy. For HTTPS, also does
    /// the TLS handshake, which settles the HTTP version.
    async fn connect(&self) -> Result<ServerConnection, Refusal> {
        let Self { dialer, target, .. } = self;
        let scope = if self.allows_private.load(Relaxed) {
            AddressScope::Private
        } else {
            AddressScope::Public
        };
        let mut http2 = false;
        let stream: BoxStream = match (self.scheme, &self.host_proxy) {
            (Scheme::Http, None) => dialer.connect_direct(target, scope).await?,
            (Scheme::Http, Some(host_proxy)) => {
                dialer
                    .connect_to_host_proxy(host_proxy, target, scope)
                    .await?
            }
            (Scheme::Https, _) => {
                let protocols: &[_] = if self.http2 {
                    &[ALPN_HTTP2, ALPN_HTTP1]
                } else {
                    &[ALPN_HTTP1]
                };
                let is_small = self.chunk_bytes <= BufferSizes::SMALL.chunk_bytes;
                let wrap_transport = if is_small { by_record } else { read_ahead };
                let stream = dialer
                    .connect_tls(target, scope, protocols, wrap_transport)
                    .await?;
                http2 = stream.get_ref().1.alpn_protocol() == Some(ALPN_HTTP2);
                if is_small {
                    Box::new(LowMemoryTls(stream))
                } else {
                    Box::new(stream)
                }
            }
        };

        Ok(ServerConnection {
            stream: TokioIo::new(stream),
            http2,
            via_host_proxy: self.host_proxy.is_some(),
            chunk_bytes: self.chunk_bytes,
            deferred_error: None,
        })
    }
}

/// Adds a read buffer. rustls reads 4 KiB at a time, which would take four system calls per record.
fn read_ahead(stream: BoxStream) -> BoxStream {
    Box::new(BufReader::with_capacity(READ_AHEAD_BYTES, stream))
}

/// Opens connections for hyper's pool.
#[derive(Clone)]
struct Connector(Arc<Route>);

impl tower_service::Service<Uri> for Connector {
    type Response = ServerConnection;
    type Error = Refusal;
    type Future = BoxFuture<'static, Result<ServerConnection, Refusal>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let route = Arc::clone(&self.0);
        Box::pin(async move { route.connect().await })
    }
}

/// A connection to the server, with the facts that hyper's pool needs about it.
struct ServerConnection {
    stream: TokioIo<BoxStream>,
    http2: bool,
    /// Whether the peer is the host's proxy, which needs absolute URIs.
    via_host_proxy: bool,
    chunk_bytes: usize,
    /// A read error that is deferred until the bytes before it have been returned.
    deferred_error: Option<io::Error>,
}

impl legacy::connect::Connection for ServerConnection {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.via_host_proxy);
        if self.http2 {
            connected.negotiated_h2()
        } else {
            connected
        }
    }
}

impl ServerConnection {
    /// Reads the bytes that have arrived, until `chunk` is full. An error after some bytes is kept
    /// for the next call. TLS yields one record per read, and each separate chunk would cost a
    /// wake-up.
    fn read_available(
        &mut self,
        cx: &mut Context<'_>,
        chunk: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(error) = self.deferred_error.take() {
            return Poll::Ready(Err(error));
        }
        loop {
            let before = chunk.filled().len();
            match Pin::new(self.stream.inner_mut()).poll_read(cx, chunk) {
                Poll::Ready(Ok(())) if chunk.filled().len() > before && chunk.remaining() > 0 => {
                    continue;
                }
                outcome if before == 0 => return outcome,
                Poll::Ready(Err(error)) => self.deferred_error = Some(error),
                _ => {}
            }
            return Poll::Ready(Ok(()));
        }
    }
}

impl Read for ServerConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut storage = [MaybeUninit::uninit(); BufferSizes::LARGE.chunk_bytes];
        let mut chunk = ReadBuf::uninit(&mut storage[..buf.remaining().min(self.chunk_bytes)]);
        let outcome = self.read_available(cx, &mut chunk);
        buf.put_slice(chunk.filled());
        // Many servers close without TLS's close_notify, and clients take that as the end of a
        // body that has no length. HTTP's own framing still catches any other truncation.
        match outcome {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            outcome => outcome,
        }
    }
}

impl Write for ServerConnection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

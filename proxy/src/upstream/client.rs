//! Sends requests to one server, over connections that only the [`Dialer`] makes.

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
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, BufReader, ReadBuf};

use super::Dialer;
use super::records::{Frugal, by_record};
use crate::BoxFuture;
use crate::buffers::Buffers;
use crate::error::chain;
use crate::http::{ALPN_HTTP1, ALPN_HTTP2, Body, MAX_HEAD_BYTES, MAX_HEADERS, SEND_BUFFER_BYTES};
use crate::refusal::Refusal;
use crate::stream::BoxStream;
use crate::target::{Reach, Target};

/// A connection's window is several streams' worth, so one stalled response stalls no other.
const WINDOWS_PER_CONNECTION: u32 = 8;
const READ_AHEAD_BYTES: usize = 64 << 10;
const IDLE: Duration = Duration::from_secs(60);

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

/// A pool of connections to one target. The URI of a request never chooses where it goes.
pub(crate) struct Client {
    pool: legacy::Client<Connector, Body>,
    route: Arc<Route>,
}

struct Route {
    dialer: Arc<Dialer>,
    target: Target,
    scheme: Scheme,
    http2: bool,
    /// The host's proxy, where it takes whole requests and not a tunnel.
    relay: Option<Intercept>,
    /// Rules are only ever added, so private ranges stay open once a rule has opened them.
    private: AtomicBool,
    piece: usize,
}

impl Client {
    /// `http2` says that the guest speaks it. Over TLS the server may still choose HTTP/1.1.
    pub fn new(
        dialer: Arc<Dialer>,
        target: Target,
        scheme: Scheme,
        http2: bool,
        buffers: Buffers,
    ) -> Self {
        let plain = scheme == Scheme::Http;
        let relay = dialer.relay("http", &target).filter(|_| plain && !http2);
        let route = Arc::new(Route {
            dialer,
            target,
            scheme,
            http2,
            relay,
            piece: buffers.piece,
            private: false.into(),
        });
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE)
            .http1_preserve_header_case(true)
            .http1_max_buf_size(MAX_HEAD_BYTES as usize)
            .http1_max_headers(MAX_HEADERS)
            .http2_only(plain && http2)
            .http2_max_header_list_size(MAX_HEAD_BYTES)
            .http2_max_send_buf_size(SEND_BUFFER_BYTES)
            .http2_initial_stream_window_size(buffers.window)
            .http2_initial_connection_window_size(buffers.window * WINDOWS_PER_CONNECTION)
            .build(Connector(Arc::clone(&route)));
        Self { pool, route }
    }

    /// What each request carries for the host's proxy to read.
    pub fn relay_credentials(&self) -> Option<&HeaderValue> {
        self.route.relay.as_ref()?.basic_auth()
    }

    pub async fn send(
        &self,
        mut request: Request<Body>,
        reach: Reach,
    ) -> Result<Response<Incoming>, Refusal> {
        self.route
            .private
            .fetch_or(reach == Reach::Private, Relaxed);
        if let Some(credentials) = self.relay_credentials() {
            request
                .headers_mut()
                .insert(PROXY_AUTHORIZATION, credentials.clone());
        }
        // A long upload is not a slow server, so each piece of it starts the wait again.
        let (progress, mut progressed) = tokio::sync::watch::channel(());
        let request = request.map(|body| {
            let watched = body.inspect_frame(move |_| progress.send_replace(()));
            watched.boxed_unsync()
        });
        let limit = self.route.dialer.limits.response;
        let mut response = self.pool.request(request);
        loop {
            tokio::select! {
                response = &mut response => return response.map_err(|error| explain(&error)),
                Ok(()) = progressed.changed() => {}
                () = tokio::time::sleep(limit) => {
                    return Err(Refusal::timed_out(format!("the server sent no response in {limit:?}")));
                }
            }
        }
    }
}

fn explain(error: &legacy::Error) -> Refusal {
    let cause = error.source().unwrap_or(error);
    match cause.downcast_ref::<Refusal>() {
        Some(refusal) => refusal.clone(),
        None => Refusal::bad_gateway(format!("the server gave no response: {}", chain(cause))),
    }
}

impl Route {
    async fn connect(&self) -> Result<Link, Refusal> {
        let Self { dialer, target, .. } = self;
        let reach = if self.private.load(Relaxed) {
            Reach::Private
        } else {
            Reach::Public
        };
        let mut http2 = false;
        let stream: BoxStream = match (self.scheme, &self.relay) {
            (Scheme::Http, None) => dialer.direct(target, reach).await?,
            (Scheme::Http, Some(relay)) => dialer.open_relay(relay, target, reach).await?,
            (Scheme::Https, _) => {
                let offer: &[_] = if self.http2 {
                    &[ALPN_HTTP2, ALPN_HTTP1]
                } else {
                    &[ALPN_HTTP1]
                };
                let is_small = self.piece <= Buffers::SMALL.piece;
                let adapt = if is_small { by_record } else { read_ahead };
                let stream = dialer.tls(target, reach, offer, adapt).await?;
                http2 = stream.get_ref().1.alpn_protocol() == Some(ALPN_HTTP2);
                match is_small {
                    true => Box::new(Frugal(stream)),
                    false => Box::new(stream),
                }
            }
        };
        Ok(Link {
            stream: TokioIo::new(stream),
            http2,
            relayed: self.relay.is_some(),
            piece: self.piece,
            failure: None,
        })
    }
}

/// rustls reads 4 KiB at a time, which would be four system calls for a record.
fn read_ahead(stream: BoxStream) -> BoxStream {
    Box::new(BufReader::with_capacity(READ_AHEAD_BYTES, stream))
}

#[derive(Clone)]
struct Connector(Arc<Route>);

impl tower_service::Service<Uri> for Connector {
    type Response = Link;
    type Error = Refusal;
    type Future = BoxFuture<'static, Result<Link, Refusal>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let route = Arc::clone(&self.0);
        Box::pin(async move { route.connect().await })
    }
}

/// A connection, with what the pool must know of it.
struct Link {
    stream: TokioIo<BoxStream>,
    http2: bool,
    relayed: bool,
    piece: usize,
    /// What came after bytes that had to be passed on first.
    failure: Option<io::Error>,
}

impl legacy::connect::Connection for Link {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.relayed);
        if self.http2 {
            connected.negotiated_h2()
        } else {
            connected
        }
    }
}

impl Link {
    /// Takes all that has arrived. TLS gives one record at a time, and each piece costs a wake-up.
    fn fill(&mut self, cx: &mut Context<'_>, piece: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(error) = self.failure.take() {
            return Poll::Ready(Err(error));
        }
        loop {
            let before = piece.filled().len();
            match Pin::new(self.stream.inner_mut()).poll_read(cx, piece) {
                Poll::Ready(Ok(())) if piece.filled().len() > before && piece.remaining() > 0 => {
                    continue;
                }
                outcome if before == 0 => return outcome,
                Poll::Ready(Err(error)) => self.failure = Some(error),
                _ => {}
            }
            return Poll::Ready(Ok(()));
        }
    }
}

impl Read for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut piece = [MaybeUninit::uninit(); Buffers::LARGE.piece];
        let mut piece = ReadBuf::uninit(&mut piece[..buf.remaining().min(self.piece)]);
        let outcome = self.fill(cx, &mut piece);
        buf.put_slice(piece.filled());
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

impl Write for Link {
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

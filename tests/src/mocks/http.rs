//! A mock server for HTTP/1.1 and HTTP/2, with or without TLS, for any host name.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tempfile::NamedTempFile;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio_rustls::LazyConfigAcceptor;

use crate::TestCommand;

/// The first byte of a TLS connection.
const TLS_HANDSHAKE: u8 = 22;

/// A response. Each chunk of its body is sent as soon as the iterator yields it.
pub type Reply = Response<Box<dyn Iterator<Item = Vec<u8>> + Send>>;

/// Builds a response whose body is a single chunk.
pub fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Vec<u8>>) -> Reply {
    let body = body.into();
    let head = Response::builder()
        .status(status)
        .header("content-length", body.len());
    let head = headers
        .iter()
        .fold(head, |head, &(name, value)| head.header(name, value));
    head.body(Box::new(std::iter::once(body)) as _).unwrap()
}

/// A request, as the mock received it.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are HTTP's own")]
pub struct RecordedRequest {
    pub method: String,
    pub path: String,
    pub query: String,
    pub http2: bool,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl RecordedRequest {
    /// Returns a header's value, or an empty string if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }
}

/// A running server. It stops when dropped.
pub struct Mock {
    /// The server's port on 127.0.0.1.
    pub port: u16,
    /// The CA certificate that signs the server's certificates.
    pub ca: NamedTempFile,
    server: Arc<Server>,
    _runtime: Runtime,
}

struct Server {
    issuer: CertifiedIssuer<'static, KeyPair>,
    handler: Box<dyn Fn(&RecordedRequest) -> Reply + Send + Sync>,
    connections: AtomicUsize,
    seen: Mutex<Vec<RecordedRequest>>,
}

impl Mock {
    /// Starts a server that answers every request with `body`.
    pub fn text(body: &'static str) -> Self {
        Self::start(move |_| reply(200, &[], body))
    }

    /// Starts a server on a free loopback port, with a new CA. It records each request, and answers
    /// with `handler`, which may block. One port serves both TLS and plain HTTP.
    pub fn start(handler: impl Fn(&RecordedRequest) -> Reply + Send + Sync + 'static) -> Self {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, "the mock's CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let ca = NamedTempFile::new().unwrap();
        std::fs::write(&ca, issuer.pem()).unwrap();
        let server = Arc::new(Server {
            issuer,
            handler: Box::new(handler),
            connections: 0.into(),
            seen: Mutex::default(),
        });

        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let task_server = Arc::clone(&server);
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                task_server.connections.fetch_add(1, SeqCst);
                tokio::spawn(Arc::clone(&task_server).serve_connection(stream));
            }
        });
        Self {
            port,
            ca,
            server,
            _runtime: runtime,
        }
    }

    /// Makes the belljar command `run` trust this mock's CA in place of any other, and send every
    /// port of each of `names` to this mock. If calls are nested, only the last mock's CA is
    /// trusted. This adds no allow rule.
    pub fn route(&self, names: &[&str], run: TestCommand) -> TestCommand {
        let flags = names
            .iter()
            .map(|name| format!("--add-host={name}:127.0.0.1:{}", self.port));
        run.args(flags).env("SSL_CERT_FILE", self.ca.path())
    }

    /// Returns the number of connections accepted so far.
    pub fn connections(&self) -> usize {
        self.server.connections.load(SeqCst)
    }

    /// Returns the requests received so far.
    pub fn seen(&self) -> Vec<RecordedRequest> {
        self.server.seen.lock().unwrap().clone()
    }

    /// Returns the first request for `path`. Panics if there is none.
    #[track_caller]
    pub fn request(&self, path: &str) -> RecordedRequest {
        let found = self.seen().into_iter().find(|seen| seen.path == path);
        found.unwrap_or_else(|| panic!("no request for {path}"))
    }
}

impl Server {
    /// Serves one connection, with TLS if it starts with a handshake. Errors are ignored, because
    /// tests break connections on purpose.
    async fn serve_connection(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        let mut first = [0];
        stream.peek(&mut first).await.ok()?;
        if first != [TLS_HANDSHAKE] {
            return self.serve_http(stream).await;
        }
        let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream)
            .await
            .ok()?;
        let config = self.tls_config(start.client_hello().server_name()?);
        self.serve_http(start.into_stream(Arc::new(config)).await.ok()?)
            .await
    }

    /// Returns a TLS configuration with a new certificate for `name`.
    fn tls_config(&self, name: &str) -> ServerConfig {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()])
            .unwrap()
            .signed_by(&key, &self.issuer)
            .unwrap();
        #[expect(deprecated, reason = "the provider that belljar itself uses")]
        let provider = rustls::crypto::ring::default_provider();
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.der().clone()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )
            .unwrap();
        config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        config
    }

    async fn serve_http(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    ) -> Option<()> {
        let service = service_fn(move |request| Arc::clone(&self).respond(request));
        auto::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), service)
            .await
            .ok()
    }

    /// Reads and records the whole of `request`, and returns the handler's reply. A thread feeds
    /// the reply's chunks, so the body's iterator may block.
    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> hyper::Result<Response<ChunkedBody>> {
        let (head, body) = request.into_parts();
        let seen = RecordedRequest {
            method: head.method.to_string(),
            path: head.uri.path().into(),
            query: head.uri.query().unwrap_or_default().into(),
            http2: head.version == Version::HTTP_2,
            headers: head.headers,
            body: body.collect().await?.to_bytes().into(),
        };
        self.seen.lock().unwrap().push(seen.clone());
        let reply = tokio::task::spawn_blocking(move || (self.handler)(&seen))
            .await
            .unwrap();
        Ok(reply.map(|mut chunks| {
            let (sender, receiver) = mpsc::channel(1);
            std::thread::spawn(move || chunks.try_for_each(|chunk| sender.blocking_send(chunk)));
            ChunkedBody(receiver)
        }))
    }
}

/// A response body that arrives through a channel.
struct ChunkedBody(mpsc::Receiver<Vec<u8>>);

impl hyper::body::Body for ChunkedBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0
            .poll_recv(cx)
            .map(|chunk| chunk.map(|chunk| Ok(Frame::data(chunk.into()))))
    }
}

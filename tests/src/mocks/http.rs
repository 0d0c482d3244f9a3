//! A server for HTTP/1.1 and HTTP/2, with or without TLS, under any name.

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

use crate::Belljar;

const TLS_HANDSHAKE: u8 = 22;

/// A response. Each piece of its body is sent as soon as the iterator gives it.
pub type Reply = Response<Box<dyn Iterator<Item = Vec<u8>> + Send>>;

/// A response in one piece.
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
pub struct Seen {
    pub method: String,
    pub path: String,
    pub query: String,
    pub http2: bool,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Seen {
    /// A header's value, or nothing.
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }
}

/// A running server. It stops when dropped.
pub struct Mock {
    /// Its port on 127.0.0.1.
    pub port: u16,
    /// The certificate that its own are signed with.
    pub ca: NamedTempFile,
    server: Arc<Server>,
    _runtime: Runtime,
}

struct Server {
    issuer: CertifiedIssuer<'static, KeyPair>,
    handler: Box<dyn Fn(&Seen) -> Reply + Send + Sync>,
    connections: AtomicUsize,
    seen: Mutex<Vec<Seen>>,
}

impl Mock {
    /// Answers every request with `body`.
    pub fn text(body: &'static str) -> Self {
        Self::start(move |_| reply(200, &[], body))
    }

    /// Answers with `handler`, which may block.
    pub fn start(handler: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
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
        let serving = Arc::clone(&server);
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                serving.connections.fetch_add(1, SeqCst);
                tokio::spawn(Arc::clone(&serving).connection(stream));
            }
        });
        Self {
            port,
            ca,
            server,
            _runtime: runtime,
        }
    }

    /// Has `belljar run` trust this mock, and lead every port of `names` to it. It allows nothing.
    pub fn behind(&self, names: &[&str], run: Belljar) -> Belljar {
        let flags = names
            .iter()
            .map(|name| format!("--add-host={name}:127.0.0.1:{}", self.port));
        run.args(flags).env("SSL_CERT_FILE", self.ca.path())
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.server.connections.load(SeqCst)
    }

    /// The requests so far.
    pub fn seen(&self) -> Vec<Seen> {
        self.server.seen.lock().unwrap().clone()
    }

    /// The first request for `path`.
    #[track_caller]
    pub fn request(&self, path: &str) -> Seen {
        let found = self.seen().into_iter().find(|seen| seen.path == path);
        found.unwrap_or_else(|| panic!("no request for {path}"))
    }
}

impl Server {
    async fn connection(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        let mut first = [0];
        stream.peek(&mut first).await.ok()?;
        if first != [TLS_HANDSHAKE] {
            return self.http(stream).await;
        }
        let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream)
            .await
            .ok()?;
        let config = self.tls_config(start.client_hello().server_name()?);
        self.http(start.into_stream(Arc::new(config)).await.ok()?)
            .await
    }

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

    async fn http(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    ) -> Option<()> {
        let service = service_fn(move |request| Arc::clone(&self).respond(request));
        auto::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), service)
            .await
            .ok()
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> hyper::Result<Response<Pieces>> {
        let (head, body) = request.into_parts();
        let seen = Seen {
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
        Ok(reply.map(|mut pieces| {
            let (sender, receiver) = mpsc::channel(1);
            std::thread::spawn(move || pieces.try_for_each(|piece| sender.blocking_send(piece)));
            Pieces(receiver)
        }))
    }
}

struct Pieces(mpsc::Receiver<Vec<u8>>);

impl hyper::body::Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0
            .poll_recv(cx)
            .map(|piece| piece.map(|piece| Ok(Frame::data(piece.into()))))
    }
}

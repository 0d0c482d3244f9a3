//! Mock servers on the loopback.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use http_body_util::channel::{Channel, Sender};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::LazyConfigAcceptor;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// The certificate authority that signs every mock's certificate.
pub static MOCK_CA: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "the mocks' CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
});

#[expect(deprecated, reason = "the proxy's own provider")]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed_unsync()
}

/// Returns a body that the test sends chunk by chunk.
pub fn channel() -> (Sender<Bytes>, Body) {
    let (sender, body) = Channel::new(1);
    (sender, body.boxed_unsync())
}

/// The head of a request, as a mock received it.
#[derive(Clone, Debug)]
pub struct SeenRequest {
    pub uri: Uri,
    pub version: Version,
    pub headers: HeaderMap,
}

pub struct Mock {
    pub port: u16,
    connections: Arc<AtomicUsize>,
    seen: Arc<Mutex<Vec<SeenRequest>>>,
}

impl Mock {
    /// Starts a server that answers every request with `ok`.
    pub fn ok() -> Self {
        Self::http(|_| async { Response::new(full("ok")) })
    }

    /// Starts a server that speaks HTTP/1.1 and HTTP/2, with or without TLS, under any name.
    pub fn http<F>(handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        Self::offering(&["h2", "http/1.1"], handler)
    }

    /// Like `http`, but offers only `protocols` by ALPN.
    pub fn offering<F>(
        protocols: &'static [&str],
        handler: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let seen = Arc::<Mutex<Vec<SeenRequest>>>::default();
        let log = Arc::clone(&seen);
        let service = service_fn(move |request: Request<Incoming>| {
            log.lock().unwrap().push(SeenRequest {
                uri: request.uri().clone(),
                version: request.version(),
                headers: request.headers().clone(),
            });
            let response = handler(request);
            async { Ok::<_, Infallible>(response.await) }
        });
        let mock = Self::raw(move |stream| {
            let service = service.clone();
            async move {
                let Some(stream) = maybe_tls(stream, protocols).await else {
                    return;
                };
                let server = auto::Builder::new(TokioExecutor::new());
                // Tests cut connections short on purpose.
                let _ = server
                    .serve_connection_with_upgrades(TokioIo::new(stream), service)
                    .await;
            }
        });
        Self { seen, ..mock }
    }

    /// Starts a server that passes each TCP connection to `handler`.
    pub fn raw<F>(handler: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (socket, port) = closed_port();
        let listener = socket.listen(1024).unwrap();
        let connections = Arc::<AtomicUsize>::default();
        let count = Arc::clone(&connections);
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, SeqCst);
                stream.set_nodelay(true).unwrap();
                tokio::spawn(handler(stream));
            }
        });
        Self {
            port,
            connections,
            seen: Arc::default(),
        }
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub fn seen(&self) -> Vec<SeenRequest> {
        self.seen.lock().unwrap().clone()
    }
}

/// Returns a bound socket that does not listen. Its port refuses connections until the socket is
/// dropped.
pub fn closed_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

/// Accepts TLS if the client starts with it, with a certificate for whichever name it asks for.
pub async fn maybe_tls(stream: TcpStream, protocols: &[&str]) -> Option<Box<dyn Stream>> {
    let mut first = [0];
    stream.peek(&mut first).await.ok()?;
    if first != [22] {
        return Some(Box::new(stream));
    }
    let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream)
        .await
        .ok()?;
    let name = start.client_hello().server_name()?.to_owned();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([name])
        .unwrap()
        .signed_by(&key, &MOCK_CA)
        .unwrap();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let mut config = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())
        .unwrap();
    config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
    Some(Box::new(start.into_stream(Arc::new(config)).await.ok()?))
}

//! A proxy in a temporary directory, with clients that act as the guest.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use belljar_policy::{Document, HostName, Layers, Policy};
use belljar_proxy::audit::{self, Record};
use belljar_proxy::{BoxFuture, Config, Error, Proxy, Resolver};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::HOST;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::mock::{Body, MOCK_CA, Stream, full, provider};

/// The names that are mapped to the test's mock server. Every other name goes to the fake resolver.
const MAPPED_NAMES: [&str; 6] = [
    "api.test",
    "git.test",
    "other.test",
    "a.wild.test",
    "oauth2.googleapis.com",
    "www.googleapis.com",
];

/// The protocol that a test client speaks. `Http1` and `Http2` run over TLS.
#[derive(Clone, Copy, Debug)]
pub enum Wire {
    Http1,
    Http2,
    PlainHttp1,
    PlainHttp2,
}

impl Wire {
    pub const TLS: [Self; 2] = [Self::Http1, Self::Http2];
    pub const ALL: [Self; 4] = [Self::Http1, Self::Http2, Self::PlainHttp1, Self::PlainHttp2];
}

/// Resolves only the names that it is given, and records each lookup.
#[derive(Default)]
pub struct FakeResolver {
    pub names: Mutex<HashMap<String, Vec<IpAddr>>>,
    pub lookups: Mutex<Vec<String>>,
}

impl Resolver for FakeResolver {
    fn lookup<'a>(&'a self, name: &'a HostName) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        self.lookups.lock().unwrap().push(name.to_string());
        let found = self.names.lock().unwrap().get(name.as_str()).cloned();
        Box::pin(async { found.ok_or_else(|| io::Error::other("no such name")) })
    }

    fn query<'a>(&'a self, name: &'a HostName, _type: u16) -> BoxFuture<'a, io::Result<Vec<u8>>> {
        self.lookups.lock().unwrap().push(name.to_string());
        Box::pin(async { Ok(b"a reply".into()) })
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(vec![[203, 0, 113, 7].into()])
    }
}

/// A proxy under test, with its resolver and directory.
pub struct Rig {
    pub proxy: Proxy,
    pub resolver: Arc<FakeResolver>,
    pub dir: TempDir,
}

impl Rig {
    /// Starts a proxy with the TOML `policy`, and maps the test names to `port` on the loopback.
    pub async fn new(policy: &str, port: u16) -> Self {
        Self::with(policy, port, |_| {}).await
    }

    /// Like `new`, but `adjust` can change the configuration first.
    pub async fn with(policy: &str, port: u16, adjust: impl FnOnce(&mut Config)) -> Self {
        Self::try_with(policy, port, adjust).await.unwrap()
    }

    /// Like `with`, but returns the error if the proxy does not start.
    pub async fn try_with(
        policy: &str,
        port: u16,
        adjust: impl FnOnce(&mut Config),
    ) -> Result<Self, Error> {
        let dir = tempfile::tempdir().unwrap();
        let roots = dir.path().join("roots.pem");
        std::fs::write(&roots, MOCK_CA.pem()).unwrap();
        let resolver = Arc::<FakeResolver>::default();
        let mut config = Config::new("otter", parse_policy(policy), dir.path().join("audit"));
        config.env = HashMap::from([
            ("SSL_CERT_FILE".into(), roots.display().to_string()),
            ("HOME".into(), dir.path().display().to_string()),
            ("PATH".into(), std::env::var("PATH").unwrap()),
        ]);
        config.add_hosts = MAPPED_NAMES
            .map(|name| format!("{name}:127.0.0.1:{port}").parse().unwrap())
            .into();
        config.resolver = resolver.clone();
        adjust(&mut config);
        Ok(Self {
            proxy: Proxy::new(config).await?,
            resolver,
            dir,
        })
    }

    /// Makes `name` resolve to the space-separated `addresses`.
    pub fn resolve(&self, name: &str, addresses: &str) {
        let addresses = addresses.split(' ').map(|ip| ip.parse().unwrap()).collect();
        self.resolver
            .names
            .lock()
            .unwrap()
            .insert(name.into(), addresses);
    }

    /// Returns a variable that the guest gets.
    pub fn env(&self, name: &str) -> String {
        self.proxy
            .guest_env()
            .into_iter()
            .find(|(key, _)| key == name)
            .unwrap()
            .1
    }

    /// Returns a file that the guest gets.
    pub fn file(&self, path: &str) -> String {
        let file = self
            .proxy
            .guest_files()
            .into_iter()
            .find(|file| file.path == path);
        String::from_utf8(file.unwrap().contents).unwrap()
    }

    /// Reads the audit log.
    pub fn records(&self) -> Vec<Record> {
        audit::read(&self.dir.path().join("audit"))
            .unwrap()
            .map(Result::unwrap)
            .collect()
    }

    /// Opens a connection as the guest agent would.
    pub fn dial(&self, host: &str, port: u16) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        let proxy = self.proxy.clone();
        let host = host.to_owned();
        tokio::spawn(async move { proxy.serve(&host, port, theirs).await });
        ours
    }

    /// Sends bytes, half-closes, and returns all that comes back.
    pub async fn raw(&self, host: &str, port: u16, sent: &str) -> String {
        let mut stream = self.dial(host, port);
        // The proxy may close before it has read it all.
        let _ = stream.write_all(sent.as_bytes()).await;
        let _ = stream.shutdown().await;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    /// Opens an HTTP connection to `host`, on the usual port for `wire`.
    pub async fn connect(&self, wire: Wire, host: &str) -> Guest {
        let port = if matches!(wire, Wire::Http1 | Wire::Http2) {
            443
        } else {
            80
        };
        self.connect_as(wire, host, port, host).await
    }

    /// Dials `host`, but uses `name` in the TLS hello and in requests.
    pub async fn connect_as(&self, wire: Wire, host: &str, port: u16, name: &str) -> Guest {
        let stream = self.dial(host, port);
        let ca = self.proxy.ca_pem();
        let (scheme, stream): (_, Box<dyn Stream>) = match wire {
            Wire::Http1 => (
                "https",
                Box::new(tls(stream, ca, name, "http/1.1").await.unwrap()),
            ),
            Wire::Http2 => (
                "https",
                Box::new(tls(stream, ca, name, "h2").await.unwrap()),
            ),
            Wire::PlainHttp1 | Wire::PlainHttp2 => ("http", Box::new(stream)),
        };
        Guest::over(
            stream,
            scheme,
            name,
            matches!(wire, Wire::Http2 | Wire::PlainHttp2),
        )
        .await
    }

    /// Sends one `GET` on a new connection.
    pub async fn get(&self, wire: Wire, host: &str, path: &str) -> Reply {
        self.connect(wire, host)
            .await
            .fetch(request("GET", path, &[]))
            .await
    }

    /// Sends one request over TLS, on a new connection.
    pub async fn fetch(&self, host: &str, request: Request<Body>) -> Reply {
        self.connect(Wire::Http1, host).await.fetch(request).await
    }
}

pub fn parse_policy(text: &str) -> Policy {
    let files = vec![Document::parse("policy.toml", text).unwrap()];
    Policy::resolve(&Layers {
        files,
        ..Layers::default()
    })
    .unwrap()
    .0
}

/// Does a TLS handshake with `name`, trusting only `ca`. `protocol` is a space-separated ALPN list.
pub async fn tls<S: Stream>(
    stream: S,
    ca: &str,
    name: &str,
    protocol: &str,
) -> io::Result<TlsStream<S>> {
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(ca.as_bytes()).unwrap())
        .unwrap();
    let mut config = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = protocol.split(' ').map(Into::into).collect();
    TlsConnector::from(Arc::new(config))
        .connect(name.to_owned().try_into().unwrap(), stream)
        .await
}

/// Returns a request with an empty body.
pub fn request(method: &str, path: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let builder = Request::builder().method(method).uri(path);
    let builder = headers.iter().fold(builder, |builder, &(name, value)| {
        builder.header(name, value)
    });
    builder.body(full("")).unwrap()
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

/// One HTTP connection from the guest.
pub struct Guest {
    sender: Sender,
    scheme: &'static str,
    /// What each request gives as its `Host` or `:authority`.
    pub authority: String,
}

impl Guest {
    /// Starts HTTP on `stream`.
    pub async fn over(
        stream: Box<dyn Stream>,
        scheme: &'static str,
        name: &str,
        http2: bool,
    ) -> Self {
        let io = TokioIo::new(stream);
        let sender = if http2 {
            let (sender, connection) = http2::Builder::new(TokioExecutor::new())
                .initial_stream_window_size(128 << 10)
                .handshake(io)
                .await
                .unwrap();
            tokio::spawn(connection);
            Sender::Http2(sender)
        } else {
            let (sender, connection) = http1::handshake(io).await.unwrap();
            tokio::spawn(connection.with_upgrades());
            Sender::Http1(sender)
        };
        Self {
            sender,
            scheme,
            authority: name.to_owned(),
        }
    }

    /// Sends a request, and returns once the response's head has arrived.
    pub async fn send(&mut self, mut request: Request<Body>) -> Response<Incoming> {
        match &mut self.sender {
            Sender::Http1(sender) => {
                request
                    .headers_mut()
                    .append(HOST, self.authority.parse().unwrap());
                sender.ready().await.unwrap();
                sender.send_request(request).await.unwrap()
            }
            Sender::Http2(sender) => {
                let uri = format!("{}://{}{}", self.scheme, self.authority, request.uri());
                *request.uri_mut() = uri.parse().unwrap();
                sender.send_request(request).await.unwrap()
            }
        }
    }

    /// Sends a request, and reads the whole response.
    pub async fn fetch(&mut self, request: Request<Body>) -> Reply {
        let (head, body) = self.send(request).await.into_parts();
        let body = body.collect().await.unwrap();
        let trailers = body.trailers().cloned().unwrap_or_default();
        let bytes = body.to_bytes().to_vec();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            trailers,
            bytes,
        }
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub trailers: HeaderMap,
    pub bytes: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    /// Asserts that the reply has `status`, and that its body contains `part`.
    #[track_caller]
    pub fn expect(&self, status: u16, part: &str) {
        let text = self.text();
        assert!(
            self.status == status && text.contains(part),
            "wanted {status} {part:?}, got {} {text:?}",
            self.status
        );
    }
}

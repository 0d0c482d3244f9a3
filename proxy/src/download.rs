//! Downloads a URL for a Dockerfile's `ADD`. The host is then a client of the proxy, as a guest
//! would be, so every rule and check applies to each request.

use std::io;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, HOST, LOCATION, USER_AGENT};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use url::{Position, Url};

use crate::Proxy;
use crate::stream::BoxStream;

const MAX_REDIRECTS: usize = 10;
const PIPE_BYTES: usize = 256 << 10;

/// Writes the content of `url` to `output`. Follows redirects, and fails on any other status but
/// success, or if the content is over `max_bytes`. An error never quotes a URL.
pub async fn download(
    proxy: &Proxy,
    mut url: Url,
    output: &mut (impl AsyncWrite + Unpin),
    max_bytes: u64,
) -> io::Result<()> {
    // Dropping this closes the connections.
    let mut tasks = JoinSet::new();
    for _ in 0..=MAX_REDIRECTS {
        let response = get(proxy, &url, &mut tasks).await?;
        let status = response.status();
        if status.is_success() {
            return copy_body(response.into_body(), output, max_bytes).await;
        }
        let location = response.headers().get(LOCATION);
        let next = location.and_then(|location| url.join(location.to_str().ok()?).ok());
        url = next
            .filter(|_| status.is_redirection())
            .ok_or_else(|| io::Error::other(format!("the server answered {status}")))?;
    }
    Err(io::Error::other("there are too many redirects"))
}

/// Sends one request through the proxy, on a connection that `tasks` serve.
async fn get(proxy: &Proxy, url: &Url, tasks: &mut JoinSet<()>) -> io::Result<Response<Incoming>> {
    let ("http" | "https", Some(host), Some(port)) =
        (url.scheme(), url.host_str(), url.port_or_known_default())
    else {
        return Err(io::Error::other("only HTTP and HTTPS are supported"));
    };
    let host = host.trim_matches(['[', ']']).to_owned();
    let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
    let (client, server) = tokio::io::duplex(PIPE_BYTES);
    let serving = proxy.clone();
    tasks.spawn(async move { serving.serve(&host, port, server).await });

    let stream: BoxStream = if url.scheme() == "https" {
        Box::new(connector(proxy)?.connect(name, client).await?)
    } else {
        Box::new(client)
    };
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await;
    let (mut sender, connection) = handshake.map_err(io::Error::other)?;
    // A failure of the connection also fails the request or its body.
    tasks.spawn(async move { drop(connection.await) });

    let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(USER_AGENT, concat!("belljar/", env!("CARGO_PKG_VERSION")));
    if !url.username().is_empty() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login = Vec::from_iter(percent_encoding::percent_decode_str(&login));
        let login = format!("Basic {}", BASE64_STANDARD.encode(login));
        request = request.header(AUTHORIZATION, login);
    }
    let request = request.body(Empty::<Bytes>::new());
    let response = sender.send_request(request.map_err(io::Error::other)?);
    response.await.map_err(io::Error::other)
}

/// Returns a client that trusts the proxy. It trusts the host's own authorities too, since the proxy
/// passes some connections on without reading them.
fn connector(proxy: &Proxy) -> io::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::from_pem_slice(proxy.ca_pem().as_bytes()));
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = ClientConfig::builder_with_provider(crate::tls_provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

async fn copy_body(
    mut body: Incoming,
    output: &mut (impl AsyncWrite + Unpin),
    max_bytes: u64,
) -> io::Result<()> {
    let mut total = 0;
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(io::Error::other)?;
        let data = frame.into_data().unwrap_or_default();
        total += data.len() as u64;
        if total > max_bytes {
            return Err(io::Error::other("it is larger than a step's disk"));
        }
        output.write_all(&data).await?;
    }
    output.flush().await
}

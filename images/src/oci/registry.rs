//! Pulls an image from a registry, as the OCI distribution specification describes.
//!
//! A pull is a series of `GET` requests under `/v2/REPOSITORY/`:
//!
//! 1. `manifests/TAG` or `manifests/DIGEST` returns a manifest, or an index. For an index, another
//!    request fetches the manifest for the host's platform.
//! 2. `blobs/DIGEST` returns the configuration. If its digest is the id of a stored image, the pull
//!    ends here.
//! 3. `blobs/DIGEST` returns each layer that no stored image has, often by a redirect to a CDN.
//!
//! Any request may get a 401, and is then sent again with the authorization from [`auth`].
//! Everything that is fetched by digest is verified against that digest. A redirect's URL may hold
//! a signature, so URLs are never logged.
//!
//! A manifest lists an image's configuration and layers, and an index lists one manifest for each
//! platform.

use std::io::{self, Read};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use oci_spec::distribution::Reference;
use serde::Deserialize;
use tracing::{debug, info, warn};
use ureq::http::{Response, StatusCode, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::auth;
use super::manifest::{self, BlobSource};
use super::pending::{Configuration, PendingImage};
use crate::digest::Digest;
use crate::error::{printable, redact_urls};
use crate::index::FinishedImage;
use crate::progress::ProgressStep;
use crate::{Error, Result};

/// The `Accept` header for manifests: indexes and manifests, in the OCI and Docker formats.
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The timeout for each read and write. A whole download has no timeout.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// How much of an error response is searched for a message.
const MAX_ERROR_BODY_BYTES: u64 = 4096;

/// Downloads an image and builds its root filesystem in `pending`. The caller stores the result. If
/// `user` is given, it replaces the user in the image's configuration, which changes the image's
/// id.
pub(crate) fn pull(
    reference: &Reference,
    pending: PendingImage,
    user: Option<&str>,
) -> Result<FinishedImage> {
    debug!(%reference, "pulling an image");
    let started = Instant::now();
    let registry = Registry::new(reference);
    let label = format!("Contacting {}", reference.registry());
    let step = ProgressStep::begin(pending.progress, &label, None);
    let (mut config, layers) = manifest::resolve(&registry, registry.fetch_first_manifest()?)?;
    drop(step);
    info!(%reference, layers = layers.len(), elapsed = ?started.elapsed(), "fetched the manifest");

    if let Some(user) = user {
        config = replace_user(&config, user)?;
    }
    let config = Configuration::parse(config, layers.len())?;
    pending.fetch_and_finish(&registry, config, &layers, &format!("Pulling {reference}"))
}

/// Returns the OCI configuration `config` with its `User` set to `user`. A configuration without a
/// `config` object gets no user.
fn replace_user(config: &[u8], user: &str) -> Result<Vec<u8>> {
    let mut document: serde_json::Value = manifest::parse(config, "the configuration")?;
    if let Some(serde_json::Value::Object(settings)) = document.get_mut("config") {
        settings.insert("User".into(), user.into());
    }
    Ok(document.to_string().into())
}

/// A client for one repository in a registry.
pub(super) struct Registry<'a> {
    pub reference: &'a Reference,
    pub client: Agent,
    /// Whether requests are sent without TLS. That is allowed only for a registry on loopback.
    pub uses_plain_http: bool,
    /// The `Authorization` header value, once the registry has asked for one.
    authorization: Mutex<Option<String>>,
}

impl<'a> Registry<'a> {
    /// Creates the client. For a registry on loopback, sends a request to find out whether it uses
    /// TLS.
    fn new(reference: &'a Reference) -> Self {
        let server = reference.registry();
        let on_loopback = server.parse().is_ok_and(|uri| is_loopback(&uri));
        let client = http_client(on_loopback);
        Self {
            reference,
            uses_plain_http: on_loopback && accepts_plain_http(&client, server),
            client,
            authorization: Mutex::default(),
        }
    }

    /// Downloads the manifest or index that the reference's digest or tag names. The tag defaults
    /// to `latest`. Only a download by digest can be verified.
    fn fetch_first_manifest(&self) -> Result<Vec<u8>> {
        if let Some(digest) = self.reference.digest() {
            let digest = Digest::parse(digest)?;
            return manifest::read_verified(self.open_manifest(&digest)?, &digest, "the manifest");
        }
        let path = format!("manifests/{}", self.reference.tag().unwrap_or("latest"));
        manifest::read_document(self.get(&path, MANIFEST_TYPES)?, "the manifest")
    }

    /// Requests `path` in the repository, and returns the response's body. Fails on an error
    /// status.
    ///
    /// On a 401 from the registry itself, authenticates, saves the authorization for later
    /// requests, and retries once. That also renews a token that expires in a long pull.
    fn get(&self, path: &str, accept: &str) -> Result<Box<dyn Read + '_>> {
        let scheme = if self.uses_plain_http {
            "http"
        } else {
            "https"
        };
        let url = format!(
            "{scheme}://{}/v2/{}/{path}",
            self.reference.resolve_registry(),
            self.reference.repository()
        );

        let mut response = self.send(&url, accept)?;
        if response.status() == StatusCode::UNAUTHORIZED
            && self.is_from_registry(&response)
            && let Some(value) = auth::answer_challenge(self, &response)?
        {
            debug!(
                registry = self.reference.registry(),
                "retrying with authorization"
            );
            *self.lock_authorization() = Some(value);
            response = self.send(&url, accept)?;
        }
        self.success_body(response)
    }

    /// Sends one `GET` request with the current authorization, and follows redirects.
    fn send(&self, url: &str, accept: &str) -> Result<Response<Body>> {
        let mut request = self.client.get(url).header(header::ACCEPT, accept);
        if let Some(value) = self.lock_authorization().as_deref() {
            request = request.header(header::AUTHORIZATION, value);
        }

        let started = Instant::now();
        let response = request
            .call()
            .map_err(|error| self.network_error(error.into_io()))?;
        debug!(
            registry = self.reference.registry(),
            status = %response.status(),
            from_other_server = !self.is_from_registry(&response),
            elapsed = ?started.elapsed(),
            "received a response"
        );
        Ok(response)
    }

    fn lock_authorization(&self) -> MutexGuard<'_, Option<String>> {
        self.authorization
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether `response` came from the registry itself. After a redirect it may come from
    /// another server, which must not get the registry's password.
    fn is_from_registry(&self, response: &Response<Body>) -> bool {
        let authority = ureq::ResponseExt::get_uri(response).authority();
        authority.is_some_and(|authority| authority == self.reference.resolve_registry())
    }

    /// Returns the body of a successful response. For any other status, returns an error that
    /// quotes the registry's message.
    pub fn success_body(&self, response: Response<Body>) -> Result<Box<dyn Read + '_>> {
        let status = response.status();
        let body = response.into_body().into_reader();
        if status.is_success() {
            return Ok(Box::new(BodyReader {
                body,
                registry: self,
            }));
        }

        let detail = match error_message(body) {
            Some(message) => format!(" ({})", printable(&message)),
            None => String::new(),
        };
        let advice = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                format!(
                    "Check the name, or log in: docker login {}",
                    self.reference.registry()
                )
            }
            StatusCode::NOT_FOUND => "Check the name and the tag".into(),
            _ => "Try again later".into(),
        };
        Err(self.error(format!("{status}{detail}. {advice}")))
    }

    /// Returns an [`Error::Registry`] that names this registry.
    pub fn error(&self, problem: String) -> Error {
        Error::Registry {
            registry: self.reference.registry().into(),
            problem,
        }
    }

    /// Returns an [`Error::Network`] that is safe to print and to log. The HTTP client's own
    /// message may quote a redirect's URL.
    pub fn network_error(&self, source: io::Error) -> Error {
        let message = printable(&redact_urls(&source.to_string()));
        Error::Network {
            server: self.reference.registry().into(),
            source: io::Error::new(source.kind(), message),
        }
    }
}

/// Returns an HTTP client that trusts the host's root certificates. Unless the registry is
/// `on_loopback`, the client requires HTTPS and uses the proxy from the environment.
fn http_client(on_loopback: bool) -> Agent {
    let host_roots = rustls_native_certs::load_native_certs();
    for error in &host_roots.errors {
        warn!(%error, "cannot load some of the host's root certificates");
    }
    let roots = host_roots
        .certs
        .iter()
        .map(|root| Certificate::from_der(root).to_owned())
        .collect();
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is what the rest of belljar uses"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots)))
        .unversioned_rustls_crypto_provider(provider);

    let proxy = if on_loopback {
        None
    } else {
        ureq::Proxy::try_from_env()
    };
    // By default, ureq drops the `Authorization` header when it follows a redirect.
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .https_only(!on_loopback)
        .proxy(proxy)
        .http_status_as_error(false)
        .user_agent(concat!("belljar/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(IDLE_TIMEOUT))
        .timeout_per_write(Some(IDLE_TIMEOUT));
    Agent::from(config.build())
}

/// Sends `server` a plain HTTP request, and returns whether it got any answer but a 400. A TLS
/// server answers such a request with a 400, or not at all.
fn accepts_plain_http(client: &Agent, server: &str) -> bool {
    let response = client.get(format!("http://{server}/v2/")).call();
    let accepts = response.is_ok_and(|response| response.status() != StatusCode::BAD_REQUEST);
    debug!(
        registry = server,
        accepts, "probed a loopback registry for plain HTTP"
    );
    accepts
}

/// Returns the first message in an error response, or `None` if the body is not in the standard
/// format.
fn error_message(body: impl Read) -> Option<String> {
    #[derive(Deserialize)]
    struct ErrorResponse {
        errors: Vec<ErrorDetail>,
    }
    #[derive(Deserialize)]
    struct ErrorDetail {
        message: String,
    }

    let body = io::BufReader::new(body.take(MAX_ERROR_BODY_BYTES));
    let response: ErrorResponse = serde_json::from_reader(body).ok()?;
    Some(response.errors.into_iter().next()?.message)
}

impl BlobSource for Registry<'_> {
    fn open_blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.get(&format!("blobs/{digest}"), "*/*")
    }

    fn open_manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.get(&format!("manifests/{digest}"), MANIFEST_TYPES)
    }
}

/// Reads a response's body, and reports failures as [`Error::Network`]. The caller retries those,
/// whereas any other read error would mean that the image is damaged.
struct BodyReader<'a, R> {
    body: R,
    registry: &'a Registry<'a>,
}

impl<R: Read> Read for BodyReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body
            .read(buffer)
            .map_err(|error| io::Error::other(self.registry.network_error(error)))
    }
}

/// Returns whether the host in `uri` is `localhost` or a loopback address.
pub(super) fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback())
}

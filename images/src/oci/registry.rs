//! Pulls from a registry, as the OCI distribution specification describes.

use std::io::{self, Read};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use oci_spec::distribution::Reference;
use serde::Deserialize;
use ureq::http::{Response, StatusCode, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::auth;
use super::manifest::{self, Source};
use super::pending::{Configuration, PendingImage};
use crate::digest::Digest;
use crate::error::printable;
use crate::index::Finished;
use crate::progress::Step;
use crate::{Error, Result};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// Pulls an image. With `user`, the stored image is a variant that runs commands as that user.
pub(crate) fn pull(
    reference: &Reference,
    draft: PendingImage,
    user: Option<&str>,
) -> Result<Finished> {
    let registry = Registry::new(reference);
    let step = Step::begin(
        draft.progress,
        &format!("Asking {}", reference.registry()),
        None,
    );
    let document = match reference.digest().map(Digest::parse).transpose()? {
        Some(digest) => {
            manifest::read_verified(registry.manifest(&digest)?, &digest, "the manifest")?
        }
        None => {
            let path = format!("manifests/{}", reference.tag().unwrap_or("latest"));
            manifest::read_document(registry.get(&path, MANIFEST_TYPES)?, "the manifest")?
        }
    };
    let (mut config, layers) = manifest::resolve(&registry, document)?;
    drop(step);
    if let Some(user) = user {
        let mut document: serde_json::Value = manifest::parse(&config, "the configuration")?;
        if let Some(settings) = document
            .get_mut("config")
            .and_then(|settings| settings.as_object_mut())
        {
            settings.insert("User".into(), user.into());
        }
        config = document.to_string().into();
    }
    let config = Configuration::parse(config, layers.len())?;
    draft.fetch(&registry, config, &layers, &format!("Pulling {reference}"))
}

pub(super) struct Registry<'a> {
    pub reference: &'a Reference,
    pub agent: Agent,
    /// Only a registry on this host may be spoken to without TLS.
    pub is_plain: bool,
    authorization: Mutex<Option<String>>,
}

impl<'a> Registry<'a> {
    fn new(reference: &'a Reference) -> Self {
        let is_local = reference
            .registry()
            .parse()
            .is_ok_and(|uri| is_loopback(&uri));
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots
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
        // Redirects, which lead to a content network, are followed without the authorization.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(!is_local)
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local))
            .http_status_as_error(false)
            .user_agent(concat!("belljar/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .timeout_per_write(Some(SILENCE_TIMEOUT));
        let agent = Agent::from(config.build());
        // A TLS server answers plain HTTP with a 400, or not at all.
        let ping = || {
            agent
                .get(format!("http://{}/v2/", reference.registry()))
                .call()
        };
        let is_plain =
            is_local && ping().is_ok_and(|response| response.status() != StatusCode::BAD_REQUEST);
        Self {
            reference,
            agent,
            is_plain,
            authorization: Mutex::default(),
        }
    }

    /// Logs in when asked to, which happens again if a token expires during a long pull.
    fn get(&self, path: &str, accept: &str) -> Result<Box<dyn Read + '_>> {
        let scheme = if self.is_plain { "http" } else { "https" };
        let url = format!(
            "{scheme}://{}/v2/{}/{path}",
            self.reference.resolve_registry(),
            self.reference.repository()
        );
        let authorization = || {
            self.authorization
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let send = || {
            let mut request = self.agent.get(&url).header(header::ACCEPT, accept);
            if let Some(value) = authorization().as_deref() {
                request = request.header(header::AUTHORIZATION, value);
            }
            request
                .call()
                .map_err(|error| self.unreachable(error.into_io()))
        };
        let mut response = send()?;
        if response.status() == StatusCode::UNAUTHORIZED
            && self.answered_itself(&response)
            && let Some(value) = auth::answer(self, &response)?
        {
            *authorization() = Some(value);
            response = send()?;
        }
        self.body(response)
    }

    /// A server that we were redirected to may not ask for the registry's password.
    fn answered_itself(&self, response: &Response<Body>) -> bool {
        let authority = ureq::ResponseExt::get_uri(response).authority();
        authority.is_some_and(|authority| authority == self.reference.resolve_registry())
    }

    /// The body of a success, or the registry's own words for a failure.
    pub fn body(&self, response: Response<Body>) -> Result<Box<dyn Read + '_>> {
        #[derive(Deserialize)]
        struct Failure {
            errors: Vec<Detail>,
        }
        #[derive(Deserialize)]
        struct Detail {
            message: String,
        }

        let status = response.status();
        let body = response.into_body().into_reader();
        if status.is_success() {
            return Ok(Box::new(Download {
                body,
                registry: self,
            }));
        }
        let failure =
            serde_json::from_reader::<_, Failure>(io::BufReader::new(body.take(4096))).ok();
        let detail = failure.and_then(|failure| failure.errors.into_iter().next());
        let detail = detail
            .map(|detail| format!(" ({})", printable(&detail.message)))
            .unwrap_or_default();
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
        Err(self.problem(format!("{status}{detail}. {advice}")))
    }

    pub fn problem(&self, problem: String) -> Error {
        Error::Registry {
            registry: self.reference.registry().into(),
            problem,
        }
    }

    pub fn unreachable(&self, source: io::Error) -> Error {
        let source = io::Error::new(source.kind(), printable(&source.to_string()));
        Error::Network {
            server: self.reference.registry().into(),
            source,
        }
    }
}

impl Source for Registry<'_> {
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.get(&format!("blobs/{digest}"), "*/*")
    }

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.get(&format!("manifests/{digest}"), MANIFEST_TYPES)
    }
}

/// Marks a failed read as the network's, which is worth another try, and not the image's.
struct Download<'a, R> {
    body: R,
    registry: &'a Registry<'a>,
}

impl<R: Read> Read for Download<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body
            .read(buffer)
            .map_err(|error| io::Error::other(self.registry.unreachable(error)))
    }
}

pub(super) fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback())
}

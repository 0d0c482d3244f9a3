//! The HTTP client for the host's own requests: webhooks, and a CI service's API.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tracing::warn;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use url::{Host, Url};

const TIMEOUT: Duration = Duration::from_secs(60);

/// A URL that is safe to send a secret to: HTTPS, or plain HTTP on the host's loopback.
///
/// The URL itself may be a secret, so it must not be logged.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Endpoint(pub Url);

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let url = Url::parse(&text).map_err(|error| format!("this is not a URL: {error}"))?;
        let endpoint = Self(url);
        match endpoint.0.scheme() {
            "https" => Ok(endpoint),
            "http" if endpoint.is_loopback() => Ok(endpoint),
            _ => Err("the URL must start with https://, unless it is on the loopback".into()),
        }
    }
}

impl Endpoint {
    fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        }
    }

    /// Returns a client that uses the host's root certificates and proxy, and follows no redirect.
    /// A loopback URL bypasses the proxy. The client returns a 4xx or 5xx status as a response, and
    /// not as an error.
    pub fn client(&self) -> ureq::Agent {
        let loaded = rustls_native_certs::load_native_certs();
        for error in &loaded.errors {
            warn!(%error, "cannot load some of the host's root certificates");
        }
        let roots = loaded
            .certs
            .iter()
            .map(|root| Certificate::from_der(root).to_owned());
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is what the rest of belljar uses"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
            .unversioned_rustls_crypto_provider(provider);
        let proxy = if self.is_loopback() {
            None
        } else {
            ureq::Proxy::try_from_env()
        };
        ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("belljar/", env!("CARGO_PKG_VERSION")))
            .timeout_global(Some(TIMEOUT))
            .build()
            .into()
    }
}

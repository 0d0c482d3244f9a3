//! The HTTP proxy that the host itself is configured to use, such as a company's.

use std::collections::HashMap;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tracing::{Instrument, debug};

use crate::BoxError;
use crate::http::error_kind;
use crate::stream::BoxStream;
use crate::target::Target;

/// The host's proxy settings: `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, read as curl
/// reads them.
pub(super) struct HostProxies(Matcher);

impl HostProxies {
    /// Reads the settings from `env`. A variable's lower case name takes precedence.
    pub fn new(env: &HashMap<String, String>) -> Self {
        let variable = |name: &str| {
            let names = [name.to_owned(), name.to_uppercase()];
            let mut values = names.iter().filter_map(|name| env.get(name));
            values
                .find(|value| !value.is_empty())
                .cloned()
                .unwrap_or_default()
        };
        let matcher = Matcher::builder()
            .https(variable("https_proxy"))
            .http(variable("http_proxy"))
            .all(variable("all_proxy"))
            .no(variable("no_proxy"));
        Self(matcher.build())
    }

    /// Returns the proxy to use for `target`, if any.
    pub fn find(&self, scheme: &str, target: &Target) -> Option<Intercept> {
        let uri: Uri = format!("{scheme}://{target}/").parse().ok()?;
        self.0.intercept(&uri)
    }
}

/// Sends `CONNECT` to the host's proxy on `stream`, and returns the tunnel to `target`. A
/// background task drives the HTTP exchange. Fails unless the proxy answers with a 2xx status.
pub(super) async fn tunnel(
    stream: BoxStream,
    proxy: &Intercept,
    target: &Target,
) -> Result<BoxStream, BoxError> {
    let mut request = Request::connect(target.to_string()).header(HOST, target.to_string());
    if let Some(credentials) = proxy.basic_auth() {
        request = request.header(PROXY_AUTHORIZATION, credentials);
    }

    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let drive_connection = async {
        if let Err(error) = connection.with_upgrades().await {
            debug!(
                kind = error_kind(&error),
                "the connection to the host's proxy failed"
            );
        }
    };
    tokio::spawn(drive_connection.in_current_span());
    let response = sender
        .send_request(request.body(Empty::<Bytes>::new())?)
        .await?;
    if !response.status().is_success() {
        debug!(
            status = response.status().as_u16(),
            "the host's proxy refused a tunnel"
        );
        return Err(format!("it answered {}", response.status()).into());
    }
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}

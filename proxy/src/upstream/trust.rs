//! Verifies servers against the host's trust store, which is read on first use.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tracing::{Span, debug, warn};

use crate::refusal::Refusal;
use crate::stream::BoxStream;

/// The TLS buffer for a server that is not reading: one full record.
const TLS_BUFFER_BYTES: usize = 16 << 10;

pub(super) struct TrustStore {
    file: Option<PathBuf>,
    dirs: Vec<PathBuf>,
    config: OnceCell<Arc<ClientConfig>>,
}

impl TrustStore {
    /// Takes the store's location from `SSL_CERT_FILE` and `SSL_CERT_DIR`. Reads no file yet.
    pub fn new(env: &HashMap<String, String>) -> Self {
        let variable = |name| env.get(name).filter(|value| !value.is_empty());
        Self {
            file: variable("SSL_CERT_FILE").map(PathBuf::from),
            dirs: variable("SSL_CERT_DIR")
                .into_iter()
                .flat_map(std::env::split_paths)
                .collect(),
            config: OnceCell::new(),
        }
    }

    /// Does a TLS handshake on `stream`, and verifies that the server is `name`. `protocols` are
    /// offered by ALPN. The first call loads the trust store.
    pub async fn handshake(
        &self,
        name: ServerName<'static>,
        protocols: &[&[u8]],
        stream: BoxStream,
    ) -> Result<TlsStream<BoxStream>, Refusal> {
        let config = self.config.get_or_try_init(|| async {
            let file = self.file.clone();
            let dirs = self.dirs.clone();
            let span = Span::current();
            let loading = tokio::task::spawn_blocking(move || {
                span.in_scope(|| load_client_config(file, &dirs))
            });
            loading
                .await
                .map_err(|error| Refusal::bad_gateway(error.to_string()))?
        });
        TlsConnector::from(Arc::clone(config.await?))
            .with_alpn(protocols.iter().map(|name| name.to_vec()).collect())
            .connect_with(name, stream, |tls| {
                tls.set_buffer_limit(Some(TLS_BUFFER_BYTES))
            })
            .await
            .map_err(|error| handshake_refusal(&error))
    }
}

/// Converts a failed handshake into a refusal, with advice if the certificate is not trusted.
fn handshake_refusal(error: &std::io::Error) -> Refusal {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(fault)) => {
            debug!("the host does not trust a server's certificate");
            Refusal::bad_gateway(format!(
                "the host does not trust the server's certificate: {fault}; \
                 for a private CA, set SSL_CERT_FILE on the host"
            ))
        }
        _ => {
            debug!(
                kind = ?error.kind(),
                "the TLS handshake with a server failed"
            );
            Refusal::bad_gateway(format!("the TLS handshake failed: {error}"))
        }
    }
}

/// Returns a client configuration that trusts `file` and `dirs`, or the system's certificates if
/// neither is set. Unreadable certificates are skipped with a warning. Fails if none is left.
fn load_client_config(
    file: Option<PathBuf>,
    dirs: &[PathBuf],
) -> Result<Arc<ClientConfig>, Refusal> {
    use rustls_native_certs::{load_certs_from_paths, load_native_certs};

    let mut found = Vec::new();
    if let Some(file) = file {
        found.push(load_certs_from_paths(Some(&file), None));
    }
    for dir in dirs {
        found.push(load_certs_from_paths(None, Some(dir)));
    }
    if found.is_empty() {
        found.push(load_native_certs());
    }

    let mut roots = RootCertStore::empty();
    let certificates = found.iter().flat_map(|part| part.certs.iter().cloned());
    let (loaded, unparsable) = roots.add_parsable_certificates(certificates);
    let unreadable: usize = found.iter().map(|part| part.errors.len()).sum();
    if unparsable + unreadable > 0 {
        warn!(
            loaded,
            unparsable, unreadable, "skipped parts of the host's trust store"
        );
    } else {
        debug!(loaded, "loaded the host's trust store");
    }

    if roots.is_empty() {
        let cause = match found.iter().flat_map(|part| &part.errors).next() {
            Some(error) => error.to_string(),
            None => "install ca-certificates, or set SSL_CERT_FILE".to_owned(),
        };
        return Err(Refusal::bad_gateway(format!(
            "the host's trust store has no certificate: {cause}"
        )));
    }

    let config = ClientConfig::builder_with_provider(crate::tls_provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Refusal::bad_gateway(error.to_string()))?;
    Ok(Arc::new(
        config.with_root_certificates(roots).with_no_client_auth(),
    ))
}

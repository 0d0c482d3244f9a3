//! Verifies servers against the host's trust store, which is read on first use.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::refusal::Refusal;
use crate::stream::BoxStream;

/// The most that TLS keeps for a server that is not reading: one full record.
const TLS_BUFFER_BYTES: usize = 16 << 10;

pub(super) struct Trust {
    file: Option<PathBuf>,
    dirs: Vec<PathBuf>,
    config: OnceCell<Arc<ClientConfig>>,
}

impl Trust {
    pub fn new(env: &HashMap<String, String>) -> Self {
        let set = |name| env.get(name).filter(|value| !value.is_empty());
        Self {
            file: set("SSL_CERT_FILE").map(PathBuf::from),
            dirs: set("SSL_CERT_DIR")
                .into_iter()
                .flat_map(std::env::split_paths)
                .collect(),
            config: OnceCell::new(),
        }
    }

    pub async fn handshake(
        &self,
        name: ServerName<'static>,
        protocols: &[&[u8]],
        stream: BoxStream,
    ) -> Result<TlsStream<BoxStream>, Refusal> {
        let config = self.config.get_or_try_init(|| async {
            let (file, dirs) = (self.file.clone(), self.dirs.clone());
            let loading = tokio::task::spawn_blocking(move || load(file, &dirs));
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
            .map_err(
                |error| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(fault)) => {
                        Refusal::bad_gateway(format!(
                            "the host does not trust the server's certificate: {fault}; \
                     for a private CA, set SSL_CERT_FILE on the host"
                        ))
                    }
                    _ => Refusal::bad_gateway(format!("the TLS handshake failed: {error}")),
                },
            )
    }
}

fn load(file: Option<PathBuf>, dirs: &[PathBuf]) -> Result<Arc<ClientConfig>, Refusal> {
    use rustls_native_certs::{load_certs_from_paths, load_native_certs};

    let mut found = Vec::new();
    found.extend(file.map(|file| load_certs_from_paths(Some(&file), None)));
    found.extend(
        dirs.iter()
            .map(|dir| load_certs_from_paths(None, Some(dir))),
    );
    if found.is_empty() {
        found.push(load_native_certs());
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.iter().flat_map(|part| part.certs.iter().cloned()));
    if roots.is_empty() {
        let cause = found.iter().flat_map(|part| &part.errors).next();
        return Err(Refusal::bad_gateway(format!(
            "the host's trust store has no certificate: {}",
            cause.map_or(
                "install ca-certificates, or set SSL_CERT_FILE".to_owned(),
                ToString::to_string
            )
        )));
    }
    let config = ClientConfig::builder_with_provider(crate::tls_provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Refusal::bad_gateway(error.to_string()))?;
    Ok(Arc::new(
        config.with_root_certificates(roots).with_no_client_auth(),
    ))
}

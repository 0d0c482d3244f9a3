//! Downloads a file for an image's build, under a step's policy and without a guest.

use std::fs::File;
use std::io;
use std::time::Duration;

use belljar_logging::printable;
use belljar_policy::{Mode, Span};
use belljar_proxy::Proxy;
use belljar_proxy::audit::{Decision, Kind};
use url::Url;

use crate::egress::proxy_config;
use crate::error::{Details, Diagnostic, Error, Result};
use crate::spec::Spec;

/// Why a download failed. It names only the host, because a URL may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("cannot download from {host}: {reason}")]
struct DownloadError {
    host: String,
    reason: String,
    /// The rule that would allow the download.
    missing_rule: Option<String>,
}

impl Diagnostic for DownloadError {
    fn code(&self) -> &str {
        "build_download_failed"
    }

    fn details(&self) -> Details {
        match &self.missing_rule {
            Some(rule) => Details::default().with("rule", rule),
            None => Details::default(),
        }
    }
}

/// Writes the content of `url` to `file`, through the proxy that `spec` describes. The spec's time
/// limit applies, and the content may be as large as its disk.
pub async fn download(spec: &Spec, url: &Url, file: File) -> Result<()> {
    let audit_log = tempfile::NamedTempFile::new().map_err(Error::io("create an audit log"))?;
    let mut config = proxy_config(spec, "NAME", audit_log.path().into());
    // Without a sandbox, nobody could answer.
    if config.policy.network.mode == Mode::Ask {
        config.policy.network.mode = Mode::Enforce;
    }
    let proxy = Proxy::new(config).await?;
    let mut records = proxy.subscribe();

    let mut file = tokio::fs::File::from_std(file);
    let limit = spec.policy.resources.timeout;
    let copy = belljar_proxy::download(&proxy, url.clone(), &mut file, spec.machine.disk_bytes);
    let copied = tokio::time::timeout(limit.map_or(Duration::MAX, Span::duration), copy).await;
    let timed_out = |_| Err(io::Error::other("it ran past the time limit"));
    let Err(cause) = copied.unwrap_or_else(timed_out) else {
        return Ok(());
    };

    let mut error = DownloadError {
        host: printable(url.host_str().unwrap_or_default()),
        reason: printable(cause.to_string()),
        missing_rule: None,
    };
    // The proxy's own record says more than its client can see.
    let mut records = std::iter::from_fn(|| records.try_recv().ok());
    if let Some(record) = records.find(|it| it.decision == Decision::Deny || it.kind == Kind::Error)
    {
        error.host = record.host.map_or(error.host, printable);
        error.reason = record.reason.map_or(error.reason, printable);
        error.missing_rule = record.no_rule.then(|| match record.port {
            None | Some(80 | 443) => error.host.clone(),
            Some(port) => format!("{}:{port}", error.host),
        });
    }
    Err(Error::other(error))
}

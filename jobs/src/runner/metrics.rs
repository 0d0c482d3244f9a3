//! Metrics for Prometheus.
//!
//! Each stage of a GitLab job is a process of its own, so the counts are kept in a file.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use belljar_sandbox::{Diagnostic, Dirs};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tracing::{Instrument, debug, warn};

use super::admission::{BUSY_MARKER, Claim};
use super::{Error, Result};
use crate::workdir::{RUNNERS, Workdirs};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN_TEXT: &str = "text/plain";
const MAX_CONNECTIONS: usize = 16;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_secs(1);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// The name and the help text of a counter.
#[derive(Clone, Copy)]
pub(super) struct CounterInfo {
    name: &'static str,
    help: &'static str,
}

const fn counter(name: &'static str, help: &'static str) -> CounterInfo {
    CounterInfo { name, help }
}

pub(super) const BOOTS: CounterInfo = counter("boots", "Sandboxes that were started");
pub(super) const BOOT_SECONDS: CounterInfo =
    counter("boot_seconds", "Time spent starting sandboxes");
pub(super) const JOBS_STARTED: CounterInfo = counter("jobs_started", "Jobs that were started");
pub(super) const JOBS_ENDED: CounterInfo = counter("jobs_ended", "Jobs that have ended");
pub(super) const FAILURES: CounterInfo = counter("failures", "Failures of belljar itself");
pub(super) const ADMISSION_WAITS: CounterInfo = counter(
    "admission_waits",
    "Sandboxes that had to wait for CPUs or memory",
);
pub(super) const REFUSALS: CounterInfo =
    counter("refusals", "Connections and requests that were refused");
pub(super) const CACHE_HITS: CounterInfo = counter("cache_hits", "Jobs that got a cache");
pub(super) const CACHE_MISSES: CounterInfo = counter("cache_misses", "Jobs that found no cache");
pub(super) const API_ERRORS: CounterInfo =
    counter("api_errors", "Requests to the CI service that failed");
pub(super) const RATE_LIMITS: CounterInfo =
    counter("rate_limits", "Requests that met a rate limit");

const COUNTERS: [CounterInfo; 11] = [
    BOOTS,
    BOOT_SECONDS,
    JOBS_STARTED,
    JOBS_ENDED,
    FAILURES,
    ADMISSION_WAITS,
    REFUSALS,
    CACHE_HITS,
    CACHE_MISSES,
    API_ERRORS,
    RATE_LIMITS,
];

/// The metrics of this user's runners for one CI service.
#[derive(Clone)]
pub(super) struct Metrics {
    dirs: Dirs,
    service: &'static str,
    path: PathBuf,
    budget: Claim,
}

impl Metrics {
    pub fn open(dirs: &Dirs, service: &'static str, budget: Claim) -> Result<Self> {
        let path = dirs.private_dir(RUNNERS)?.join(format!("{service}.json"));
        Ok(Self {
            dirs: dirs.clone(),
            service,
            path,
            budget,
        })
    }

    pub fn increment(&self, counter: CounterInfo) {
        self.add(counter, 1.0);
    }

    /// Adds `amount` to a counter. A failure is only logged, because it must not fail a job.
    pub fn add(&self, counter: CounterInfo, amount: f64) {
        if let Err(error) = self.try_add(counter.name, amount) {
            warn!(%error, counter = counter.name, "cannot update a counter");
        }
    }

    /// Waits for the lock on the file of counts, and rewrites the file with `amount` added.
    fn try_add(&self, name: &str, amount: f64) -> io::Result<()> {
        let (mut file, mut counts) = self.lock_and_read()?;
        *counts.entry(name.into()).or_default() += amount;
        file.set_len(0)?;
        file.rewind()?;
        file.write_all(&serde_json::to_vec(&counts)?)
    }

    /// Creates the file of counts if needed, and waits for its lock. Returns the locked file and
    /// the counts in it, which are empty if the file is corrupt.
    fn lock_and_read(&self) -> io::Result<(File, BTreeMap<String, f64>)> {
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .create(true)
            .open(&self.path)?;
        file.lock()?;
        // A new file is empty, and a crash can corrupt one. The counts then start at zero, which
        // Prometheus treats as a restart.
        let counts = serde_json::from_str(&io::read_to_string(&file)?);
        Ok((file, counts.unwrap_or_default()))
    }

    /// Returns all counters and gauges in the OpenMetrics text format. Counting the sandboxes locks
    /// the working directories, and removes those that are left over.
    async fn render(&self) -> Result<String> {
        let workdirs = Workdirs::lock(&self.dirs, RUNNERS).await?.in_use;
        let (_, counts) = self
            .lock_and_read()
            .map_err(belljar_sandbox::Error::file("read", &self.path))?;

        let label = [("service".into(), self.service.into())];
        let mut registry = Registry::with_prefix_and_labels("belljar_runner", label.into_iter());
        for CounterInfo { name, help } in COUNTERS {
            let counter = Counter::<f64, AtomicU64>::default();
            counter.inc_by(counts.get(name).copied().unwrap_or_default());
            registry.register(name, help, counter);
        }

        let busy = workdirs
            .iter()
            .filter(|dir| dir.join(BUSY_MARKER).exists())
            .count();
        let claimed = Claim::total(&workdirs);
        let budget = self.budget;
        for (name, help, value) in [
            ("sandboxes", "Sandboxes on this host", workdirs.len() as u64),
            ("busy_sandboxes", "Sandboxes that have a job", busy as u64),
            (
                "claimed_memory_bytes",
                "Memory of all sandboxes",
                claimed.memory,
            ),
            ("claimed_cpus", "CPUs of all sandboxes", claimed.cpus.into()),
            (
                "budget_memory_bytes",
                "Limit on claimed memory",
                budget.memory,
            ),
            ("budget_cpus", "Limit on claimed CPUs", budget.cpus.into()),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .map_err(|_| Error::MetricsEncode)?;
        Ok(text)
    }

    /// Listens at `address`. Returns the bound address, and a future that serves the metrics.
    pub async fn listen(
        &self,
        address: SocketAddr,
    ) -> Result<(SocketAddr, impl Future<Output = Infallible> + use<>)> {
        let failed = |cause| Error::MetricsListen { address, cause };
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let bound = listener.local_addr().map_err(failed)?;
        Ok((bound, Arc::new(self.clone()).serve(listener)))
    }

    /// Accepts connections forever, and serves up to [`MAX_CONNECTIONS`] at once.
    async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut connections = JoinSet::new();
        loop {
            if connections.len() == MAX_CONNECTIONS {
                connections.join_next().await;
            }
            match listener.accept().await {
                Ok((stream, _)) => {
                    connections.spawn(Arc::clone(&self).serve_connection(stream).in_current_span());
                }
                // The process may have run out of file descriptors.
                Err(error) => {
                    warn!(%error, "cannot accept a connection for metrics, retrying");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }

    /// Answers one HTTP request on `stream`.
    async fn serve_connection(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(move |request| {
            Arc::clone(&self).respond(request.uri().path() == "/metrics")
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        match tokio::time::timeout(CONNECTION_TIMEOUT, connection).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => debug!(%error, "a connection for metrics failed"),
            Err(_) => debug!("a connection for metrics timed out"),
        }
    }

    /// Returns the metrics, a 404 for any other path, or a 500 if they cannot be collected.
    async fn respond(
        self: Arc<Self>,
        is_metrics_path: bool,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        if !is_metrics_path {
            return Ok(response(
                StatusCode::NOT_FOUND,
                PLAIN_TEXT,
                "see /metrics\n".into(),
            ));
        }
        match self.render().await {
            Ok(text) => Ok(response(StatusCode::OK, OPEN_METRICS, text)),
            Err(error) => {
                warn!(code = error.code(), "cannot collect the metrics");
                Ok(response(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    PLAIN_TEXT,
                    error.report().message,
                ))
            }
        }
    }
}

fn response(status: StatusCode, content_type: &'static str, body: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

//! Metrics for Prometheus.
//!
//! Each stage of a GitLab job is a process of its own, so the counts are kept in a file.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Seek};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use belljar_sandbox::Dirs;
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
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::admission::Claim;
use super::pool::BUSY;
use super::{Error, Result};
use crate::job::workdir::{RUNNERS, Workdirs};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MOST_SCRAPES: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(30);

/// Something that is counted: its name, and its help.
#[derive(Clone, Copy)]
pub(super) struct Count(&'static str, &'static str);

pub(super) const BOOTS: Count = Count("boots", "Sandboxes that were started");
pub(super) const BOOT_SECONDS: Count = Count("boot_seconds", "Time spent starting sandboxes");
pub(super) const JOBS_STARTED: Count = Count("jobs_started", "Jobs that were started");
pub(super) const JOBS_ENDED: Count = Count("jobs_ended", "Jobs that have ended");
pub(super) const FAILURES: Count = Count("failures", "Failures of the machinery");
pub(super) const WAITS: Count = Count("admission_waits", "Sandboxes that had to wait for room");
pub(super) const REFUSALS: Count = Count("refusals", "Connections and requests that were refused");
pub(super) const CACHE_HITS: Count = Count("cache_hits", "Jobs that got a cache");
pub(super) const CACHE_MISSES: Count = Count("cache_misses", "Jobs that found no cache");
pub(super) const API_ERRORS: Count = Count("api_errors", "Requests to the service that failed");
pub(super) const RATE_LIMITS: Count = Count("rate_limits", "Requests that met a rate limit");

const COUNTS: [Count; 11] = [
    BOOTS,
    BOOT_SECONDS,
    JOBS_STARTED,
    JOBS_ENDED,
    FAILURES,
    WAITS,
    REFUSALS,
    CACHE_HITS,
    CACHE_MISSES,
    API_ERRORS,
    RATE_LIMITS,
];

/// The metrics of this user's runners for one service.
#[derive(Clone)]
pub(super) struct Metrics {
    dirs: Dirs,
    service: &'static str,
    path: PathBuf,
    budget: Claim,
}

impl Metrics {
    pub fn open(dirs: &Dirs, service: &'static str, budget: Claim) -> Result<Self> {
        let path = dirs.private(RUNNERS)?.join(format!("{service}.json"));
        Ok(Self {
            dirs: dirs.clone(),
            service,
            path,
            budget,
        })
    }

    pub fn count(&self, count: Count) {
        self.add(count, 1.0);
    }

    pub fn add(&self, Count(name, _): Count, amount: f64) {
        // No job fails for the sake of a count.
        let _ = self.lock().and_then(|(mut file, mut counts)| {
            *counts.entry(name.into()).or_default() += amount;
            file.set_len(0).and_then(|()| file.rewind())?;
            io::Write::write_all(&mut file, &serde_json::to_vec(&counts)?)
        });
    }

    /// To Prometheus, counts that a crash has spoilt look like a restart.
    fn lock(&self) -> io::Result<(File, BTreeMap<String, f64>)> {
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .create(true)
            .open(&self.path)?;
        file.lock()?;
        let counts = serde_json::from_str(&io::read_to_string(&file)?);
        Ok((file, counts.unwrap_or_default()))
    }

    async fn render(&self) -> Result<String> {
        let used = Workdirs::open(&self.dirs, RUNNERS).await?.used;
        let (_, counts) = self
            .lock()
            .map_err(belljar_sandbox::Error::file("read", &self.path))?;
        let label = [("service".into(), self.service.into())];
        let mut registry = Registry::with_prefix_and_labels("belljar_runner", label.into_iter());
        for Count(name, help) in COUNTS {
            let counter = Counter::<f64, AtomicU64>::default();
            counter.inc_by(counts.get(name).copied().unwrap_or_default());
            registry.register(name, help, counter);
        }
        let busy = used.iter().filter(|dir| dir.join(BUSY).exists()).count();
        let (claimed, budget) = (Claim::of(&used), self.budget);
        for (name, help, value) in [
            ("sandboxes", "Sandboxes on this host", used.len() as u64),
            ("busy_sandboxes", "Those that have a job", busy as u64),
            ("claimed_memory_bytes", "Their memory", claimed.memory),
            ("claimed_cpus", "Their CPUs", claimed.cpus.into()),
            ("budget_memory_bytes", "The most memory", budget.memory),
            ("budget_cpus", "The most CPUs", budget.cpus.into()),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .map_err(|error| Error::Setting(format!("cannot encode the metrics: {error}")))?;
        Ok(text)
    }

    /// Listens at `address`. Returns where that is, and the server.
    pub async fn listen(
        &self,
        address: SocketAddr,
    ) -> Result<(SocketAddr, impl Future<Output = Infallible> + use<>)> {
        let failed = |error| Error::Metrics(address, error);
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let (address, metrics) = (listener.local_addr().map_err(failed)?, self.clone());
        Ok((address, Arc::new(metrics).serve(listener)))
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut scrapes = JoinSet::new();
        loop {
            if scrapes.len() == MOST_SCRAPES {
                scrapes.join_next().await;
            }
            let Ok((stream, _)) = listener.accept().await else {
                // Descriptors may have run out.
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let metrics = Arc::clone(&self);
            let service = service_fn(move |request| {
                Arc::clone(&metrics).respond(request.uri().path() == "/metrics")
            });
            let scrape = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            scrapes.spawn(tokio::time::timeout(SCRAPE_TIMEOUT, scrape));
        }
    }

    async fn respond(self: Arc<Self>, is_known: bool) -> Result<Response<Full<Bytes>>, Infallible> {
        let (status, kind, body) = if is_known {
            match self.render().await {
                Ok(text) => (StatusCode::OK, OPEN_METRICS, text),
                Err(error) => (
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "text/plain",
                    error.with_causes(),
                ),
            }
        } else {
            (StatusCode::NOT_FOUND, "text/plain", "see /metrics\n".into())
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        let kind = HeaderValue::from_static(kind);
        response.headers_mut().insert(CONTENT_TYPE, kind);
        Ok(response)
    }
}

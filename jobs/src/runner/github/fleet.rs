//! What all slots share, and the background work: updating the image, and removing stale runners.
//!
//! A *slot* is a task that runs one GitHub runner after another. A runner is *stale* if GitHub
//! still lists it, but it has no sandbox.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use belljar_sandbox::egress::audit::{Decision, Kind};
use belljar_sandbox::images::{Progress, Store};
use belljar_sandbox::policy::Span;
use belljar_sandbox::{Builder, Diagnostic, Event, Reporter, RunEvent};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, info, warn};

use super::registry::{CleanupScope, Registry};
use crate::blocking::spawn_blocking;
use crate::event::JobEvent;
use crate::host::Host;
use crate::runner::pool::Pool;
use crate::runner::{Config, Error, Result};
use crate::stop::Stop;
use crate::workdir::{self, RUNNERS};

/// GitHub's image of its runner program.
const DEFAULT_IMAGE: &str = "ghcr.io/actions/actions-runner:latest";
/// GitHub's own default time limit for a job.
const DEFAULT_JOB_TIMEOUT: Duration = Duration::from_hours(6);
const PULL_INTERVAL: Duration = Duration::from_hours(24);
/// How often stale runners are removed from GitHub.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// The delay of an extra cleanup after a failure.
const CLEANUP_RETRY_DELAY: Duration = Duration::from_secs(15);
/// How long a runner's removal may wait for GitHub, before it is left to a later cleanup.
pub(super) const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

/// All the GitHub runners of this process.
pub(super) struct Fleet {
    pub pool: Arc<Pool>,
    pub registry: Registry,
    pub stop: Stop,
    pub job_timeout: Duration,
    cleanup_requested: Notify,
}

impl Fleet {
    /// Applies the defaults for GitHub to `config`, and locks the runners' name on this host. Fails
    /// if another process has that lock. Sends no request and starts no sandbox.
    pub fn open(mut config: Config, host: Host, stop: Stop) -> Result<Self> {
        let settings = config.github.take().ok_or(Error::NoGitHubTable)?;
        let document = &mut config.document;
        document
            .image
            .get_or_insert(DEFAULT_IMAGE.to_owned().into());
        if settings.is_github_com {
            document.network.presets.push("actions".to_owned().into());
        }
        let mut pool = Pool::open("github", config, host)?;
        // The limit must count from the start of a job and not from the boot, so a slot enforces
        // it.
        let job_timeout = pool.policy.resources.timeout.take();
        let pool = Arc::new(pool);
        Ok(Self {
            registry: Registry::open(&pool, settings)?,
            pool,
            stop,
            job_timeout: job_timeout.map_or(DEFAULT_JOB_TIMEOUT, Span::duration),
            cleanup_requested: Notify::new(),
        })
    }

    /// Returns the builder for a slot's sandbox.
    pub fn builder(&self, workspace: &Path) -> Builder {
        let reporter = Arc::new(WithoutRefusals(self.pool.host.reporter.clone()));
        self.pool.builder(workspace).reporter(reporter)
    }

    /// Removes stale runners and fetches the image.
    ///
    /// A wrong token or image thus fails once, here, instead of being retried by every slot. A
    /// transient failure of GitHub only schedules another cleanup.
    pub async fn prepare(&self) -> Result<()> {
        let started = Instant::now();
        if let Err(error) = self.clean_up(CleanupScope::AllHosts).await {
            if !error.is_transient() {
                return Err(error);
            }
            self.report_cleanup_failure(&error);
            self.request_cleanup();
        }
        self.pull_image().await;
        let root = workdir::root(&self.pool.dirs, RUNNERS)?;
        self.pool.builder(&root).prefetch().await?;
        info!(elapsed = ?started.elapsed(), "ready to start runners");
        Ok(())
    }

    /// Updates the image, if `pull` is set. After a failure the cached image stays in use.
    ///
    /// GitHub gives no job to a runner program that is a month out of date, and the program in an
    /// ephemeral sandbox never updates itself.
    async fn pull_image(&self) {
        if !self.registry.settings.pull {
            return;
        }
        let Some(image) = self.pool.policy.image.clone() else {
            return;
        };
        let started = Instant::now();
        let pool = Arc::clone(&self.pool);
        let pull = move || Store::open(&pool.dirs.cache)?.pull(&image, &*pool.host.reporter);
        match spawn_blocking(pull).await {
            Ok(Ok(_)) => info!(elapsed = ?started.elapsed(), "pulled the runners' image"),
            Ok(Err(error)) => {
                warn!(code = error.code(), "cannot pull the runners' image");
                self.pool.host.report(&JobEvent::PullFailed(error.report()));
            }
            Err(error) => warn!(%error, "the thread that pulls the image failed"),
        }
    }

    pub async fn pull_periodically(self: Arc<Self>) -> Infallible {
        loop {
            sleep(PULL_INTERVAL).await;
            self.pull_image().await;
        }
    }

    /// Schedules an extra cleanup, because one of this host's runners may be left on GitHub.
    pub fn request_cleanup(&self) {
        debug!(delay = ?CLEANUP_RETRY_DELAY, "scheduled a cleanup of stale runners");
        self.cleanup_requested.notify_one();
    }

    /// Removes stale runners from GitHub, and schedules another cleanup if GitHub kept any.
    async fn clean_up(&self, scope: CleanupScope) -> Result<()> {
        let cleanup = self.registry.remove_stale(scope).await?;
        debug!(
            ?scope,
            cleanup.removed, cleanup.still_busy, "cleaned up stale runners"
        );
        if cleanup.removed > 0 {
            self.pool
                .host
                .report(&JobEvent::StaleRunnersRemoved(cleanup.removed));
        }
        if cleanup.still_busy > 0 {
            self.request_cleanup();
        }
        Ok(())
    }

    /// Removes the stale runners of all hosts at a fixed interval, and those of this host shortly
    /// after each [`request_cleanup`](Self::request_cleanup). A failure is only reported.
    pub async fn clean_up_periodically(self: Arc<Self>) -> Infallible {
        let mut next_full_cleanup = Instant::now() + CLEANUP_INTERVAL;
        loop {
            let requested = async {
                self.cleanup_requested.notified().await;
                sleep(CLEANUP_RETRY_DELAY).await;
            };
            let scope = match timeout_at(next_full_cleanup, requested).await {
                Ok(()) => CleanupScope::ThisHost,
                Err(_) => CleanupScope::AllHosts,
            };
            if let Err(error) = self.clean_up(scope).await {
                self.report_cleanup_failure(&error);
            }
            if scope == CleanupScope::AllHosts {
                next_full_cleanup = Instant::now() + CLEANUP_INTERVAL;
            }
        }
    }

    /// Tries once more, for a limited time, to remove this host's runners.
    pub async fn clean_up_before_exit(&self) {
        match timeout(REMOVAL_TIMEOUT, self.clean_up(CleanupScope::ThisHost)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.report_cleanup_failure(&error),
            Err(_) => warn!("the last cleanup of stale runners timed out"),
        }
    }

    fn report_cleanup_failure(&self, error: &Error) {
        warn!(
            code = error.code(),
            status = error.http_status(),
            "cannot clean up stale runners"
        );
        self.pool
            .host
            .report(&JobEvent::StaleRunnerCleanupFailed(error.report()));
    }
}

/// Passes on every event but refusals, which a slot reports itself under its runner's name.
struct WithoutRefusals(Arc<dyn Reporter>);

impl Progress for WithoutRefusals {
    fn begin(&self, what: &str, total_bytes: Option<u64>) {
        self.0.begin(what, total_bytes);
    }
    fn advance(&self, bytes: u64) {
        self.0.advance(bytes);
    }
    fn end(&self) {
        self.0.end();
    }
}

impl Reporter for WithoutRefusals {
    fn event(&self, event: &Event) {
        let is_refusal = matches!(
            event,
            Event::Run(RunEvent::Network(record))
                if record.decision == Decision::Deny && !matches!(record.kind, Kind::Leak | Kind::Error)
        );
        if !is_refusal {
            self.0.event(event);
        }
    }
}

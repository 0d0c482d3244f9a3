//! Ephemeral runners for GitHub Actions, by its just-in-time configuration API.
//!
//! Each slot keeps one sandbox booted, with GitHub's runner program waiting in it. The host alone
//! holds the token. A guest gets only the configuration of its own runner, which is good for one job.

mod api;
mod hook;
mod login;
mod registry;
mod scope;
mod settings;
mod slot;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use belljar_images::{Progress, Store};
use belljar_policy::Span;
use belljar_sandbox::egress::audit::{Decision, Kind};
use belljar_sandbox::{Builder, Event, Reporter, RunEvent};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use self::registry::Registry;
pub(super) use self::settings::{Keys, Settings};
use super::pool::Pool;
use super::{Config, Error, Result};
use crate::job::workdir::{self, RUNNERS};
use crate::job::{Host, Stop};

/// GitHub's image of its runner program.
const IMAGE: &str = "ghcr.io/actions/actions-runner:latest";
/// GitHub's own default for a job.
const JOB_TIME: Duration = Duration::from_hours(6);
const PULL_PERIOD: Duration = Duration::from_hours(24);
const SWEEP_PERIOD: Duration = Duration::from_secs(5 * 60);
/// How soon a sweep follows a failure.
const SWEEP_DELAY: Duration = Duration::from_secs(15);
/// How long a removal may wait for GitHub, before it is left to a later sweep.
const CLEAN_UP: Duration = Duration::from_secs(60);

struct Fleet {
    pool: Arc<Pool>,
    registry: Registry,
    stop: Stop,
    job_time: Duration,
    sweep_soon: Notify,
}

/// Keeps the runners that `config` describes, until a stop is requested and their jobs have ended.
///
/// It fails only at its start. Later failures are reported, and tried again.
pub async fn run(mut config: Config, host: Host, stop: Stop) -> Result<()> {
    let missing = || Error::Setting("the runner's file has no [github] table. Add one".into());
    let settings = config.github.take().ok_or_else(missing)?;
    let document = &mut config.document;
    document.image.get_or_insert(IMAGE.to_owned().into());
    if settings.is_public {
        document.network.presets.push("actions".to_owned().into());
    }
    let mut pool = Pool::open("github", config, host)?;
    // The limit counts from the start of a job, and not from the boot.
    let job_time = pool.policy.resources.timeout.take();
    let pool = Arc::new(pool);
    let fleet = Arc::new(Fleet {
        registry: Registry::open(&pool, settings)?,
        pool,
        stop,
        job_time: job_time.map_or(JOB_TIME, Span::duration),
        sweep_soon: Notify::new(),
    });

    let mut background = JoinSet::new();
    if let Some(address) = fleet.pool.config.metrics {
        let (address, server) = fleet.pool.metrics.listen(address).await?;
        fleet
            .pool
            .say(&format!("metrics are at http://{address}/metrics"));
        background.spawn(server);
    }
    let Some(prepared) = fleet.stop.unless_requested(fleet.prepare()).await else {
        return Ok(());
    };
    prepared?;
    background.spawn(Arc::clone(&fleet).keep_sweeping());
    background.spawn(Arc::clone(&fleet).keep_pulling());
    let mut slots = JoinSet::new();
    for _ in 0..fleet.registry.settings.slots {
        let fleet = Arc::clone(&fleet);
        slots.spawn(async move { fleet.keep_slot().await });
    }
    slots.join_all().await;
    background.shutdown().await;
    if let Ok(Err(error)) = timeout(CLEAN_UP, fleet.sweep(false)).await {
        fleet.pool.say(&error.with_causes());
    }
    Ok(())
}

impl Fleet {
    fn builder(&self, workspace: &Path) -> Builder {
        let reporter = Arc::new(WithoutRefusals(self.pool.host.reporter.clone()));
        self.pool.builder(workspace).reporter(reporter)
    }

    /// Finds a wrong token or image at once, rather than in every slot for ever.
    async fn prepare(&self) -> Result<()> {
        match self.sweep(true).await {
            Err(error) if !api::is_passing(&error) => return Err(error),
            Err(error) => {
                self.pool.say(&error.with_causes());
                self.sweep_soon.notify_one();
            }
            Ok(()) => {}
        }
        self.pull().await;
        let root = workdir::root(&self.pool.dirs, RUNNERS)?;
        Ok(self.pool.builder(&root).prefetch().await?)
    }

    /// GitHub gives no job to a runner program that is a month out of date, and these never update.
    async fn pull(&self) {
        let (pool, Some(image)) = (Arc::clone(&self.pool), self.pool.policy.image.clone()) else {
            return;
        };
        let pull = move || {
            let pulled = Store::open(&pool.dirs.cache)
                .and_then(|store| store.pull(&image, &*pool.host.reporter));
            if let Err(error) = pulled {
                pool.say(&format!(
                    "the image stays as it is: {}",
                    belljar_sandbox::Error::from(error).with_causes()
                ));
            }
        };
        if self.registry.settings.pull {
            let _ = tokio::task::spawn_blocking(pull).await;
        }
    }

    async fn keep_pulling(self: Arc<Self>) -> Infallible {
        loop {
            sleep(PULL_PERIOD).await;
            self.pull().await;
        }
    }

    async fn sweep(&self, others_too: bool) -> Result<()> {
        let (removed, remaining) = self.registry.sweep(others_too).await?;
        if removed > 0 {
            self.pool.say(&format!(
                "removed {removed} of the runners that were left behind"
            ));
        }
        if remaining > 0 {
            self.sweep_soon.notify_one();
        }
        Ok(())
    }

    async fn keep_sweeping(self: Arc<Self>) -> Infallible {
        let mut due = Instant::now() + SWEEP_PERIOD;
        loop {
            let soon = async {
                self.sweep_soon.notified().await;
                sleep(SWEEP_DELAY).await;
            };
            let is_due = tokio::time::timeout_at(due, soon).await.is_err();
            if let Err(error) = self.sweep(is_due).await {
                self.pool.say(&error.with_causes());
            }
            if is_due {
                due = Instant::now() + SWEEP_PERIOD;
            }
        }
    }
}

/// A slot reports refusals itself, under its runner's name and with advice that suits a runner.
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

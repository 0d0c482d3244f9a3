//! What both kinds of runner do with sandboxes: admit them, start them, and keep their audit logs.
//!
//! To *admit* a sandbox is to claim its CPUs and memory from the *budget*, which all of this user's
//! runner processes share. A *refusal* is a connection or request that the proxy denied.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use belljar_sandbox::policy::paths::Disposition;
use belljar_sandbox::policy::{Policy, Size};
use belljar_sandbox::{Builder, Dirs, Error, StoredSandbox};
use tracing::{debug, info, warn};

use super::admission::{self, BUSY_MARKER, Claim};
use super::cache::Caches;
use super::metrics::{self, Metrics};
use super::{Config, Result};
use crate::audit::{self, AuditCopy};
use crate::event::{Blocked, JobEvent, Shortage};
use crate::host::{Host, rule_for_all_files};
use crate::workdir::{self, RUNNERS, Workdir, Workdirs};

const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MEMORY: Size = Size::from_bytes(2 << 30);
const ADMISSION_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The subdirectory of the state directory that keeps the jobs' audit logs.
pub(crate) const AUDIT_LOGS: &str = "audit";
const AUDIT_LOG_RETENTION: Duration = Duration::from_hours(30 * 24);
/// How many different refusals a job's log shows.
const MAX_REFUSALS_SHOWN: usize = 20;

/// The settings and the state that all sandboxes of one runner process share.
pub(super) struct Pool {
    pub dirs: Dirs,
    pub host: Host,
    pub config: Config,
    /// The final policy of every sandbox.
    pub policy: Policy,
    pub metrics: Metrics,
    pub caches: Caches,
    /// What one sandbox needs.
    claim: Claim,
    /// What the sandboxes of all runner processes may claim together.
    budget: Claim,
}

/// The answer to a request for the resources of one more sandbox.
pub(super) enum Admission {
    /// The resources are claimed until this working directory is removed.
    Granted(Workdir),
    Denied(Shortage),
}

impl Pool {
    /// Resolves the policy, makes the workspace read-only in it, and fills in a sandbox's default
    /// size. Creates the state directories. Fails if even one sandbox exceeds the host's budget.
    ///
    /// `service` is the name of the CI service, which labels the metrics.
    pub fn open(service: &'static str, config: Config, host: Host) -> Result<Self> {
        let dirs = host.dirs()?;
        let root = workdir::root(&dirs, RUNNERS)?;
        let mut policy = host.resolve_policy(&dirs, &root, config.document.clone())?;
        // An untrusted job writes only to the guest's disk, whose size is limited.
        policy.files = vec![rule_for_all_files(Disposition::Readonly)];

        let budget = Claim::budget(config.admission)?;
        let default_cpus = DEFAULT_CPUS.min(admission::host_cpus()).min(budget.cpus);
        let resources = &mut policy.resources;
        let claim = Claim {
            memory: resources.memory.get_or_insert(DEFAULT_MEMORY).bytes(),
            cpus: *resources.cpus.get_or_insert(default_cpus.max(1)),
        };
        debug!(service, ?claim, ?budget, "chose the size of each sandbox");
        claim.check_within(budget)?;
        Ok(Self {
            metrics: Metrics::open(&dirs, service, budget)?,
            caches: Caches::open(&dirs, &config.cache)?,
            dirs,
            host,
            config,
            policy,
            claim,
            budget,
        })
    }

    /// Waits until one more sandbox fits on the host, and returns a working directory for it.
    ///
    /// `find_spare` is called before each try. If it returns the working directory of a sandbox
    /// that was admitted earlier, that directory is returned instead of a new one.
    pub async fn admit<F: Future<Output = Result<Option<Workdir>>>>(
        &self,
        name: Option<&str>,
        find_spare: impl Fn() -> F,
    ) -> Result<Workdir> {
        let started = Instant::now();
        let mut has_reported = false;
        loop {
            if let Some(workdir) = find_spare().await? {
                info!(elapsed = ?started.elapsed(), "took a spare sandbox");
                return Ok(workdir);
            }
            let shortage = match self.try_admit(name).await? {
                Admission::Granted(workdir) => {
                    info!(elapsed = ?started.elapsed(), "admitted a sandbox");
                    return Ok(workdir);
                }
                Admission::Denied(shortage) => shortage,
            };
            if !has_reported {
                has_reported = true;
                debug!(?shortage, delay = ?ADMISSION_RETRY_DELAY, "retrying until a sandbox fits");
                self.host.report(&JobEvent::WaitingForCapacity(shortage));
                self.metrics.increment(metrics::ADMISSION_WAITS);
            }
            tokio::time::sleep(ADMISSION_RETRY_DELAY).await;
        }
    }

    /// Claims the resources for one more sandbox and creates its working directory, if they are
    /// available now. First waits for the lock on the working directories, and removes leftover
    /// ones.
    pub async fn try_admit(&self, name: Option<&str>) -> Result<Admission> {
        let workdirs = Workdirs::lock(&self.dirs, RUNNERS).await?;
        let claimed = Claim::total(&workdirs.in_use);
        let free_memory = admission::free_memory()?;
        if let Some(shortage) = self.claim.shortage(claimed, self.budget, free_memory) {
            return Ok(Admission::Denied(shortage));
        }
        let workdir = workdirs.create(name)?;
        self.claim.write(workdir.path())?;
        Ok(Admission::Granted(workdir))
    }

    /// Returns a builder with the runner's policy, user and variables.
    pub fn builder(&self, workspace: &Path) -> Builder {
        let mut builder = self.host.builder(workspace, self.policy.clone());
        if let Some(user) = &self.config.user {
            builder = builder.user(user);
        }
        for (name, value) in &self.config.env {
            builder = builder.env(name, value);
        }
        builder
    }

    /// Removes expired audit logs, awaits the `start` of a sandbox, and adds it to the metrics.
    pub async fn boot<T>(
        &self,
        start: impl Future<Output = belljar_sandbox::Result<T>>,
    ) -> Result<T> {
        self.remove_expired_audit_logs()?;
        let started = Instant::now();
        let sandbox = start.await?;
        let elapsed = started.elapsed();
        info!(?elapsed, "started a runner's sandbox");
        self.metrics.increment(metrics::BOOTS);
        self.metrics
            .add(metrics::BOOT_SECONDS, elapsed.as_secs_f64());
        Ok(sandbox)
    }

    /// Marks the sandbox in `workdir` as busy, and counts its job.
    pub fn record_job_start(&self, workdir: &Workdir) {
        // Only the metrics depend on the marker.
        if let Err(error) = File::create(workdir.path().join(BUSY_MARKER)) {
            warn!(%error, "cannot mark the sandbox as busy");
        }
        self.metrics.increment(metrics::JOBS_STARTED);
    }

    /// Returns a reader of the sandbox's refusals. Each read also copies the new audit records to
    /// `NAME.jsonl` in [`AUDIT_LOGS`], where they outlive the sandbox.
    pub fn refusals(&self, sandbox: &StoredSandbox, name: &str) -> Result<Refusals> {
        let path = self
            .dirs
            .private_dir(AUDIT_LOGS)?
            .join(format!("{name}.jsonl"));
        Ok(Refusals {
            audit: AuditCopy::new(sandbox, &path),
            metrics: self.metrics.clone(),
            seen: BTreeSet::new(),
        })
    }

    fn remove_expired_audit_logs(&self) -> Result<()> {
        let dir = self.dirs.private_dir(AUDIT_LOGS)?;
        let logs = fs::read_dir(&dir).map_err(Error::file("list", &dir))?;
        // Another runner process may remove the same logs, so any step can fail harmlessly.
        for log in logs.flatten() {
            let Ok(modified) = log.metadata().and_then(|metadata| metadata.modified()) else {
                continue;
            };
            let is_expired = modified
                .elapsed()
                .is_ok_and(|age| age > AUDIT_LOG_RETENTION);
            if is_expired && let Err(error) = fs::remove_file(log.path()) {
                debug!(%error, path = ?log.path(), "cannot remove an expired audit log");
            }
        }
        Ok(())
    }
}

/// Finds the refusals in a sandbox's audit log, for the CI job's log.
pub(super) struct Refusals {
    audit: AuditCopy,
    metrics: Metrics,
    seen: BTreeSet<Blocked>,
}

impl Refusals {
    /// Copies the new audit records, and returns the refusals that have not been returned before.
    ///
    /// Over its life this reader returns at most [`MAX_REFUSALS_SHOWN`], but the metrics count all.
    pub fn read_new(&mut self) -> Result<Vec<Blocked>> {
        let mut new = Vec::new();
        let mut count = 0_u32;
        self.audit.update(|record| {
            let Some(blocked) = audit::as_blocked(record) else {
                return;
            };
            count += 1;
            if self.seen.len() < MAX_REFUSALS_SHOWN && self.seen.insert(blocked.clone()) {
                new.push(blocked);
            }
        })?;
        if count > 0 {
            self.metrics.add(metrics::REFUSALS, count.into());
        }
        Ok(new)
    }

    /// Returns every refusal that [`read_new`](Self::read_new) has returned.
    pub fn all(&self) -> impl Iterator<Item = &Blocked> {
        self.seen.iter()
    }
}

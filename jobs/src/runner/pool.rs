//! What every runner does with its sandboxes: admits them, starts them, and keeps their audit logs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use belljar_policy::paths::Disposition;
use belljar_policy::{Policy, Size};
use belljar_sandbox::{Builder, Dirs, Error, StoredSandbox};

use super::admission::{self, Claim};
use super::cache::Caches;
use super::metrics::{self, Metrics};
use super::{Config, Result};
use crate::job::trail::{self, Trail};
use crate::job::workdir::{self, RUNNERS, Workdir, Workdirs};
use crate::job::{Host, everything};

/// The file that marks a working directory whose sandbox has a job.
pub(super) const BUSY: &str = "busy";
const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MEMORY: Size = Size::from_bytes(2 << 30);
const ADMISSION_PAUSE: Duration = Duration::from_secs(1);
const AUDIT_LOGS: &str = "audit";
const AUDIT_LIFETIME: Duration = Duration::from_hours(30 * 24);
/// How many different refusals a job's log shows.
const MOST_REFUSALS: usize = 20;

pub(super) struct Pool {
    pub dirs: Dirs,
    pub host: Host,
    pub config: Config,
    pub policy: Policy,
    pub metrics: Metrics,
    pub caches: Caches,
    claim: Claim,
    budget: Claim,
}

impl Pool {
    pub fn open(service: &'static str, config: Config, host: Host) -> Result<Self> {
        let dirs = host.dirs()?;
        let root = workdir::root(&dirs, RUNNERS)?;
        let mut policy = host.policy(&dirs, &root, config.document.clone())?;
        // A stranger's job writes to its own disk, which has a size, and never to the host's.
        policy.files = vec![everything(Disposition::Readonly)];
        let (budget, resources) = (Claim::budget(config.admission)?, &mut policy.resources);
        let cpus = DEFAULT_CPUS.min(admission::host_cpus()).min(budget.cpus);
        let claim = Claim {
            memory: resources.memory.get_or_insert(DEFAULT_MEMORY).bytes(),
            cpus: *resources.cpus.get_or_insert(cpus.max(1)),
        };
        claim.check_against(budget)?;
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

    pub fn say(&self, text: &str) {
        self.host.notice(text);
    }

    /// Waits until the host has room for one more sandbox, and claims it. Before each try it asks
    /// `instead` for a sandbox that has its room already.
    pub async fn admit<F: Future<Output = Result<Option<Workdir>>>>(
        &self,
        name: Option<&str>,
        instead: impl Fn() -> F,
    ) -> Result<Workdir> {
        let mut has_waited = false;
        loop {
            if let Some(workdir) = instead().await? {
                return Ok(workdir);
            }
            let obstacle = match self.try_admit(name).await? {
                Ok(workdir) => return Ok(workdir),
                Err(obstacle) => obstacle,
            };
            if !std::mem::replace(&mut has_waited, true) {
                self.say(&format!("waiting for room: {obstacle}"));
                self.metrics.count(metrics::WAITS);
            }
            tokio::time::sleep(ADMISSION_PAUSE).await;
        }
    }

    /// Claims room for one more sandbox, or says why there is none.
    pub async fn try_admit(&self, name: Option<&str>) -> Result<Result<Workdir, String>> {
        let workdirs = Workdirs::open(&self.dirs, RUNNERS).await?;
        let (claimed, free) = (Claim::of(&workdirs.used), admission::free_memory()?);
        if let Some(obstacle) = self.claim.obstacle(claimed, self.budget, free) {
            return Ok(Err(obstacle));
        }
        let workdir = workdirs.create(name)?;
        self.claim.stake(workdir.path()).map(|()| Ok(workdir))
    }

    pub fn builder(&self, workspace: &Path) -> Builder {
        let mut builder = self.host.builder(workspace, self.policy.clone());
        if let Some(user) = &self.config.user {
            builder = builder.user(user);
        }
        let variables = self.config.env.iter();
        variables.fold(builder, |builder, (name, value)| builder.env(name, value))
    }

    /// Awaits the start of a sandbox, and counts it.
    pub async fn boot<T>(
        &self,
        start: impl Future<Output = belljar_sandbox::Result<T>>,
    ) -> Result<T> {
        self.forget_old_audit_logs()?;
        let began = Instant::now();
        let started = start.await?;
        self.metrics.count(metrics::BOOTS);
        let seconds = began.elapsed().as_secs_f64();
        self.metrics.add(metrics::BOOT_SECONDS, seconds);
        Ok(started)
    }

    pub fn job_began(&self, workdir: &Workdir) {
        // Only a gauge depends on it.
        let _ = File::create(workdir.path().join(BUSY));
        self.metrics.count(metrics::JOBS_STARTED);
    }

    /// Follows the sandbox's audit log, which is kept under `name`.
    pub fn refusals(&self, sandbox: &StoredSandbox, name: &str) -> Result<Refusals> {
        let copy = self.dirs.private(AUDIT_LOGS)?.join(format!("{name}.jsonl"));
        Ok(Refusals {
            trail: Trail::new(sandbox, &copy),
            metrics: self.metrics.clone(),
            seen: BTreeSet::new(),
        })
    }

    fn forget_old_audit_logs(&self) -> Result<()> {
        let dir = self.dirs.private(AUDIT_LOGS)?;
        for log in fs::read_dir(&dir)
            .map_err(Error::file("list", &dir))?
            .flatten()
        {
            let written = log.metadata().and_then(|metadata| metadata.modified());
            if written.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > AUDIT_LIFETIME)) {
                // Another runner may have been faster.
                let _ = fs::remove_file(log.path());
            }
        }
        Ok(())
    }
}

/// What a job's log should say of its refused connections.
pub(super) struct Refusals {
    trail: Trail,
    metrics: Metrics,
    seen: BTreeSet<String>,
}

impl Refusals {
    /// Reads on in the audit log, and returns the lines that are new.
    pub fn advance(&mut self) -> Result<Vec<String>> {
        let (mut new, mut count) = (Vec::new(), 0_u32);
        self.trail.advance(|record| {
            let Some(reason) = trail::refusal(record) else {
                return;
            };
            count += 1;
            let mut line = format!("blocked {} ({reason})", record.place());
            if let Some(rule) = trail::missing_rule(record) {
                line += &format!(". The runner's owner can add \"{rule}\" to [network] allow");
            }
            if self.seen.len() < MOST_REFUSALS && self.seen.insert(line.clone()) {
                new.push(line);
            }
        })?;
        if count > 0 {
            self.metrics.add(metrics::REFUSALS, count.into());
        }
        Ok(new)
    }

    /// Every line so far.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.seen.iter().map(String::as_str)
    }
}

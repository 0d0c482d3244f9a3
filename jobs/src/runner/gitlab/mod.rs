//! The four stages of GitLab's custom executor.
//!
//! GitLab's runner calls each as a process of its own, so `prepare` leaves a detached sandbox, which
//! the later stages find by the job's number.

mod caches;
mod containers;
mod job;
mod script;
mod spare;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use belljar_policy::{HostPattern, Rule, Span};
use belljar_protocol::CA_BUNDLE;
use belljar_sandbox::{Backend, Builder, Command, Name, StoredSandbox, resolve_backend};

use self::job::Job;
use super::cache::User;
use super::pool::{BUSY, Pool, Refusals};
use super::{Config, Error, Result, metrics};
use crate::job::workdir::{RUNNERS, Workdir};
use crate::job::{Host, Stop, pipe};

const SERVICE: &str = "gitlab";
const BUILDS: &str = "/builds";
const CACHE: &str = "/cache";
const HELPER: &str = "gitlab-runner";
/// How long a sandbox outlives its job's time limit, for `after_script` and the artifacts. That
/// also ends one which GitLab's runner never cleans up.
const OVERTIME: Duration = Duration::from_hours(1);
/// For a job that names no time limit.
const JOB_TIME: Duration = Duration::from_hours(24);
/// How a stage went, if the machinery worked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The job can go on.
    Passed,
    /// The job has failed by its own fault, with this exit code.
    Failed(u8),
}

/// The executor, for the job that this process's environment describes.
pub struct Executor {
    pool: Pool,
    job: Job,
    name: Name,
    stop: Stop,
    /// Whether the sandbox's time limit has room for a spare's wait.
    has_overtime: bool,
}

/// Serves the metrics of this user's GitLab jobs, until a stop is requested.
pub async fn serve_metrics(config: Config, host: Host, stop: Stop) -> Result<()> {
    let missing = || Error::Setting("the runner's file has no `metrics` address. Add one".into());
    let address = config.metrics.ok_or_else(missing)?;
    let pool = Pool::open(SERVICE, config, host)?;
    let (address, server) = pool.metrics.listen(address).await?;
    pool.say(&format!("metrics are at http://{address}/metrics"));
    stop.unless_requested(server).await;
    Ok(())
}

impl Executor {
    /// Reads the job. Its server is allowed, unless the file has a narrowed rule or a secret for it.
    pub fn from_env(mut config: Config, host: Host, stop: Stop) -> Result<Self> {
        let job = Job::from_env()?;
        if let Some(server) = job.server() {
            let unusable = |error| Error::Setting(format!("the job's server is unusable: {error}"));
            let server: HostPattern = server.parse().map_err(unusable)?;
            let network = &config.document.network;
            let is_server = |pattern: &HostPattern| {
                server
                    .exact()
                    .is_some_and(|host| pattern.matches(host, 443))
            };
            let is_narrowed = network
                .allow
                .iter()
                .flatten()
                .any(|rule| rule.value.is_narrowed() && is_server(&rule.value.host));
            let mut bound = config
                .document
                .secrets
                .values()
                .flat_map(|secret| &secret.value.hosts);
            // GitLab's scripts make git trust only the certificates that its runner has seen there.
            if is_narrowed || bound.any(is_server) {
                config.env.push(("GIT_SSL_CAINFO".into(), CA_BUNDLE.into()));
            } else {
                config.document.allow(Rule::from(server.clone()));
                config.document.network.tunnel.push(server.into());
            }
        }
        let mut pool = Pool::open(SERVICE, config, host)?;
        let limit = match job.runner_info.timeout {
            0 => JOB_TIME,
            seconds => Duration::from_secs(seconds),
        };
        let limit = Span::from(limit.saturating_add(OVERTIME));
        let resources = &mut pool.policy.resources;
        resources.timeout = Some(resources.timeout.map_or(limit, |set| set.min(limit)));
        Ok(Self {
            name: job.name().parse()?,
            has_overtime: resources.timeout == Some(limit),
            pool,
            job,
            stop,
        })
    }

    /// The `config` stage: what to print.
    pub fn config(&self) -> serde_json::Value {
        serde_json::json!({
            "builds_dir": BUILDS,
            "cache_dir": CACHE,
            "builds_dir_is_shared": false,
            "hostname": self.name,
            "shell": "bash",
            "driver": { "name": "belljar", "version": env!("CARGO_PKG_VERSION") },
        })
    }

    /// The `prepare` stage: starts the sandbox, its services and its caches.
    pub async fn prepare(&self) -> Result<Verdict> {
        // GitLab's runner tries this stage three times.
        self.workdir()?.remove().await?;
        let stopped = || Err(Error::Setting("the job was stopped as it began".into()));
        let prepared = self.stop.unless_requested(self.start()).await;
        self.counted(prepared.unwrap_or_else(stopped))
    }

    /// The `run` stage: runs one of GitLab's scripts, with its output on this process's.
    pub async fn run(&self, script: &Path, stage: &str) -> Result<Verdict> {
        self.counted(self.run_script(script, stage).await)
    }

    /// The `cleanup` stage: removes the sandbox, if there is one.
    pub async fn cleanup(&self) -> Result<()> {
        let workdir = self.workdir()?;
        if workdir.path().join(BUSY).exists() {
            self.pool.metrics.count(metrics::JOBS_ENDED);
        }
        let mut kept = Ok(());
        if let Ok(sandbox) = self.sandbox() {
            sandbox.stop(libc::SIGKILL).await?;
            kept = self.refusals(&sandbox)?.advance().map(drop);
        }
        workdir.remove().await?;
        kept
    }

    /// Whether [`keep_spare`](Self::keep_spare) should follow the `cleanup` stage.
    pub fn wants_spare(&self) -> bool {
        let has_templates = || resolve_backend(self.pool.host.machine.vmm) == Backend::Kvm;
        let wanted = self.pool.config.gitlab_spare;
        // A spare would read its secrets in this job's environment, and lend them to the next.
        self.has_overtime
            && self.pool.policy.secrets.is_empty()
            && wanted.unwrap_or_else(|| !has_templates())
    }

    /// Boots a sandbox for the next job that is like this one. This can take ten minutes, since it
    /// also removes a spare that no job has taken.
    pub async fn keep_spare(&self) -> Result<()> {
        spare::keep(&self.pool, self.builder()?).await
    }

    fn counted(&self, result: Result<Verdict>) -> Result<Verdict> {
        result.inspect_err(|_| self.pool.metrics.count(metrics::FAILURES))
    }

    fn workdir(&self) -> Result<Workdir> {
        let spare = spare::taken_by(&self.pool.dirs, &self.name)?;
        let name = spare.as_deref().unwrap_or(self.name.as_str());
        Ok(Workdir::named(&self.pool.dirs, RUNNERS, name)?)
    }

    fn sandbox(&self) -> Result<StoredSandbox> {
        let name = self.workdir()?.name()?;
        Ok(StoredSandbox::open(&self.pool.dirs, &name)?)
    }

    fn has_containers(&self) -> Result<bool> {
        Ok(self.job.image().is_some() || !self.job.services()?.is_empty())
    }

    /// The job's sandbox, but for its name and its workspace.
    fn builder(&self) -> Result<Builder> {
        let builder = self.pool.builder(Path::new(""));
        let builder = builder.docker(self.has_containers()?).workdir("/");
        Ok(builder.command(["sleep", "2147483647"]))
    }

    fn refusals(&self, sandbox: &StoredSandbox) -> Result<Refusals> {
        self.pool.refusals(sandbox, self.name.as_str())
    }

    /// With an image, GitLab's own steps run as root, to handle whatever the container has written.
    fn helper_user(&self) -> User {
        self.job.image().map_or(User::Job, |_| User::Root)
    }

    async fn start(&self) -> Result<Verdict> {
        let (pool, services) = (&self.pool, self.job.services()?);
        let shape = spare::shape(&self.builder()?)?;
        let spare = || spare::take(&pool.dirs, &self.name, &shape);
        let workdir = pool.admit(Some(self.name.as_str()), spare).await?;
        let helper = self.offer_helper(&workdir.share())?;
        let sandbox = if workdir.name()? == self.name {
            let builder = self.builder()?.workspace(workdir.share());
            let start = builder.name(self.name.clone()).start_detached(None);
            pool.boot(start).await?
        } else {
            self.sandbox()?
        };
        pool.job_began(&workdir);

        let script = format!(
            r#"mkdir -p -m 777 {BUILDS} {CACHE} &&
            echo "$2" >/proc/sys/kernel/hostname && echo "127.0.1.1 $2" >>/etc/hosts &&
            if [ -e "$1" ]; then mkdir -p /usr/local/bin && ln -sf "$1" /usr/local/bin/; fi"#
        );
        let set_up = Command::new([
            "sh".as_ref(),
            "-c".as_ref(),
            script.as_ref(),
            "sh".as_ref(),
            helper.as_os_str(),
            self.name.as_str().as_ref(),
        ]);
        pipe::output(
            "set the guest up",
            sandbox.exec(User::Root.runs(set_up)).await?,
        )
        .await?;
        // A job can do without its cache.
        if let Err(error) = self.restore_caches(&sandbox).await {
            pool.say(&error.with_causes());
        }
        if !self.has_containers()? {
            return Ok(Verdict::Passed);
        }
        let started = containers::start(pool, &sandbox, &self.job, &services).await;
        self.show(&mut self.refusals(&sandbox)?)?;
        match started {
            // A wrong name of an image stays wrong, however often the stage is tried.
            Err(error @ crate::job::Error::Step { .. }) => {
                pool.say(&error.with_causes());
                Ok(Verdict::Failed(1))
            }
            started => Ok(started.map(|()| Verdict::Passed)?),
        }
    }

    /// Puts the host's `gitlab-runner` where the guest can read it, for caches and artifacts.
    fn offer_helper(&self, share: &Path) -> Result<PathBuf> {
        let on_path = || {
            let path = env::var_os("PATH")?;
            let mut programs = env::split_paths(&path).map(|dir| dir.join(HELPER));
            programs.find(|program| program.is_absolute() && program.is_file())
        };
        let offered = share.join(HELPER);
        if let Some(helper) = self.pool.config.gitlab_helper.clone().or_else(on_path) {
            fs::copy(&helper, &offered).map_err(belljar_sandbox::Error::file("copy", &helper))?;
        }
        Ok(offered)
    }
}

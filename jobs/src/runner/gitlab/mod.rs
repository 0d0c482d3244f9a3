//! The four stages of GitLab's custom executor: `config`, `prepare`, `run` and `cleanup`.
//!
//! GitLab's runner starts a new process for each stage. So `prepare` leaves a sandbox running in
//! the background, which the later stages find by the job's ID. That sandbox can be a *spare*: one
//! that was booted after the previous job, before this job arrived.

mod caches;
mod containers;
mod job;
mod paths;
mod script;
mod spare;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use belljar_sandbox::CA_BUNDLE;
use belljar_sandbox::policy::{HostPattern, Rule, Span};
use belljar_sandbox::{
    Backend, Builder, Command, Diagnostic, Name, ProcessHandle, StoredSandbox, resolve_backend,
};
use tokio::time::sleep;
use tracing::{debug, error, info, warn};

use self::job::Job;
use self::paths::{BUILDS_DIR, CACHE_DIR};
use super::admission::BUSY_MARKER;
use super::cache::User;
use super::pool::{Pool, Refusals};
use super::{Config, Error, Result, metrics};
use crate::event::JobEvent;
use crate::host::Host;
use crate::step::{self, StepError};
use crate::stop::Stop;
use crate::workdir::{RUNNERS, Workdir};

const SERVICE: &str = "gitlab";
/// The program that GitLab's scripts call in the guest, for caches and artifacts.
const HELPER: &str = "gitlab-runner";
/// The time that is added to a job's limit to get its sandbox's limit, for `after_script` and the
/// artifacts. The sandbox's limit also ends a sandbox that GitLab's runner never cleans up.
const TIMEOUT_MARGIN: Duration = Duration::from_hours(1);
/// The time limit of a job that has none.
const DEFAULT_JOB_TIMEOUT: Duration = Duration::from_hours(24);
/// How long a cancelled script has to exit after each signal.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
const AUDIT_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The result of a stage in which belljar itself did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The job can continue.
    Passed,
    /// The job has failed by its own fault, with this exit code.
    Failed(u8),
}

/// The executor, for the job that this process's environment describes.
pub struct Executor {
    pool: Pool,
    job: Job,
    /// The name of the job's sandbox, unless the job takes a spare.
    name: Name,
    stop: Stop,
    /// Whether the sandbox's time limit includes [`TIMEOUT_MARGIN`], which covers a spare's wait.
    has_timeout_margin: bool,
}

/// Serves the metrics of this user's GitLab jobs, until a stop is requested.
pub async fn serve_metrics(config: Config, host: Host, stop: Stop) -> Result<()> {
    let address = config.metrics.ok_or(Error::NoMetricsAddress)?;
    let pool = Pool::open(SERVICE, config, host)?;
    let (address, server) = pool.metrics.listen(address).await?;
    pool.host.report(&JobEvent::ServingMetrics(address));
    stop.unless_requested(server).await;
    Ok(())
}

impl Executor {
    /// Reads the job that GitLab's runner has passed to this process, and sets the sandbox's time
    /// limit from the job's.
    ///
    /// The job's GitLab server is allowed, unless `config` has a secret for that server, or a rule
    /// for it that is limited to some methods, paths or git refs.
    pub fn from_env(mut config: Config, host: Host, stop: Stop) -> Result<Self> {
        let job = Job::from_env()?;
        if let Some(server) = job.server() {
            allow_server(&mut config, &server)?;
        }
        let mut pool = Pool::open(SERVICE, config, host)?;

        let job_timeout = match job.runner_info.timeout {
            0 => DEFAULT_JOB_TIMEOUT,
            seconds => Duration::from_secs(seconds),
        };
        let with_margin = Span::from(job_timeout.saturating_add(TIMEOUT_MARGIN));
        let sandbox_timeout = match pool.policy.resources.timeout {
            Some(configured) => configured.min(with_margin),
            None => with_margin,
        };
        pool.policy.resources.timeout = Some(sandbox_timeout);
        Ok(Self {
            name: job.sandbox_name().parse()?,
            has_timeout_margin: sandbox_timeout == with_margin,
            pool,
            job,
            stop,
        })
    }

    /// The `config` stage: returns the JSON that GitLab's runner expects on stdout.
    pub fn config(&self) -> serde_json::Value {
        serde_json::json!({
            "builds_dir": BUILDS_DIR,
            "cache_dir": CACHE_DIR,
            "builds_dir_is_shared": false,
            "hostname": self.name,
            "shell": "bash",
            "driver": { "name": "belljar", "version": env!("CARGO_PKG_VERSION") },
        })
    }

    /// The `prepare` stage: starts the sandbox and the job's services, and restores its caches.
    ///
    /// First removes any sandbox that an earlier try left. Waits until the sandbox fits on the
    /// host.
    pub async fn prepare(&self) -> Result<Verdict> {
        let started = Instant::now();
        // GitLab's runner tries this stage three times, so an earlier try may have left a sandbox.
        self.workdir()?.remove().await?;
        let prepared = self.stop.unless_requested(self.start_job()).await;
        let result = prepared.unwrap_or(Err(Error::PrepareInterrupted));
        self.record_stage("prepare", started, &result);
        result
    }

    /// The `run` stage: runs one of GitLab's scripts, and prints its output to stdout and stderr.
    ///
    /// `stage` is GitLab's name for the script, such as `get_sources`. After an `archive_cache`
    /// script has succeeded, the job's caches are saved on the host.
    pub async fn run(&self, script: &Path, stage: &str) -> Result<Verdict> {
        let started = Instant::now();
        let result = self.run_script(script, stage).await;
        self.record_stage(stage, started, &result);
        result
    }

    /// The `cleanup` stage: saves the rest of the audit log, and removes the sandbox if it exists.
    pub async fn cleanup(&self) -> Result<()> {
        let started = Instant::now();
        let workdir = self.workdir()?;
        if workdir.path().join(BUSY_MARKER).exists() {
            self.pool.metrics.increment(metrics::JOBS_ENDED);
        }
        let mut audit_saved = Ok(());
        match self.sandbox() {
            Ok(sandbox) => {
                sandbox.stop(libc::SIGKILL).await?;
                audit_saved = self.refusals(&sandbox)?.read_new().map(drop);
            }
            Err(error) => debug!(code = error.code(), "the job has no sandbox to stop"),
        }
        workdir.remove().await?;
        info!(job = %self.name, elapsed = ?started.elapsed(), "cleaned up after the job");
        audit_saved
    }

    /// Returns whether [`keep_spare`](Self::keep_spare) should follow the `cleanup` stage.
    pub fn wants_spare(&self) -> bool {
        // A spare would read its secrets from this job's environment, and pass them to the next
        // job.
        if !self.has_timeout_margin || !self.pool.policy.secrets.is_empty() {
            return false;
        }
        if let Some(configured) = self.pool.config.gitlab_spare {
            return configured;
        }
        // A start from a template (a snapshot of a booted guest) is fast enough without a spare.
        let machine = &self.pool.host.machine;
        machine.no_template || resolve_backend(machine.vmm) != Backend::Kvm
    }

    /// Boots a sandbox for the next job that has the same settings as this one, unless a spare is
    /// waiting already or none fits on the host.
    ///
    /// This can take ten minutes, because it waits to remove the spare if no job takes it.
    pub async fn keep_spare(&self) -> Result<()> {
        spare::boot_and_wait_for_job(&self.pool, self.builder()?).await
    }

    /// Logs the end of a stage, and counts a failure of belljar in the metrics.
    fn record_stage(&self, stage: &str, started: Instant, result: &Result<Verdict>) {
        let elapsed = started.elapsed();
        match result {
            Ok(verdict) => {
                info!(job = %self.name, stage, ?verdict, ?elapsed, "the stage has ended")
            }
            Err(error) => {
                error!(job = %self.name, stage, code = error.code(), ?elapsed, "the stage failed");
                self.pool.metrics.increment(metrics::FAILURES);
            }
        }
    }

    /// Returns the job's working directory, which is a spare's if the job has taken one.
    fn workdir(&self) -> Result<Workdir> {
        let spare = spare::taken_by(&self.pool.dirs, &self.name)?;
        let name = spare.as_deref().unwrap_or(self.name.as_str());
        Ok(Workdir::named(&self.pool.dirs, RUNNERS, name)?)
    }

    /// Opens the sandbox that the `prepare` stage started or took.
    fn sandbox(&self) -> Result<StoredSandbox> {
        let name = self.workdir()?.name()?;
        Ok(StoredSandbox::open(&self.pool.dirs, &name)?)
    }

    fn has_containers(&self) -> Result<bool> {
        Ok(self.job.image().is_some() || !self.job.services()?.is_empty())
    }

    /// Returns a builder for the job's sandbox. The caller sets its name and its workspace.
    fn builder(&self) -> Result<Builder> {
        let builder = self.pool.builder(Path::new(""));
        let builder = builder.docker(self.has_containers()?).workdir("/");
        // The main command only keeps the sandbox running between the stages.
        Ok(builder.command(["sleep", "2147483647"]))
    }

    /// Returns a reader of what the proxy has refused, which also copies the sandbox's audit log.
    fn refusals(&self, sandbox: &StoredSandbox) -> Result<Refusals> {
        self.pool.refusals(sandbox, self.name.as_str())
    }

    /// Boots a sandbox or takes a spare, and sets up everything that the job's scripts need.
    ///
    /// Returns `Verdict::Failed` if the job's containers cannot be started. A cache that cannot be
    /// restored is only reported.
    async fn start_job(&self) -> Result<Verdict> {
        let pool = &self.pool;
        let services = self.job.services()?;
        let fingerprint = self.builder()?.fingerprint();
        let find_spare = || spare::take_matching(&pool.dirs, &self.name, &fingerprint);
        let workdir = pool.admit(Some(self.name.as_str()), find_spare).await?;

        let helper = self.copy_helper(&workdir.workspace())?;
        let is_spare = workdir.name()? != self.name;
        let sandbox = if is_spare {
            self.sandbox()?
        } else {
            let builder = self.builder()?.workspace(workdir.workspace());
            let start = builder.name(self.name.clone()).start_detached(None);
            pool.boot(start).await?
        };
        pool.record_job_start(&workdir);

        self.set_up_guest(&sandbox, &helper).await?;
        if let Err(error) = caches::restore(pool, &sandbox, &self.job).await {
            warn!(code = error.code(), "the job continues without its cache");
            pool.host.report(&JobEvent::CacheFailed(error.report()));
        }
        if !self.has_containers()? {
            return Ok(Verdict::Passed);
        }

        let started = containers::start(pool, &sandbox, &self.job, &services).await;
        self.report_new_refusals(&mut self.refusals(&sandbox)?)?;
        match started {
            Ok(()) => Ok(Verdict::Passed),
            // This fails the job and not the stage, because a retry cannot fix a wrong image name.
            Err(error @ StepError::Failed { .. }) => {
                warn!(code = error.code(), "cannot start the job's containers");
                pool.host
                    .report(&JobEvent::ContainersFailed(error.report()));
                Ok(Verdict::Failed(1))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Copies the host's `gitlab-runner` into `workspace`, and returns the copy's path. If the host
    /// has no such program, nothing exists at that path.
    fn copy_helper(&self, workspace: &Path) -> Result<PathBuf> {
        let target = workspace.join(HELPER);
        match self
            .pool
            .config
            .gitlab_helper
            .clone()
            .or_else(find_helper_on_path)
        {
            Some(helper) => {
                fs::copy(&helper, &target)
                    .map_err(belljar_sandbox::Error::file("copy", &helper))?;
            }
            None => debug!("the host has no {HELPER} to give to the guest"),
        }
        Ok(target)
    }

    /// Creates GitLab's directories, sets the host name, and puts `helper` on the guest's `PATH`.
    async fn set_up_guest(&self, sandbox: &StoredSandbox, helper: &Path) -> Result<()> {
        let script = format!(
            r#"mkdir -p -m 777 {BUILDS_DIR} {CACHE_DIR} &&
            echo "$2" >/proc/sys/kernel/hostname && echo "127.0.1.1 $2" >>/etc/hosts &&
            if [ -e "$1" ]; then mkdir -p /usr/local/bin && ln -sf "$1" /usr/local/bin/; fi"#
        );
        let command = Command::new([
            "sh".as_ref(),
            "-c".as_ref(),
            script.as_ref(),
            "sh".as_ref(),
            helper.as_os_str(),
            self.name.as_str().as_ref(),
        ]);
        let process = sandbox.exec(User::Root.apply_to(command)).await?;
        step::output("set the guest up", process).await?;
        Ok(())
    }

    /// Runs the host's script at `path` in the job's sandbox, and reports refusals while it runs. A
    /// stop request cancels the script. Saves the caches after an `archive_cache` stage.
    ///
    /// If the job has an `image:`, the pipeline's own scripts run in that container.
    async fn run_script(&self, path: &Path, stage: &str) -> Result<Verdict> {
        let text = script::read(path)?;
        let sandbox = self.sandbox()?;
        let has_image = self.job.image().is_some();
        let in_container = has_image && script::is_user_stage(stage);
        let shell = if in_container {
            User::Root.apply_to(containers::shell())
        } else if has_image {
            // GitLab's own scripts must be able to handle any file that the container has written.
            User::Root.apply_to(Command::new(["bash", "-c", "umask 0 && exec bash"]))
        } else {
            Command::new(["bash"])
        };
        let process = sandbox.exec(shell).await?;
        let handle = process.handle.clone();

        let mut refusals = self.refusals(&sandbox)?;
        let exit_code = tokio::select! {
            exit_code = script::run(process, &text) => exit_code.map_err(Error::from),
            Err(error) = self.watch_refusals(&mut refusals) => Err(error),
            () = self.cancel_on_stop(&sandbox, &handle, in_container) => Err(Error::ScriptStillRunning),
        };
        self.report_new_refusals(&mut refusals)?;
        let exit_code = exit_code?;
        if exit_code != 0 {
            return Ok(Verdict::Failed(exit_code));
        }

        if stage.starts_with("archive_cache")
            && let Err(error) = caches::save(&self.pool, &sandbox, &self.job).await
        {
            warn!(code = error.code(), "cannot save the cache");
            self.pool
                .host
                .report(&JobEvent::CacheFailed(error.report()));
        }
        Ok(Verdict::Passed)
    }

    /// Waits for a stop request, and forwards its signal to `shell`. Kills the script after
    /// [`GRACE_PERIOD`] or a second request, and returns after another [`GRACE_PERIOD`].
    async fn cancel_on_stop(
        &self,
        sandbox: &StoredSandbox,
        shell: &ProcessHandle,
        in_container: bool,
    ) {
        shell.signal(self.stop.requested().await);
        tokio::select! {
            () = sleep(GRACE_PERIOD) => {}
            () = self.stop.forced() => {}
        }
        debug!("killing the script");
        // A signal reaches only the Docker client, and not the script in the container.
        if in_container && let Err(error) = containers::kill(sandbox).await {
            warn!(code = error.code(), "cannot kill the job's container");
        }
        shell.signal(libc::SIGKILL);
        sleep(GRACE_PERIOD).await;
    }

    fn report_new_refusals(&self, refusals: &mut Refusals) -> Result<()> {
        for blocked in refusals.read_new()? {
            self.pool.host.report(&JobEvent::Blocked(blocked));
        }
        Ok(())
    }

    /// Reports refusals as they happen. Returns only on error.
    async fn watch_refusals(&self, refusals: &mut Refusals) -> Result<Infallible> {
        loop {
            sleep(AUDIT_POLL_INTERVAL).await;
            self.report_new_refusals(refusals)?;
        }
    }
}

/// Lets the job reach its GitLab `server`, which is `HOST` or `HOST:PORT`.
///
/// GitLab's scripts make git trust only the certificates that GitLab's runner has seen on the
/// server. So the connection is tunnelled, unless `config` needs the proxy to intercept it. In that
/// case the rules stay as they are, and git is told to trust the proxy's certificate.
fn allow_server(config: &mut Config, server: &str) -> Result<()> {
    let server = server
        .parse::<HostPattern>()
        .map_err(|error| Error::InvalidGitLabServer(error.to_string()))?;
    let matches_server = |pattern: &HostPattern| {
        server
            .exact()
            .is_some_and(|host| pattern.matches(host, 443))
    };

    let mut rules = config.document.network.allow.iter().flatten();
    let has_narrowed_rule =
        rules.any(|rule| rule.value.is_narrowed() && matches_server(&rule.value.host));
    let mut secrets = config.document.secrets.values();
    let has_secret = secrets.any(|secret| secret.value.hosts.iter().any(matches_server));
    debug!(
        has_narrowed_rule,
        has_secret, "chose how the job reaches its server"
    );

    if has_narrowed_rule || has_secret {
        config.env.push(("GIT_SSL_CAINFO".into(), CA_BUNDLE.into()));
    } else {
        config.document.allow(Rule::from(server.clone()));
        config.document.network.tunnel.push(server.into());
    }
    Ok(())
}

/// Looks for `gitlab-runner` in the absolute directories on the host's `PATH`.
fn find_helper_on_path() -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    let mut candidates = env::split_paths(&path).map(|dir| dir.join(HELPER));
    candidates.find(|program| program.is_absolute() && program.is_file())
}

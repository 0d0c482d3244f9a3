//! A slot, which runs one GitHub runner after another.
//!
//! For each runner the slot boots a sandbox, registers the runner with GitHub, waits until the
//! runner has done one job, and removes the sandbox and the registration. The *runner program* is
//! GitHub's program in the guest. It calls a *hook* script before the job and another after it, and
//! each hook waits for the host's reply. A *refusal* is a connection or request that the proxy
//! denied.

use std::convert::Infallible;
use std::future::pending;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use belljar_sandbox::{Command, Diagnostic, Process, Sandbox};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::backoff::Backoff;
use super::cache_access::{self, CacheAccess};
use super::fleet::{Fleet, REMOVAL_TIMEOUT};
use super::hook::Hook;
use super::registry::{Registration, Removal};
use crate::event::{CancelReason, JobEvent, RunnerEvent};
use crate::runner::cache::{Scope, User};
use crate::runner::pool::Refusals;
use crate::runner::{Error, Result, metrics};
use crate::step::read_tail;
use crate::workdir::Workdir;

/// How long a cache may take to be restored, or to be saved.
const CACHE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long the hook at the end of a job waits for the host.
const COMPLETED_HOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// How often GitHub is asked for a runner's status.
const STATUS_POLL_INTERVAL: Duration = Duration::from_secs(120);
/// How long the runner program has to exit, either by itself or after a signal.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
const AUDIT_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// GitHub's list of jobs can lag behind the runner, so a job that is missing is looked up again.
const JOB_LOOKUP_RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];

/// Runs one runner at a time, until a stop is requested. Each first waits until its sandbox fits on
/// the host. A failure is reported, and retried after a growing delay.
pub(super) async fn run(fleet: &Fleet) {
    let mut backoff = Backoff::default();
    let admit = || fleet.pool.admit(None, || async { Ok(None) });
    while let Some(admitted) = fleet.stop.unless_requested(admit()).await {
        let result = match admitted {
            Ok(workdir) => run_and_remove(fleet, workdir).await,
            Err(error) => Err(error),
        };
        match result {
            Ok(()) => backoff = Backoff::default(),
            Err(error) => report_and_back_off(fleet, &error, &mut backoff).await,
        }
    }
}

/// Runs one runner in `workdir`, and then removes `workdir` in any case.
async fn run_and_remove(fleet: &Fleet, workdir: Workdir) -> Result<()> {
    let result = run_one_runner(fleet, &workdir).await;
    let removed = workdir.remove().await;
    if let Err(error) = &removed {
        warn!(code = error.code(), "cannot remove the working directory");
    }
    result?;
    Ok(removed?)
}

/// Reports `error`, and waits until it is time to retry or a stop is requested.
async fn report_and_back_off(fleet: &Fleet, error: &Error, backoff: &mut Backoff) {
    let delay = backoff.next_delay();
    warn!(
        code = error.code(),
        status = error.http_status(),
        ?delay,
        "a runner failed, and its slot will retry"
    );
    fleet.pool.metrics.increment(metrics::FAILURES);
    fleet.pool.host.report(&JobEvent::SlotFailed {
        error: error.report(),
        retry_in: delay,
    });
    fleet.stop.unless_requested(sleep(delay)).await;
}

/// Boots a sandbox, registers a runner, and runs the runner until it ends. Then kills the guest and
/// unregisters the runner, or schedules a cleanup if that fails.
async fn run_one_runner(fleet: &Fleet, workdir: &Workdir) -> Result<()> {
    // The sandbox boots first, so that GitHub never gives a job to a runner that is not ready.
    let start = async {
        let workspace = workdir.workspace();
        let sandbox = fleet.pool.boot(fleet.builder(&workspace).start()).await?;
        let hooks = Hooks {
            started: Hook::install(
                &sandbox,
                &workspace,
                "started",
                CACHE_TIMEOUT + GRACE_PERIOD,
            )
            .await?,
            completed: Hook::install(&sandbox, &workspace, "completed", COMPLETED_HOOK_TIMEOUT)
                .await?,
        };
        Result::<_>::Ok((sandbox, hooks, register_with_retries(fleet).await))
    };
    let Some(started) = fleet.stop.unless_requested(start).await else {
        return Ok(());
    };
    let (sandbox, hooks, registration) = started?;
    let runner = Runner {
        fleet,
        sandbox: &sandbox,
        workdir,
        registration: &registration,
        has_job: watch::Sender::new(false),
        job_started_at: OnceLock::new(),
        writable_cache: OnceLock::new(),
    };
    let result = runner.run(hooks).await;

    // This kills the guest. It has nothing left to flush, and may not respond to a shutdown.
    drop(sandbox);
    if try_unregister(fleet, &registration).await != Some(Removal::Removed) {
        // The cleanup skips a runner whose registration still exists.
        drop(registration);
        fleet.request_cleanup();
    }
    result
}

/// Registers a runner with GitHub, and retries without a limit. Each failure is reported, and
/// schedules a cleanup, because GitHub may have created the runner despite the error.
async fn register_with_retries(fleet: &Fleet) -> Registration<'_> {
    let started = Instant::now();
    let mut backoff = Backoff::default();
    loop {
        match fleet.registry.add().await {
            Ok(registration) => {
                info!(runner = registration.name(), elapsed = ?started.elapsed(), "registered a runner");
                return registration;
            }
            Err(error) => {
                fleet.request_cleanup();
                report_and_back_off(fleet, &error, &mut backoff).await;
            }
        }
    }
}

/// Asks GitHub to remove the runner. Returns `None` if the request fails or times out.
async fn try_unregister(fleet: &Fleet, registration: &Registration<'_>) -> Option<Removal> {
    let runner = registration.name();
    match timeout(REMOVAL_TIMEOUT, fleet.registry.remove(registration.id)).await {
        Ok(Ok(removal)) => {
            debug!(runner, ?removal, "asked GitHub to remove the runner");
            Some(removal)
        }
        Ok(Err(error)) => {
            warn!(
                runner,
                code = error.code(),
                status = error.http_status(),
                "cannot unregister the runner"
            );
            None
        }
        Err(_) => {
            warn!(runner, "unregistering the runner timed out");
            None
        }
    }
}

/// The hooks that the runner program calls before and after its job.
struct Hooks {
    started: Hook,
    completed: Hook,
}

/// A registered runner in a booted sandbox.
struct Runner<'a> {
    fleet: &'a Fleet,
    sandbox: &'a Sandbox,
    workdir: &'a Workdir,
    registration: &'a Registration<'a>,
    has_job: watch::Sender<bool>,
    job_started_at: OnceLock<Instant>,
    /// The cache that is saved when the job ends, if the job may write one.
    writable_cache: OnceLock<Scope>,
}

/// Why the host has stopped waiting for the runner program.
enum Ending {
    /// The program exited with `code`. `output` is the end of what it printed.
    Exited {
        code: u8,
        output: String,
    },
    Failed(Error),
    /// A stop was requested while the runner had no job.
    StoppedIdle,
    Cancelled(CancelReason),
}

impl Runner<'_> {
    fn name(&self) -> &str {
        self.registration.name()
    }

    fn report(&self, event: RunnerEvent) {
        let name = self.name().into();
        self.fleet
            .pool
            .host
            .report(&JobEvent::Runner { name, event });
    }

    fn has_job(&self) -> bool {
        *self.has_job.borrow()
    }

    /// Starts the runner program, and supervises it until it exits or has to be stopped. Saves the
    /// cache if the program exits by itself after a job.
    ///
    /// Fails if the program exits before it has had a job, or if the guest dies. A cancelled job is
    /// not an error.
    async fn run(&self, hooks: Hooks) -> Result<()> {
        let Fleet { pool, stop, .. } = self.fleet;
        let mut refusals = pool.refusals(self.sandbox.stored(), self.name())?;
        let program = Command::new(&self.fleet.registry.settings.command)
            .env(
                "ACTIONS_RUNNER_INPUT_JITCONFIG",
                &self.registration.jit_config,
            )
            .env("ACTIONS_RUNNER_HOOK_JOB_STARTED", &hooks.started.script)
            .env("ACTIONS_RUNNER_HOOK_JOB_COMPLETED", &hooks.completed.script)
            .env("RUNNER_ALLOW_RUNASROOT", "1");
        let process = self.sandbox.spawn(program).await?;
        let handle = process.handle.clone();
        self.report(RunnerEvent::WaitingForJob);

        let mut exit = std::pin::pin!(wait_for_exit(process));
        let ending = tokio::select! {
            ending = &mut exit => ending,
            error = self.sandbox.ended() => Ending::Failed(error.into()),
            Err(error) = self.watch_refusals(&mut refusals, hooks.completed) => Ending::Failed(error),
            never = self.handle_started_hook(hooks.started) => match never {},
            () = self.wait_for_idle_stop() => Ending::StoppedIdle,
            () = self.wait_for_job_timeout() => Ending::Cancelled(CancelReason::TimedOut),
            () = self.wait_until_unregistered() => Ending::Cancelled(CancelReason::Unregistered),
            () = stop.forced() => Ending::Cancelled(CancelReason::Forced),
        };

        let result = match ending {
            Ending::Exited { code, output } if !self.has_job() => {
                Err(Error::ExitedWithoutJob { code, output })
            }
            Ending::Exited { .. } => {
                tokio::select! {
                    () = self.save_cache() => {}
                    () = stop.forced() => {}
                }
                self.report(RunnerEvent::JobEnded);
                Ok(())
            }
            Ending::Failed(error) => Err(error),
            Ending::StoppedIdle => Ok(()),
            Ending::Cancelled(reason) => {
                info!(runner = self.name(), ?reason, "stopping the runner");
                self.report(RunnerEvent::Cancelling(reason));
                // On this signal the runner program tells GitHub that its job is cancelled.
                handle.signal(libc::SIGINT);
                if timeout(GRACE_PERIOD, exit).await.is_err() {
                    warn!(
                        runner = self.name(),
                        "the runner program did not exit after SIGINT"
                    );
                }
                Ok(())
            }
        };
        if let Some(started) = self.job_started_at.get() {
            info!(runner = self.name(), elapsed = ?started.elapsed(), "the job has ended");
            pool.metrics.increment(metrics::JOBS_ENDED);
        }
        self.report_new_refusals(&mut refusals)?;
        result
    }

    /// Records that the runner has a job. Only the first call has an effect.
    fn record_job_start(&self) {
        let had_job = self.has_job.send_replace(true);
        if !had_job {
            self.job_started_at.get_or_init(Instant::now);
            info!(runner = self.name(), "the runner has a job");
            self.fleet.pool.record_job_start(self.workdir);
            self.report(RunnerEvent::JobStarted);
        }
    }

    /// Waits until `hook` is called, records the job's start, restores the job's cache, and then
    /// lets the job continue. A failure to restore becomes a line in the job's log. Never returns.
    async fn handle_started_hook(&self, mut hook: Hook) -> Infallible {
        let run_hint = hook.wait_for_call().await;
        self.record_job_start();
        if self.fleet.pool.config.cache.paths.is_empty() {
            hook.reply("").await;
            return pending().await;
        }

        let message = match timeout(CACHE_TIMEOUT, self.restore_cache(&run_hint)).await {
            Ok(Ok(message)) => message,
            Ok(Err(error)) => {
                warn!(
                    runner = self.name(),
                    code = error.code(),
                    "cannot restore the cache"
                );
                self.report(RunnerEvent::CacheFailed(error.report()));
                "the cache could not be restored. The runner's log says why"
            }
            Err(_) => {
                warn!(runner = self.name(), "restoring the cache timed out");
                "the cache took too long to restore"
            }
        };
        hook.reply(&format!("belljar: {message}\n")).await;
        pending().await
    }

    /// Restores the first existing cache that the job may read. Returns a line for the job's log.
    ///
    /// Also records which cache the job may write, for [`save_cache`](Self::save_cache). `run_hint`
    /// is the guest's claim of which workflow run this is.
    async fn restore_cache(&self, run_hint: &str) -> Result<&'static str> {
        let pool = &self.fleet.pool;
        let Some(access) = self.look_up_cache_access(run_hint).await? else {
            pool.metrics.increment(metrics::CACHE_MISSES);
            return Ok("GitHub does not confirm which job this is, so it gets no cache");
        };
        if let Some(scope) = access.write {
            self.writable_cache.get_or_init(|| scope);
        }
        for scope in &access.read {
            if pool
                .caches
                .restore(self.sandbox.stored(), scope, User::Job)
                .await?
            {
                pool.metrics.increment(metrics::CACHE_HITS);
                return Ok("restored the cache");
            }
        }
        pool.metrics.increment(metrics::CACHE_MISSES);
        Ok("there is no cache yet")
    }

    /// Calls [`cache_access::look_up`], and retries while GitHub does not list the job.
    async fn look_up_cache_access(&self, run_hint: &str) -> Result<Option<CacheAccess>> {
        let registry = &self.fleet.registry;
        let server = registry.settings.api.0.as_str();
        let look_up = || cache_access::look_up(&registry.api, server, self.name(), run_hint);
        for delay in JOB_LOOKUP_RETRY_DELAYS {
            if let Some(access) = look_up().await? {
                return Ok(Some(access));
            }
            debug!(
                runner = self.name(),
                ?delay,
                "GitHub does not list the job yet, retrying"
            );
            sleep(delay).await;
        }
        look_up().await
    }

    /// Saves the cache, if the job may write one. A failure is only reported.
    async fn save_cache(&self) {
        let Some(scope) = self.writable_cache.get() else {
            return;
        };
        let pool = &self.fleet.pool;
        let paths: Vec<&str> = pool
            .config
            .cache
            .paths
            .iter()
            .map(|path| path.value.as_str())
            .collect();
        let scopes = std::slice::from_ref(scope);
        let save = pool
            .caches
            .save(self.sandbox.stored(), scopes, &paths, User::Job);
        match timeout(CACHE_TIMEOUT, save).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                warn!(
                    runner = self.name(),
                    code = error.code(),
                    "cannot save the cache"
                );
                self.report(RunnerEvent::CacheFailed(error.report()));
            }
            Err(_) => {
                warn!(runner = self.name(), "saving the cache timed out");
                self.report(RunnerEvent::CacheSaveTimedOut);
            }
        }
    }

    fn report_new_refusals(&self, refusals: &mut Refusals) -> Result<()> {
        for blocked in refusals.read_new()? {
            self.report(RunnerEvent::Blocked(blocked));
        }
        Ok(())
    }

    /// Reports refusals as they happen, and adds them all to the job's log when `hook` is called.
    /// Returns only on error.
    async fn watch_refusals(&self, refusals: &mut Refusals, mut hook: Hook) -> Result<Infallible> {
        // A timeout in the middle of the hook's message loses part of it, but its text is not used.
        while timeout(AUDIT_POLL_INTERVAL, hook.wait_for_call())
            .await
            .is_err()
        {
            self.report_new_refusals(refusals)?;
        }
        self.report_new_refusals(refusals)?;

        let mut warnings = String::new();
        for blocked in refusals.all() {
            // This is a workflow command, in which `%` starts an escape sequence.
            let text = blocked.to_string().replace('%', "%25");
            warnings += &format!("::warning::belljar {text}\n");
        }
        if timeout(COMPLETED_HOOK_TIMEOUT, hook.reply(&warnings))
            .await
            .is_err()
        {
            debug!(
                runner = self.name(),
                "the guest did not read the list of refusals"
            );
        }

        loop {
            sleep(AUDIT_POLL_INTERVAL).await;
            self.report_new_refusals(refusals)?;
        }
    }

    /// Waits for a stop request. If the runner has no job, tries to unregister it, and returns. If
    /// it has a job, or GitHub says that one is on its way, reports that and never returns.
    async fn wait_for_idle_stop(&self) {
        self.fleet.stop.requested().await;
        if !self.has_job() {
            // A job may be on its way. In that case GitHub refuses to remove the runner.
            let removal = try_unregister(self.fleet, self.registration).await;
            if removal != Some(Removal::Busy) && !self.has_job() {
                return;
            }
        }
        self.report(RunnerEvent::FinishingJob);
        pending().await
    }

    /// Waits for a job to start, and then for the job's time limit to pass.
    async fn wait_for_job_timeout(&self) {
        // This fails only if no sender is left, and `self` has the sender.
        let _ = self.has_job.subscribe().wait_for(|has_job| *has_job).await;
        sleep(self.fleet.job_timeout).await;
    }

    /// Polls GitHub until it has removed the runner, as it does when the job ends, and then waits
    /// for [`GRACE_PERIOD`]. Also records the job's start if GitHub says that the runner is busy.
    ///
    /// A job is root in its guest, so it could keep the runner program alive to occupy the slot.
    async fn wait_until_unregistered(&self) {
        loop {
            sleep(STATUS_POLL_INTERVAL).await;
            match self.fleet.registry.find(self.registration.id).await {
                Ok(None) => break,
                Ok(Some(runner)) if runner.busy => self.record_job_start(),
                Ok(Some(_)) => {}
                Err(error) => debug!(
                    runner = self.name(),
                    code = error.code(),
                    "cannot get the runner's status"
                ),
            }
        }
        sleep(GRACE_PERIOD).await;
    }
}

/// Closes the runner program's stdin, and waits for it to exit. Keeps only the end of its output.
async fn wait_for_exit(mut process: Process) -> Ending {
    // This fails only if the program has exited already.
    let _ = process.stdin.shutdown().await;
    let (stdout, stderr) = tokio::join!(read_tail(Some(process.stdout)), read_tail(process.stderr));
    match process.handle.wait().await {
        Ok(status) => Ending::Exited {
            code: status.code(),
            output: format!("{stdout} {stderr}").trim().into(),
        },
        Err(error) => Ending::Failed(error.into()),
    }
}

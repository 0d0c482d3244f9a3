//! The life of one runner: a sandbox is booted, registered, given one job, and removed.

use std::convert::Infallible;
use std::future::pending;
use std::sync::OnceLock;
use std::time::Duration;

use belljar_sandbox::{Command, Process, Sandbox};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::api::Backoff;
use super::hook::Hook;
use super::registry::Registration;
use super::scope::{self, Access};
use super::{CLEAN_UP, Fleet};
use crate::job::pipe::last_words;
use crate::job::workdir::Workdir;
use crate::runner::cache::{Scope, User};
use crate::runner::pool::Refusals;
use crate::runner::{Error, Result, metrics};

/// How long a cache may take to be restored, or saved.
const CACHE_TIME: Duration = Duration::from_secs(10 * 60);
const LAST_HOOK_TIME: Duration = Duration::from_secs(30);
/// How often GitHub is asked what it thinks of a runner.
const POLL: Duration = Duration::from_secs(120);
/// How long the runner program has to end by itself, or after it was asked to.
const GRACE: Duration = Duration::from_secs(30);
const AUDIT_TICK: Duration = Duration::from_secs(2);
/// GitHub's list of jobs can lag behind the runner.
const SCOPE_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];

impl Fleet {
    /// Keeps one runner at a time, until a stop is requested.
    pub(super) async fn keep_slot(&self) {
        let mut backoff = Backoff::default();
        let admit = || self.pool.admit(None, || async { Ok(None) });
        while let Some(admitted) = self.stop.unless_requested(admit()).await {
            let served = async {
                let workdir = admitted?;
                let served = self.serve(&workdir).await;
                let removed = workdir.remove().await;
                served.and(removed.map_err(Error::from))
            };
            match served.await {
                Ok(()) => backoff = Backoff::default(),
                Err(error) => self.back_off(&error, &mut backoff).await,
            }
        }
    }

    async fn back_off(&self, error: &Error, backoff: &mut Backoff) {
        let pause = backoff.pause();
        self.pool.metrics.count(metrics::FAILURES);
        let (error, seconds) = (error.with_causes(), pause.as_secs());
        self.pool
            .say(&format!("{error}. Trying again in {seconds}s"));
        self.stop.unless_requested(sleep(pause)).await;
    }

    /// The sandbox boots first, so that GitHub never gives a job to a runner that is not there.
    async fn serve(&self, workdir: &Workdir) -> Result<()> {
        let boot = async {
            let share = workdir.share();
            let sandbox = self.pool.boot(self.builder(&share).start()).await?;
            let started = Hook::install(&sandbox, &share, "started", CACHE_TIME + GRACE).await?;
            let completed = Hook::install(&sandbox, &share, "completed", LAST_HOOK_TIME).await?;
            Result::<_>::Ok((sandbox, started, completed, self.register().await))
        };
        let Some(booted) = self.stop.unless_requested(boot).await else {
            return Ok(());
        };
        let (sandbox, started, completed, registration) = booted?;
        let runner = Runner {
            fleet: self,
            sandbox: &sandbox,
            workdir,
            registration: &registration,
            has_job: watch::Sender::new(false),
            cache: OnceLock::new(),
        };
        let ran = runner.run(started, completed).await;
        // The guest has nothing left to flush, and may be in no state to be asked.
        drop(sandbox);
        if !matches!(
            timeout(CLEAN_UP, self.registry.remove(registration.id)).await,
            Ok(Ok(true))
        ) {
            drop(registration);
            self.sweep_soon.notify_one();
        }
        ran
    }

    async fn register(&self) -> Registration<'_> {
        let mut backoff = Backoff::default();
        loop {
            match self.registry.add().await {
                Ok(registration) => return registration,
                Err(error) => {
                    self.sweep_soon.notify_one();
                    self.back_off(&error, &mut backoff).await;
                }
            }
        }
    }
}

struct Runner<'a> {
    fleet: &'a Fleet,
    sandbox: &'a Sandbox,
    workdir: &'a Workdir,
    registration: &'a Registration<'a>,
    has_job: watch::Sender<bool>,
    /// Where the job's cache is saved.
    cache: OnceLock<Scope>,
}

/// Why the host stops waiting for the runner program.
enum Cut {
    /// It had no job when a stop was requested.
    Drained,
    Because(&'static str),
}

impl Runner<'_> {
    fn say(&self, text: &str) {
        let name = self.registration.name();
        self.fleet.pool.say(&format!("{name}: {text}"));
    }

    async fn run(&self, started: Hook, completed: Hook) -> Result<()> {
        let Fleet { pool, stop, .. } = self.fleet;
        let mut refusals = pool.refusals(self.sandbox.stored(), self.registration.name())?;
        let program = Command::new(&self.fleet.registry.settings.command)
            .env(
                "ACTIONS_RUNNER_INPUT_JITCONFIG",
                &self.registration.jit_config,
            )
            .env("ACTIONS_RUNNER_HOOK_JOB_STARTED", &started.script)
            .env("ACTIONS_RUNNER_HOOK_JOB_COMPLETED", &completed.script)
            .env("RUNNER_ALLOW_RUNASROOT", "1");
        let process = self.sandbox.spawn(program).await?;
        let handle = process.handle.clone();
        self.say("waiting for a job");

        let mut ended = std::pin::pin!(wait(process));
        let waited = tokio::select! {
            ended = &mut ended => Ok(ended),
            error = self.sandbox.ended() => Ok(Err(error.into())),
            Err(error) = self.show_refusals(&mut refusals, completed) => Ok(Err(error)),
            never = self.start_job(started) => match never {},
            () = self.drained() => Err(Cut::Drained),
            () = self.out_of_time() => Err(Cut::Because("the job is past `timeout` in [resources]")),
            () = self.forgotten() => Err(Cut::Because("GitHub no longer knows this runner")),
            () = stop.insisted() => Err(Cut::Because("a second signal came")),
        };
        let has_job = *self.has_job.borrow();
        let ran = match waited {
            Ok(Ok((code, said))) if !has_job => Err(Error::NoJob { code, said }),
            Ok(Ok(_)) => {
                tokio::select! {
                    () = self.save_cache() => {}
                    () = stop.insisted() => {}
                }
                self.say("the job has ended");
                Ok(())
            }
            Ok(Err(error)) => Err(error),
            Err(Cut::Drained) => Ok(()),
            Err(Cut::Because(reason)) => {
                self.say(&format!("stopping it, since {reason}"));
                // At this signal the runner program tells GitHub that its job is cancelled.
                handle.signal(libc::SIGINT);
                let _ = timeout(GRACE, ended).await;
                Ok(())
            }
        };
        if has_job {
            pool.metrics.count(metrics::JOBS_ENDED);
        }
        refusals.advance()?.iter().for_each(|line| self.say(line));
        ran
    }

    fn job_began(&self) {
        if !self.has_job.send_replace(true) {
            self.fleet.pool.job_began(self.workdir);
            self.say("running a job");
        }
    }

    async fn start_job(&self, mut hook: Hook) -> Infallible {
        let hint = hook.called().await;
        self.job_began();
        let mut answer = String::new();
        if !self.fleet.pool.config.cache.paths.is_empty() {
            answer = match timeout(CACHE_TIME, self.restore_cache(&hint)).await {
                Ok(Ok(done)) => format!("belljar: {done}\n"),
                Ok(Err(error)) => {
                    self.say(&error.with_causes());
                    "belljar: the cache could not be restored. The runner's log says why\n".into()
                }
                Err(_) => "belljar: the cache took too long to restore\n".into(),
            };
        }
        hook.answer(&answer).await;
        pending().await
    }

    async fn restore_cache(&self, hint: &str) -> Result<&'static str> {
        let pool = &self.fleet.pool;
        let Some(Access { read, write }) = self.access(hint).await? else {
            pool.metrics.count(metrics::CACHE_MISSES);
            return Ok("GitHub does not confirm which job this is, so it gets no cache");
        };
        if let Some(scope) = write {
            self.cache.get_or_init(|| scope);
        }
        for scope in &read {
            if pool
                .caches
                .restore(self.sandbox.stored(), scope, User::Job)
                .await?
            {
                pool.metrics.count(metrics::CACHE_HITS);
                return Ok("restored the cache");
            }
        }
        pool.metrics.count(metrics::CACHE_MISSES);
        Ok("there is no cache yet")
    }

    async fn access(&self, hint: &str) -> Result<Option<Access>> {
        let (registry, mut pauses) = (&self.fleet.registry, SCOPE_PAUSES.into_iter());
        let server = registry.settings.api.0.as_str();
        loop {
            let access =
                scope::access(&registry.api, server, self.registration.name(), hint).await?;
            match pauses.next() {
                Some(pause) if access.is_none() => sleep(pause).await,
                _ => return Ok(access),
            }
        }
    }

    async fn save_cache(&self) {
        let Some(scope) = self.cache.get() else {
            return;
        };
        let (pool, scopes) = (&self.fleet.pool, [scope.clone()]);
        let paths = pool.config.cache.paths.iter();
        let paths: Vec<&str> = paths.map(|path| path.value.as_str()).collect();
        let save = pool
            .caches
            .save(self.sandbox.stored(), &scopes, &paths, User::Job);
        match timeout(CACHE_TIME, save).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.say(&error.with_causes()),
            Err(_) => self.say("the cache took too long to save"),
        }
    }

    /// Keeps the audit log, and puts the refusals into the job's log at its end.
    async fn show_refusals(&self, refusals: &mut Refusals, mut hook: Hook) -> Result<Infallible> {
        let mut is_answered = false;
        loop {
            // Only the guest's words are lost if the tick comes in the middle of them.
            let is_called = timeout(AUDIT_TICK, hook.called()).await.is_ok();
            refusals.advance()?.iter().for_each(|line| self.say(line));
            if is_called && !std::mem::replace(&mut is_answered, true) {
                let warning =
                    |line: &str| format!("::warning::belljar {}\n", line.replace('%', "%25"));
                let answer: String = refusals.lines().map(warning).collect();
                let _ = timeout(LAST_HOOK_TIME, hook.answer(&answer)).await;
            } else if is_called {
                sleep(AUDIT_TICK).await;
            }
        }
    }

    /// Ends once a stop is requested and no job can come. Only GitHub can rule that out.
    async fn drained(&self) {
        self.fleet.stop.requested().await;
        if !*self.has_job.borrow() {
            let removed = timeout(CLEAN_UP, self.fleet.registry.remove(self.registration.id)).await;
            if !matches!(removed, Ok(Ok(false))) && !*self.has_job.borrow() {
                return;
            }
        }
        self.say("letting its job finish. A second signal cancels it");
        pending().await
    }

    async fn out_of_time(&self) {
        // This fails only without a sender, and `self` has one.
        let _ = self.has_job.subscribe().wait_for(|has_job| *has_job).await;
        sleep(self.fleet.job_time).await;
    }

    /// A job is root in its guest, and could keep the runner program alive to hold the slot.
    async fn forgotten(&self) {
        loop {
            sleep(POLL).await;
            match self.fleet.registry.find(self.registration.id).await {
                Ok(None) => return sleep(GRACE).await,
                Ok(Some(runner)) if runner.busy => self.job_began(),
                _ => {}
            }
        }
    }
}

/// The program's exit code, and the end of what it wrote.
async fn wait(mut process: Process) -> Result<(u8, String)> {
    // It may have ended already.
    let _ = process.stdin.shutdown().await;
    let (output, errors) =
        tokio::join!(last_words(Some(process.stdout)), last_words(process.stderr));
    let code = process.handle.wait().await?.code();
    Ok((code, format!("{output} {errors}").trim().into()))
}

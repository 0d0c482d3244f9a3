//! One attempt at a job: a new copy of the source, and a new guest.

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use belljar_policy::Policy;
use belljar_sandbox::TIMED_OUT;
use belljar_sandbox::{Builder, Death, Dirs, Error, ExitStatus, Process, Sandbox, Stream};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::changes::{Base, Recorder};
use super::outcome::MACHINERY;
use super::results::{AUDIT, Results, STDERR, STDOUT};
use super::trail::Trail;
use super::workdir::{JOBS, Workdirs};
use super::{Host, Job, Result, Status, Stop, logs};

const TICK: Duration = Duration::from_secs(1);
/// The report is written less often as a job goes on, but at least this often.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long the output that a dead guest left has to be read.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

pub(super) struct Attempt<'a> {
    pub job: &'a Job,
    pub host: &'a Host,
    pub dirs: &'a Dirs,
    pub policy: &'a Policy,
    pub results: &'a Results,
    pub stop: &'a Stop,
}

impl Attempt<'_> {
    /// Fails only if the result cannot be written.
    pub async fn run(&self) -> Result<()> {
        self.results.save()?;
        let workdir = Workdirs::open(self.dirs, JOBS).await;
        match workdir.and_then(|all| all.create(None)) {
            Ok(workdir) => {
                if let Err(error) = self.work_in(&workdir.share()).await {
                    self.fail(&error);
                }
                if let Err(error) = workdir.remove().await {
                    self.results.note(error.with_causes());
                }
            }
            Err(error) => self.fail(&error.into()),
        }
        Ok(self.results.save()?)
    }

    async fn work_in(&self, work: &Path) -> Result<()> {
        let recorder = Recorder {
            host: self.host,
            policy: self.policy,
            work,
        };
        let start = async {
            let commit = self.job.source.copy_to(work, self.results.dir()).await?;
            let base = recorder.begin(commit).await?;
            self.results.state().outcome.source.commit = base.commit.clone();
            Result::<_>::Ok((base, self.builder(work).start().await?))
        };
        let Some(started) = self.stop.unless_requested(start).await else {
            self.end(Status::Interrupted, self.interrupted());
            return Ok(());
        };
        let (base, sandbox) = started?;
        let ending = self.supervise(sandbox, &recorder, &base).await;

        // Whatever became of the guest, its files are there.
        let recorded = tokio::select! {
            recorded = self.checkpoint(&recorder, &base) => recorded,
            () = self.stop.insisted() => {
                self.results.note("the last changes were not recorded, at a second signal".into());
                Ok(())
            }
        };
        match ending {
            Ok((status, code)) => self.end(status, code),
            Err(error) => self.fail(&error),
        }
        recorded
    }

    fn builder(&self, work: &Path) -> Builder {
        let job = self.job;
        let mut builder = self
            .host
            .builder(work, self.policy.clone())
            .command(&job.command);
        if let Some(recipe) = &job.recipe {
            builder = builder.recipe(recipe.clone());
        }
        if let Some(user) = &job.user {
            builder = builder.user(user);
        }
        let variables = job.env.iter();
        variables.fold(builder, |builder, (name, value)| builder.env(name, value))
    }

    /// Runs the command to its end, and keeps the result current meanwhile.
    async fn supervise(
        &self,
        sandbox: Sandbox,
        recorder: &Recorder<'_>,
        base: &Base,
    ) -> Result<(Status, u8)> {
        self.results.state().outcome.vmm = Some(sandbox.stored().summary()?.vmm);
        let trail = Trail::new(sandbox.stored(), &self.results.dir().join(AUDIT));
        let interrupter = sandbox.interrupter();
        let pass_signals = async {
            interrupter.interrupt(self.stop.requested().await);
            self.stop.insisted().await;
            interrupter.interrupt(libc::SIGKILL);
            std::future::pending::<Infallible>().await
        };
        let attended = tokio::select! {
            attended = self.attend(&sandbox) => attended,
            Err(error) = self.keep_current(&trail) => Err(error),
            never = self.take_checkpoints(recorder, base) => match never {},
            never = pass_signals => match never {},
        };
        let was_stopped = self.stop.signal().is_some();
        let finished = sandbox.shutdown().await;
        self.follow(&trail)?;
        self.results.save()?;

        let code = finished?.exit_code;
        match attended {
            Err(error @ (Error::CommandNotFound(_) | Error::NotExecutable(..))) => {
                self.results.state().outcome.error = Some(error.with_causes());
                Ok((Status::Failed, error.exit_code()))
            }
            Err(error) => Err(error.into()),
            Ok(_) if was_stopped => Ok((Status::Interrupted, self.interrupted())),
            Ok(Some(ExitStatus::Code(TIMED_OUT))) => Ok((Status::Failed, TIMED_OUT)),
            Ok(_) if code == Some(TIMED_OUT) => Ok((Status::TimedOut, TIMED_OUT)),
            Ok(Some(ExitStatus::Code(0))) => Ok((Status::Succeeded, 0)),
            Ok(Some(status)) => {
                if status == ExitStatus::OutOfMemory {
                    let note = "the guest ran out of memory. Raise `memory` in [resources]";
                    self.results.note(note.into());
                }
                Ok((Status::Failed, status.code()))
            }
            Ok(None) => {
                Err(Error::Died(Death::ended("the guest ended before the command did")).into())
            }
        }
    }

    /// Runs the command into the logs. It has no status if the guest ended first.
    async fn attend(&self, sandbox: &Sandbox) -> belljar_sandbox::Result<Option<ExitStatus>> {
        let Process {
            mut stdin,
            stdout,
            stderr,
            handle,
            ..
        } = sandbox.spawn_main(None).await?;
        // It may have ended already.
        let _ = stdin.shutdown().await;
        let mut logged = std::pin::pin!(async {
            tokio::try_join!(self.log(Some(stdout), STDOUT), self.log(stderr, STDERR))?;
            Ok(handle.wait().await.ok())
        });
        tokio::select! {
            status = &mut logged => status,
            _ = sandbox.ended() => timeout(LAST_OUTPUT, logged).await.unwrap_or(Ok(None)),
        }
    }

    async fn log(&self, stream: Option<Stream>, name: &str) -> belljar_sandbox::Result<()> {
        let Some(stream) = stream else { return Ok(()) };
        let see = |bytes: &[u8]| self.results.state().tail.add(name == STDERR, bytes);
        if !logs::record(stream, &self.results.dir().join(name), see).await? {
            let limit = logs::MOST_BYTES >> 20;
            self.results
                .note(format!("{name} has only the first {limit}M"));
        }
        Ok(())
    }

    fn follow(&self, trail: &Trail) -> belljar_sandbox::Result<()> {
        trail.advance(|record| self.results.state().outcome.network.add(record))
    }

    async fn keep_current(&self, trail: &Trail) -> belljar_sandbox::Result<Infallible> {
        let began = Instant::now();
        let mut due = began;
        loop {
            self.follow(trail)?;
            if due <= Instant::now() {
                self.results.save()?;
                due = Instant::now() + LONGEST_PAUSE.min(began.elapsed() / 10);
            }
            sleep(TICK).await;
        }
    }

    async fn take_checkpoints(&self, recorder: &Recorder<'_>, base: &Base) -> Infallible {
        loop {
            sleep(self.job.checkpoint).await;
            // Files that change while they are read can spoil one, and the last one still stands.
            if let Err(error) = self.checkpoint(recorder, base).await {
                let notice = format!("a checkpoint failed: {}", error.with_causes());
                self.host.notice(&notice);
            }
        }
    }

    /// Records the changes and collects the files. Either is kept if the other fails.
    async fn checkpoint(&self, recorder: &Recorder<'_>, base: &Base) -> Result<()> {
        let record = async {
            let snapshot = recorder.snapshot(base, self.results.dir()).await?;
            Result::<_>::Ok(self.results.set_changes(snapshot)?)
        };
        let (recorded, collected) = tokio::join!(record, self.collect(recorder.work));
        self.results.save()?;
        recorded.and(Ok(collected?))
    }

    async fn collect(&self, work: &Path) -> belljar_sandbox::Result<()> {
        if self.job.collect.is_empty() {
            return Ok(());
        }
        let out = self.results.dir();
        let staged = tempfile::tempdir_in(out).map_err(Error::file("write in", out))?;
        let (patterns, rules) = (self.job.collect.clone(), self.policy.files.clone());
        let work = work.to_owned();
        let collect = move || Ok((patterns.collect(&work, &rules, staged.path())?, staged));
        let collected: std::io::Result<_> = tokio::task::spawn_blocking(collect)
            .await
            .map_err(Error::io("collect the files"))?;
        let (harvest, staged) = collected.map_err(Error::io("collect the files"))?;
        self.results.set_collected(&staged, harvest)
    }

    fn interrupted(&self) -> u8 {
        let signal = self.stop.signal().and_then(|signal| signal.try_into().ok());
        ExitStatus::Signal(signal.unwrap_or_default()).code()
    }

    fn end(&self, status: Status, exit_code: u8) {
        let outcome = &mut self.results.state().outcome;
        (outcome.status, outcome.exit_code) = (status, Some(exit_code));
    }

    /// The first failure of the machinery is the cause, and later ones are notes.
    fn fail(&self, error: &super::Error) {
        let outcome = &mut self.results.state().outcome;
        match outcome.status {
            Status::Error => return outcome.notes.push(error.with_causes()),
            Status::Unfinished => {}
            _ => {
                let note = format!("the command itself {}", outcome.verdict());
                outcome.notes.push(note);
            }
        }
        (outcome.status, outcome.exit_code) = (Status::Error, Some(MACHINERY));
        outcome.error = Some(error.with_causes());
    }
}

//! One attempt at a job, with a new copy of the source and a new guest.
//!
//! A *checkpoint* saves the job's changes so far, and the files that match its `collect` patterns,
//! in the result directory. One is made periodically, and one at the end.

use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use belljar_sandbox::policy::Policy;
use belljar_sandbox::{
    Builder, Death, Diagnostic, Dirs, Error as SandboxError, ExitStatus, Outcome as SandboxOutcome,
    Process, Sandbox, StoredSandbox, Stream, TIMED_OUT,
};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tracing::{debug, error, info, warn};

use super::changes::{Base, Recorder};
use super::outcome::BELLJAR_FAILED;
use super::output::{self, MAX_LOG_BYTES, Saved};
use super::result_dir::{AUDIT, ResultDir, STDERR, STDOUT};
use super::{Error, Job, Result, kept, masked};
use crate::audit::AuditCopy;
use crate::blocking::spawn_blocking;
use crate::event::JobEvent;
use crate::host::Host;
use crate::status::Status;
use crate::step::StepError;
use crate::stop::Stop;
use crate::workdir::{JOBS, Workdir, Workdirs};

const AUDIT_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The result is saved less often as a job goes on, but at least this often.
const MAX_SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// How long the remaining output is read after the guest has died.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the job's guest has to record the linked worktrees on its own disk.
const WORKTREES_TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub(super) struct Attempt<'a> {
    job: &'a Job,
    host: &'a Host,
    policy: &'a Policy,
    result_dir: &'a ResultDir,
    stop: &'a Stop,
    /// The command's sandbox, once it has started.
    sandbox: OnceLock<StoredSandbox>,
    /// The debug log of a sandbox whose failure to start ended this attempt.
    failed_start_log: OnceLock<PathBuf>,
}

impl<'a> Attempt<'a> {
    pub fn new(
        job: &'a Job,
        host: &'a Host,
        policy: &'a Policy,
        result_dir: &'a ResultDir,
        stop: &'a Stop,
    ) -> Self {
        Self {
            job,
            host,
            policy,
            result_dir,
            stop,
            sandbox: OnceLock::new(),
            failed_start_log: OnceLock::new(),
        }
    }

    /// Runs the attempt in a new working directory, and saves the result. Then removes that
    /// directory, unless the result may lack some of the job's work.
    ///
    /// Fails only if the result cannot be written. Any other failure is recorded in the result.
    pub async fn run(self, dirs: &Dirs) -> Result<()> {
        let started = Instant::now();
        self.result_dir.save()?;
        let workdir = match create_workdir(dirs).await {
            Ok(workdir) => workdir,
            Err(error) => {
                self.record_error(&error);
                return Ok(self.result_dir.finish().await?);
            }
        };
        if let Err(error) = self.run_in(&workdir).await {
            self.record_error(&error);
        }
        let status = self.status();
        // Removing the working directory also removes the sandbox and its debug log.
        if status == Status::Error
            && let Err(error) = self.save_debug_log()
        {
            warn!(
                code = error.code(),
                "cannot add the debug log to the result"
            );
        }
        info!(%status, elapsed = ?started.elapsed(), "the attempt has ended");
        self.finish(workdir).await
    }

    /// Writes the final result to the disk. Only then removes `workdir`, if it has no work that the
    /// result may lack.
    async fn finish(&self, workdir: Workdir) -> Result<()> {
        let copy = workdir.workspace();
        let has_work = workdir.is_kept();
        let keeps_copy = has_work && (self.status() == Status::Error || self.result_dir.has_gaps());
        self.set_copy(keeps_copy.then_some(&copy));
        let written = self.result_dir.finish().await;
        match written {
            Err(source) if has_work => {
                self.set_copy(Some(&copy));
                // `result.json` may have been written, and says that there is no copy.
                if let Err(error) = self.result_dir.save() {
                    debug!(code = error.code(), "cannot name the copy in the result");
                }
                return Err(Error::ResultNotWritten { copy, source });
            }
            _ if keeps_copy => self.host.report(&JobEvent::CopyKept(copy)),
            _ => {
                if let Err(error) = workdir.remove().await {
                    warn!(code = error.code(), "cannot remove the working directory");
                    self.result_dir.add_note(self.host.describe(&error));
                    self.result_dir.finish().await?;
                }
            }
        }
        Ok(written?)
    }

    /// Copies the source into `workdir`, runs the command there, and records what it changed. Sets
    /// the job's status, which is `Interrupted` if a stop is requested before the sandbox has
    /// started.
    async fn run_in(&self, workdir: &Workdir) -> Result<()> {
        let workspace = &workdir.workspace();
        let recorder = Recorder {
            host: self.host,
            job_policy: self.policy,
            workspace,
        };
        let Some(started) = self.stop.unless_requested(self.start(&recorder)).await else {
            self.set_status(Status::Interrupted, self.interrupted_exit_code());
            return Ok(());
        };
        let (base, sandbox) = started?;
        kept::mark(workdir, &self.result_dir.outcome())?;
        self.set_copy(Some(workspace));
        self.result_dir.save()?;
        let ending = self.supervise(sandbox, workdir, &recorder, &base).await;

        // The files are on the host, so they can be recorded even if the guest has died.
        let recorded = tokio::select! {
            recorded = self.checkpoint(&recorder, &base, true) => recorded,
            () = self.stop.forced() => {
                let note = "the last changes were not recorded, because of a second signal";
                self.result_dir.add_gap(note.into());
                Ok(())
            }
        };
        match ending {
            Ok((status, exit_code)) => self.set_status(status, exit_code),
            Err(error) => self.record_error(&error),
        }
        recorded
    }

    /// Copies the source, records its initial state, and boots the command's sandbox.
    async fn start(&self, recorder: &Recorder<'_>) -> Result<(Base, Sandbox)> {
        let workspace = recorder.workspace;
        let started = Instant::now();
        let commit = self
            .job
            .source
            .copy_to(workspace, self.result_dir.path())
            .await?;
        if let Some(note) =
            masked::mask_copy(&self.job.source, workspace, self.policy, self.host).await?
        {
            self.result_dir.add_note(note);
        }
        info!(elapsed = ?started.elapsed(), "copied the source");

        let started = Instant::now();
        let base = recorder.record_base(commit).await?;
        self.result_dir.lock_state().outcome.source.commit = base.commit.clone();
        info!(elapsed = ?started.elapsed(), "recorded the initial state");

        let started = Instant::now();
        let sandbox = self.builder(workspace).start().await?;
        self.sandbox.get_or_init(|| sandbox.stored().clone());
        info!(sandbox = %sandbox.name(), elapsed = ?started.elapsed(), "started the job's sandbox");
        Ok((base, sandbox))
    }

    /// Returns the builder for the command's sandbox.
    fn builder(&self, workspace: &Path) -> Builder {
        let job = self.job;
        let mut builder = masked::builder(&job.source, workspace, self.policy.clone(), self.host)
            .command(&job.command);
        if let Some(recipe) = &job.recipe {
            builder = builder.recipe(recipe.clone());
        }
        if let Some(user) = &job.user {
            builder = builder.user(user);
        }
        for (name, value) in &job.env {
            builder = builder.env(name, value);
        }
        builder
    }

    /// Runs the command while keeping the result up to date, and then shuts the sandbox down. A
    /// first stop request forwards its signal to the command, and a second one kills the command.
    ///
    /// Returns the job's status and exit code.
    async fn supervise(
        &self,
        sandbox: Sandbox,
        workdir: &Workdir,
        recorder: &Recorder<'_>,
        base: &Base,
    ) -> Result<(Status, u8)> {
        let started = Instant::now();
        self.result_dir.lock_state().outcome.vmm = Some(sandbox.stored().summary()?.vmm);
        let audit = AuditCopy::new(sandbox.stored(), &self.result_dir.path().join(AUDIT));
        let interrupter = sandbox.interrupter();
        let forward_signals = async {
            interrupter.interrupt(self.stop.requested().await);
            self.stop.forced().await;
            interrupter.interrupt(libc::SIGKILL);
            std::future::pending::<Infallible>().await
        };
        let command_result = tokio::select! {
            result = self.run_command(&sandbox, workdir.path()) => result,
            Err(error) = self.save_periodically(&audit) => Err(error),
            never = self.checkpoint_periodically(&sandbox, recorder, base) => match never {},
            never = forward_signals => match never {},
        };
        info!(elapsed = ?started.elapsed(), "the job's command has ended");

        let was_stopped = self.stop.signal().is_some();
        if let Err(error) = self.record_outside_worktrees(&sandbox, recorder).await {
            self.result_dir.add_gap(self.host.describe(&error));
        }
        let finished = sandbox.shutdown().await;
        self.update_network_totals(&audit)?;
        self.result_dir.save()?;

        let timed_out = finished?.outcome == Some(SandboxOutcome::TimedOut);
        match command_result {
            Err(error @ (SandboxError::CommandNotFound(_) | SandboxError::NotExecutable(..))) => {
                self.set_error(&error);
                Ok((Status::Failed, error.exit_code()))
            }
            Err(error) => Err(error.into()),
            Ok(_) if was_stopped => Ok((Status::Interrupted, self.interrupted_exit_code())),
            Ok(_) if timed_out => Ok((Status::TimedOut, TIMED_OUT)),
            Ok(Some(ExitStatus::Code(0))) => Ok((Status::Succeeded, 0)),
            Ok(Some(status)) => {
                if status == ExitStatus::OutOfMemory {
                    let note = "the guest ran out of memory. Raise `memory` in [resources]";
                    self.result_dir.add_note(note.into());
                }
                Ok((Status::Failed, status.code()))
            }
            Ok(None) => {
                let death = Death::ended("the guest ended before the command did");
                Err(SandboxError::Died(death).into())
            }
        }
    }

    /// Has the job's guest record the linked worktrees on its own disk, before that is deleted.
    async fn record_outside_worktrees(
        &self,
        sandbox: &Sandbox,
        recorder: &Recorder<'_>,
    ) -> Result<()> {
        let failed = |reason| Err(StepError::failed("record a linked worktree", reason).into());
        tokio::select! {
            biased;
            recorded = recorder.record_outside_worktrees(sandbox) => recorded,
            () = sleep(WORKTREES_TIMEOUT) => failed("it took too long"),
            () = self.stop.forced() => failed("belljar got a second signal"),
        }
    }

    /// Runs the command with an empty stdin, and saves its output. What a log cannot hold goes to
    /// `overflow_dir`. Returns `None` if the guest ended first.
    async fn run_command(
        &self,
        sandbox: &Sandbox,
        overflow_dir: &Path,
    ) -> belljar_sandbox::Result<Option<ExitStatus>> {
        let Process {
            mut stdin,
            stdout,
            stderr,
            handle,
            ..
        } = sandbox.spawn_main(None).await?;
        // This fails only if the command has exited already.
        let _ = stdin.shutdown().await;
        let mut completion = std::pin::pin!(async {
            tokio::try_join!(
                self.save_output(Some(stdout), STDOUT, overflow_dir),
                self.save_output(stderr, STDERR, overflow_dir)
            )?;
            // Waiting fails if the guest has died, and the shutdown reports the cause.
            Ok(handle.wait().await.ok())
        });
        tokio::select! {
            status = &mut completion => status,
            _ = sandbox.ended() => timeout(OUTPUT_DRAIN_TIMEOUT, completion).await.unwrap_or(Ok(None)),
        }
    }

    /// Copies `stream` to a file in the result, and keeps its last lines for the report. Past the
    /// file's size limit, the rest goes to a file in `overflow_dir`, which a note names.
    async fn save_output(
        &self,
        stream: Option<Stream>,
        file_name: &str,
        overflow_dir: &Path,
    ) -> belljar_sandbox::Result<()> {
        let Some(stream) = stream else { return Ok(()) };
        let path = self.result_dir.path().join(file_name);
        let add_to_tail = |bytes: &[u8]| {
            self.result_dir
                .lock_state()
                .tail
                .add(file_name == STDERR, bytes)
        };
        let overflow = overflow_dir.join(format!("{file_name}.rest"));
        let saved = output::copy_to_log(stream, &path, &overflow, add_to_tail)
            .await
            .map_err(SandboxError::file("write", &path))?;
        let rest = match saved {
            Saved::Whole => return Ok(()),
            Saved::Overflowed => "The rest",
            Saved::Cut => "As much of the rest as there was room for",
        };
        let limit = MAX_LOG_BYTES >> 20;
        self.result_dir.add_gap(format!(
            "{file_name} has only the first {limit}M. {rest} is in {overflow:?}"
        ));
        Ok(())
    }

    /// Copies the new audit records to the result, and adds them to the outcome's totals.
    fn update_network_totals(&self, audit: &AuditCopy) -> belljar_sandbox::Result<()> {
        audit.update(|record| self.result_dir.lock_state().outcome.network.add(record))
    }

    /// Keeps the audit log's copy, `result.json` and the report up to date. Returns only on error.
    async fn save_periodically(&self, audit: &AuditCopy) -> belljar_sandbox::Result<Infallible> {
        let started = Instant::now();
        let mut next_save = started;
        loop {
            self.update_network_totals(audit)?;
            if next_save <= Instant::now() {
                self.result_dir.save()?;
                next_save = Instant::now() + MAX_SAVE_INTERVAL.min(started.elapsed() / 10);
            }
            sleep(AUDIT_POLL_INTERVAL).await;
        }
    }

    /// Makes a checkpoint at the job's interval, forever. A failure is only reported.
    async fn checkpoint_periodically(
        &self,
        sandbox: &Sandbox,
        recorder: &Recorder<'_>,
        base: &Base,
    ) -> Infallible {
        loop {
            sleep(self.job.checkpoint_interval).await;
            if let Err(error) = self.record_outside_worktrees(sandbox, recorder).await {
                warn!(code = error.code(), "a checkpoint lacks a linked worktree");
            }
            // A checkpoint can fail because files change while they are read. The previous
            // checkpoint then stays in the result.
            if let Err(error) = self.checkpoint(recorder, base, false).await {
                warn!(code = error.code(), "a checkpoint failed");
                self.host
                    .report(&JobEvent::CheckpointFailed(error.report()));
            }
        }
    }

    /// Records the changes, collects the files, and saves the result. If recording or collecting
    /// fails, the output of the other is still saved.
    async fn checkpoint(&self, recorder: &Recorder<'_>, base: &Base, is_last: bool) -> Result<()> {
        let started = Instant::now();
        let (recorded, collected) = tokio::join!(
            self.record_changes(recorder, base, is_last),
            self.collect_files(recorder.workspace)
        );
        self.result_dir.save()?;
        // Only one error can be returned, so the other is logged.
        if collected.is_err()
            && let Err(error) = &recorded
        {
            warn!(code = error.code(), "cannot record the changes");
        }
        collected?;
        recorded?;
        info!(elapsed = ?started.elapsed(), "saved a checkpoint");
        Ok(())
    }

    /// Boots a sandbox that runs git, and replaces the result's patch and bundle with its output.
    async fn record_changes(
        &self,
        recorder: &Recorder<'_>,
        base: &Base,
        is_last: bool,
    ) -> Result<()> {
        let snapshot = recorder
            .snapshot(base, &self.result_dir.temp_dir()?, is_last)
            .await?;
        Ok(self.result_dir.set_changes(snapshot)?)
    }

    /// Copies the files that match the job's `collect` patterns into the result. They replace the
    /// files of the previous checkpoint.
    async fn collect_files(&self, workspace: &Path) -> belljar_sandbox::Result<()> {
        const ACTION: &str = "collect the files";
        if self.job.collect.is_empty() {
            return Ok(());
        }
        let out = &self.result_dir.temp_dir()?;
        let temp_dir = tempfile::tempdir_in(out).map_err(SandboxError::file("write in", out))?;
        let patterns = self.job.collect.clone();
        let rules = self.policy.files.clone();
        let workspace = workspace.to_owned();
        // The thread owns the directory, so a cancelled checkpoint removes it only after the copy.
        let collect = move || {
            (
                patterns.collect(&workspace, &rules, temp_dir.path()),
                temp_dir,
            )
        };
        let (collection, temp_dir) = spawn_blocking(collect)
            .await
            .map_err(SandboxError::io(ACTION))?;
        let collection = collection.map_err(SandboxError::io(ACTION))?;
        self.result_dir.set_collected(&temp_dir, collection)
    }

    /// Copies the debug log of the failed start, or else of the command's sandbox, into the result.
    /// Does nothing if there is no log.
    fn save_debug_log(&self) -> belljar_sandbox::Result<()> {
        let log = if let Some(path) = self.failed_start_log.get() {
            fs::read_to_string(path).map_err(SandboxError::file("read", path))
        } else if let Some(sandbox) = self.sandbox.get() {
            sandbox.debug_log()
        } else {
            return Ok(());
        };
        if let Err(SandboxError::NoDebugLog(_)) = log {
            debug!("the result gets no debug log, because logging is off");
            return Ok(());
        }
        self.result_dir.set_debug_log(&log?)
    }

    /// Returns 128 plus the signal that requested the stop.
    fn interrupted_exit_code(&self) -> u8 {
        let signal = self.stop.signal().and_then(|signal| signal.try_into().ok());
        ExitStatus::Signal(signal.unwrap_or_default()).code()
    }

    fn status(&self) -> Status {
        self.result_dir.lock_state().outcome.status
    }

    fn set_status(&self, status: Status, exit_code: u8) {
        let outcome = &mut self.result_dir.lock_state().outcome;
        outcome.status = status;
        outcome.exit_code = Some(exit_code);
    }

    fn set_copy(&self, copy: Option<&Path>) {
        let copy = copy.map(|path| path.to_string_lossy().into());
        self.result_dir.lock_state().outcome.copy = copy;
    }

    /// Sets the outcome's `error` and `error_code`.
    fn set_error(&self, error: &impl Diagnostic) {
        let text = self.host.describe(error);
        let outcome = &mut self.result_dir.lock_state().outcome;
        outcome.error = Some(text);
        outcome.error_code = Some(error.code().into());
    }

    /// Records a failure of belljar, and sets the status to `Error`. The first failure becomes the
    /// outcome's error, and later ones become notes. A status that the command had already reached
    /// is kept as a note.
    fn record_error(&self, error: &Error) {
        error!(code = error.code(), "the job cannot be completed");
        match self.status() {
            Status::Error => {
                self.result_dir.add_note(self.host.describe(error));
                return;
            }
            Status::Unfinished => {}
            _ => {
                let verdict = self.result_dir.lock_state().outcome.verdict();
                self.result_dir
                    .add_note(format!("the command itself {verdict}"));
            }
        }
        self.set_status(Status::Error, BELLJAR_FAILED);
        self.set_error(error);
        if let Error::Sandbox(SandboxError::Start(start)) = error {
            self.failed_start_log.get_or_init(|| start.log.clone());
        }
    }
}

/// Creates and locks a working directory, after removing those that killed jobs left behind
/// without any work in them.
async fn create_workdir(dirs: &Dirs) -> Result<Workdir> {
    Ok(Workdirs::lock(dirs, JOBS).await?.create(None)?)
}

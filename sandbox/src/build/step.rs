//! Runs one build step in a sandbox of its own, and stores its changes as a layer.
//!
//! A step is a Dockerfile's `RUN`, or the commands that install something on a sandbox's image. A
//! layer is a tar of changes to an image.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use belljar_images::{Image, StepLock, Store};
use belljar_logging::LogFile;
use belljar_policy::{Mode, Policy};
use belljar_supervisor::workspace::Held;
use belljar_supervisor::{Finished, Outcome, RunningSandbox, Spec};
use tokio::io::AsyncWriteExt;
use tracing::{info, warn};

use super::boot::{fetch_kernel, probe_backend};
use super::mounts::StepMounts;
use super::output::Transcript;
use super::stage::{SharedStage, blocking};
use crate::event::{Event, Reporter, supervisor_event_sink, with_host_packages};
use crate::host_info::missing_packages;
use crate::plan::StepPlanner;
use crate::{Command, Error, ExitStatus, Result};

/// Runs the steps of one build.
pub(crate) struct StepRunner {
    pub planner: StepPlanner,
    pub store: Store,
    pub reporter: Arc<dyn Reporter>,
    /// Whether output is reported as it comes, and not only after a failure.
    pub streams_output: bool,
    /// Whether the user has yet to be told that guests are emulated. The next step to start reports
    /// that, and clears this flag.
    pub reports_emulation: AtomicBool,
}

/// The commands of one step, and what they run under.
pub(super) struct Step {
    /// Pairs of a name for error messages and a command.
    pub commands: Vec<(String, Command)>,
    pub user: Option<String>,
    pub policy: Policy,
    /// The label of the progress indicator, if the step has one.
    pub activity: Option<String>,
}

impl StepRunner {
    pub fn new(planner: StepPlanner, store: Store, reporter: &Arc<dyn Reporter>) -> Self {
        Self {
            planner,
            store,
            reporter: Arc::clone(reporter),
            streams_output: false,
            reports_emulation: AtomicBool::new(false),
        }
    }

    /// Runs `step` in a new sandbox that boots from `stage`, and adds the changes to `stage` and to
    /// the cache. If the step fails, neither changes.
    pub(super) async fn run(&self, stage: &SharedStage, lock: StepLock, step: Step) -> Result<()> {
        self.run_with_mounts(stage, lock, step, StepMounts::default())
            .await
    }

    /// Like [`run`](Self::run), for a step that also sees `mounts`.
    pub(super) async fn run_with_mounts(
        &self,
        stage: &SharedStage,
        mut lock: StepLock,
        step: Step,
        mounts: StepMounts,
    ) -> Result<()> {
        let image = stage
            .run_blocking(|stage, reporter| Ok(stage.bootable_image(reporter)?))
            .await?;
        let activity = step.activity.as_deref();
        let progress = activity.map(|label| ProgressGuard::begin(&*self.reporter, label));
        Box::pin(self.run_in_sandbox(image, &mut lock, step, mounts)).await?;
        drop(progress);
        stage
            .run_blocking(|stage, reporter| Ok(stage.commit(lock, reporter)?))
            .await
    }

    /// Like [`run`](Self::run), in a sandbox that boots from `image`. `stage` gets only the changes.
    pub(super) async fn run_on_image(
        &self,
        image: Image,
        stage: &SharedStage,
        mut lock: StepLock,
        step: Step,
    ) -> Result<()> {
        Box::pin(self.run_in_sandbox(image, &mut lock, step, StepMounts::default())).await?;
        stage
            .run_blocking(|stage, reporter| Ok(stage.commit(lock, reporter)?))
            .await
    }

    /// Boots `image`, runs the step's commands, and writes their changes to the file of `lock`.
    /// Fails at the first command that fails.
    ///
    /// The sandbox's directory is then removed. It stays, for its logs, if a command failed or the
    /// network rules were not enforced.
    async fn run_in_sandbox(
        &self,
        image: Image,
        lock: &mut StepLock,
        step: Step,
        mounts: StepMounts,
    ) -> Result<()> {
        let started = Instant::now();
        let spec = self.planner.plan(step.policy, step.user)?;
        let max_layer_bytes = max_layer_bytes(&image, &spec)?;
        let keeps_audit_log = spec.policy.network.mode != Mode::Enforce;
        // This is declared before the sandbox, so that it is dropped after the guest has ended.
        let mut directory = RemoveOnDrop(None);
        let sandbox = self.start(spec, image).await?;
        directory.0 = Some(sandbox.stored().path().into());

        let mut mounted = mounts.mount(&sandbox).await?;
        let mut transcript = Transcript::new(self.streams_output.then_some(&*self.reporter));
        transcript.secrets = mounted.finder.clone();
        let mut last_command = String::new();
        let mut status = ExitStatus::Code(0);
        for (name, command) in step.commands {
            last_command = name;
            let command = mounted.add_variables(command);
            status = run_to_completion(&sandbox, command, &transcript).await?;
            if status != ExitStatus::Code(0) {
                break;
            }
        }
        if status == ExitStatus::Code(0) {
            mounted
                .export(&sandbox, lock, max_layer_bytes, &*self.reporter)
                .await?;
        }
        let finished = sandbox.shutdown().await?;
        // A step has no main command, so its sandbox has an outcome only after a timeout.
        let outcome = finished.outcome.unwrap_or(status.into());
        info!(sandbox = %finished.name, ?outcome, elapsed = ?started.elapsed(), "a build step has ended");

        if outcome != Outcome::Exited(0) {
            directory.keep();
            return Err(super::Error::Step {
                what: last_command,
                outcome,
                sandbox: finished.name,
                output: transcript.tail(),
            }
            .into());
        }
        self.handle_failed_connections(&finished, lock);
        if keeps_audit_log {
            directory.keep();
            self.reporter.event(&Event::StepAuditKept(finished.name));
        }
        Ok(())
    }

    /// Boots the step's sandbox. First fetches the kernel if it is not cached, and installs missing
    /// host packages if the reporter agrees.
    async fn start(&self, spec: Spec, image: Image) -> Result<RunningSandbox> {
        if self.reports_emulation.swap(false, Relaxed) {
            self.reporter.event(&Event::Emulated);
        }
        probe_backend(&spec.machine)?;
        let store = self.store.clone();
        let reporter = Arc::clone(&self.reporter);
        let choice = spec.machine.options.kernel.clone();
        let backend_packages = missing_packages(spec.machine.backend);
        let boot = blocking(move || {
            with_host_packages(&*reporter, || {
                store.require_packages(&image.id, &choice, backend_packages)
            })?;
            Ok(fetch_kernel(&store, &choice, &*reporter)?.with_image(image))
        });
        let events = supervisor_event_sink(&self.reporter);
        belljar_supervisor::start(spec, boot.await?, events, LogFile::new()).await
    }

    /// Ties a successful step's cache entry to the network rules if they refused a connection. If a
    /// request failed, the step is not cached at all: it can succeed without its download, as
    /// `curl … | sh` does.
    fn handle_failed_connections(&self, finished: &Finished, lock: &mut StepLock) {
        if finished.egress.refused > 0 {
            lock.mark_rule_dependent();
        }
        if finished.egress.failed > 0 {
            lock.mark_provisional();
            self.reporter.event(&Event::StepMayBeIncomplete);
        }
    }
}

/// Runs `command` with no input, and adds its output to `transcript`.
async fn run_to_completion(
    sandbox: &RunningSandbox,
    command: Command,
    transcript: &Transcript<'_>,
) -> Result<ExitStatus> {
    let mut process = sandbox.spawn(command).await?;
    // This fails only if the process has ended already.
    let _ = process.stdin.shutdown().await;
    tokio::join!(
        transcript.read_to_end(Some(process.stdout)),
        transcript.read_to_end(process.stderr)
    );
    process.handle.wait().await
}

/// Returns the limit on a step's layer: the size of its disk plus that of its image. The image
/// counts because a step that renames a directory puts all of its files in the layer.
fn max_layer_bytes(image: &Image, spec: &Spec) -> Result<u64> {
    let erofs = std::fs::metadata(&image.erofs).map_err(Error::file("read", &image.erofs))?;
    Ok(spec.machine.disk_bytes.saturating_add(erofs.len()))
}

/// Removes a step's sandbox directory, unless it is kept for its logs.
struct RemoveOnDrop(Option<PathBuf>);

impl RemoveOnDrop {
    fn keep(&mut self) {
        self.0 = None;
    }
}

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        if let Some(path) = &self.0
            && let Err(error) = Held::remove_dir(path)
        {
            warn!(
                code = error.code(),
                ?path,
                "cannot remove a build step's sandbox"
            );
        }
    }
}

/// Shows a progress indicator until it is dropped.
struct ProgressGuard<'a>(&'a dyn Reporter);

impl<'a> ProgressGuard<'a> {
    fn begin(reporter: &'a dyn Reporter, label: &str) -> Self {
        reporter.begin(label, None);
        Self(reporter)
    }
}

impl Drop for ProgressGuard<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}

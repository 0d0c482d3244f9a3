//! A running sandbox, from the end of its start to its shutdown.
//!
//! "The machine" is the VM with the host processes that run it. A kept sandbox is one whose disk
//! stays after the shutdown, so that it can be started again.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use belljar_policy::Span as TimeSpan;
use belljar_protocol::{Purpose, Request};
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tracing::{Instrument, Span, error, info, warn};

use crate::clock;
use crate::console::{Console, SharedLog, Source};
use crate::egress::{self, Egress};
use crate::error::{Diagnostic, Error, Result};
use crate::event::{EventSink, RunEvent, Step};
use crate::guest::OwnedGuest;
use crate::inbox::Inbox;
use crate::name::Name;
use crate::outcome::{Finished, Outcome};
use crate::process::{Command, Defaults, Process, Spawner, Terminal};
use crate::reserve::Reserve;
use crate::service::Service;
use crate::spec::{Boot, Spec};
use crate::state::OwnedDir;
use crate::step;
use crate::stop::{self, Interrupter, StopState};
use crate::stored::StoredSandbox;
use crate::workspace::{self, Workspace};

/// How long a guest has to power off before its machine is killed.
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a guest has to write back what it has cached.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

/// A guest that is running. Dropping it kills the guest; [`shutdown`](Self::shutdown) is gentler.
pub struct RunningSandbox {
    // Fields are dropped in this order, so the machine is dead before its directory is unlocked.
    /// Tasks that serve the guest. They end when the shutdown begins.
    guest_tasks: JoinSet<()>,
    /// The control socket and the time limit, which must work during the shutdown too.
    control_tasks: JoinSet<()>,
    guest: OwnedGuest,
    spawner: Spawner,
    /// The exit code for a main command that could not be started.
    spawn_failure: OnceLock<u8>,
    console: Arc<OnceLock<Console>>,
    log: SharedLog,
    interrupter: Interrupter,
    stop_state: Arc<StopState>,
    egress: Egress,
    inbox: Inbox,
    stored: StoredSandbox,
    workspace: Workspace,
    reserve: Reserve,
    events: EventSink,
    /// Routes `tracing` events to this sandbox's debug log.
    span: Span,
    dir: OwnedDir,
}

impl RunningSandbox {
    /// Completes the start of a guest that has been set up. Spawns the tasks for the time limit,
    /// the guest's clock, the ports, the control socket and passing the host's file changes to the
    /// guest, and marks `dir` as started.
    ///
    /// If this fails, the machine's processes have exited and their output has been logged.
    #[expect(clippy::too_many_arguments, reason = "each is a part of the sandbox")]
    pub(crate) async fn new(
        spec: &Spec,
        boot: &Boot,
        mut dir: OwnedDir,
        guest: OwnedGuest,
        mut egress: Egress,
        mut workspace: Workspace,
        reserve: Reserve,
        events: EventSink,
    ) -> Result<Self> {
        let log = SharedLog::new(dir.path());
        let [(stdout_id, late_stdout), (stderr_id, late_stderr)] =
            [guest.expect_connections(), guest.expect_connections()];
        let spawner = Spawner {
            late_output: [stdout_id, stderr_id],
            guest: guest.clone(),
            defaults: Defaults::new(&spec.guest, &boot.image_config),
            signals: broadcast::Sender::new(4),
        };
        let stop_state = Arc::default();
        let (interrupter, stop_task) = stop::watchdog(
            spawner.clone(),
            Arc::clone(&stop_state),
            spec.policy.resources.timeout.map(TimeSpan::duration),
            events.clone(),
        );
        let mut control_tasks = JoinSet::new();
        control_tasks.spawn(stop_task.in_current_span());

        let mut guest_tasks = JoinSet::new();
        guest_tasks.spawn(clock::synchronize(guest.clone()).in_current_span());
        guest_tasks.spawn(reserve.attach(&guest).await.in_current_span());
        for (source, streams) in [(Source::Stdout, late_stdout), (Source::Stderr, late_stderr)] {
            guest_tasks.spawn(log.clone().record_all(source, streams).in_current_span());
        }
        let inbox = Inbox::new(dir.name().clone(), events.clone());
        let start_listeners = async {
            egress.attach(&guest, &mut guest_tasks).await?;
            // A build step has no user to ask, and the desktop programs must not end up in its
            // layer.
            if spec.guest.purpose != Purpose::Step {
                guest_tasks.spawn(inbox.listen(&guest).await?.in_current_span());
            }
            if let Some(signing) = crate::signing::listen(spec, &guest, &events).await? {
                guest_tasks.spawn(signing.in_current_span());
            }
            dir.take_listener()
        };
        let control_listener = match start_listeners.await {
            Ok(listener) => listener,
            Err(error) => {
                guest.kill_and_wait().await;
                return Err(error);
            }
        };

        let console = Arc::default();
        let service = Service {
            name: dir.name().clone(),
            console: Arc::clone(&console),
            log: log.clone(),
            spawner: spawner.clone(),
            interrupter: interrupter.clone(),
            egress: egress.controller(guest.clone()),
            inbox: inbox.clone(),
        };
        control_tasks.spawn(service.serve(control_listener).in_current_span());
        dir.commit();
        workspace.attach(&guest, &mut guest_tasks);
        Ok(Self {
            guest_tasks,
            control_tasks,
            guest,
            spawner,
            spawn_failure: OnceLock::new(),
            console,
            log,
            interrupter,
            stop_state,
            egress,
            inbox,
            stored: StoredSandbox::at(dir.name().clone(), dir.path().into()),
            workspace,
            reserve,
            events,
            span: Span::current(),
            dir,
        })
    }

    /// Returns the sandbox's name.
    pub fn name(&self) -> &Name {
        self.dir.name()
    }

    /// Returns a handle to the sandbox's state on disk, like the one that other processes use.
    pub fn stored(&self) -> &StoredSandbox {
        &self.stored
    }

    pub(crate) fn output_log(&self) -> SharedLog {
        self.log.clone()
    }

    /// Lets other processes attach to `console`.
    pub(crate) fn set_console(&self, console: Console) {
        self.console.get_or_init(|| console);
    }

    /// Starts the main command, whose end becomes the sandbox's [`Outcome`].
    pub async fn spawn_main(&self, terminal: Option<Terminal>) -> Result<Process> {
        let command = self.spawner.defaults.main.clone().terminal(terminal);
        let spawned = self.spawn(command).await;
        let _entered = self.span.enter();
        match &spawned {
            Ok(process) => {
                self.stop_state
                    .main_process
                    .get_or_init(|| process.handle.clone());
                self.events.reached(Step::CommandStarted);
            }
            Err(error) => {
                warn!(code = error.code(), "cannot start the main command");
                self.spawn_failure.get_or_init(|| error.exit_code());
            }
        }
        spawned
    }

    /// Starts a process.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        let spawn = self.spawner.spawn(command);
        spawn.instrument(self.span.clone()).await
    }

    /// Returns a handle that stops the sandbox early. It works during the shutdown too.
    pub fn interrupter(&self) -> Interrupter {
        self.interrupter.clone()
    }

    /// Waits until the guest has ended by itself or has been killed, and returns the reason.
    pub async fn ended(&self) -> Error {
        self.guest.ended().await
    }

    /// Writes the changes that a build step made to its image's files to `file`, as a tar. Fails if
    /// the tar reaches `max_bytes`.
    pub async fn export_layer(&self, file: File, max_bytes: u64) -> Result<()> {
        step::receive_tar(&self.guest, Request::ExportLayer, file, max_bytes).await
    }

    /// Mounts files for a build step, in order.
    pub async fn mount_in_step(&self, mounts: Vec<step::Mount>) -> Result<()> {
        step::mount(&self.guest, mounts).await
    }

    /// Like [`export_layer`](Self::export_layer), and after it, for the step's mount at `index`.
    pub async fn export_mount(&self, index: usize, file: File, max_bytes: u64) -> Result<()> {
        let request = |stream| Request::ExportMount(index, stream);
        step::receive_tar(&self.guest, request, file, max_bytes).await
    }

    /// Returns the fake value that the guest has for the secret `name`.
    pub fn placeholder(&self, name: &str) -> Option<String> {
        let mut variables = self.egress.guest_env().into_iter();
        variables.find_map(|(other, value)| (other == name).then_some(value))
    }

    /// Keeps `text`, which the guest knows, out of the records of its connections.
    pub fn keep_out_of_logs(&self, text: &str) {
        self.egress.keep_out_of_logs(text);
    }

    /// Ends every process, powers the guest off, and records the end. The disk is deleted unless
    /// the sandbox is kept. A new sandbox whose command could not be started is never kept.
    ///
    /// Fails with [`Error::Died`] if the guest died without being asked to stop. The disk then
    /// stays too.
    pub async fn shutdown(mut self) -> Result<Finished> {
        let span = self.span.clone();
        let shutdown = async {
            let stopped = self.stop_guest().await;
            self.finish(stopped)
        };
        shutdown.instrument(span).await
    }

    /// Has the guest end its processes and flush a kept disk, then kills the machine in any case.
    async fn stop_guest(&mut self) -> Result<()> {
        self.events.reached(Step::CommandEnded);
        self.guest_tasks.shutdown().await;
        self.reserve.finish(&self.guest).await;
        let keep_disk = self.dir.is_kept();
        self.stop_state.flushing.store(keep_disk, Relaxed);
        let quiesce = Request::Quiesce { keep_disk };
        let quiesced = self
            .guest
            .call_with_timeout(FLUSH_TIMEOUT, "end its processes", quiesce)
            .await;
        if keep_disk {
            self.guest.power_off(POWER_OFF_TIMEOUT).await;
        }
        self.guest.kill_and_wait().await;
        self.control_tasks.shutdown().await;
        self.events.reached(Step::MachineExited);
        quiesced.map(drop)
    }

    /// Collects the summaries, records the end, and deletes the disk unless the sandbox is kept. A
    /// new sandbox whose main command could not be started is no longer kept.
    ///
    /// `stopped` is the result of `stop_guest`. If that is an error and nobody had interrupted the
    /// sandbox, the guest has died: this returns the error, and records no end.
    fn finish(&mut self, stopped: Result<()>) -> Result<Finished> {
        let outcome = self.outcome();
        let workspace = self.workspace.finish();
        let egress = self.egress.finish();
        if self.dir.runs_command() {
            egress::save_alarms(self.dir.path(), &egress);
        }
        if let Err(error) = stopped {
            if !self.stop_state.stopping.load(Relaxed) {
                error!(code = error.code(), "the guest died");
                return Err(error);
            }
            // The guest was asked to end and had to be killed, which does not count as dying.
            warn!(code = error.code(), "the guest did not shut down in order");
            self.events.send(RunEvent::Killed {
                error: error.report(),
                kept_disk: self.dir.is_kept(),
            });
        }
        if self.stop_state.main_process.get().is_none() && self.spawn_failure.get().is_some() {
            let holds_nothing = workspace::holds_nothing(self.dir.path());
            self.dir.stop_keeping(holds_nothing);
        }
        let exit_code = outcome.map(Outcome::exit_code);
        self.dir.finish(exit_code)?;
        info!(?outcome, "the sandbox has ended");
        Ok(Finished {
            name: self.dir.name().clone(),
            outcome,
            exit_code,
            workspace,
            egress,
            requests: self.inbox.take_all(),
        })
    }

    /// Returns how the main command ended. `None` if there was none, and no timeout either.
    fn outcome(&self) -> Option<Outcome> {
        if self.stop_state.timed_out.load(Relaxed) {
            return Some(Outcome::TimedOut);
        }
        match self.stop_state.main_process.get() {
            Some(main) => Some(main.status().map_or(Outcome::Died, Outcome::from)),
            None => self.spawn_failure.get().copied().map(Outcome::NotStarted),
        }
    }
}

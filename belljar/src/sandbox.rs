//! A running sandbox, from its start to its end.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use belljar_protocol::Request;
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::detached::Console;
use crate::egress::{self, Egress};
use crate::guest::{Guest, OwnedGuest};
use crate::process::{Defaults, Spawner};
use crate::state::OwnedDir;
use crate::workspace::{self, Workspace};
use crate::{
    Builder, Command, Error, ExitStatus, Name, Process, ProcessHandle, Reporter, Result, Terminal,
    control,
};

/// How long processes have between the signal that asks them to end and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(10);
/// How long a guest has to act on `SIGKILL`, or to power off, before its machine is killed.
const LAST_CHANCE: Duration = Duration::from_secs(5);
/// How long a guest has to write back what it has cached.
const FLUSH: Duration = Duration::from_secs(120);
/// How often the guest is told the time, so that it catches up after the host has slept.
const CLOCK_PERIOD: Duration = Duration::from_secs(2);
const TIMED_OUT: u8 = 124;

/// A guest that is running. Dropping it kills the guest; [`shutdown`](Self::shutdown) is gentler.
pub struct Sandbox {
    // Fields are dropped in this order, so the machine is dead before its directory is let go.
    tasks: JoinSet<()>,
    guest: OwnedGuest,
    spawner: Spawner,
    main: OnceLock<ProcessHandle>,
    console: Arc<OnceLock<Console>>,
    stop: Arc<Stop>,
    egress: Egress,
    workspace: Workspace,
    reporter: Arc<dyn Reporter>,
    dir: OwnedDir,
}

/// How a sandbox ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// The sandbox's name, under which its audit log and held changes are kept.
    pub name: Name,
    /// The main command's exit code, 128 plus its signal, or 124 if the time ran out.
    pub exit_code: Option<u8>,
    /// What happened in the workspace.
    pub workspace: workspace::Summary,
    /// What happened on the network.
    pub egress: egress::Summary,
}

pub(crate) struct Parts {
    pub guest: OwnedGuest,
    pub egress: Egress,
    pub workspace: Workspace,
    pub dir: OwnedDir,
    pub defaults: Defaults,
    pub timeout: Option<Duration>,
    pub reporter: Arc<dyn Reporter>,
}

/// Requests to end a sandbox early, and the first one's cause.
struct Stop {
    requests: mpsc::UnboundedSender<i32>,
    cause: OnceLock<Cause>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Asked,
    TimedOut,
}

impl Sandbox {
    /// Begins to describe a sandbox.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) async fn assemble(parts: Parts) -> Result<Self> {
        let Parts {
            guest,
            mut egress,
            mut workspace,
            mut dir,
            defaults,
            timeout,
            reporter,
        } = parts;
        let spawner = Spawner {
            guest: guest.clone(),
            defaults,
            signals: broadcast::Sender::new(4),
        };
        let (requests, requested) = mpsc::unbounded_channel();
        let stop = Arc::new(Stop {
            requests: requests.clone(),
            cause: OnceLock::new(),
        });

        let mut tasks = JoinSet::new();
        tasks.spawn(keep_time(guest.clone()));
        tasks.spawn(enforce_stop(
            spawner.clone(),
            Arc::clone(&stop),
            requested,
            timeout,
            Arc::clone(&reporter),
        ));
        egress.attach(&guest, &mut tasks).await?;
        let console = Arc::default();
        let service = control::Service {
            name: dir.name().clone(),
            console: Arc::clone(&console),
            spawner: spawner.clone(),
            stop: requests,
            egress: egress.controller(),
        };
        tasks.spawn(dir.take_listener()?.serve(service));
        dir.keep();
        workspace.attach(&guest, &mut tasks);
        Ok(Self {
            tasks,
            guest,
            spawner,
            main: OnceLock::new(),
            console,
            stop,
            egress,
            workspace,
            reporter,
            dir,
        })
    }

    /// The sandbox's name, given or made up.
    pub fn name(&self) -> &Name {
        self.dir.name()
    }

    pub(crate) fn dir(&self) -> &std::path::Path {
        self.dir.path()
    }

    /// Lets other processes attach to `console`.
    pub(crate) fn offer(&self, console: Console) {
        self.console.get_or_init(|| console);
    }

    /// Starts the main command: the builder's, or else the image's. Its exit code is recorded.
    pub async fn spawn_main(&self, terminal: Option<Terminal>) -> Result<Process> {
        let process = self
            .spawn(self.spawner.defaults.main.clone().terminal(terminal))
            .await?;
        self.main.get_or_init(|| process.handle.clone());
        self.reporter.reached("command started");
        Ok(process)
    }

    /// Starts a process.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        self.spawner.spawn(command).await
    }

    /// Asks every process that was spawned to end, with `signal`.
    ///
    /// They are killed after ten seconds, or at a further `SIGINT` or `SIGKILL`. The machine is
    /// killed five seconds after that, unless [`shutdown`](Self::shutdown) has begun.
    pub fn interrupt(&self, signal: i32) {
        // Closed once the machine has been killed.
        let _ = self.stop.requests.send(signal);
    }

    /// Waits until the guest has ended by itself or been killed, and says why.
    pub async fn ended(&self) -> Error {
        self.guest.ended().await
    }

    /// Ends every process, powers the guest off, and records the end.
    ///
    /// Fails if the guest died. Its disk is then kept, as a named sandbox's always is.
    pub async fn shutdown(mut self) -> Result<Finished> {
        self.reporter.reached("command ended");
        self.tasks.shutdown().await;
        let keep_disk = self.dir.is_kept();
        let cause = self.stop.cause.get().copied();
        let quiesced = self
            .guest
            .call_within(FLUSH, "end its processes", Request::Quiesce { keep_disk })
            .await;
        if keep_disk {
            let _ = timeout(LAST_CHANCE, self.guest.call(Request::PowerOff)).await;
        }
        self.guest.abandon("the sandbox has ended");
        self.guest.gone().await;
        self.reporter.reached("machine gone");

        let status = self
            .main
            .get()
            .map(|main| main.status().unwrap_or(ExitStatus::Signal(9)));
        let exit_code = if cause == Some(Cause::TimedOut) {
            Some(TIMED_OUT)
        } else {
            status.map(ExitStatus::code)
        };
        let (workspace, egress) = (self.workspace.finish(), self.egress.finish());
        // A guest that had to be killed was asked to end, so it did not die.
        if cause.is_none() {
            quiesced?;
        }
        self.dir.finish(exit_code)?;
        Ok(Finished {
            name: self.dir.name().clone(),
            exit_code,
            workspace,
            egress,
        })
    }
}

async fn keep_time(guest: Guest) {
    loop {
        sleep(CLOCK_PERIOD).await;
        if guest.call(Request::Clock(SystemTime::now())).await.is_err() {
            return;
        }
    }
}

/// Waits for a request to stop or for the time limit, then sees to it that the guest does stop.
async fn enforce_stop(
    spawner: Spawner,
    stop: Arc<Stop>,
    mut requests: mpsc::UnboundedReceiver<i32>,
    limit: Option<Duration>,
    reporter: Arc<dyn Reporter>,
) {
    // The monotonic clock stands still while the host sleeps.
    let (cause, signal) = match timeout(limit.unwrap_or(Duration::MAX), requests.recv()).await {
        Ok(signal) => (Cause::Asked, signal.unwrap_or(libc::SIGTERM)),
        Err(_) => (Cause::TimedOut, libc::SIGTERM),
    };
    stop.cause.get_or_init(|| cause);
    // Sending fails only where no process runs.
    let _ = spawner.signals.send(signal);
    if cause == Cause::TimedOut {
        reporter.notice(
            "the time limit is reached, so the command is being stopped. --timeout sets it",
        );
    }
    if signal != libc::SIGKILL {
        let insisted = async {
            while !matches!(
                requests.recv().await,
                Some(libc::SIGINT | libc::SIGKILL) | None
            ) {}
        };
        let _ = timeout(GRACE, insisted).await;
        let _ = spawner.signals.send(libc::SIGKILL);
    }
    sleep(LAST_CHANCE).await;
    spawner
        .guest
        .abandon("the guest did not stop when asked, so it was killed");
}

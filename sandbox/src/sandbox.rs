//! A running sandbox, from its start to its end.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use belljar_protocol::Request;
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::desktop::{self, Inbox};
use crate::detached::Console;
use crate::egress::{self, Egress};
use crate::guest::{Guest, OwnedGuest};
use crate::process::{Defaults, Spawner};
use crate::state::OwnedDir;
use crate::workspace::{self, Workspace};
use crate::{
    Builder, Command, Error, ExitStatus, Interrupter, Name, Process, Reporter, Result,
    StoredSandbox, Terminal, control, stop,
};

/// How long a guest has to power off before its machine is killed.
const POWER_OFF: Duration = Duration::from_secs(5);
/// How long a guest has to write back what it has cached.
const FLUSH: Duration = Duration::from_secs(60);
/// How often the guest is told the time, so that it catches up after the host has slept.
const CLOCK_PERIOD: Duration = Duration::from_secs(2);
/// The exit code when the time limit has run out.
pub const TIMED_OUT: u8 = 124;

/// A guest that is running. Dropping it kills the guest; [`shutdown`](Self::shutdown) is gentler.
pub struct Sandbox {
    // Fields are dropped in this order, so the machine is dead before its directory is let go.
    tasks: JoinSet<()>,
    /// What must go on for as long as the machine does.
    oversight: JoinSet<()>,
    guest: OwnedGuest,
    spawner: Spawner,
    /// The exit code that stands for a main command which could not be started.
    false_start: OnceLock<u8>,
    console: Arc<OnceLock<Console>>,
    interrupter: Interrupter,
    progress: Arc<stop::Progress>,
    egress: Egress,
    desktop: Inbox,
    stored: StoredSandbox,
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
    pub egress: egress::audit::Alarms,
    /// What the guest asked of the desktop, and nobody answered.
    pub requests: Vec<desktop::Request>,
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
        let progress = Arc::default();
        let (interrupter, enforce) = stop::enforcer(
            spawner.clone(),
            Arc::clone(&progress),
            timeout,
            Arc::clone(&reporter),
        );

        let (mut tasks, mut oversight) = (JoinSet::new(), JoinSet::new());
        oversight.spawn(enforce);
        tasks.spawn(keep_time(guest.clone()));
        egress.attach(&guest, &mut tasks).await?;
        let desktop = Inbox::new(dir.name().clone(), Arc::clone(&reporter));
        if spawner.defaults.has_desktop {
            tasks.spawn(desktop.listen(&guest).await?);
        }
        let stored = StoredSandbox::open(&crate::Dirs::from_env()?, dir.name())?;
        let console = Arc::default();
        let service = control::Service {
            name: dir.name().clone(),
            console: Arc::clone(&console),
            spawner: spawner.clone(),
            interrupter: interrupter.clone(),
            egress: egress.controller(),
            desktop: desktop.clone(),
        };
        oversight.spawn(dir.take_listener()?.serve(service));
        dir.keep();
        workspace.attach(&guest, &mut tasks);
        Ok(Self {
            tasks,
            oversight,
            guest,
            spawner,
            false_start: OnceLock::new(),
            console,
            interrupter,
            progress,
            egress,
            desktop,
            stored,
            workspace,
            reporter,
            dir,
        })
    }

    /// The sandbox's name, given or made up.
    pub fn name(&self) -> &Name {
        self.dir.name()
    }

    /// The sandbox as any other process would see it. Through this, files are copied, the audit log
    /// is [watched](StoredSandbox::watch), and hosts are allowed.
    pub fn stored(&self) -> &StoredSandbox {
        &self.stored
    }

    pub(crate) fn guest(&self) -> &Guest {
        &self.guest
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
        let spawned = self
            .spawn(self.spawner.defaults.main.clone().terminal(terminal))
            .await;
        let process = spawned.inspect_err(|error| _ = self.false_start.set(error.exit_code()))?;
        self.progress.main.get_or_init(|| process.handle.clone());
        self.reporter.reached("command started");
        Ok(process)
    }

    /// Starts a process.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        self.spawner.spawn(command).await
    }

    /// What stops it early. It works during [`shutdown`](Self::shutdown) too.
    pub fn interrupter(&self) -> Interrupter {
        self.interrupter.clone()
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
        self.progress.flushing.store(keep_disk, Relaxed);
        let quiesced = self
            .guest
            .call_within(FLUSH, "end its processes", Request::Quiesce { keep_disk })
            .await;
        if keep_disk {
            let _ = timeout(POWER_OFF, self.guest.call(Request::PowerOff)).await;
        }
        self.guest.abandon("the sandbox has ended");
        self.guest.gone().await;
        self.oversight.shutdown().await;
        self.reporter.reached("machine gone");

        let status = self
            .progress
            .main
            .get()
            .map(|main| main.status().unwrap_or(ExitStatus::Signal(9)));
        let false_start = self.false_start.get().copied().filter(|_| status.is_none());
        let timed_out = self.progress.timed_out.load(Relaxed).then_some(TIMED_OUT);
        let exit_code = timed_out.or(status.map(ExitStatus::code)).or(false_start);
        let (workspace, egress) = (self.workspace.finish(), self.egress.finish());
        match quiesced {
            Err(error) if !self.progress.stopping.load(Relaxed) => return Err(error),
            // A guest that had to be killed was asked to end, so it did not die.
            Err(error) if keep_disk => self.reporter.notice(&format!(
                "writes to the guest's disk that were not synced may be lost: {error}"
            )),
            Err(error) => self.reporter.notice(&error.to_string()),
            Ok(_) => {}
        }
        if false_start.is_some() {
            self.dir.release();
        }
        self.dir.finish(exit_code)?;
        Ok(Finished {
            name: self.dir.name().clone(),
            exit_code,
            workspace,
            egress,
            requests: self.desktop.finish(),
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

//! Ends a sandbox early, when asked to or at its time limit, whatever the guest does.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::event::{EventSink, RunEvent};
use crate::process::{ProcessHandle, Spawner};

/// How long processes have between the signal that asks them to end and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(10);
/// How long a guest has to act on `SIGKILL` before its machine is killed.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// Stops a sandbox, from any task.
#[derive(Clone, Debug)]
pub struct Interrupter(mpsc::UnboundedSender<i32>);

impl Interrupter {
    /// Asks every process that was spawned to end, with `signal`.
    ///
    /// They are killed after ten seconds, or at a further `SIGINT` or `SIGKILL`, and the machine
    /// five seconds after that. A kept disk that is being flushed gets longer, unless one of those
    /// two signals insists.
    pub fn interrupt(&self, signal: i32) {
        // Closed once the sandbox has ended.
        let _ = self.0.send(signal);
    }
}

/// What a sandbox and the task that stops it know of each other.
#[derive(Default)]
pub(crate) struct StopState {
    pub main: OnceLock<ProcessHandle>,
    /// A kept disk is being flushed.
    pub flushing: AtomicBool,
    /// The guest has been asked to end.
    pub stopping: AtomicBool,
    /// The time limit has cut the command or its output short.
    pub timed_out: AtomicBool,
}

/// The task that enforces a stop, and the way to ask it for one.
pub(crate) fn watchdog(
    spawner: Spawner,
    progress: Arc<StopState>,
    limit: Option<Duration>,
    events: EventSink,
) -> (Interrupter, impl Future<Output = ()>) {
    let (sender, mut requests) = mpsc::unbounded_channel();
    let enforce = async move {
        // The monotonic clock stands still while the host sleeps.
        let request = timeout(limit.unwrap_or(Duration::MAX), requests.recv()).await;
        let at_limit = request.is_err();
        let signal = request.ok().flatten().unwrap_or(libc::SIGTERM);
        let time_out = || {
            if at_limit && !progress.timed_out.swap(true, Relaxed) {
                events.send(RunEvent::TimedOut);
            }
        };
        progress.stopping.store(true, Relaxed);
        if progress
            .main
            .get()
            .and_then(ProcessHandle::status)
            .is_none()
        {
            time_out();
        }
        // Sending fails only where no process runs.
        let _ = spawner.signals.send(signal);
        let mut insisted = signal == libc::SIGKILL;
        if !insisted {
            insisted = timeout(GRACE, insistence(&mut requests)).await.is_ok();
            let _ = spawner.signals.send(libc::SIGKILL);
        }
        sleep(LAST_CHANCE).await;
        if progress.flushing.load(Relaxed) && !insisted {
            insistence(&mut requests).await;
        }
        time_out();
        spawner
            .guest
            .kill("the guest did not stop when asked, so it was killed");
    };
    (Interrupter(sender), enforce)
}

async fn insistence(requests: &mut mpsc::UnboundedReceiver<i32>) {
    while !matches!(
        requests.recv().await,
        Some(libc::SIGINT | libc::SIGKILL) | None
    ) {}
}

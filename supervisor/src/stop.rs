//! Stops a sandbox early, on request or at its time limit, even if the guest does not cooperate.
//!
//! A stop escalates in three steps: the requested signal, then `SIGKILL`, then killing the machine.
//! An orderly shutdown drops the [`watchdog`] task, which cancels the steps that are left.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::event::{EventSink, RunEvent};
use crate::process::{GRACE_PERIOD, KILL_TIMEOUT, ProcessHandle, Spawner};

/// Stops a sandbox, from any task.
#[derive(Clone, Debug)]
pub struct Interrupter(mpsc::UnboundedSender<i32>);

impl Interrupter {
    /// Begins a stop, and returns at once. The first call sends `signal` to every process that was
    /// spawned in the sandbox. A later call only has an effect with `SIGINT` or `SIGKILL`, which
    /// force the stop.
    ///
    /// The processes are killed after ten seconds, or as soon as the stop is forced. The VM is
    /// killed five seconds after that. If the guest is then flushing a disk that is to be kept, the
    /// flush may finish, unless the stop has been forced.
    pub fn interrupt(&self, signal: i32) {
        // This fails only if the sandbox has ended already.
        let _ = self.0.send(signal);
    }
}

/// The state that a running sandbox shares with its [`watchdog`].
#[derive(Default)]
pub(crate) struct StopState {
    /// Set once the main command runs.
    pub main_process: OnceLock<ProcessHandle>,
    /// The guest is flushing a disk that stays after the run.
    pub flushing: AtomicBool,
    /// The guest has been asked to end.
    pub stopping: AtomicBool,
    /// The time limit has cut the command or its output short.
    pub timed_out: AtomicBool,
}

impl StopState {
    fn main_has_exited(&self) -> bool {
        let main = self.main_process.get();
        main.is_some_and(|main| main.status().is_some())
    }

    /// Records that the time limit has cut the run short, and reports that once.
    fn mark_timed_out(&self, events: &EventSink) {
        if !self.timed_out.swap(true, Relaxed) {
            events.send(RunEvent::TimedOut);
        }
    }
}

/// Returns a handle that requests a stop, and the task that carries the stop out. The task also
/// starts a stop by itself after `time_limit`.
pub(crate) fn watchdog(
    spawner: Spawner,
    state: Arc<StopState>,
    time_limit: Option<Duration>,
    events: EventSink,
) -> (Interrupter, impl Future<Output = ()>) {
    let (sender, mut requests) = mpsc::unbounded_channel();
    let task = async move {
        // The time that the host is suspended does not count, because the monotonic clock stops.
        let request = timeout(time_limit.unwrap_or(Duration::MAX), requests.recv()).await;
        let at_time_limit = request.is_err();
        let signal = match request {
            Ok(Some(signal)) => signal,
            Ok(None) | Err(_) => libc::SIGTERM,
        };
        info!(signal, at_time_limit, "stopping the sandbox's processes");
        state.stopping.store(true, Relaxed);
        if at_time_limit && !state.main_has_exited() {
            state.mark_timed_out(&events);
        }
        spawner.signal_all(signal);

        let mut forced = signal == libc::SIGKILL;
        if !forced {
            let force = timeout(GRACE_PERIOD, wait_for_force(&mut requests));
            forced = force.await.is_ok();
            info!(forced, "the sandbox still runs; sending SIGKILL");
            spawner.signal_all(libc::SIGKILL);
        }

        sleep(KILL_TIMEOUT).await;
        if state.flushing.load(Relaxed) && !forced {
            info!("waiting for the guest to flush its disk");
            wait_for_force(&mut requests).await;
        }

        warn!("the guest did not stop; killing the machine");
        if at_time_limit {
            state.mark_timed_out(&events);
        }
        let reason = "the guest did not stop when asked, so it was killed";
        spawner.guest.kill(reason);
    };
    (Interrupter(sender), task)
}

/// Waits for a request with `SIGINT` or `SIGKILL`, or until every [`Interrupter`] has been dropped.
async fn wait_for_force(requests: &mut mpsc::UnboundedReceiver<i32>) {
    while let Some(signal) = requests.recv().await {
        if matches!(signal, libc::SIGINT | libc::SIGKILL) {
            return;
        }
    }
}

//! The monitor thread, which starts the child processes of one VM (a "machine"), logs their output,
//! and owns them until they have ended.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use tracing::{Span, info, warn};

use super::group::ProcessGroup;
use super::output::ConsoleTail;
use super::{ChildRole, child};
use crate::error::{Context, Error};
use crate::exit::Exit;
use crate::notifier::Notifier;

/// A handle on a machine's processes. Dropping it kills and reaps them.
pub struct Monitor {
    shared: Arc<Shared>,
    pids: Vec<u32>,
}

/// The state that the handle shares with the monitor thread.
struct Shared {
    kill: Notifier,
    console: ConsoleTail,
    exit: OnceLock<Exit>,
}

impl Monitor {
    /// Starts the monitor thread and a process for each role (a child's job), and returns once all
    /// of the processes are set up. Their output is logged in the current span. Fails if one cannot
    /// start, or if [`init`](crate::init) was not called.
    pub fn start(roles: Vec<impl ChildRole>, jail: bool) -> Result<Self, Error> {
        child::check_init_called()?;
        let shared = Arc::new(Shared {
            kill: Notifier::new().context("create an eventfd")?,
            console: ConsoleTail::new(),
            exit: OnceLock::new(),
        });

        // The children die with the thread that starts them, so the monitor thread starts them.
        let (started_sender, started) = mpsc::channel();
        let thread_shared = shared.clone();
        let span = Span::current();
        thread::Builder::new()
            .name("machine-monitor".to_owned())
            .spawn(move || span.in_scope(|| run(roles, jail, &thread_shared, &started_sender)))
            .context("start the machine's monitor")?;

        let start_result = started.recv().context("wait for the machine's monitor")?;
        Ok(Self {
            shared,
            pids: start_result?,
        })
    }

    /// Waits until all the processes have ended and are reaped.
    pub fn wait(&self) -> Exit {
        self.shared.exit.wait().clone()
    }

    /// Asks the monitor thread to kill the processes. Does not wait.
    pub fn kill(&self) {
        // Writing to our own eventfd cannot fail.
        let _ = self.shared.kill.notify();
    }

    /// Returns the last lines of the processes' stdout, without log lines.
    pub fn console(&self) -> String {
        self.shared.console.text()
    }

    /// Returns the process IDs, in the order of the roles.
    pub fn pids(&self) -> &[u32] {
        &self.pids
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.kill();
        self.shared.exit.wait();
    }
}

/// The body of the monitor thread. Starts the processes, and sends their IDs or the error to
/// `started`. Then waits until they have ended, and stores the result in `shared.exit`.
fn run(
    roles: Vec<impl ChildRole>,
    jail: bool,
    shared: &Shared,
    started: &mpsc::Sender<Result<Vec<u32>, Error>>,
) {
    // Neither send can fail, because `Monitor::start` is waiting for the message.
    let group = match ProcessGroup::start(roles, jail, shared.console.clone()) {
        Ok(group) => group,
        Err(error) => {
            let _ = started.send(Err(error));
            return;
        }
    };
    let _ = started.send(Ok(group.pids()));

    let exit = group.run_to_completion(&shared.kill);
    match exit {
        Exit::Stopped | Exit::Killed => info!(%exit, "the machine's processes ended"),
        Exit::Failed { .. } => warn!(%exit, "one of the machine's processes failed"),
    }
    shared.exit.get_or_init(|| exit);
}

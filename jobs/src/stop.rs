//! The request to end a job or a runner early.

use tokio::sync::watch;
use tracing::info;

/// Asks a job or a runner to end. Any task can use a clone of it.
///
/// The first request stops gracefully. A second request forces the stop.
#[derive(Clone, Debug, Default)]
pub struct Stop(watch::Sender<Requests>);

#[derive(Clone, Copy, Debug, Default)]
struct Requests {
    first_signal: Option<i32>,
    is_forced: bool,
}

impl Stop {
    /// Requests a stop. The `signal` of the first request is passed on to a running command.
    pub fn request(&self, signal: i32) {
        info!(signal, "a stop was requested");
        self.0.send_modify(|requests| {
            requests.is_forced = requests.first_signal.is_some();
            requests.first_signal.get_or_insert(signal);
        });
    }

    /// Returns the signal of the first request, if there has been one.
    pub fn signal(&self) -> Option<i32> {
        self.0.borrow().first_signal
    }

    /// Waits for the first request, and returns its signal.
    pub(crate) async fn requested(&self) -> i32 {
        self.wait_until(|requests| requests.first_signal.is_some())
            .await;
        self.signal().unwrap_or(libc::SIGTERM)
    }

    /// Waits for the second request.
    pub(crate) async fn forced(&self) {
        self.wait_until(|requests| requests.is_forced).await;
    }

    /// Returns the output of `work`, or cancels `work` and returns `None` if a stop is requested.
    pub(crate) async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.requested() => None,
            output = work => Some(output),
        }
    }

    async fn wait_until(&self, condition: impl FnMut(&Requests) -> bool) {
        // This fails only if no sender is left, and `self` is a sender.
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

//! The request to end a job or a runner early.

use tokio::sync::watch;

/// Asks a job or a runner to end, from any task. A second request insists.
#[derive(Clone, Debug, Default)]
pub struct Stop(watch::Sender<Requests>);

#[derive(Clone, Copy, Debug, Default)]
struct Requests {
    first: Option<i32>,
    repeated: bool,
}

impl Stop {
    /// Asks for the end, in the name of `signal`.
    pub fn request(&self, signal: i32) {
        self.0.send_modify(|requests| {
            requests.repeated = requests.first.is_some();
            requests.first.get_or_insert(signal);
        });
    }

    /// The signal of the first request, if there has been one.
    pub fn signal(&self) -> Option<i32> {
        self.0.borrow().first
    }

    /// Waits for the first request.
    pub(crate) async fn requested(&self) -> i32 {
        self.until(|requests| requests.first.is_some()).await;
        self.signal().unwrap_or(libc::SIGTERM)
    }

    /// Waits for the second request.
    pub(crate) async fn insisted(&self) {
        self.until(|requests| requests.repeated).await;
    }

    /// Runs `work`, unless a request comes first.
    pub(crate) async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.requested() => None,
            done = work => Some(done),
        }
    }

    async fn until(&self, condition: impl FnMut(&Requests) -> bool) {
        // This fails only without a sender, and `self` is one.
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

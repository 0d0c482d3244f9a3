//! Runs blocking work outside the async threads.

use tokio::task::JoinHandle;
use tracing::Span;

/// Like tokio's `spawn_blocking`, but `work` runs in the caller's tracing span.
pub(crate) fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work))
}

//! Tells the guest about edits on the host, so that it invalidates its caches and file watchers
//! fire.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use belljar_protocol::Request;
use belljar_share::Host;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;
use tracing::{Span, debug};

use crate::guest::Guest;

/// How many batches of edits can wait. If the guest falls further behind, its watchers miss some.
const MAX_QUEUED_BATCHES: usize = 64;
/// This many paths of the greatest length still fit in one message.
const MAX_PATHS_PER_CALL: usize = 512;

/// Starts collecting the host's edits at once, and returns the task that sends them to `guest`.
/// `host` is the host's side of the file server. If there are many edits or the guest falls behind,
/// the task also has the guest invalidate its whole cache.
pub(super) fn forward(host: &Host, guest: Guest) -> impl Future<Output = ()> + use<> {
    let (sender, mut batches) = mpsc::channel::<Vec<PathBuf>>(MAX_QUEUED_BATCHES);
    let must_invalidate = Arc::new(AtomicBool::new(false));

    let flag = Arc::clone(&must_invalidate);
    let span = Span::current();
    host.on_change(move |edits| {
        // Notifying the guest of many files takes a while, but invalidating its whole cache is
        // quick.
        let is_behind = sender.capacity() < MAX_QUEUED_BATCHES - 1;
        if edits.is_partial || edits.paths.len() > MAX_PATHS_PER_CALL || is_behind {
            flag.store(true, SeqCst);
        }
        // A closed queue means that the sandbox is shutting down.
        if let Err(TrySendError::Full(paths)) = sender.try_send(edits.paths) {
            span.in_scope(|| {
                debug!(
                    count = paths.len(),
                    "the guest is behind; dropped some edits"
                )
            });
        }
    });

    async move {
        while let Some(paths) = batches.recv().await {
            let mut chunks = paths.chunks(MAX_PATHS_PER_CALL);
            loop {
                // This is checked before each chunk and after the last, even for an empty batch.
                if must_invalidate.swap(false, SeqCst) {
                    notify(&guest, || Request::InvalidateCache).await;
                }
                let Some(chunk) = chunks.next() else { break };
                let request = || Request::NotifyChanged(chunk.iter().map(OsString::from).collect());
                notify(&guest, request).await;
            }
        }
    }
}

/// Sends `request` with retries, because a lost call would leave the guest's cache stale.
async fn notify(guest: &Guest, request: impl Fn() -> Request) {
    if let Err(error) = guest.call_with_retry(request).await {
        debug!(code = error.code(), "cannot tell the guest about edits");
    }
}

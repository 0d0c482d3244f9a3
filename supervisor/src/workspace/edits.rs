//! Tells the guest about edits on the host, so that it invalidates its caches and file watchers
//! fire.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use belljar_protocol::Request;
use belljar_protocol::replay::HostChange;
use belljar_share::Host;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;
use tracing::{Span, debug};

use crate::guest::Guest;

/// How many batches of edits can wait. If the guest falls further behind, its watchers miss some.
const MAX_QUEUED_BATCHES: usize = 64;
/// This many renames with the longest paths still fit in one message.
const MAX_CHANGES_PER_CALL: usize = 256;

/// Starts collecting the host's edits at once, and returns the task that sends them to `guest`.
/// `host` is the host's side of the file server. If there are many edits or the guest falls behind,
/// the task also has the guest invalidate its whole cache.
pub(super) fn forward(host: &Host, guest: Guest) -> impl Future<Output = ()> + use<> {
    let (sender, mut batches) = mpsc::channel::<Vec<HostChange>>(MAX_QUEUED_BATCHES);
    let must_invalidate = Arc::new(AtomicBool::new(false));

    let flag = Arc::clone(&must_invalidate);
    let span = Span::current();
    host.on_change(move |edits| {
        // Notifying the guest of many files takes a while, but invalidating its whole cache is
        // quick.
        let is_behind = sender.capacity() < MAX_QUEUED_BATCHES - 1;
        if edits.is_partial || edits.changes.len() > MAX_CHANGES_PER_CALL || is_behind {
            flag.store(true, SeqCst);
        }
        // A closed queue means that the sandbox is shutting down.
        if let Err(TrySendError::Full(changes)) = sender.try_send(edits.changes) {
            span.in_scope(|| {
                debug!(
                    count = changes.len(),
                    "the guest is behind; dropped some edits"
                )
            });
        }
    });

    async move {
        while let Some(changes) = batches.recv().await {
            let mut chunks = changes.chunks(MAX_CHANGES_PER_CALL);
            loop {
                // This is checked before each chunk and after the last, even for an empty batch.
                if must_invalidate.swap(false, SeqCst) {
                    notify(&guest, || Request::InvalidateCache).await;
                }
                let Some(chunk) = chunks.next() else { break };
                let request = || Request::NotifyChanged(chunk.to_vec());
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

//! Tells the guest of the host's edits, so that its caches are right and its watchers fire.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use belljar_protocol::Request;
use belljar_share::Host;
use tokio::sync::mpsc;

use crate::guest::Guest;

/// Batches that wait for the guest. The watchers of one that falls further behind miss some.
const QUEUED_EDITS: usize = 64;
/// With the longest paths, this many still fit in one message.
const TOUCHES_PER_CALL: usize = 512;

/// Listens at once, and returns the task that does the telling.
pub(super) fn forward(host: &Host, guest: Guest) -> impl Future<Output = ()> + use<> {
    let (sender, mut batches) = mpsc::channel::<Vec<PathBuf>>(QUEUED_EDITS);
    let is_behind = Arc::new(AtomicBool::new(false));
    let fell_behind = Arc::clone(&is_behind);
    host.on_change(move |edits| {
        // Touching many files takes a while, and forgetting them all does not.
        if edits.is_partial
            || edits.paths.len() > TOUCHES_PER_CALL
            || sender.capacity() < QUEUED_EDITS - 1
        {
            fell_behind.store(true, SeqCst);
        }
        let _ = sender.try_send(edits.paths);
    });
    async move {
        while let Some(paths) = batches.recv().await {
            let mut rest = paths.chunks(TOUCHES_PER_CALL);
            loop {
                // A call that was lost would leave the guest's cache wrong.
                if is_behind.swap(false, SeqCst) {
                    let _ = guest.call_with_retry(|| Request::InvalidateCache).await;
                }
                let Some(some) = rest.next() else { break };
                let _ = guest
                    .call_with_retry(|| {
                        Request::NotifyChanged(some.iter().map(OsString::from).collect())
                    })
                    .await;
            }
        }
    }
}

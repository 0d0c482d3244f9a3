//! Tells the user at the start what a `hide` rule leaves readable.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use belljar_policy::paths::Disposition;
use belljar_share::find_unhidden;
use tracing::{Span, debug, warn};

use crate::event::{EventSink, RunEvent};
use crate::spec::Spec;

/// How long the start waits. The search of a long history goes on, and reports later.
const WAIT: Duration = Duration::from_millis(500);

/// Sends an event for each thing that the workspace's `hide` rules leave readable. Does nothing if
/// there is no such rule.
pub(super) fn report(spec: &Spec, held_dir: &Path, events: &EventSink) {
    let rules = &spec.policy.files;
    if spec.shares.is_none() || !rules.iter().any(|it| it.disposition == Disposition::Hide) {
        return;
    }
    let rules = rules.clone();
    let workspace = spec.workspace.clone();
    let held_dir = held_dir.to_owned();
    let events = events.clone();
    let span = Span::current();
    let (running, ended) = mpsc::channel::<()>();
    let search = move || {
        let _entered = span.enter();
        let send = |found| events.send(RunEvent::Unhidden(found));
        if let Err(error) = find_unhidden(&workspace, &rules, &held_dir, send) {
            warn!(code = error.code(), "cannot check the hidden files");
        }
        drop(running);
    };
    if let Err(error) = std::thread::Builder::new().spawn(search) {
        warn!(%error, "cannot start the check of the hidden files");
    }
    if ended.recv_timeout(WAIT) == Err(mpsc::RecvTimeoutError::Timeout) {
        debug!("the check of the hidden files goes on during the start");
    }
}

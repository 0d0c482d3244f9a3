//! Tests of cache timeouts, and of the reports of host edits that long timeouts depend on.

use std::fs;
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::Duration;

use belljar_policy::paths::Disposition::Hide;

use super::caching::{LONG_TIMEOUT_SECONDS, SHORT_TIMEOUT_SECONDS};
use crate::HostEdits;
use crate::testing::{Fixture, Guest};

/// Long enough for a file's ctime to count as stable.
const STABLE_DELAY: Duration = Duration::from_millis(3100);

/// Looks up `path` and returns its cache timeout in seconds.
fn cache_timeout(guest: &Guest, path: &str) -> u64 {
    let (dir, name) = path.rsplit_once('/').unwrap();
    guest
        .lookup(guest.node(dir).unwrap(), name)
        .unwrap()
        .entry_valid
}

/// Returns a channel that receives the reports of host edits.
fn listen(guest: &Guest) -> Receiver<HostEdits> {
    let (sender, receiver) = mpsc::channel();
    guest.host.on_change(move |edits| drop(sender.send(edits)));
    receiver
}

/// Waits until `path` is reported. Returns whether any report until then was partial.
fn wait_for_report(edits: &Receiver<HostEdits>, path: &str) -> bool {
    let mut is_partial = false;
    loop {
        let next = edits.recv_timeout(Duration::from_secs(60)).unwrap();
        is_partial |= next.is_partial;
        let wanted = format!("workspace/{path}");
        if next.changes.iter().any(|change| change.path == *wanted) {
            return is_partial;
        }
    }
}

/// Only a file whose every change would be reported gets the long timeout.
#[test]
fn long_timeout_needs_reports() {
    let files = [
        "d/old",
        "d/edited",
        "d/linked",
        "d/sub/",
        "busy/old",
        "node_modules/old",
    ];
    let fixture = Fixture::new(&files.map(|path| (path, "")));
    fs::hard_link(fixture.path("d/linked"), fixture.path("../outside/link")).unwrap();
    sleep(STABLE_DELAY);
    let guest = fixture.start();
    assert_eq!(cache_timeout(&guest, "d/old"), LONG_TIMEOUT_SECONDS);
    for path in ["d/linked", "d/sub", "node_modules/old"] {
        assert_eq!(cache_timeout(&guest, path), SHORT_TIMEOUT_SECONDS, "{path}");
    }
    for (changed, path) in [("d/edited", "d/edited"), ("busy/new", "busy/old")] {
        fixture.put(changed, "x");
        assert_eq!(cache_timeout(&guest, path), SHORT_TIMEOUT_SECONDS, "{path}");
    }
}

#[test]
fn watch_survives_move_and_recreate() {
    let fixture = Fixture::new(&[("a/b/file", ""), ("again/file", "")]);
    let guest = fixture.start();
    let edits = listen(&guest);
    guest.snapshot();
    fs::remove_dir_all(fixture.path("again")).unwrap();
    fixture.put("again/file", "");
    sleep(STABLE_DELAY);
    guest.rename("a", "moved").unwrap();
    assert_eq!(cache_timeout(&guest, "again/file"), LONG_TIMEOUT_SECONDS);
    edits.try_iter().for_each(drop);
    for path in ["moved/b/file", "again/file"] {
        fixture.put(path, "edited");
        assert!(!wait_for_report(&edits, path));
    }
}

/// A change that affects names without raising an event for them gives a partial report.
#[test]
fn indirect_change_is_partial() {
    let fixture = Fixture::new(&[("d/file", ""), ("e/", ""), ("secret", "")]).rule(Hide, "secret/");
    let guest = fixture.start();
    let edits = listen(&guest);
    // The broker handles calls in order, so the directory is watched once this returns.
    guest.chmod(guest.node("d/file").unwrap(), 0o644).unwrap();
    for (number, change) in ["ln d/file link", "mv e moved", "rm secret"]
        .iter()
        .enumerate()
    {
        let script = format!("{change} && touch mark{number}");
        let mut shell = std::process::Command::new("sh");
        assert!(
            shell
                .args(["-c", &script])
                .current_dir(fixture.path("."))
                .status()
                .unwrap()
                .success()
        );
        assert!(
            wait_for_report(&edits, &format!("mark{number}")),
            "{change}"
        );
    }
}

/// A renamed directory and the one that took its name are reported separately.
#[test]
fn old_and_new_dir_both_watched() {
    let fixture = Fixture::new(&[("d/file", "")]);
    let guest = fixture.start();
    let edits = listen(&guest);
    guest.chmod(guest.node("d/file").unwrap(), 0o644).unwrap();
    fs::rename(fixture.path("d"), fixture.path("old")).unwrap();
    fixture.put("d/file", "");
    sleep(STABLE_DELAY);
    for path in ["d/file", "old/file"] {
        assert_eq!(cache_timeout(&guest, path), LONG_TIMEOUT_SECONDS);
    }
    edits.try_iter().for_each(drop);
    for path in ["d/file", "old/file"] {
        fixture.put(path, "edited");
        assert!(!wait_for_report(&edits, path));
    }
}

#[test]
fn host_edit_right_after_guest_write() {
    let fixture = Fixture::new(&[("d/file", "")]);
    let guest = fixture.start();
    let edits = listen(&guest);
    guest.chmod(guest.node("d/file").unwrap(), 0o600).unwrap();
    // File timestamps advance only with the kernel's tick.
    sleep(Duration::from_millis(20));
    fixture.put("d/file", "the host's");
    assert!(!wait_for_report(&edits, "d/file"));
}

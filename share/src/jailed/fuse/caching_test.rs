//! Tests of cache timeouts, and of the reports of host edits that long timeouts depend on.

use std::fs;
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::Duration;

use belljar_policy::paths::Disposition::Hide;

use super::caching::{LONG_SECONDS, SHORT_SECONDS};
use crate::Edits;
use crate::testing::{Guest, Site};

/// Long enough for a file's ctime to count as stable.
const STABLE_DELAY: Duration = Duration::from_millis(3100);

/// Looks up `path` and returns its cache timeout in seconds.
fn lifetime(guest: &Guest, path: &str) -> u64 {
    let (dir, name) = path.rsplit_once('/').unwrap();
    guest
        .lookup(guest.node(dir).unwrap(), name)
        .unwrap()
        .entry_valid
}

/// Returns a channel that receives the reports of host edits.
fn listen(guest: &Guest) -> Receiver<Edits> {
    let (sender, receiver) = mpsc::channel();
    guest.host.on_change(move |edits| drop(sender.send(edits)));
    receiver
}

/// Waits until `path` is reported. Returns whether any report until then was partial.
fn wait_for_report(edits: &Receiver<Edits>, site: &Site, path: &str) -> bool {
    let mut is_partial = false;
    loop {
        let next = edits.recv_timeout(Duration::from_secs(60)).unwrap();
        is_partial |= next.is_partial;
        if next.paths.contains(&site.path(path)) {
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
    let site = Site::new(&files.map(|path| (path, "")));
    fs::hard_link(site.path("d/linked"), site.path("../outside/link")).unwrap();
    sleep(STABLE_DELAY);
    let guest = site.start();
    assert_eq!(lifetime(&guest, "d/old"), LONG_SECONDS);
    for path in ["d/linked", "d/sub", "node_modules/old"] {
        assert_eq!(lifetime(&guest, path), SHORT_SECONDS, "{path}");
    }
    for (changed, path) in [("d/edited", "d/edited"), ("busy/new", "busy/old")] {
        site.put(changed, "x");
        assert_eq!(lifetime(&guest, path), SHORT_SECONDS, "{path}");
    }
}

#[test]
fn watch_survives_move_and_recreate() {
    let site = Site::new(&[("a/b/file", ""), ("again/file", "")]);
    let guest = site.start();
    let edits = listen(&guest);
    guest.snapshot();
    fs::remove_dir_all(site.path("again")).unwrap();
    site.put("again/file", "");
    sleep(STABLE_DELAY);
    guest.rename("a", "moved").unwrap();
    assert_eq!(lifetime(&guest, "again/file"), LONG_SECONDS);
    edits.try_iter().for_each(drop);
    for path in ["moved/b/file", "again/file"] {
        site.put(path, "edited");
        assert!(!wait_for_report(&edits, &site, path));
    }
}

/// A change that affects names without raising an event for them gives a partial report.
#[test]
fn indirect_change_is_partial() {
    let site = Site::new(&[("d/file", ""), ("e/", ""), ("secret", "")]).rule(Hide, "secret/");
    let guest = site.start();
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
                .current_dir(site.path("."))
                .status()
                .unwrap()
                .success()
        );
        assert!(
            wait_for_report(&edits, &site, &format!("mark{number}")),
            "{change}"
        );
    }
}

#[test]
fn dir_moved_into_hidden_is_silent() {
    let site = Site::new(&[("notes/file", ""), ("secrets/", "")]).rule(Hide, "secrets/");
    let guest = site.start();
    let edits = listen(&guest);
    guest
        .chmod(guest.node("notes/file").unwrap(), 0o644)
        .unwrap();
    fs::rename(site.path("notes"), site.path("secrets/notes")).unwrap();
    site.put("secrets/notes/plan", "");
    site.put("zz", "");
    let mut seen = Vec::new();
    while !seen.contains(&site.path("zz")) {
        seen.extend(edits.recv_timeout(Duration::from_secs(60)).unwrap().paths);
    }
    assert!(!seen.iter().any(|path| path.ends_with("plan")), "{seen:?}");
}

/// A renamed directory and the one that took its name are reported separately.
#[test]
fn old_and_new_dir_both_watched() {
    let site = Site::new(&[("d/file", "")]);
    let guest = site.start();
    let edits = listen(&guest);
    guest.chmod(guest.node("d/file").unwrap(), 0o644).unwrap();
    fs::rename(site.path("d"), site.path("old")).unwrap();
    site.put("d/file", "");
    sleep(STABLE_DELAY);
    for path in ["d/file", "old/file"] {
        assert_eq!(lifetime(&guest, path), LONG_SECONDS);
    }
    edits.try_iter().for_each(drop);
    for path in ["d/file", "old/file"] {
        site.put(path, "edited");
        assert!(!wait_for_report(&edits, &site, path));
    }
}

#[test]
fn host_edit_right_after_guest_write() {
    let site = Site::new(&[("d/file", "")]);
    let guest = site.start();
    let edits = listen(&guest);
    guest.chmod(guest.node("d/file").unwrap(), 0o600).unwrap();
    // File timestamps advance only with the kernel's tick.
    sleep(Duration::from_millis(20));
    site.put("d/file", "the host's");
    assert!(!wait_for_report(&edits, &site, "d/file"));
}

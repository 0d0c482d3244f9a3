use std::fs;
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::Duration;

use belljar_policy::paths::Disposition::Hide;

use super::caching::{LONG_SECONDS, SHORT_SECONDS};
use crate::Edits;
use crate::testing::{Guest, Site};

/// Longer than it takes a file to count as unchanged.
const SETTLE: Duration = Duration::from_millis(3100);

fn lifetime(guest: &Guest, path: &str) -> u64 {
    let (dir, name) = path.rsplit_once('/').unwrap();
    guest
        .lookup(guest.node(dir).unwrap(), name)
        .unwrap()
        .entry_valid
}

fn listen(guest: &Guest) -> Receiver<Edits> {
    let (sender, receiver) = mpsc::channel();
    guest.host.on_change(move |edits| drop(sender.send(edits)));
    receiver
}

/// Waits until `path` is reported, and says whether any report on the way was partial.
fn reported(edits: &Receiver<Edits>, site: &Site, path: &str) -> bool {
    let mut is_partial = false;
    loop {
        let next = edits.recv_timeout(Duration::from_secs(60)).unwrap();
        is_partial |= next.is_partial;
        if next.paths.contains(&site.path(path)) {
            return is_partial;
        }
    }
}

#[test]
fn only_a_file_whose_every_change_is_reported_is_trusted_for_long() {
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
    sleep(SETTLE);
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
fn changes_are_still_reported_in_a_directory_that_was_moved_or_made_again() {
    let site = Site::new(&[("a/b/file", ""), ("again/file", "")]);
    let guest = site.start();
    let edits = listen(&guest);
    guest.snapshot();
    fs::remove_dir_all(site.path("again")).unwrap();
    site.put("again/file", "");
    sleep(SETTLE);
    guest.rename("a", "moved").unwrap();
    assert_eq!(lifetime(&guest, "again/file"), LONG_SECONDS);
    edits.try_iter().for_each(drop);
    for path in ["moved/b/file", "again/file"] {
        site.put(path, "edited");
        assert!(!reported(&edits, &site, path));
    }
}

#[test]
fn a_change_that_reaches_names_without_an_event_is_reported_as_partial() {
    let site = Site::new(&[("d/file", ""), ("e/", ""), ("secret", "")]).rule(Hide, "secret/");
    let guest = site.start();
    let edits = listen(&guest);
    // The broker answers in order, so after this it is watching.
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
            reported(&edits, &site, &format!("mark{number}")),
            "{change}"
        );
    }
}

#[test]
fn no_name_is_reported_from_a_directory_that_has_left_the_guests_sight() {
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

#[test]
fn a_directory_and_the_one_that_took_its_name_are_told_apart() {
    let site = Site::new(&[("d/file", "")]);
    let guest = site.start();
    let edits = listen(&guest);
    guest.chmod(guest.node("d/file").unwrap(), 0o644).unwrap();
    fs::rename(site.path("d"), site.path("old")).unwrap();
    site.put("d/file", "");
    sleep(SETTLE);
    for path in ["d/file", "old/file"] {
        assert_eq!(lifetime(&guest, path), LONG_SECONDS);
    }
    edits.try_iter().for_each(drop);
    for path in ["d/file", "old/file"] {
        site.put(path, "edited");
        assert!(!reported(&edits, &site, path));
    }
}

#[test]
fn a_hosts_edit_just_after_the_guests_own_is_still_reported() {
    let site = Site::new(&[("d/file", "")]);
    let guest = site.start();
    let edits = listen(&guest);
    guest.chmod(guest.node("d/file").unwrap(), 0o600).unwrap();
    // File times move on with the kernel's tick.
    sleep(Duration::from_millis(20));
    site.put("d/file", "the host's");
    assert!(!reported(&edits, &site, "d/file"));
}

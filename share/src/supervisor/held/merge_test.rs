//! Tests of files that both the host and the guest change.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::time::Duration;

use rustix::fs::OFlags;

use super::merge::merge_lines;
use crate::jailed::fuse::wire;
use crate::testing::{Fixture, Guest};

const BASE: &str = "one\ntwo\nthree\n";
const HOSTS: &str = "one\ntwo\nthree\nhost\n";
const GUESTS: &str = "guest\ntwo\nthree\n";
const MERGED: &str = "guest\ntwo\nthree\nhost\n";

/// Starts a review of the file `f`.
fn review(content: &str) -> (Fixture, Guest) {
    let fixture = Fixture::new(&[("f", content)]).review();
    let guest = fixture.start();
    (fixture, guest)
}

/// Edits a file on the host, late enough for the file system's clock to have advanced.
fn edit(fixture: &Fixture, path: &str, content: &str) {
    std::thread::sleep(Duration::from_millis(20));
    fixture.put(path, content);
}

#[track_caller]
fn assert_applies(fixture: &Fixture, expected: &str) {
    fixture.apply(&[]).unwrap();
    assert_eq!(fixture.read("f").unwrap(), expected);
}

#[track_caller]
fn assert_conflicts(fixture: &Fixture) {
    let before = fixture.snapshot();
    assert_eq!(fixture.apply(&[]).unwrap_err().code(), "apply_conflict");
    assert_eq!(fixture.snapshot(), before);
}

/// The ways in which programs replace the content of `f`.
const SAVES: [fn(&Guest, &str); 5] = [
    |guest, text| guest.put("f", text),
    |guest, text| guest.put_locked("f", text),
    |guest, text| {
        guest.unlink("f").unwrap();
        guest.put("f", text);
    },
    |guest, text| {
        guest.chmod(guest.node("f").unwrap(), 0o644).unwrap();
        guest.put("f", text);
    },
    |guest, text| {
        let file = guest.open("f", OFlags::WRONLY).unwrap();
        let empty = wire::SetattrIn {
            valid: wire::set::SIZE,
            ..Default::default()
        };
        guest.setattr(file.node, empty).unwrap();
        guest.write_at(file, 0, text).unwrap();
        guest.close(file);
    },
];

#[test]
fn edit_between_read_and_write() {
    for save in SAVES {
        let (fixture, guest) = review(BASE);
        guest.read("f").unwrap();
        edit(&fixture, "f", HOSTS);
        save(&guest, GUESTS);
        assert_applies(&fixture, MERGED);
    }
}

#[test]
fn edit_after_write() {
    for save in SAVES {
        let (fixture, guest) = review(BASE);
        save(&guest, GUESTS);
        edit(&fixture, "f", HOSTS);
        assert_applies(&fixture, MERGED);
    }
}

/// The guest may change or revert an edit that it has seen.
#[test]
fn edit_that_the_guest_read() {
    for save in SAVES {
        let (fixture, guest) = review(BASE);
        guest.read("f").unwrap();
        edit(&fixture, "f", HOSTS);
        guest.read("f").unwrap();
        save(&guest, BASE);
        assert_applies(&fixture, BASE);
    }
}

#[test]
fn append_follows_unread_edit() {
    let (fixture, guest) = review(BASE);
    guest.read("f").unwrap();
    edit(&fixture, "f", HOSTS);
    let file = guest.open("f", OFlags::WRONLY | OFlags::APPEND).unwrap();
    guest.write_at(file, 0, "guest\n").unwrap();
    guest.close(file);
    assert_applies(&fixture, &format!("{HOSTS}guest\n"));
}

#[test]
fn unmergeable_edits_conflict() {
    for save in SAVES {
        for (base, host) in [(BASE, "host\ntwo\nthree\n"), ("\0\na\n", "\0\na\nb\n")] {
            let (fixture, guest) = review(base);
            guest.read("f").unwrap();
            edit(&fixture, "f", host);
            save(&guest, GUESTS);
            assert_conflicts(&fixture);
        }

        // The guest never read what the host wrote during the run.
        let (fixture, guest) = review(BASE);
        edit(&fixture, "f", HOSTS);
        save(&guest, GUESTS);
        assert_conflicts(&fixture);
    }

    let (fixture, guest) = review(BASE);
    guest.read("f").unwrap();
    edit(&fixture, "f", HOSTS);
    guest.unlink("f").unwrap();
    assert_conflicts(&fixture);
}

/// The server forgets old reads, and the host's edit is still safe.
#[test]
fn forgotten_read_conflicts() {
    let (fixture, guest) = review(BASE);
    guest.read("f").unwrap();
    for number in 0..20 {
        fixture.put(&number.to_string(), &"x".repeat(1 << 20));
        guest.read(number.to_string()).unwrap();
    }
    edit(&fixture, "f", HOSTS);
    guest.put("f", GUESTS);
    assert_conflicts(&fixture);
}

/// The guest goes on from its own version, without reading what `apply` or `discard` left.
#[test]
fn write_again_without_reading() {
    let (fixture, guest) = review(BASE);
    guest.put("f", GUESTS);
    fixture.held().discard(&[]).unwrap();
    guest.put("f", GUESTS);
    edit(&fixture, "f", HOSTS);
    assert_applies(&fixture, MERGED);
    guest.put("f", "again\ntwo\nthree\n");
    assert_applies(&fixture, "again\ntwo\nthree\nhost\n");
}

#[test]
fn modes_are_merged() {
    let mode = |fixture: &Fixture| fixture.path("f").metadata().unwrap().mode() & 0o777;
    let (fixture, guest) = review(BASE);
    guest.chmod(guest.node("f").unwrap(), 0o755).unwrap();
    edit(&fixture, "f", HOSTS);
    let mut held = fixture.held();
    let shown = held.show(&[]).unwrap();
    let patch = held.patch(&shown.changes[0]).unwrap();
    assert_eq!(patch.lines.last().unwrap().text, "new mode 100755");
    assert_applies(&fixture, HOSTS);
    assert_eq!(mode(&fixture), 0o755);

    let (fixture, guest) = review(BASE);
    guest.put("f", GUESTS);
    fs::set_permissions(fixture.path("f"), fs::Permissions::from_mode(0o600)).unwrap();
    assert_applies(&fixture, GUESTS);
    assert_eq!(mode(&fixture), 0o600);
}

/// The patch of a merge leaves out what the host has too, so a different merge needs a new look.
#[test]
fn other_merge_was_not_shown() {
    let (fixture, guest) = review(BASE);
    guest.put("f", MERGED);
    edit(&fixture, "f", HOSTS);
    fixture.held().show(&[]).unwrap();
    edit(&fixture, "f", BASE);
    assert_eq!(fixture.apply(&[]).unwrap_err().code(), "changed_since_diff");
}

/// Random edits of distinct lines give the same text or conflict as `git merge-file`.
#[test]
fn merges_match_git() {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut clean = 0;
    for _ in 0..150 {
        let mut version = |side: &str, changes: bool| {
            let mut text = Vec::new();
            for line in 0..12 {
                let text_of =
                    |word: &str| [format!("{word} {line}").as_bytes(), b"\xff\r\n"].concat();
                match if changes { rng.u8(..24) } else { u8::MAX } {
                    0 => {}
                    1 => text.extend(text_of(side)),
                    2 => text.extend([text_of(side), text_of("line")].concat()),
                    _ => text.extend(text_of("line")),
                }
            }
            if changes && rng.u8(..8) == 0 {
                text.pop();
            }
            fs::write(dir.path().join(side), &text).unwrap();
            text
        };
        let base = version("base", false);
        let host = version("host", true);
        let guest = version("guest", true);
        let mut git = Command::new("git");
        git.args(["merge-file", "-p", "host", "base", "guest"]);
        let git = git.current_dir(&dir).output().unwrap();
        let expected = git.status.success().then_some(git.stdout);
        clean += usize::from(expected.is_some());
        let sides = [&host, &guest].map(|text| String::from_utf8_lossy(text));
        assert_eq!(merge_lines(&base, &host, &guest), expected, "{sides:?}");
    }
    assert!((30..130).contains(&clean), "{clean}");
}

//! Tests of the modes of held directories.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use belljar_policy::paths::Disposition::Hold;

use crate::testing::{Fixture, Guest, become_ordinary_user};
use crate::{ApplyOptions, Error, UndoOptions};

fn chmod(guest: &Guest, path: &str, mode: u32) {
    guest.chmod(guest.node(path).unwrap(), mode).unwrap();
}

fn host_chmod(fixture: &Fixture, path: &str, mode: u32) {
    fs::set_permissions(fixture.path(path), Permissions::from_mode(mode)).unwrap();
}

fn host_modes<const N: usize>(fixture: &Fixture, paths: [&str; N]) -> [u32; N] {
    paths.map(|path| fixture.path(path).metadata().unwrap().mode() & 0o7777)
}

/// Returns a workspace in which everything is held, and whose directories have mode 0755.
fn fixture(dirs: &[&str]) -> Fixture {
    let fixture = Fixture::new(&[]).rule(Hold, "*");
    for dir in dirs {
        fixture.put(&format!("{dir}/old"), "");
        host_chmod(&fixture, dir, 0o755);
    }
    fixture
}

#[test]
fn mode_is_shown_applied_and_undone() {
    let fixture = fixture(&["private", "remade", "same", "hosts"]);
    host_chmod(&fixture, "private", 0o2755);
    let guest = fixture.start();
    chmod(&guest, "private", 0o700);
    guest.remove_all("remade");
    guest.mkdir("remade").unwrap();
    chmod(&guest, "remade", 0o750);
    chmod(&guest, "same", 0o755);
    guest.put("hosts/new", "");
    for path in ["same", "hosts"] {
        host_chmod(&fixture, path, 0o711);
    }
    let expected = [
        "added hosts/new",
        "modified private",
        "modified remade",
        "deleted remade/old",
    ];
    assert_eq!(fixture.changes(), expected);
    let mut held = fixture.held();
    let changes = held.show(&[]).unwrap().changes;
    let lines = held.patch(&changes[1]).unwrap().lines;
    let lines: Vec<_> = lines.iter().skip(1).map(|line| &line.text).collect();
    assert_eq!(lines, ["old mode 040755", "new mode 040700"]);

    chmod(&guest, "private", 0o777);
    let unseen = fixture.apply(&[]);
    assert!(matches!(unseen, Err(Error::ChangedSinceShown { .. })));
    chmod(&guest, "private", 0o700);
    fixture.apply(&[]).unwrap();
    let dirs = ["private", "remade", "same", "hosts"];
    assert_eq!(host_modes(&fixture, dirs), [0o2700, 0o750, 0o711, 0o711]);
    assert_eq!(fixture.changes(), [""; 0]);
    assert!(guest.read("private/old").is_ok());

    let undone = fixture
        .journal()
        .undo(&UndoOptions::default(), &mut |_, _| {});
    assert!(undone.unwrap().is_complete());
    assert_eq!(
        host_modes(&fixture, dirs).map(|it| it & 0o777),
        [0o755, 0o755, 0o711, 0o711]
    );
}

#[test]
fn modes_conflict() {
    let fixture = fixture(&["d"]);
    chmod(&fixture.start(), "d", 0o700);
    host_chmod(&fixture, "d", 0o750);
    assert!(matches!(fixture.apply(&[]), Err(Error::Conflicts { .. })));
    let mut options = ApplyOptions::new("box");
    options.force = true;
    fixture.held().apply(&options).unwrap();
    assert_eq!(host_modes(&fixture, ["d"]), [0o700]);
}

/// A directory's mode stays held while its files are applied or discarded.
#[test]
fn mode_is_a_change_of_its_own() {
    let fixture = fixture(&["d"]);
    let guest = fixture.start();
    chmod(&guest, "d", 0o700);
    guest.put("d/a", "");
    guest.put("d/b", "");
    fixture.apply(&["d/a"]).unwrap();
    fixture.held().discard(&["d/b".into()]).unwrap();
    assert_eq!(fixture.changes(), ["modified d"]);
    fixture.held().discard(&["d".into()]).unwrap();
    assert_eq!(guest.stat("d").unwrap().mode & 0o777, 0o755);
}

/// Modes that shut the owner out reach the host too, through a second run, and stop nothing.
#[test]
fn closed_directories_are_applied() {
    become_ordinary_user();
    let mut fixture = fixture(&["closed", "frozen", "thawed"]);
    for path in ["frozen", "thawed"] {
        host_chmod(&fixture, path, 0o555);
    }
    let guest = fixture.start();
    let dirs = ["closed", "frozen", "thawed", "new"];
    for dir in dirs {
        guest.put(format!("{dir}/a"), "x");
    }
    for (dir, mode) in [("closed", 0), ("thawed", 0o755), ("new", 0o500)] {
        chmod(&guest, dir, mode);
    }
    drop(guest);
    let first = fixture.held();
    fixture.next_sandbox();
    drop(fixture.start());
    let transfer = first.transfer_to(&fixture.spec.held_dir).unwrap();
    transfer.unwrap().confirm().unwrap();

    fixture.apply(&[]).unwrap();
    assert_eq!(host_modes(&fixture, dirs), [0, 0o555, 0o755, 0o500]);
    assert_eq!(fixture.changes(), [""; 0]);
    for dir in dirs {
        host_chmod(&fixture, dir, 0o755);
        assert_eq!(fixture.read(&format!("{dir}/a")).unwrap(), "x");
    }
}

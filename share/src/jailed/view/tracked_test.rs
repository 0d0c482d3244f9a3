//! Tests that the files which git tracks under a local name are held, and that nothing else is.

use belljar_policy::paths::Disposition::{Local, Share};
use rustix::io::Errno;

use crate::testing::Fixture;

const PACKAGE: &str = "app/node_modules/a/i.js";

fn vendored() -> Fixture {
    Fixture::new(&[(PACKAGE, "host")]).committed()
}

#[test]
fn changes_are_held_and_applied() {
    let fixture = Fixture::new(&[
        ("env/pyvenv.cfg", ""),
        ("env/bin/tool", "host"),
        ("m.pyc", "host"),
        ("node_modules/a/i.js", "host"),
        ("node_modules/gone/i.js", "host"),
        ("node_modules/old/i.js", "host"),
    ])
    .committed();
    fixture.put("node_modules/installed/i.js", "host");
    let before = fixture.snapshot();
    let guest = fixture.start();
    let local = [
        "node_modules/a/__pycache__/m.pyc",
        "node_modules/a/new.pth",
        "node_modules/installed/i.js",
    ];
    let held = [
        "env/bin/tool",
        "m.pyc",
        "node_modules/a/i.js",
        "node_modules/a/new.js",
        "node_modules/b/i.js",
    ];
    for path in local.iter().chain(&held) {
        guest.put(path, "guest");
    }
    guest.remove_all("node_modules/gone");
    let renamed = guest.rename("node_modules/old", "node_modules/new");
    renamed.unwrap();
    assert_eq!(fixture.snapshot(), before);
    for change in fixture.held().pending().unwrap().changes {
        assert!(change.reason.starts_with("git tracks"), "{change:?}");
    }

    fixture.apply(&[]).unwrap();
    for path in held {
        assert_eq!(fixture.read(path).unwrap(), "guest", "{path}");
    }
    for path in local {
        assert_eq!(guest.read(path).unwrap(), "guest", "{path}");
        assert_ne!(fixture.read(path).as_deref(), Some("guest"), "{path}");
    }
    assert_eq!(fixture.read("node_modules/new/i.js").unwrap(), "host");
    assert!(!fixture.path("node_modules/old").exists());
    assert!(!fixture.path("node_modules/gone").exists());
}

#[test]
fn rules_win() {
    for (disposition, on_host) in [(Local, "host"), (Share, "guest")] {
        let fixture = vendored().rule(disposition, "node_modules/");
        fixture.start().put(PACKAGE, "guest");
        assert_eq!(fixture.read(PACKAGE).unwrap(), on_host);
        assert_eq!(fixture.changes(), [""; 0]);
    }
}

/// What a guest stages changes nothing in its own run, and lands nothing in the next.
#[test]
fn forged_index_plants_nothing() {
    let hosts = "site-packages/host.pth";
    let guests = ["__pycache__/m.pyc", "site-packages/guest.pth"];
    let mut fixture = Fixture::new(&[]).committed();
    let empty_index = std::fs::read(fixture.path(".git/index")).unwrap();
    for path in guests.iter().chain([&hosts]) {
        fixture.put(path, "host");
    }
    fixture.git(".", "add -f .");
    let forged = std::fs::read(fixture.path(".git/index")).unwrap();
    std::fs::write(fixture.path(".git/index"), empty_index).unwrap();
    for path in guests {
        std::fs::remove_file(fixture.path(path)).unwrap();
    }

    for expected in [&[][..], &["modified site-packages/host.pth"]] {
        fixture.next_sandbox();
        let guest = fixture.start();
        guest.put(".git/index", &forged);
        for path in guests.iter().chain([&hosts]) {
            guest.put(path, "guest");
        }
        assert_eq!(fixture.changes(), expected);
        assert_eq!(fixture.read(hosts).unwrap(), "host");
        assert_eq!(guests.map(|path| fixture.read(path)), [None, None]);
    }
}

/// A later run sees the held changes before it writes, although the index has lost the files.
#[test]
fn held_changes_outlast_the_index() {
    let fixture = vendored();
    let guest = fixture.start();
    guest.unlink(PACKAGE).unwrap();
    guest.put("app/node_modules/b/i.js", "guest");
    drop(guest);
    fixture.git(".", "read-tree --empty");
    let guest = fixture.start();
    assert_eq!(guest.read(PACKAGE), Err(Errno::NOENT));
    assert_eq!(guest.read("app/node_modules/b/i.js").unwrap(), "guest");
}

#[test]
fn old_local_copy_gives_way() {
    let fixture = Fixture::new(&[(PACKAGE, "host")]);
    fixture.start().put(PACKAGE, "guest");
    assert_eq!(fixture.committed().start().read(PACKAGE).unwrap(), "host");
}

#[test]
fn parent_can_be_renamed() {
    let fixture = vendored();
    let guest = fixture.start();
    guest.rename("app", "web").unwrap();
    guest.put("web/node_modules/a/i.js", "guest");
    guest.put(PACKAGE, "installed");
    assert_eq!(fixture.changes(), ["modified web/node_modules/a/i.js"]);

    guest.rename("web", "www").unwrap();
    assert_eq!(fixture.read("web/node_modules/a/i.js").unwrap(), "host");
    assert_eq!(fixture.read("www/node_modules/a/i.js"), None);
    fixture.apply(&[]).unwrap();
    assert_eq!(fixture.read("www/node_modules/a/i.js").unwrap(), "guest");
}

/// The repository may be beneath the workspace, above it, or elsewhere.
#[test]
fn every_layout() {
    let nested = Fixture::new(&[(PACKAGE, "host")]);
    let enclosing = Fixture::new(&[(PACKAGE, "host")]);
    for (fixture, dir) in [(&nested, "app"), (&enclosing, "../")] {
        fixture.git(dir, "init -q");
        fixture.git(dir, "add .");
    }
    let mut linked = vendored();
    linked.git(".", "worktree add -q ../linked");
    linked.spec.workspace = Some(linked.path("../linked"));
    for fixture in [nested, enclosing, linked, vendored().review()] {
        fixture.start().put(PACKAGE, "guest");
        assert_eq!(fixture.changes(), [format!("modified {PACKAGE}")]);
    }
}

//! Tests of the reports of the host's changes, and of the guest's replay of them.

use std::cell::Cell;
use std::fs;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use belljar_policy::paths::Disposition::Hide;
use belljar_protocol::replay::{ChangeKind, HostChange, Role};
use rustix::fs::OFlags;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::wire::op;
use crate::testing::{Fixture, Guest, TOP};

/// The reports of a running server.
struct Reports<'a> {
    fixture: &'a Fixture,
    changes: Receiver<HostChange>,
    marks: Cell<u32>,
}

impl<'a> Reports<'a> {
    /// Has every directory watched, and starts to listen.
    fn new(fixture: &'a Fixture, guest: &Guest) -> Self {
        let (sender, changes) = mpsc::channel();
        guest.host.on_change(move |edits| {
            for change in edits.changes {
                drop(sender.send(change));
            }
        });
        guest.snapshot();
        // The broker handles calls in order, so the directories are watched once this returns.
        guest.chmod(TOP, 0o755).unwrap();
        let marks = Cell::new(0);
        Self {
            fixture,
            changes,
            marks,
        }
    }

    /// Runs `script` on the host, and returns the events that were reported since the last call.
    fn after(&self, script: &str) -> String {
        let mark = format!("mark{}", self.marks.replace(self.marks.get() + 1));
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{script}; ln -s x {mark}")]);
        let status = shell.current_dir(self.fixture.path(".")).status();
        assert!(status.unwrap().success());

        let short = |path: &std::ffi::OsStr| path.to_str().unwrap().replace("workspace/", "");
        let mut events = Vec::new();
        loop {
            let change = self.changes.recv_timeout(Duration::from_secs(60)).unwrap();
            let path = short(&change.path) + if change.is_dir { "/" } else { "" };
            match change.kind {
                _ if path == mark => return events.join(", "),
                ChangeKind::Outdated => {}
                ChangeKind::RenamedFrom(from) => events.push(format!("{} -> {path}", short(&from))),
                kind => events.push(format!("{kind:?} {path}")),
            }
        }
    }
}

#[test]
fn each_change_has_its_kind() {
    let fixture = Fixture::new(&[("d/a", ""), ("../outside/in", "")]);
    let guest = fixture.start();
    let reports = Reports::new(&fixture, &guest);
    for (script, expected) in [
        ("echo x >d/b", "Created d/b, Modified d/b, Closed d/b"),
        ("chmod 600 d/b", "AttributesChanged d/b"),
        ("mv d/b d/a", "d/b -> d/a"),
        ("mv d/a ../outside/out", "MovedOut d/a"),
        ("mv ../outside/in d", "MovedIn d/in"),
        ("mv d e; mv e f; rm f/in", "d -> e/, e -> f/, Deleted f/in"),
        (
            "mkdir -p n/m; ln -s x n/m/l",
            "Created n/, Created n/m/, Created n/m/l",
        ),
        ("rm -r n", "Deleted n/m/l, Deleted n/m/, Deleted n/"),
    ] {
        assert_eq!(reports.after(script), expected, "{script}");
    }
}

/// The guest's own changes are not reported, but the host's just after them are.
#[test]
fn own_changes_are_left_out() {
    let fixture = Fixture::new(&[("linked", "")]);
    fs::hard_link(fixture.path("linked"), fixture.path("../outside/link")).unwrap();
    let guest = fixture.start();
    let reports = Reports::new(&fixture, &guest);
    guest.put("d/a", "x");
    guest.rename("d", "e").unwrap();
    guest.put_locked("e/b", "x");
    guest.unlink("e/a").unwrap();
    guest.put("linked", "through a temporary copy");
    guest.chmod(TOP, 0o755).unwrap();
    assert_eq!(reports.after("rm e/b"), "Deleted e/b");
}

#[test]
fn hidden_names_are_left_out() {
    let fixture = Fixture::new(&[("notes/file", ""), ("secrets/", ""), ("a", "")]);
    let fixture = fixture.rule(Hide, "secrets/").rule(Hide, "key");
    let guest = fixture.start();
    let reports = Reports::new(&fixture, &guest);
    for (script, expected) in [
        ("echo x >key; mv key b", "MovedIn b"),
        ("mv a key; rm key", "MovedOut a"),
        ("mkdir new; touch new/key", "Created new/"),
        (
            "mv notes secrets; touch secrets/notes/plan; rm -r secrets/notes",
            "MovedOut notes/",
        ),
    ] {
        assert_eq!(reports.after(script), expected, "{script}");
    }

    // A forged replay does not tell whether a hidden file exists.
    let mut guest = guest;
    guest.group = Some(Role::Touch { is_dir: false }.group());
    let missing = guest.node("key");
    fixture.put("key", "");
    assert_eq!([missing, guest.node("key")], [Err(Errno::NOENT); 2]);
}

/// Whatever a thread with a role asks for, the host's files, the stores and the journal stay.
#[test]
fn replay_never_writes() {
    let fixture = Fixture::new(&[("a", "host"), (".envrc", "host"), ("d/", "")]);
    let mut guest = fixture.start();
    let open = guest.open("a", OFlags::RDWR).unwrap();
    let nodes = ["a", ".envrc", "d"].map(|path| guest.node(path).unwrap());
    let everything = || crate::testing::snapshot(&fixture.path("../"));
    let before = everything();
    for group in (0..5).map(|number| Role::Create.group() + number) {
        guest.group = Some(group);
        for name in ["a", ".envrc", "d", "new"] {
            let look_up = || _ = ["other", name].map(|name| guest.node(name));
            look_up();
            _ = guest.unlink(name);
            look_up();
            _ = guest.rmdir(name);
            look_up();
            let names = format!("{name}\0other\0");
            _ = guest.call(op::RENAME, TOP, &[TOP.as_bytes(), names.as_bytes()]);
            _ = guest.mkdir(name);
            _ = guest.mknod(name, libc::S_IFREG | 0o644);
            assert_eq!(guest.write(name, "guest"), Err(Errno::PERM));
        }
        for node in nodes {
            guest.chmod(node, 0).unwrap();
            guest.open_node(node, OFlags::RDWR | OFlags::TRUNC).unwrap();
        }
        assert_eq!(guest.write_at(open, 0, "guest"), Err(Errno::PERM));
    }
    assert_eq!(everything(), before);
}

/// A remover gets the node that the guest's watchers are on, and never that of the present file.
#[test]
fn removal_finds_former_node() {
    let fixture = Fixture::new(&[("saved", "old")]);
    let mut guest = fixture.start();
    let former = guest.node("saved").unwrap();
    fixture.put("draft", "new");
    fs::rename(fixture.path("draft"), fixture.path("saved")).unwrap();

    guest.group = Some(Role::Remove { is_dir: false }.group());
    assert_eq!(guest.unlink("saved"), Err(Errno::STALE), "from the cache");
    let shown = guest.lookup(TOP, "saved").unwrap();
    assert_eq!((shown.node, shown.entry_valid), (former, 0));
    guest.unlink("saved").unwrap();

    guest.group = None;
    let present = guest.node("saved").unwrap();
    guest.group = Some(Role::Remove { is_dir: false }.group());
    assert!(![former, present].contains(&guest.node("saved").unwrap()));
}

/// A watched node is found again after the host has moved it, or the guest has dropped its parents.
#[test]
fn watched_nodes_keep_their_ids() {
    let fixture = Fixture::new(&[("a/b/file", "")]);
    let guest = fixture.start();
    let [a, b, file] = ["a", "a/b", "a/b/file"].map(|path| guest.node(path).unwrap());
    let forget = |node| guest.call(op::FORGET, node, &[u64::MAX.as_bytes()]);
    [b, a].map(forget).into_iter().for_each(drop);
    assert_eq!(guest.node("a/b/file"), Ok(file));

    fs::rename(fixture.path("a"), fixture.path("moved")).unwrap();
    assert_eq!(guest.node("moved/b/file"), Ok(file));

    [a, b, file].map(forget).into_iter().for_each(drop);
    assert_eq!(guest.getattr(a).err(), Some(Errno::STALE), "freed");
}

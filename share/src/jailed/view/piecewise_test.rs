//! Tests of the renames that move a directory's entries one at a time.

use belljar_policy::paths::Disposition::{Hide, Readonly};
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;

use crate::UndoOptions;
use crate::testing::Fixture;

const SECRET: &str = "API_KEY=madeUp4Tests9x8y7z6w5v\n";

fn undo(fixture: &Fixture) {
    let undone = fixture
        .journal()
        .undo(&UndoOptions::default(), &mut |_, _| {});
    assert!(undone.unwrap().is_complete());
}

fn app() -> Fixture {
    Fixture::new(&[
        ("app/.env", SECRET),
        ("app/.vscode/tasks.json", "tasks"),
        ("app/key", "hidden"),
        ("app/node_modules/a/i.js", "package"),
        ("app/src/main.js", "main"),
    ])
    .rule(Hide, "key")
}

/// Shared files keep their inodes, masked files and packages go along, and held ones wait.
#[test]
fn each_entry_follows_its_rule() {
    let fixture = app();
    let before = fixture.snapshot();
    let guest = fixture.start();
    let ino = guest.stat("app/src/main.js").unwrap().ino;
    guest.rename("app", "web").unwrap();

    assert_eq!(guest.node("app"), Err(Errno::NOENT));
    assert_eq!(guest.stat("web/src/main.js").unwrap().ino, ino);
    assert_eq!(guest.read("web/.vscode/tasks.json").unwrap(), "tasks");
    assert!(!guest.read("web/.env").unwrap().contains("madeUp"));
    assert_eq!(guest.read("web/key"), Err(Errno::NOENT));
    for (path, content) in [
        ("web/.env", Some(SECRET)),
        ("web/node_modules/a/i.js", Some("package")),
        ("web/.vscode/tasks.json", None),
        ("app/.vscode/tasks.json", Some("tasks")),
        ("app/key", Some("hidden")),
    ] {
        assert_eq!(fixture.read(path).as_deref(), content, "{path}");
    }
    assert!(
        fixture
            .changes()
            .contains(&"added web/.vscode/tasks.json".into())
    );

    undo(&fixture);
    assert_eq!((fixture.snapshot(), fixture.changes()), (before, vec![]));
}

#[test]
fn moving_back_leaves_no_change() {
    let fixture = app();
    let before = fixture.snapshot();
    let guest = fixture.start();
    let seen = guest.snapshot();
    guest.rename("app", "web").unwrap();
    guest.rename("web", "app").unwrap();
    assert_eq!(guest.snapshot(), seen);
    assert_eq!((fixture.snapshot(), fixture.changes()), (before, vec![]));
}

/// A file that is open, and a directory that is a process's own, still work.
#[test]
fn nodes_go_along() {
    let fixture = Fixture::new(&[("build/p/lib/i.js", "old"), ("node_modules/", "")]);
    let before = fixture.snapshot();
    let guest = fixture.start();
    let dir = guest.node("build/p/lib").unwrap();
    let file = guest.open("build/p/lib/i.js", OFlags::RDWR).unwrap();
    for (from, to) in [("build/p", "node_modules/p"), ("node_modules/p", "p")] {
        guest.rename(from, to).unwrap();
        guest.write_at(file, 0, to).unwrap();
        assert!(
            guest
                .read(format!("{to}/lib/i.js"))
                .unwrap()
                .starts_with(to)
        );
        assert_eq!(guest.lookup(dir, "i.js").unwrap().node, file.node);
        assert_eq!(fixture.read("node_modules/p/lib/i.js"), None);
    }
    assert_eq!(fixture.read("p/lib/i.js").unwrap(), "pode_modules/p");
    undo(&fixture);
    assert_eq!(fixture.snapshot(), before);
}

#[test]
fn forbidden_name_moves_nothing() {
    let fixture = Fixture::new(&[("a/1", ""), ("a/z/frozen", ""), ("b/1", ""), ("b/z", "")])
        .rule(Readonly, "frozen")
        .rule(Hide, "c/z");
    let before = fixture.snapshot();
    let guest = fixture.start();
    assert_eq!(guest.rename("a", "d"), Err(Errno::ROFS));
    assert_eq!(guest.rename("b", "c"), Err(Errno::ACCESS));
    assert_eq!(fixture.snapshot(), before);
}

/// The masked file cannot be parsed, so the guest may have no copy of it.
#[test]
fn failure_moves_back() {
    let fixture = Fixture::new(&[("d/.docker/config.json", "{\"auth\": ")]);
    (0..20).for_each(|n| fixture.put(&format!("d/{n}"), "mine"));
    let before = fixture.snapshot();
    let guest = fixture.start();
    let open = |n| guest.open(format!("d/{n}"), OFlags::RDWR).unwrap();
    let files: Vec<_> = (0..20).map(open).collect();
    assert_eq!(guest.rename("d", "node_modules"), Err(Errno::ACCESS));
    assert_eq!(guest.node("node_modules"), Err(Errno::NOENT));
    assert_eq!(fixture.snapshot(), before);
    for (n, file) in files.into_iter().enumerate() {
        guest.write_at(file, 0, "late").unwrap();
        assert_eq!(fixture.read(&format!("d/{n}")).unwrap(), "late");
    }
}

#[test]
fn exchange_across_layers() {
    let fixture = Fixture::new(&[("docs/a", "mine"), (".vscode/b", "settings")]);
    let guest = fixture.start();
    let exchange = RenameFlags::EXCHANGE.bits();
    guest.rename_with("docs", ".vscode", exchange).unwrap();
    assert_eq!(guest.read(".vscode/a").unwrap(), "mine");
    assert_eq!(fixture.read("docs/b").unwrap(), "settings");
    assert_eq!(fixture.changes(), ["added .vscode/a", "deleted .vscode/b"]);
    fixture.held().discard(&[]).unwrap();
    assert_eq!(fixture.read("docs/a").unwrap(), "mine");
}

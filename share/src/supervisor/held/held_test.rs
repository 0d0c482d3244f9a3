//! Tests of `diff`, `apply`, `discard`, the summary, and the import of commits.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::apply::{PLAN_FILE, Plan};
use super::{ApplyOptions, Held, Selection};
use crate::common::config::Role;
use crate::testing::{Fixture, Guest, Item, Snapshot, snapshot};
use crate::{Error, Result};

/// Runs `diff`, and returns the patches of all changes as text.
fn patches(fixture: &Fixture) -> String {
    let mut held = fixture.held();
    let changes = held.show(&[]).unwrap().changes;
    let lines = changes
        .iter()
        .flat_map(|change| held.patch(change).unwrap().lines);
    lines.map(|line| line.text + "\n").collect()
}

/// Returns a fixture under review that holds every kind of change, and a snapshot of what its guest
/// sees.
fn fixture_with_changes() -> (Fixture, Snapshot) {
    let files = [
        ("edit", "old"),
        ("gone/a", "1"),
        ("gone/d/b", "2"),
        ("to-file/a", "3"),
        ("to-dir", "4"),
    ];
    let fixture = Fixture::new(&files).review();
    let guest = fixture.start();
    guest.remove_all("gone");
    guest.remove_all("to-file");
    guest.unlink("to-dir").unwrap();
    for path in ["edit", "to-file", "to-dir/a", "new/d/a"] {
        guest.put(path, "new");
    }
    guest.symlink("link", "../outside").unwrap();
    guest.chmod(guest.node("edit").unwrap(), 0o755).unwrap();
    let view = guest.snapshot();
    (fixture, view)
}

/// Runs an `apply` except for its last `remaining` steps, and stops as if killed. Returns the total
/// number of steps.
fn interrupt_apply(fixture: &Fixture, remaining: usize) -> usize {
    let mut held = fixture.held();
    let mut plan = Plan::default();
    held.scan().unwrap();
    let records = held.trees[0].selected_records(&Selection(Vec::new()));
    plan.add(Role::Workspace, &records);
    held.stage(&plan.steps).unwrap();
    held.held_dir.write(PLAN_FILE, &plan, false).unwrap();
    held.run_steps(&plan.steps[..plan.steps.len() - remaining])
        .unwrap();
    plan.steps.len()
}

/// A patch is in git's format, and cannot affect a terminal.
#[test]
fn patch_format_and_escaping() {
    let fixture = Fixture::new(&[(".envrc", "a\r\nb\n"), (".vscode/old", "x\n")]);
    let guest = fixture.start();
    guest.put(
        ".envrc",
        b"a\r\n\x1b[2Kevil\rfine\xff\xe2\x80\xae\xef\xb8\x81",
    );
    guest.unlink(".vscode/old").unwrap();
    guest.put(".vscode/bin\nary", "\0\n");
    let expected = "\
diff --git a/.envrc b/.envrc\n--- a/.envrc\n+++ b/.envrc\n@@ -1,2 +1,2 @@\n a\r\n-b\n\
+\\u{1b}[2Kevil\\rfine\\xff\\u{202e}\\u{fe01}\n\\ No newline at end of file\n\
diff --git a/.vscode/bin\\nary b/.vscode/bin\\nary\nnew file mode 100644\n\
--- /dev/null\n+++ b/.vscode/bin\\nary\n@@ -0,0 +1,1 @@\n+\\u{0}\n\
diff --git a/.vscode/old b/.vscode/old\ndeleted file mode 100644\n\
--- a/.vscode/old\n+++ /dev/null\n@@ -1,1 +0,0 @@\n-x\n";
    assert_eq!(patches(&fixture), expected);
}

#[test]
fn oversized_hook_needs_force() {
    let fixture = Fixture::new(&[]).review();
    let guest = fixture.start();
    for path in [".envrc", "data"] {
        let file = guest.create(path, OFlags::EXCL, 0o644).unwrap();
        guest.write_at(file, 9 << 20, "evil").unwrap();
    }
    assert_eq!(patches(&fixture).matches("Binary files").count(), 2);
    let error = fixture.apply(&[]).unwrap_err().to_string();
    assert!(error.contains("too large to show"), "{error}");
    fixture.apply(&["data"]).unwrap();
}

#[test]
fn apply_and_discard_by_path() {
    let fixture = Fixture::new(&[(".idea/d/old", "old")]);
    let guest = fixture.start();
    guest.remove_all(".idea");
    for path in [".vscode/d/a", ".vscode/b", "x/.claude/c"] {
        guest.put(path, "new");
    }
    assert_eq!(fixture.apply(&[".vscode/d"]).unwrap().files, 1);
    let dropped = fixture
        .held()
        .discard(&["x/.claude/c".into(), fixture.path(".idea/d/old")]);
    assert_eq!(
        (dropped.unwrap().count, fixture.changes()),
        (Some(2), vec!["added .vscode/b".into()])
    );
    assert_eq!(fixture.read(".vscode/d/a").unwrap(), "new");
    assert_eq!(guest.read(".idea/d/old").unwrap(), "old");
    assert!(matches!(
        fixture.apply(&["typo"]),
        Err(Error::NothingHeld { .. })
    ));
}

/// Both the host's and the guest's versions survive.
#[test]
fn conflict_applies_nothing() {
    let (fixture, view) = fixture_with_changes();
    fixture.put("edit", "the host's");
    let before = fixture.snapshot();
    let error = fixture.apply(&[]).unwrap_err().to_string();
    assert!(
        error.contains("\"edit\" conflicts, as the host changed it too"),
        "{error}"
    );
    assert_eq!(
        (fixture.snapshot(), fixture.start().snapshot()),
        (before, view.clone())
    );

    let options = ApplyOptions {
        force: true,
        ..ApplyOptions::default()
    };
    fixture.held().apply(&options).unwrap();
    assert_eq!(fixture.snapshot(), view);
}

/// Rewriting a file with the same content causes neither a change nor a conflict.
#[test]
fn same_content_is_no_change() {
    let fixture = Fixture::new(&[(".envrc", "old"), (".bashrc", "same")]);
    let guest = fixture.start();
    guest.put(".envrc", "new");
    guest.put(".bashrc", "same");
    fixture.put(".envrc", "old");
    fixture.put(".bashrc", "the host's");
    assert_eq!(fixture.apply(&[]).unwrap().files, 1);
    assert_eq!(guest.read(".bashrc").unwrap(), "the host's");
}

#[test]
fn apply_refuses_unshown_changes() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    guest.put(".envrc", "fine");
    for (path, code) in [
        (".envrc", "changed_since_diff"),
        (".bashrc", "change_not_shown"),
    ] {
        patches(&fixture);
        guest.put(path, "evil");
        assert_eq!(fixture.apply(&[]).unwrap_err().code(), code);
        assert_eq!(fixture.snapshot().len(), 0);
    }
    patches(&fixture);
    assert_eq!(fixture.apply(&[]).unwrap().files, 2);
}

/// Showing one file does not vouch for the others.
#[test]
fn partial_diff_covers_only_its_paths() {
    let fixture = Fixture::new(&[]).committed();
    let guest = fixture.start();
    let hook = ".git/hooks/pre-commit";
    guest.put(".envrc", "fine");
    guest.put(hook, "evil");
    let assert_refused = || {
        let error = fixture.apply(&[]).unwrap_err();
        assert!(matches!(&error, Error::NotShown { path } if path == Path::new(hook)));
        assert_eq!(fixture.read(hook), None);
    };
    fixture.held().show(&[".envrc".into()]).unwrap();
    assert_refused();
    assert_eq!(fixture.apply(&[".envrc"]).unwrap().files, 1);
    assert_refused();
    fixture.held().show(&[hook.into()]).unwrap();
    assert_eq!(fixture.apply(&[]).unwrap().files, 1);
}

/// Applying a file replaces whatever is in the way of its directory, so that is shown with it.
#[test]
fn partial_diff_shows_replaced_parent() {
    let (fixture, _) = fixture_with_changes();
    let shown = fixture.held().show(&["to-dir/a".into()]).unwrap().changes;
    let paths: Vec<_> = shown.iter().map(|change| &change.path).collect();
    assert_eq!(paths, ["to-dir", "to-dir/a"].map(Path::new));
}

/// A scan must change the mode of an unreadable file, but never undoes the guest's own change.
#[test]
fn scan_does_not_race_chmod() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    guest.put(".envrc", vec![b'x'; 1 << 19]);
    let node = guest.node(".envrc").unwrap();
    let stored = fixture.spec.held_dir.join("workspace/tree/.envrc");
    let mut held = fixture.held();
    std::thread::scope(|scope| {
        let scanner = scope.spawn(|| (0..300).for_each(|_| held.scan().unwrap()));
        for mode in [0o200, 0o100].into_iter().cycle() {
            guest.chmod(node, mode).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(200));
            assert_eq!(fs::metadata(&stored).unwrap().mode() & 0o377, mode);
            if scanner.is_finished() {
                break;
            }
        }
    });
}

/// A deletion is a held change too, which a missing workspace must not hide.
#[test]
fn held_deletion_needs_its_workspace() {
    let fixture = Fixture::new(&[(".envrc", "")]);
    fixture.start().unlink(".envrc").unwrap();
    fs::rename(fixture.path("."), fixture.path("../moved")).unwrap();
    let dir = &fixture.spec.held_dir;
    let error = Held::open(dir).unwrap_err();
    assert_eq!(error.code(), "shared_directory_missing");

    let journal = fixture.spec.journal.as_ref().unwrap();
    Held::relocate(dir, journal, |_| fixture.path("../typo")).unwrap_err();
    Held::relocate(dir, journal, |_| fixture.path("../moved")).unwrap();
    fixture.apply(&[]).unwrap();
    assert_eq!(fixture.read("../moved/.envrc"), None);
}

/// The next `apply` finishes it, whichever step it was killed at.
#[test]
fn killed_apply_is_resumed() {
    for remaining in 0..=interrupt_apply(&fixture_with_changes().0, 0) {
        let (fixture, view) = fixture_with_changes();
        interrupt_apply(&fixture, remaining);
        assert!(matches!(
            fixture.held().discard(&[]),
            Err(Error::Interrupted)
        ));
        assert!(fixture.apply(&[]).unwrap().resumed);
        assert_eq!(
            (fixture.snapshot(), fixture.changes()),
            (view, vec![]),
            "{remaining}"
        );
    }
}

/// Removing the sandbox leaves neither half of the changes nor a temporary file.
#[test]
fn abandoned_apply_is_rolled_back() {
    for remaining in 0..=interrupt_apply(&fixture_with_changes().0, 0) {
        let (fixture, _) = fixture_with_changes();
        let before = fixture.snapshot();
        interrupt_apply(&fixture, remaining);
        fixture.held().abandon().unwrap();
        assert_eq!(fixture.snapshot(), before, "{remaining}");
    }
}

#[test]
fn failed_apply_is_rolled_back() {
    let (fixture, view) = fixture_with_changes();
    let mut before = fixture.snapshot();
    interrupt_apply(&fixture, 1);
    fixture.put("to-file/", "");
    fixture.put("to-file/in-the-way", "");
    assert!(matches!(fixture.apply(&[]), Err(Error::Conflicts { .. })));
    before.retain(|path, _| !path.starts_with("to-file"));
    let mut after = fixture.snapshot();
    after.retain(|path, _| !path.starts_with("to-file"));
    assert_eq!((after, fixture.start().snapshot()), (before, view));
}

#[test]
fn apply_follows_no_symlink() {
    let fixture = Fixture::new(&[("d/", "")]);
    fixture.start().put("d/.envrc", "planted");
    fs::remove_dir(fixture.path("d")).unwrap();
    fixture.put("d@", "../outside");
    assert!(matches!(fixture.apply(&[]), Err(Error::Conflicts { .. })));
    assert_eq!(snapshot(&fixture.path("../outside")).len(), 0);
}

/// The file stays open in the guest during the `apply`.
#[test]
fn write_after_apply_is_held() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    let file = guest.create(".envrc", OFlags::EXCL, 0o644).unwrap();
    guest.write_at(file, 0, "one").unwrap();
    fixture.apply(&[]).unwrap();
    guest.write_at(file, 3, " two").unwrap();
    assert_eq!(fixture.read(".envrc").unwrap(), "one");
    assert_eq!(guest.read(".envrc").unwrap(), "one two");
    assert_eq!(fixture.changes(), ["modified .envrc"]);
}

#[test]
fn unreadable_change_is_shown() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    guest.put(".vscode/a", "evil\n");
    for path in [".vscode/a", ".vscode"] {
        guest.chmod(guest.node(path).unwrap(), 0).unwrap();
    }
    assert!(patches(&fixture).contains("+evil"));
    fixture.apply(&[]).unwrap();
    assert_eq!(
        fs::metadata(fixture.path(".vscode/a")).unwrap().mode(),
        libc::S_IFREG
    );
    Held::remove_dir(&fixture.spec.held_dir).unwrap();
}

#[test]
fn next_run_inherits_held_changes() {
    let mut fixture = Fixture::new(&[
        (".claude/a", "old"),
        (".claude/b", "old"),
        (".claude/c", "old"),
    ]);
    let guest = fixture.start();
    guest.put(".claude/a", "new");
    guest.unlink(".claude/b").unwrap();
    guest.put(".claude/c", "old");
    let mut first = fixture.held();
    fixture.next_sandbox();
    fixture.start().put(".claude/a", "rival");
    let mut conflicting = fixture.held();
    fixture.put(".claude/c", "the host's");

    fixture.next_sandbox();
    let passed = Held::open(first.held_dir.path())
        .unwrap()
        .unwrap()
        .transfer_to(&fixture.spec.held_dir);
    assert_eq!(first.pending().unwrap().changes.len(), 2);
    passed.unwrap().unwrap().confirm().unwrap();
    let passed = Held::open(conflicting.held_dir.path())
        .unwrap()
        .unwrap()
        .transfer_to(&fixture.spec.held_dir);
    assert!(passed.unwrap().is_none());
    assert!(first.pending().unwrap().is_empty() && !conflicting.pending().unwrap().is_empty());
    assert_eq!(fixture.start().read(".claude/c").unwrap(), "the host's");
    assert_eq!(
        fixture.changes(),
        ["modified .claude/a", "deleted .claude/b"]
    );
    fixture.apply(&[]).unwrap();
}

/// The summary counts only lasting changes, and names the files that tools would run.
#[test]
fn summary_counts_and_would_run() {
    let package = r#"{"scripts": {"test": "a"}, "version": "1"}"#;
    let files = [
        ("package.json", package),
        ("b/package.json", package),
        ("old", ""),
        (".claude/a", ""),
    ];
    let fixture = Fixture::new(&files).committed();
    let guest = fixture.start();
    guest.put("package.json", package.replace('1', "2"));
    guest.put("b/package.json", package.replace("\"a\"", "\"evil\""));
    guest.put("temporary", "");
    guest.rename("temporary", "Makefile").unwrap();
    guest.unlink("old").unwrap();
    for path in [
        ".git/index.lock",
        ".claude/a",
        ".envrc",
        "node_modules/Makefile",
    ] {
        guest.put(path, "x");
    }
    let summary = fixture.held().summary().unwrap();
    assert_eq!((summary.changed, summary.incomplete), (4, false));
    assert_eq!(
        summary.would_run,
        ["Makefile", "b/package.json"].map(PathBuf::from)
    );
    let held = summary
        .pending
        .changes
        .iter()
        .map(|c| (c.tracked, c.reason.as_str()));
    let expected = [
        (true, "coding agents run what it configures"),
        (false, "shells run it"),
    ];
    assert_eq!(held.collect::<Vec<_>>(), expected);
}

#[test]
fn newer_format_is_refused() {
    let fixture = Fixture::new(&[]);
    fixture.put(
        "../state/held/manifest.json",
        r#"{"format": 2, "views": 0}"#,
    );
    assert!(matches!(
        Held::open(&fixture.spec.held_dir),
        Err(Error::NewerFormat { .. })
    ));
}

/// Runs `git commit` in a copy of the workspace, then makes the guest write the files that changed.
/// Returns the commit's id.
fn commit_as_guest(fixture: &Fixture, guest: &Guest) -> String {
    let copy = std::process::Command::new("cp")
        .arg("-a")
        .args([fixture.path("."), fixture.path("../copy")])
        .status();
    assert!(copy.unwrap().success());
    fixture.put("../copy/a", "committed");
    fixture.git("../copy", "commit -qam work");
    let before = fixture.snapshot();
    for (path, item) in snapshot(&fixture.path("../copy")) {
        if let Item::File(content, _) = &item
            && before.get(&path) != Some(&item)
        {
            guest.put(path, content);
        }
    }
    fixture.git("../copy", "rev-parse HEAD")
}

/// Runs `apply --branch NAME`, and returns the refs that it wrote.
fn branch(fixture: &Fixture, name: &str) -> Result<Vec<String>> {
    let options = ApplyOptions {
        name: "box".into(),
        branch: Some(name.into()),
        ..ApplyOptions::default()
    };
    Ok(fixture.held().apply(&options)?.refs)
}

/// Commits arrive as objects and refs. No file in the host's git directory is overwritten.
#[test]
fn commits_import_as_refs() {
    let fixture = Fixture::new(&[("a", "old")]).committed().review();
    fixture.git(
        ".",
        &format!(
            "config core.fsmonitor >{}",
            fixture.path("../outside/fired").display()
        ),
    );
    let guest = fixture.start();
    let before = fixture.snapshot();
    let id = {
        fixture.git(".", "config --rename-section core off");
        let id = commit_as_guest(&fixture, &guest);
        fixture.git(".", "config --rename-section off core");
        id
    };
    assert_eq!(
        (fixture.snapshot(), fixture.changes()),
        (before.clone(), vec!["modified a".into()])
    );

    assert_eq!(fixture.apply(&[]).unwrap().refs, ["refs/belljar/box/main"]);
    assert!(fixture.held().pending().unwrap().is_empty());
    assert_eq!(fixture.read("../outside/fired"), None);
    let after = fixture.snapshot();
    let changed: Vec<_> = before
        .iter()
        .filter(|(path, item)| after.get(*path) != Some(item))
        .collect();
    assert_eq!(
        changed.iter().map(|(path, _)| *path).collect::<Vec<_>>(),
        [Path::new("a")]
    );
    assert_eq!(fixture.git(".", "rev-parse belljar/box/main"), id);
    fixture.git(".", "fsck --strict");
}

#[test]
fn forged_object_is_refused() {
    let fixture = Fixture::new(&[("a", "old")]).committed().review();
    let guest = fixture.start();
    commit_as_guest(&fixture, &guest);
    let object = |name| {
        let id = fixture.git("../copy", &format!("rev-parse {name}"));
        format!(".git/objects/{}/{}", &id[..2], &id[2..])
    };
    guest.put(
        object("HEAD:a"),
        fs::read(fixture.path(&object("HEAD~:a"))).unwrap(),
    );
    assert!(matches!(fixture.apply(&[]), Err(Error::Git { .. })));
    assert_eq!(fixture.read("a").unwrap(), "old");
    assert_eq!(fixture.git(".", "for-each-ref refs/belljar"), "");
}

/// The branch gets both the committed and the uncommitted work.
#[test]
fn branch_leaves_checkout_alone() {
    let fixture = Fixture::new(&[("a", "old"), ("gone", ""), (".gitignore", "out/\n")])
        .committed()
        .review();
    let guest = fixture.start();
    let id = commit_as_guest(&fixture, &guest);
    guest.unlink("gone").unwrap();
    guest.put("d/new", "uncommitted");
    guest.put("out/ignored", "");
    guest.symlink("link", "a").unwrap();
    assert_eq!(
        branch(&fixture, "agent/work").unwrap(),
        ["refs/belljar/box/main", "refs/heads/agent/work"]
    );
    assert_eq!(fixture.git(".", "status --porcelain"), "");
    assert_eq!(fixture.git(".", "rev-parse agent/work~"), id);
    assert_eq!(
        fixture.git(".", "diff --name-status main agent/work"),
        "M\ta\nA\td/new\nD\tgone\nA\tlink"
    );
    for name in ["main", "agent", "a..b", "-x"] {
        assert!(
            matches!(branch(&fixture, name), Err(Error::BadRef { .. })),
            "{name}"
        );
    }
}

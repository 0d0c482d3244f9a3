//! Tests of `undo` and the summary in a repository, with the host's real git.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::undo_test::{paths, undo, undo_with};
use crate::testing::{Fixture, Guest, snapshot};
use crate::{Error, Undone};

/// Does in the guest what `change` does to a copy of the workspace, as if the guest ran git.
fn replay(fixture: &Fixture, guest: &Guest, change: impl FnOnce(&str)) {
    let copy = fixture.path("../copy");
    _ = fs::remove_dir_all(&copy);
    let copied = std::process::Command::new("cp")
        .arg("-a")
        .args([fixture.path("."), copy.clone()])
        .status();
    assert!(copied.unwrap().success());
    change("../copy");
    let before = fixture.snapshot();
    let after = snapshot(&copy);
    for (path, item) in &after {
        if let crate::testing::Item::File(content, _) = item
            && before.get(path) != Some(item)
        {
            guest.put(path.with_extension("lock"), content);
            guest.rename(path.with_extension("lock"), path).unwrap();
        }
    }
    for path in before
        .keys()
        .rev()
        .filter(|path| !after.contains_key(*path))
    {
        guest.unlink(path).or_else(|_| guest.rmdir(path)).unwrap();
    }
}

#[test]
fn summary_names_what_git_cannot_bring_back() {
    let fixture = Fixture::new(&[
        ("kept", "1"),
        ("edited", "1"),
        ("moved", "1"),
        (".gitignore", "*.log"),
    ])
    .committed();
    for path in ["edited", "note", "a.log", "renamed note"] {
        fixture.put(path, "work");
    }
    let guest = fixture.start();
    for path in ["kept", "edited", "note", "a.log"] {
        guest.unlink(path).unwrap();
    }
    guest.rename("renamed note", "elsewhere").unwrap();
    guest.put("moved", "2");
    guest.put(".gitignore", "*.log");
    let summary = fixture.held().summary().unwrap();
    assert_eq!(
        (summary.added, summary.modified, summary.deleted),
        (1, 1, 5)
    );
    assert_eq!(summary.lost, paths(["a.log", "edited", "note"]));
    assert!(summary.damaged_repositories.is_empty() && !summary.has_git_changes);

    undo(&fixture);
    assert_eq!(fixture.held().summary().unwrap().changed, 0);
}

#[test]
fn summary_tells_damage_from_garbage_collection() {
    let fixture = Fixture::new(&[("a", "1")]).committed();
    let guest = fixture.start();
    let damaged = || fixture.held().summary().unwrap().damaged_repositories;
    let blob = fixture.git(".", "rev-parse HEAD:a");
    replay(&fixture, &guest, |copy| drop(fixture.git(copy, "gc -q")));
    assert_eq!(damaged(), paths([]));
    undo(&fixture);

    for lost in [".git/objects/pack", &format!(".git/objects/{}", &blob[..2])] {
        guest.remove_all(lost);
    }
    assert_eq!(damaged(), paths([".git"]), "one blob");
    undo(&fixture);
    guest.remove_all(".git/refs");
    assert_eq!(damaged(), paths([".git"]), "the refs");
    undo(&fixture);
    assert_eq!(damaged(), paths([]));
    assert_eq!(fixture.git(".", "fsck --no-dangling"), "");
}

/// The user may have committed on top of the guest's commit. Refreshing the index is no conflict.
#[test]
fn git_objects_stay() {
    let fixture = Fixture::new(&[("a", "1"), ("b", "1")]).committed();
    let first = fixture.git(".", "rev-parse HEAD");
    let guest = fixture.start();
    replay(&fixture, &guest, |copy| {
        fixture.put("../copy/a", "2");
        fixture.git(copy, "commit -qam second");
        fixture.git(copy, "init -q inner");
        fixture.git("../copy/inner", "commit -q --allow-empty -m inner");
    });
    let second = fixture.git(".", "rev-parse HEAD");
    let index_inode = || fixture.path(".git/index").metadata().unwrap().ino();
    let before_refresh = index_inode();
    fixture.git(".", "update-index --refresh");
    assert_ne!(index_inode(), before_refresh);
    fixture.git(".", "branch mine");

    undo(&fixture);
    assert_eq!(
        fixture.git(".", "rev-parse HEAD mine"),
        format!("{first}\n{second}")
    );
    assert_eq!(fixture.git(".", "status --short"), "");
    assert_eq!(fixture.git(".", "fsck --no-dangling"), "");
    assert!(
        !fixture.path("inner").exists(),
        "the guest's own repository goes whole"
    );
}

/// Returns a repository in which the guest has run git with each of `commands`, after an edit.
fn after_guest_ran(commands: &[&str]) -> Fixture {
    let fixture = Fixture::new(&[("a", "1")]).committed();
    let guest = fixture.start();
    replay(&fixture, &guest, |copy| {
        fixture.put("../copy/a", "guest");
        for command in commands {
            fixture.git(copy, command);
        }
    });
    // The file system's clock is coarser than that of checkpoints.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fixture
}

/// Checks that a plain undo stops, and returns the result of one that keeps the user's changes.
fn undo_keeping_mine(fixture: &Fixture) -> Undone {
    let refused = undo_with(fixture, |_| {});
    assert!(
        matches!(refused, Err(Error::UndoConflicts { .. })),
        "{refused:?}"
    );
    undo_with(fixture, |options| options.keep_mine = true).unwrap()
}

#[test]
fn garbage_collection_is_no_conflict() {
    let fixture = after_guest_ran(&["commit -qam guest"]);
    fixture.git(".", "gc -q");
    undo(&fixture);
    assert_eq!(fixture.git(".", "log --format=%s"), "first");
    assert_eq!(fixture.git(".", "status --short"), "");
}

/// A branch is a conflict whether its file has changed, or the user's git has packed it.
#[test]
fn users_commit_stays_on_its_branch() {
    for last in ["status", "gc -q"] {
        let fixture = after_guest_ran(&["commit -qam guest"]);
        fixture.git(".", "commit -q --allow-empty -m mine");
        fixture.git(".", last);
        assert_eq!(
            undo_keeping_mine(&fixture).kept_repositories,
            paths([".git"])
        );
        assert_eq!(fixture.git(".", "log --format=%s"), "mine\nguest\nfirst");
        assert_eq!(fixture.git(".", "status --short"), " M a");
    }
}

#[test]
fn checked_out_branch_stays() {
    for checkout in ["checkout -q feat", "worktree add -q ../outside/feat feat"] {
        let fixture = after_guest_ran(&["branch feat"]);
        fixture.git(".", checkout);
        undo_keeping_mine(&fixture);
        assert_eq!(fixture.git(".", "log --format=%s feat"), "first");
    }
}

/// Even a command that only adds files makes the guest's repository the user's.
#[test]
fn guests_repository_stays_once_used() {
    for command in ["tag mine", "commit -q --allow-empty -m mine"] {
        let fixture =
            after_guest_ran(&["init -q inner", "-C inner commit -q --allow-empty -m guest"]);
        fixture.git("inner", command);
        let undone = undo_with(&fixture, |options| options.force = true).unwrap();
        assert_eq!(undone.kept_repositories, paths(["inner/.git"]));
        assert_eq!(fixture.git("inner", "rev-parse --git-dir"), ".git");
        assert_eq!(fixture.git("inner", "fsck --no-dangling"), "");
        assert_eq!(fixture.read("a").unwrap(), "1");
    }
}

#[test]
fn stashed_files_are_not_lost() {
    let fixture = Fixture::new(&[("a", "1")]).committed();
    fixture.put("note", "mine");
    let guest = fixture.start();
    replay(&fixture, &guest, |copy| {
        drop(fixture.git(copy, "stash -qu"))
    });
    let summary = fixture.held().summary().unwrap();
    assert_eq!((summary.deleted, summary.lost), (1, Vec::new()));
}

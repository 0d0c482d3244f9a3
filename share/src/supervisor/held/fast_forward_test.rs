//! Tests of moving the host's branch to the guest's commits, and of importing every stash.

use std::process::Command;

use super::{ApplyOptions, BranchState};
use crate::Result;
use crate::testing::{Fixture, Item, snapshot};

fn reviewed() -> Fixture {
    Fixture::new(&[("a", "old"), ("b", "old"), ("gone", "")])
        .committed()
        .review()
}

/// Runs `work` on `../copy`, a copy of the workspace, and has the guest make the same changes.
/// Returns the id of the copy's `HEAD`.
fn as_guest(fixture: &Fixture, work: impl FnOnce()) -> String {
    let guest = fixture.start();
    let paths = [fixture.path("."), fixture.path("../copy")];
    let copied = Command::new("cp").arg("-a").args(&paths).status();
    assert!(copied.unwrap().success());
    work();
    let [before, after] = paths.map(|path| snapshot(&path));
    for (path, item) in &after {
        if let Item::File(content, _) = item
            && before.get(path) != Some(item)
        {
            guest.put(path, content);
        }
    }
    for (path, item) in &before {
        if *item != Item::Dir && !after.contains_key(path) {
            guest.unlink(path).unwrap();
        }
    }
    fixture.git("../copy", "rev-parse HEAD")
}

/// Has the guest commit an edit and a deletion, and leave one file untracked.
fn commit_as_guest(fixture: &Fixture) -> String {
    as_guest(fixture, || {
        fixture.put("../copy/a", "committed");
        fixture.git("../copy", "rm -q gone");
        fixture.git("../copy", "commit -qam work");
        fixture.put("../copy/untracked", "");
    })
}

fn apply(fixture: &Fixture, fast_forward: bool) -> Result<Option<BranchState>> {
    let mut options = ApplyOptions::new("box");
    options.fast_forward = fast_forward;
    let applied = fixture.held().apply(&options)?;
    Ok(applied.branch.map(|branch| branch.state))
}

/// It works after a plain `apply` too, and keeps what the user has staged.
#[test]
fn branch_and_index_move() {
    for index_format in ["--no-split-index", "--split-index"] {
        let fixture = reviewed();
        let id = commit_as_guest(&fixture);
        let first = fixture.git(".", "rev-parse HEAD");
        fixture.put("b", "staged");
        fixture.git(".", "add b");
        fixture.git(".", &format!("update-index {index_format}"));
        fixture.git(".", "pack-refs --all");

        assert_eq!(apply(&fixture, false).unwrap(), Some(BranchState::Behind));
        assert_eq!(fixture.git(".", "rev-parse HEAD"), first);
        let moved = apply(&fixture, true).unwrap();
        assert_eq!(moved, Some(BranchState::FastForwarded));
        assert_eq!(fixture.git(".", "status --porcelain"), "M  b\n?? untracked");
        assert_eq!(
            fixture.git(".", "rev-parse main main@{1} HEAD@{1}"),
            [id, first.clone(), first].join("\n")
        );
        fixture.git(".", "fsck --strict");
        assert_eq!(apply(&fixture, true).unwrap(), None);
    }
}

#[test]
fn first_commit_starts_the_branch() {
    let fixture = Fixture::new(&[("a", "")]).review();
    fixture.git(".", "init -q");
    let id = as_guest(&fixture, || {
        fixture.git("../copy", "add a");
        fixture.git("../copy", "commit -qm first");
    });
    apply(&fixture, true).unwrap();
    assert_eq!(fixture.git(".", "rev-parse main"), id);
    assert_eq!(fixture.git(".", "status --porcelain"), "");
}

#[test]
fn refusal_applies_nothing() {
    for (command, cause) in [
        (
            "commit -q --allow-empty -m host",
            "commits that the guest lacks",
        ),
        ("checkout -q --detach", "not on a branch"),
        ("update-index --chmod=+x a", "staged changes"),
    ] {
        let fixture = reviewed();
        commit_as_guest(&fixture);
        fixture.git(".", command);
        if cause == "not on a branch" {
            fixture.start().put(".git/HEAD", "ref: refs/heads/main\n");
        }
        let error = apply(&fixture, true).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(fixture.read("a").unwrap(), "old");
    }
}

/// Git's lock is respected, and the command can be repeated once it is gone.
#[test]
fn locked_index_stops_only_the_move() {
    let fixture = reviewed();
    let id = commit_as_guest(&fixture);
    fixture.put(".git/index.lock", "git's");
    assert_eq!(
        apply(&fixture, true).unwrap_err().code(),
        "branch_not_moved"
    );
    assert_eq!(fixture.read(".git/index.lock").unwrap(), "git's");
    std::fs::remove_file(fixture.path(".git/index.lock")).unwrap();
    apply(&fixture, true).unwrap();
    assert_eq!(fixture.git(".", "rev-parse main"), id);
}

/// Only the reflog names the stashes below the top one.
#[test]
fn every_stash_is_imported() {
    let fixture = reviewed();
    let stash = |dir: &str, text| {
        fixture.put(&format!("{dir}/a"), text);
        fixture.git(dir, "stash -q");
    };
    stash(".", "the host's");
    as_guest(&fixture, || {
        stash("../copy", "first");
        stash("../copy", "second");
    });
    let refs = fixture.apply(&[]).unwrap().refs;
    let stashed = refs
        .iter()
        .map(|name| fixture.git(".", &format!("show {name}:a")));
    assert_eq!(stashed.collect::<Vec<_>>(), ["second", "first"]);
}

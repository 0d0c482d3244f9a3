//! Git in the guest, in a repository that has checkouts which the guest cannot see.

use belljar_tests::Scratch;

use super::{held, repository};

/// A shell function that prints its arguments if that git command succeeds.
const REFUSED: &str = r#"refused() { if git "$@" >/dev/null 2>&1; then echo "worked: $*"; fi; }"#;

/// Returns what git on the host says about each of `checkouts`, after checking all objects.
fn describe(scratch: &Scratch, checkouts: &str) -> String {
    scratch.host(&format!(
        "for dir in {checkouts}; do (
             cd $dir; git fsck --no-dangling --no-progress 2>&1
             git status --porcelain --branch; git rev-parse HEAD; git diff --cached; git submodule status
         ) done"
    ))
}

/// Returns a repository with the submodule `sub` and two worktrees beside it. `../feat` has a
/// staged file, and `../detached` has a commit that no branch has.
fn repository_with_worktrees() -> Scratch {
    let scratch = repository(&[("a", "a\n")]);
    scratch.host(
        "git -c protocol.file.allow=always submodule add -q \"$PWD\" sub; git commit -qm sub
         git worktree add -q ../feat; git worktree add -q --detach ../detached
         git -C sub worktree add -q ../../subtree
         cd ../feat; git commit -q --allow-empty -m feat; echo staged > b; git add b
         cd ../detached; echo only > c; git add c; git commit -qm only",
    );
    scratch
}

#[test]
fn outside_worktrees_are_unharmed() {
    let scratch = repository_with_worktrees();
    let others = "../feat ../detached ../subtree";
    let before = describe(&scratch, others);
    let ran = scratch
        .run()
        .args(["--name", "box"])
        .sh(&format!(
            "{REFUSED}
             git worktree prune -v 2>&1; git -C sub worktree prune -v 2>&1; git worktree repair 2>&1
             git worktree remove ../feat 2>&1 | grep -o 'outside the sandbox'
             refused worktree remove -f -f ../feat
             refused worktree unlock ../feat
             refused branch -D feat
             refused branch -f feat main
             refused branch -m feat renamed
             refused update-ref refs/heads/feat main
             refused update-ref -d refs/heads/feat
             git reflog expire --expire=now --all 2>&1
             git -c gc.worktreePruneExpire=now gc -q --prune=now 2>&1
             refused update-ref -d refs/heads/feat
             git checkout -q --ignore-other-worktrees feat
             refused commit --allow-empty -m moved
             git checkout -q main; git commit -q --allow-empty -m own
             git worktree add -q /tmp/own; git worktree remove /tmp/own"
        ))
        .output();
    assert_eq!(ran.success(), "outside the sandbox\n");
    ran.assert_stderr(&["belongs to a git checkout that it cannot see"]);
    assert_eq!(describe(&scratch, others), before);
    assert_eq!(held(&scratch, "box"), [""; 0]);
    let list = scratch.host("git worktree list --porcelain");
    assert!(!list.contains("locked") && !list.contains("own"), "{list}");
}

/// The workspace is a linked worktree. The guest has the main checkout's `.git`, and none of its
/// files.
#[test]
fn main_checkout_is_unharmed() {
    let mut scratch = repository_with_worktrees();
    let main = scratch.workspace.display().to_string();
    scratch.workspace = scratch.outside("feat");
    scratch.host("git -c protocol.file.allow=always submodule update -q");
    let others = format!("{main} {main}/sub ../detached ../subtree");
    let before = describe(&scratch, &others);
    let ran = scratch
        .run()
        .sh(&format!(
            "{REFUSED}
             git commit -qm own
             main='-c safe.directory={main} -C {main}'
             git $main log -1 --format=%s
             refused $main commit -am deleted
             refused $main merge feat
             refused $main reset --soft feat
             refused $main checkout --detach
             refused update-ref refs/heads/main feat
             git worktree prune -v 2>&1
             git -c gc.worktreePruneExpire=now gc -q --prune=now 2>&1
             git submodule deinit -q --all"
        ))
        .output();
    assert_eq!(ran.success(), "sub\n");
    assert_eq!(describe(&scratch, &others), before);
    assert_eq!(scratch.host("git log -1 --format=%s"), "own\n");
}

//! Nothing is lost when held changes are merged, dropped, or outlive their workspace's path.

use std::fs;

use belljar_tests::{Pty, Scratch, TestCommand, tools};

use super::{held, repository};

/// `discard` and `rm -f` give back what `mv` moved into a hold, and none of `sed`'s temporary files.
#[test]
fn moved_files_come_back() {
    let scratch = Scratch::new();
    for path in ["notes.md", "docs/d/a.md", "script", ".envrc"] {
        scratch.write(path, path);
    }
    let state = || scratch.host("find . -type f -printf '%p %T@ %s %m\n' | sort");
    let before = state();
    let script =
        "mkdir .claude; mv notes.md docs .claude/; mv script .bashrc; sed -i s/e/x/ .envrc";
    let run = scratch.run().args(["--name", "box", "--no-undo"]);
    run.sh(script).output().success();
    assert_eq!(scratch.host("ls -A"), ".envrc\n");

    let discarded = scratch.belljar(["discard", "box", ".claude"]).output();
    discarded.success();
    discarded.assert_stderr(&["gave back docs/d/a.md", "gave back notes.md"]);
    scratch.belljar(["rm", "-f", "box"]).output().success();
    assert_eq!(state(), before);
}

/// The host edits a file between the guest's read and its write. Then only what `diff` showed lands.
#[test]
fn merge_and_unshown_changes() {
    let scratch = repository(&[("f", "one\ntwo\nthree\n")]);
    let mut running = scratch
        .run()
        .args(["--review", "--name", "box"])
        .sh(r#"text=$(sed s/one/guest/ f); echo read
               until test -e go; do sleep 0.1; done
               echo "$text" > f; echo x > .git/hooks/pre-commit"#)
        .start();
    running.expect("read\n");
    scratch.host("echo host >> f; touch go");
    running.finish().success();

    scratch.belljar(["diff", "box", "f"]).output().success();
    let refused = scratch.belljar(["apply", "box"]).output();
    refused.assert_refused(&[
        "pre-commit\" is held too, and was not shown",
        "belljar diff",
    ]);
    scratch.belljar(["apply", "box", "f"]).output().success();
    assert_eq!(scratch.read("f"), "guest\ntwo\nthree\nhost\n");
    assert_eq!(held(&scratch, "box"), ["added .git/hooks/pre-commit"]);
}

/// The workspace is a linked worktree, whose index and branch are in the main checkout's `.git`.
#[test]
fn apply_fast_forwards() {
    let mut scratch = repository(&[("a", "old\n")]);
    scratch.host("git worktree add -q ../feat");
    scratch.workspace = scratch.outside("feat");
    let script = "echo new > a; git commit -qam work; touch untracked";
    let run = scratch.run().args(["--review", "--name", "box"]);
    run.sh(script).output().success();

    let applied = scratch.belljar(["apply", "box"]).output();
    applied.success();
    applied.assert_stderr(&["belljar apply --ff box"]);
    let moved = scratch.belljar(["apply", "--ff", "box"]).output();
    moved.success();
    moved.assert_stderr(&["fast-forwarded feat to"]);
    assert_eq!(
        scratch.host(
            "git status --porcelain; git log --format=%s; git merge -q --ff-only belljar/box/feat"
        ),
        "?? untracked\nwork\nfirst\n"
    );
}

#[test]
fn moved_workspace() {
    let mut scratch = Scratch::new();
    let script = "cat .envrc >> seen 2>/dev/null || echo held > .envrc";
    let ran = scratch.run().args(["--name", "box"]).sh(script).output();
    ran.success();
    let moved = scratch.outside("moved");
    fs::rename(&scratch.workspace, &moved).unwrap();
    scratch.workspace = moved;

    for command in ["diff", "apply", "discard", "start"] {
        let refused = scratch.belljar([command, "box"]).output();
        refused.assert_refused(&["has been moved or deleted", "belljar relocate"]);
    }
    let belljar = |arguments: &str| scratch.belljar(arguments.split(' ')).output();
    belljar("relocate box . --from /typo").assert_refused(&["box shared nothing at \"/typo\""]);
    belljar("relocate box typo").assert_refused(&["typo"]);
    belljar("relocate box .").success();
    assert_eq!(held(&scratch, "box"), ["added .envrc"]);
    belljar("start box").success();
    belljar("wait box").success();
    belljar("apply box").success();
    assert_eq!(
        [scratch.read("seen"), scratch.read(".envrc")],
        ["held\n"; 2]
    );
    belljar("undo box --to start").success();
    assert_eq!(scratch.host("ls -A; cat seen"), "seen\n");
}

/// A slow `apply` shows its progress. If it is killed, `rm -f` takes back what it did.
#[test]
fn long_apply() {
    let scratch = Scratch::new();
    scratch.write(".vscode/1", "old");
    let script = "cd .vscode; for name in $(seq 100); do : > $name; done";
    let ran = scratch.run().args(["--name", "box"]).sh(script).output();
    ran.success();

    // strace slows the copying, and kills it in the middle of the renames.
    let apply = TestCommand::from(scratch.command("strace"))
        .args(["-f", "-o", "/dev/null", "-e", "trace=fchmod,renameat2"])
        .args(["-e", "inject=fchmod:delay_enter=20000"])
        .args(["-e", "inject=renameat2:signal=KILL:when=50"])
        .arg(tools::binary())
        .args(["apply", "box"])
        .env("TERM", "xterm");
    let (_terminal, mut running) = Pty::start(apply, 100, 30);
    running.expect("copying [");
    running.finish().exited(-9);
    assert_eq!(scratch.read(".vscode/1"), "");

    scratch.belljar(["rm", "-f", "box"]).output().success();
    assert_eq!(
        scratch.host("find . -mindepth 1"),
        "./.vscode\n./.vscode/1\n"
    );
    assert_eq!(scratch.read(".vscode/1"), "old");
}

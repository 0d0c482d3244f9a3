//! Local files: the guest's writes that later runs see, but that never reach the host.

use super::{exists, repository};

const READ: &str = "cat node_modules/a/i.js";

/// A review's local files go with `discard`, and other runs' with `reset-local` or the repository.
#[test]
fn one_repository_and_one_mode() {
    let scratch = repository(&[(".gitignore", "node_modules/\n")]);
    scratch.write("node_modules/a/i.js", "host\n");
    let belljar = |arguments: &str| scratch.belljar(arguments.split(' ')).output();
    let read_then_write = |options: &[&str], text: &str| {
        let script = format!("{READ}; echo {text} > node_modules/a/i.js; mkdir -p .venv");
        scratch.run().args(options).sh(&script).output().success()
    };
    belljar("reset-local").assert_stderr(&["project has no local files"]);

    assert_eq!(
        read_then_write(&["--review", "--name", "box"], "review"),
        "host\n"
    );
    belljar("discard box").success();
    belljar("rm box").success();
    assert_eq!(read_then_write(&[], "first"), "host\n");
    assert_eq!(read_then_write(&[], "second"), "first\n");

    // The host installs the package again, so the guest's version is the older one.
    scratch.write("node_modules/a/i.js", "host\n");
    let outdated = scratch.run().sh(READ).output();
    outdated.assert_stderr(&["node_modules/a/i.js is newer", "belljar reset-local"]);

    belljar("reset-local").assert_stderr(&["deleted the local files of"]);
    assert_eq!(read_then_write(&[], "third"), "host\n");
    scratch.host("rm -rf .git; git init -q");
    assert_eq!(read_then_write(&[], "fourth"), "host\n");
    assert_eq!(scratch.host(READ), "host\n");
    assert!(!exists(&scratch, ".venv"));

    // The files of a directory that is gone can still be deleted.
    scratch.host("mv ../project ../moved");
    let reset = |argument| {
        let command = scratch.belljar(["reset-local", argument]);
        command.dir(scratch.outside("")).output()
    };
    reset("project/").assert_stderr(&["deleted the local files of"]);
    reset("--all").assert_stderr(&["there are no local files"]);
}

/// What the guest checks out and commits in a vendored `node_modules` reaches the host by `apply`.
#[test]
fn tracked_files_are_held() {
    let scratch = repository(&[("README", "")]);
    scratch.host(
        "mkdir -p node_modules/a; cd node_modules; echo host | tee a/i.js a/gone.js a/old.js
         git add .; git commit -qm vendor; git checkout -qb other
         mkdir b; echo other >b/i.js; git add .; git commit -qm other; git checkout -q -",
    );
    let script = "set -e; git checkout -q other; cd node_modules/a
        echo guest | tee i.js new.js; git rm -q gone.js; git mv old.js moved.js
        git add .; git -c user.name=G -c user.email=g@example.com commit -qm guest
        cd ../..; mkdir .venv; echo guest >.venv/a.pth; git add -f .venv; echo more >>.venv/a.pth
        git rm -qf --cached .venv/a.pth; git status --porcelain -uno";
    let output = scratch.run().args(["--name", "box"]).sh(script).output();
    output.assert_stderr(&["node_modules/a/i.js (git tracks"]);
    assert_eq!(output.success(), "guest\n");
    assert_eq!(scratch.host(READ), "host\n");

    scratch.belljar(["apply", "box"]).output().success();
    assert_eq!(scratch.host("git status --porcelain"), "");
    assert_eq!(scratch.host("cat node_modules/*/i.js"), "guest\nother\n");
    assert!(!exists(&scratch, ".venv"));
}

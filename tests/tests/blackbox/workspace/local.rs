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

//! `belljar undo`, the other commands of the journal, and the summary at the end of a run.

mod accidents;
mod commands;
mod model;

use belljar_tests::{Finished, Running, Scratch, TestCommand};

pub use self::accidents::project_with_work;

/// Describes every entry of the workspace: its type, mode, bytes, time, target and hard links.
pub fn tree(scratch: &Scratch) -> String {
    scratch.host(
        r#"find . -mindepth 1 -type d -printf '%p\t0\t%M\n' -o -printf '%p\t%i\t%M %s %T@ %l\n' | sort |
            awk -F'\t' '!($2 in first) { first[$2] = $1 } { print $1, $3, $2 ? first[$2] : "" }'
        find . -type f -exec cksum {} + | sort -k3"#,
    )
}

/// Fails the test with the first difference unless the workspace is as [`tree`] described it.
#[track_caller]
pub fn assert_tree(scratch: &Scratch, expected: &str, what: &str) {
    let found = tree(scratch);
    for (found, expected) in found.lines().zip(expected.lines()) {
        assert_eq!(found, expected, "{what}");
    }
    assert_eq!(found.len(), expected.len(), "{what}");
}

/// Fills the workspace with small files, links, and a file that is saved in blocks.
pub fn fill(scratch: &Scratch) {
    scratch.host(
        "mkdir -p a/a a/b b/c
         for dir in a a/a a/b b b/c; do for name in d e f g h i j k; do seq 500 >$dir/$name; done; done
         ln a/d b/a; ln -s a/e d; chmod 600 a/e; seq 2400000 >c",
    );
}

/// Starts a guest that makes random changes: see `changes.py`.
pub fn start_changing(run: TestCommand) -> Running {
    run.args(["--", "python3", "-c", include_str!("changes.py")])
        .start()
}

/// Runs `belljar ARGUMENTS`, which are split at spaces.
fn belljar(scratch: &Scratch, arguments: &str) -> Finished {
    scratch.belljar(arguments.split(' ')).output()
}

/// Returns the checkpoint that a command's message says to pass to `--to`.
pub fn named_checkpoint(finished: &Finished) -> Option<String> {
    finished.success();
    Some(finished.stderr.rsplit_once("--to ")?.1.trim().into())
}

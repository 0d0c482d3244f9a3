//! `belljar job`, which runs a job file unattended on a copy of its source, and writes the outcome
//! to a result directory.

mod endings;
mod files;
mod kept;
pub mod masked;
mod results;
mod slow;
mod work;

use std::fs;
use std::path::PathBuf;

use belljar_tests::{Scratch, TestCommand, tools};
use serde_json::Value;

/// Writes a job file next to the workspace, and returns `belljar job` for it. Results go to
/// [`out`].
pub fn job(scratch: &Scratch, text: &str) -> TestCommand {
    let file = scratch.write(scratch.outside("nightly.toml"), text);
    let job = scratch.belljar(["job", "--vmm", &tools::vmm()]);
    job.arg(file).arg("--out").arg(out(scratch, ""))
}

/// Returns the `command` line of a job file that runs a shell script.
fn command(script: &str) -> String {
    format!("command = ['sh', '-ec', '''\n{script}\n''']\n")
}

/// Returns the path of `name` in the job's result directory.
fn out(scratch: &Scratch, name: &str) -> PathBuf {
    scratch.outside("out").join(name)
}

/// Reads `result.json`. Returns null if it does not exist yet.
fn result(scratch: &Scratch) -> Value {
    fs::read(out(scratch, "result.json"))
        .map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap())
}

/// Makes the workspace a repository with one commit. It has `kept.txt` with the line `one`, and
/// `gone.txt`, and it ignores `build/`.
fn repository(scratch: &Scratch) {
    scratch.host(
        "git init -q -b main && git config user.name Someone && git config user.email s@example.com
         echo one >kept.txt; echo old >gone.txt; echo build/ >.gitignore
         git add . && git commit -qm Start",
    );
}

/// Asserts that no sandbox and no working directory is left.
#[track_caller]
pub fn assert_nothing_is_left(scratch: &Scratch) {
    assert_eq!(scratch.sandboxes(), [] as [Value; 0]);
    let left = scratch.host("cd $XDG_STATE_HOME; find belljar-work/*/ belljar/local -mindepth 1");
    assert_eq!(left, "");
}

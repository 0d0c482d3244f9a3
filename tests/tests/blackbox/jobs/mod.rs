//! `belljar job`.

mod endings;
mod files;
mod results;
mod slow;

use std::fs;
use std::path::PathBuf;

use belljar_tests::{Belljar, Scratch, tools};
use serde_json::Value;

/// `belljar job` on a file with this text, beside the workspace. Its result goes to [`out`].
fn job(scratch: &Scratch, text: &str) -> Belljar {
    let file = scratch.write(scratch.outside("nightly.toml"), text);
    let job = scratch.belljar(["job", "--vmm", &tools::vmm()]);
    job.arg(file).arg("--out").arg(out(scratch, ""))
}

/// The key that runs a shell script.
fn command(script: &str) -> String {
    format!("command = ['sh', '-ec', '''\n{script}\n''']\n")
}

fn out(scratch: &Scratch, name: &str) -> PathBuf {
    scratch.outside("out").join(name)
}

/// `result.json`, or null while there is none.
fn result(scratch: &Scratch) -> Value {
    fs::read(out(scratch, "result.json"))
        .map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap())
}

/// Makes the workspace a repository with one commit.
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

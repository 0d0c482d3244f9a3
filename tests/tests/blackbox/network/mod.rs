//! Rules, secrets, modes and ports.

mod connect;
mod git;
mod modes;
mod names;
mod ports;
mod rules;
mod secrets;
mod slow;

use std::path::PathBuf;

use belljar_tests::Scratch;
use serde_json::Value;

/// A made-up secret.
const TOKEN: &str = "tok_madeUpMadeUpMadeUp0123456789";
/// The `Authorization` header for `x:TOKEN`.
const TOKEN_IN_BASIC: &str = "Basic eDp0b2tfbWFkZVVwTWFkZVVwTWFkZVVwMDEyMzQ1Njc4OQ==";

/// Returns the records that `belljar audit --json` prints for the sandbox `name`.
pub fn audit(scratch: &Scratch, name: &str) -> Vec<Value> {
    let lines = scratch
        .belljar(["audit", name, "--json"])
        .output()
        .success();
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Makes the bare repositories `me/app.git` and `me/lib.git`, and returns their root. Each has one
/// commit, `Start`, with a `README`.
pub fn forge(scratch: &Scratch) -> PathBuf {
    scratch.host(
        "git init -q -b main ../seed && cd ../seed && echo the app > README && git add .
         git -c user.name=Someone -c user.email=someone@example.com commit -qm Start
         git clone -q --bare . ../forge/me/app.git && git clone -q --bare . ../forge/me/lib.git",
    );
    scratch.outside("forge")
}

/// Writes a policy file outside the workspace, and returns the flag that names it.
fn policy_flag(scratch: &Scratch, text: &str) -> String {
    format!(
        "--policy={}",
        scratch
            .write(scratch.outside("policy.toml"), text)
            .display()
    )
}

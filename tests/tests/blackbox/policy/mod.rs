//! Policy layers, trust, imports and presets, through the command line.
//!
//! A layer is one policy file, or the flags. A preset is a named set of network rules. The system
//! policy is normally `/etc/belljar/policy.toml`, and limits all other layers.

mod agreement;
mod commands;
mod docs;
mod guests;
mod layers;
mod packages;
mod refusals;

use belljar_tests::{Scratch, TestCommand};

const USER_FILE: &str = ".config/belljar/policy.toml";
const SYSTEM_POLICY_VARIABLE: &str = "BELLJAR_MACHINE_POLICY";

/// Returns `belljar policy WORDS`, under the test's system policy if it has one.
fn policy(scratch: &Scratch, words: &str) -> TestCommand {
    with_system_policy(
        scratch,
        scratch.belljar(["policy"]).args(words.split_whitespace()),
    )
}

/// Makes `machine.toml`, next to the workspace, the system policy of `command`, if that file
/// exists.
fn with_system_policy(scratch: &Scratch, command: TestCommand) -> TestCommand {
    let path = scratch.outside("machine.toml");
    if path.exists() {
        command.env(SYSTEM_POLICY_VARIABLE, path)
    } else {
        command
    }
}

/// Runs `belljar policy check WORDS`, asserts its exit `code`, and returns its stdout. The code is
/// 0 for what is allowed, and 1 for what is not.
#[track_caller]
fn check(scratch: &Scratch, words: &str, code: i32) -> String {
    policy(scratch, &format!("check {words}"))
        .output()
        .exited(code)
}

#[track_caller]
fn assert_contains(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}
